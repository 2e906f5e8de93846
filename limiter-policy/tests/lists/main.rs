//! List files, as publishers ship them and as people save them.

mod layouts;
mod sources;

use std::fs;
use std::path::{Path, PathBuf};

use limiter_policy::text::parse_prefixes;
use limiter_policy::{
    AddressSet, ListError, Lists, MAX_LIST_ENTRIES, Policy, Resource, SnapshotError,
};

fn policy(text: &str) -> Policy {
    Policy::parse(text, Path::new("limiter.toml")).unwrap()
}

/// Loads `content` as the list `it`, named under `key`.
fn load(key: &str, content: impl AsRef<[u8]>) -> Result<Lists, ListError> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("list"), content).unwrap();
    Lists::load(
        &policy(&format!("lists.it.{key} = [\"list\"]")),
        folder.path(),
    )
}

/// Loads the list `it`, which has these keys. An error comes with its cause.
fn load_in(folder: &Path, keys: &str) -> Result<Lists, String> {
    let loaded = Lists::load(&policy(&format!("lists.it = {{ {keys} }}")), folder);
    loaded.map_err(|error| match std::error::Error::source(&error) {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    })
}

/// The folder of real files.
fn corpus() -> Option<PathBuf> {
    let corpus = std::env::var_os("LIMITER_CORPUS");
    if corpus.is_none() {
        assert!(
            std::env::var_os("CI").is_none(),
            "LIMITER_CORPUS is not set"
        );
        eprintln!("skipped: LIMITER_CORPUS is not set");
    }
    corpus.map(Into::into)
}

fn set(entries: &[&str]) -> AddressSet {
    entries
        .iter()
        .flat_map(|entry| parse_prefixes(entry).unwrap())
        .collect()
}

#[test]
fn every_layout_gives_the_same_set() {
    let expected = set(&["192.0.2.0/24", "2001:db8::/32"]);
    for text in [
        "192.0.2.0/24\n2001:db8::/32",
        "# title\r\n\r\n  192.0.2.0/24 ; was 198.51.100.1\r\n\u{a0}2001:db8::/32#x, 203.0.113.1\r\n",
        "\u{feff}192.0.2.0-192.0.2.127\r192.0.2.128 - 192.0.2.255\r192.0.2.7\r2001:db8::/32\r",
        "192.0.2.0/24 office ; 198.51.100.1\n2001:db8::/32\t7\n",
        "192.0.2.0/24, 2001:db8::/32\n",
        "\"cidr\"\n\"192.0.2.0/24\"\n\"2001:db8::/32\"\n",
        "name,network,note\n\"A, Inc\",192.0.2.0/24,\"was\n198.51.100.1\"\n,,\nB #2,2001:db8::/32,\n",
        "sep=;\nBlocked in 2027;;\n;;\nName;Netz\nA;192.0.2.0/24\nB;2001:db8::/32\n",
        "start_ip;end_ip;country\n192.0.2.0;192.0.2.255;NL\n2001:db8::;2001:db8:ffff:ffff:ffff:ffff:ffff:ffff;NL\n",
        "address\tmask\n192.0.2.0\t255.255.255.0\n2001:db8::\t32\n",
        r#"{"version": "1.2.3.4", "at": "12:30:00", "v4": ["192.0.2.0\/24"], "x": [{"p": "2001:db8::/32", "n": 1.5}]}"#,
        "{\"cidr\":\"192.0.2.0/24\"}\n{\"cidr\":\"2001:db8::/32\"}\n{\"type\":\"metadata\"}\n",
        r#"{"192.0.2.0/24": null, "2001:db8::/32": {}}"#,
        r#"[{"start": "192.0.2.0", "end": "192.0.2.255"}, {"network": "2001:db8::", "mask_len": 32}]"#,
    ] {
        let utf16: Vec<u8> = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for bytes in [text.as_bytes(), &utf16] {
            let lists = load("files", bytes).unwrap_or_else(|error| panic!("{text}\n{error}"));
            assert_eq!(lists.get("it"), Some(&expected), "{text}");
        }
    }
}

