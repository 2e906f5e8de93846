//! A list means the same however it was saved, survives its snapshot, and loses no plain entry.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use limiter_fuzz::{assert_printable, saved};
use limiter_policy::text::{lines, parse_prefixes};
use limiter_policy::{AddressSet, Lists, Policy, base_dir};

/// The same file as a list of addresses, and as one of keys.
static POLICIES: LazyLock<[Policy; 2]> = LazyLock::new(|| {
    ["files", "key_files"].map(|key| {
        let text = format!("lists.it.{key} = 'list'");
        Policy::parse(&text, Path::new("policy")).unwrap()
    })
});

fn load(bytes: &[u8]) -> [Option<Lists>; 2] {
    let path = saved("list", bytes);
    let load = |policy| Lists::load(policy, base_dir(&path));
    let loaded = POLICIES.each_ref().map(load);
    loaded.map(|lists| lists.map_err(assert_printable).ok())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let loaded = load(bytes);
    for lists in loaded.iter().flatten() {
        assert_eq!(Lists::from_bytes(&lists.to_bytes()).as_ref(), Ok(lists));
    }
    let Ok(text) = str::from_utf8(bytes) else {
        return;
    };
    if !text.contains(['\r', '\u{feff}']) {
        let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(load(from_windows.as_bytes()), loaded);
    }
    let plain: Result<Vec<_>, _> = lines(text).map(|line| parse_prefixes(line.text)).collect();
    if let (Ok(prefixes), true) = (plain, text.ends_with('\n')) {
        let expected = AddressSet::from_iter(prefixes.concat());
        assert_eq!(loaded[0].as_ref().unwrap().get("it"), Some(&expected));
    }
});