#[test]
fn a_bad_file_is_named_with_its_line() {
    for (text, expected) in [
        ("192.0.2.1\n\n192.0.2.256\n", "list:3,"),
        ("192.0.2.1\nexample.com\n", "list:2,"),
        ("oops\n192.0.2.1\n", "list:1,"),
        ("192.0.2.1\noops,192.0.2.2\n", "list:2,"),
        ("a,192.0.2.1\nb,192.0.2.0/33\n", "list:2,"),
        ("a,192.0.2.1,\"open\nb,192.0.2.2,\n", "never closed"),
        ("192.0.2.0,192.0.2.255,NL\n", "ends of a range"),
        ("[\"192.0.2.1\",\n\"192.0.2.300\"]", "list:2,"),
        ("# nothing\n; yet\n", "only comments"),
        ("192.0.2.0/24 office, 198.51.100.1\n", "start a remark"),
        ("", "is empty"),
        (
            &format!("192.0.2.1{}\n", ",a".repeat(70_000)),
            "65,536 cells",
        ),
        (&"[".repeat(128), "recursion limit"),
        ("{\"error\": \"quota\"}", "no entries"),
        ("<html>\n<p>502</p>\n", "web page"),
        ("\x7fELF\x02\0\0", "not text"),
        ("192.0.2.0/24\n198.51.1", "cut off"),
        ("192.0.2.0/24\n198.51.100.0", "cut off"),
        ("192.0.2.0/24\n198.51.100.0/2", "cut off"),
        ("192.0.2.0/24\n2001:db8::/3", "cut off"),
        ("{\"cidr\":\"192.0.2.0/24\"}\n{\"cidr\":\"198.51", "cut off"),
        ("{\"prefixes\": [\"192.0.2.0/24\"", "cut off"),
    ] {
        let message = load("files", text).expect_err(text).to_string();
        assert!(
            message.contains(expected) && message.contains("`it`"),
            "{text}\n{message}"
        );
    }
}

#[test]
fn lists_past_the_limit_are_refused() {
    // Each of these ranges takes 62 prefixes.
    let lines = MAX_LIST_ENTRIES / 62;
    let error = load("files", "0.0.0.1-255.255.255.254\n".repeat(lines + 9)).unwrap_err();
    assert!(matches!(error, ListError::Line { line, .. } if line == lines + 1));
    assert!(error.to_string().contains("5,000,000"));
}

#[test]
fn lists_and_prefixes_resolve_to_their_union() {
    let policy = policy(
        "deny = [\"@a\", \"@b\", \"192.0.2.64/26\"]\n[lists]\n\
         a.addresses = [\"192.0.2.0/26\", \"2001:db8::1\"]\nb.addresses = [\"192.0.2.128/25\", \"192.0.2.9\"]",
    );
    let lists = Lists::load(&policy, Path::new("")).unwrap();
    assert_eq!(
        lists.resolve(&policy.deny),
        set(&["192.0.2.0/24", "2001:db8::1"])
    );
    assert_eq!(lists.counts().collect::<Vec<_>>(), [("a", 2), ("b", 2)]);
}

#[test]
fn a_reload_keeps_the_last_good_entries_of_a_broken_list() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text| fs::write(folder.path().join(name), text).unwrap();
    let policy = policy("lists = { a.files = \"a\", b.files = \"b\" }");
    write("a", "192.0.2.1\n");
    write("b", "192.0.2.2\n");
    let lists = Lists::load(&policy, folder.path()).unwrap();
    write("a", "# empty\n");
    write("b", "192.0.2.3\n");
    let (lists, errors) = lists.reload(&policy, folder.path());
    assert!(matches!(errors[..], [ListError::Empty { .. }]));
    assert_eq!(lists.get("a"), Some(&set(&["192.0.2.1"])));
    assert_eq!(lists.get("b"), Some(&set(&["192.0.2.3"])));
    assert_eq!(
        lists.paths(),
        ["a", "b"].map(|name| folder.path().join(name))
    );
}

#[test]
fn keys_are_found_but_never_shown_or_saved() {
    let lists = load(
        "key_files",
        "key,customer\nsecret#1 Acme Ltd # paid\nsecret2,Acme Ltd\r\n\"Bearer secret3\"\n",
    )
    .unwrap();
    let customer = |key: &str| Some(lists.keys("it")?.get(key.as_bytes())?.customer);
    assert_eq!(customer("secret#1"), Some(Some("Acme Ltd")));
    assert_eq!(customer("secret2"), Some(Some("Acme Ltd")));
    assert_eq!(customer("Bearer secret3"), Some(None));
    assert_eq!(customer("key"), None);
    let error = load("key_files", "secret a\nsecret b\n").unwrap_err();
    let saved = String::from_utf8_lossy(&lists.to_bytes()).into_owned();
    assert!(!format!("{lists:?} {error} {error:?} {saved}").contains("secret"));
    assert_eq!(Lists::from_bytes(&lists.to_bytes()), Ok(lists));
}

#[test]
fn the_same_keys_are_always_saved_as_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let keys = String::from_iter((0..20).map(|it| format!("secret{it} acme\n")));
    fs::write(folder.path().join("keys"), keys).unwrap();
    let policy = Policy::parse("lists.it.key_files = 'keys'", "policy".as_ref()).unwrap();
    let saved = || Lists::load(&policy, folder.path()).unwrap().to_bytes();
    assert!(saved() == saved());
}

#[test]
fn a_key_never_becomes_a_name() {
    let digits = "5d1f0b9a".repeat(8);
    for (line, cause) in [
        ("hooli sk_live_5d1f", "looks like a key"),
        ("hooli,5d1f0b9a83c24e67", "looks like a key"),
        (
            "Acme Ltd 5d1f0b9a-e29b-41d4-a716-446655440000",
            "looks like a key",
        ),
        ("sk_live_A sk_live_5d1f acme", "looks like a key"),
        ("3f9c1e07d2b44a58 5d1f0b9a83c24e67 acme", "looks like a key"),
        (&format!("acme sha256:{digits}"), "looks like a key"),
        (&format!("sha265:{digits} acme"), "misspelt"),
        (&format!("SHA-256:{digits}"), "misspelt"),
    ] {
        let error = load("key_files", format!("3f9c beta\n{line}\n")).unwrap_err();
        let shown = format!("{error} {error:?}");
        assert!(shown.contains(cause) && !shown.contains("5d1f"), "{shown}");
    }
    for line in [
        "3f9c1e07d2b44a58 cus_Nf4rFe9fNV2Hib77",
        "3f9c1e07d2b44a58 5d1f0b9a83c24e67",
        "3f9c InternationalBusiness2024 sk-telecom",
        &format!("shop1:{digits} acme"),
        &format!("SHA256:{digits} acme"),
    ] {
        load("key_files", line).expect(line);
    }
}

#[test]
fn headings_and_names_never_become_keys() {
    for text in [
        "customer,api_key\nacme,3f9c\n",
        "Pro API keys\n3f9c\n",
        "Export 2027\nkey,customer\n3f9c,acme\n",
    ] {
        let message = load("key_files", text).unwrap_err().to_string();
        assert!(message.contains("first column"), "{message}");
    }
    let error = load("key_files", "3f9c,\"Acme\nLtd\"\n").unwrap_err();
    assert!(error.to_string().contains("never closed"));
    let lists = load(
        "key_files",
        "key,customer,since\n3f9c,\"Acme, Inc\",2026\n\"77b0\",beta,2027\n",
    )
    .unwrap();
    let customer = |key| lists.keys("it").unwrap().get(key).unwrap().customer;
    assert_eq!(
        [customer(b"3f9c"), customer(b"77b0")],
        [Some("Acme, Inc"), Some("beta")]
    );
    let lists = load("key_files", "sep=;\nAPI key;Name\n3f9c;acme\n").unwrap();
    assert_eq!(lists.total_entries(), 1);
}

#[test]
fn a_snapshot_is_read_whole_or_not_at_all() {
    let lists = load("files", "192.0.2.0/24\n2001:db8::/32\n").unwrap();
    let bytes = lists.to_bytes();
    assert_eq!(Lists::from_bytes(&bytes), Ok(lists));
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 2;
        assert!(Lists::from_bytes(&flipped).is_err());
        assert_eq!(Lists::from_bytes(&bytes[..at]), Err(SnapshotError::Damaged));
    }
}

#[test]
fn a_version_1_snapshot_opens() {
    let body = b"\x01\x01a\x01\x00\x01\x80\x84\x80\x80\x0c\xff\x85\x80\x80\x0c\x00\x00";
    let bytes = [
        &b"LIMLISTS\x01\0\0\0"[..],
        &crc32fast::hash(body).to_le_bytes(),
        body,
    ]
    .concat();
    assert_eq!(
        Lists::from_bytes(&bytes).unwrap().get("a"),
        Some(&set(&["192.0.2.0/24"]))
    );
}

#[test]
fn a_version_1_snapshot_keeps_its_pages_and_store_files() {
    let body = b"\x03\x18authorities of the store\0\x02\x01c\x09page of r\0\x02\x01p\
                 \x10url of the store\0\x02\x0bredis://a:1\0";
    let checksum = crc32fast::hash(body).to_le_bytes();
    let bytes = [&b"LIMLISTS\x01\0\0\0"[..], &checksum, body].concat();
    let lists = Lists::from_bytes(&bytes).unwrap();
    assert_eq!(lists.page("r"), Some("p"));
    assert_eq!(lists.resource(&Resource::StoreCa), Some("c"));
    assert_eq!(lists.resource(&Resource::StoreUrls), Some("redis://a:1"));
    assert_eq!(lists.to_bytes(), bytes);
}

#[test]
fn published_lists_load_whole() {
    let Some(corpus) = corpus() else { return };
    for file in fs::read_dir(corpus.join("lists")).unwrap() {
        let path = file.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        // In these files, every word outside a comment that reads as a prefix is an entry.
        let lines = text.lines().filter(|line| !line.starts_with(['#', ';']));
        let words = lines.flat_map(|line| line.split(['"', ' ']));
        let expected: Vec<_> = words
            .filter_map(|word| parse_prefixes(word).ok())
            .flatten()
            .collect();
        let lists = load("files", &text).unwrap();
        assert_eq!(lists.total_entries(), expected.len(), "{path:?}");
        assert!(
            lists.get("it") == Some(&expected.into_iter().collect()),
            "{path:?}"
        );
    }
}
