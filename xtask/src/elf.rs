//! What a program needs of the system that runs it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::process::Run;
use crate::target::Target;

fn headers(target: Target, file: &Path) -> Result<String> {
    target.tool("objdump").arg("-p").arg(file).read()
}

/// The oldest glibc that has every symbol version that `program` uses.
pub fn oldest_glibc(target: Target, program: &Path) -> Result<String> {
    let headers = headers(target, program)?;
    let version = newest_version(&headers).context("the program is not linked to glibc")?;
    Ok(version.to_owned())
}

fn newest_version(headers: &str) -> Option<&str> {
    let words = headers.split_whitespace();
    let versions = words.filter_map(|word| word.strip_prefix("GLIBC_"));
    versions.max_by_key(|it| Vec::from_iter(it.split('.').map_while(|it| it.parse::<u32>().ok())))
}

/// The shared libraries that `program` loads, the loader among them, by name.
pub fn libraries(target: Target, program: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let (mut found, mut unread) = (BTreeMap::new(), vec![program.to_owned()]);
    while let Some(file) = unread.pop() {
        for line in headers(target, &file)?.lines() {
            if let Some(name) = line.trim().strip_prefix("NEEDED").map(str::trim)
                && !found.contains_key(name)
            {
                let mut gcc = target.tool("gcc");
                let path = PathBuf::from(gcc.arg(format!("-print-file-name={name}")).read()?);
                found.insert(name.to_owned(), path.clone());
                unread.push(path);
            }
        }
    }
    Ok(found)
}

#[test]
fn versions_are_compared_as_numbers() {
    let headers = "GCC_4.2.0\n 0x0 GLIBC_2.9\n 0x0 GLIBC_2.34\n GLIBC_2.3.4 GLIBC_PRIVATE";
    assert_eq!(newest_version(headers), Some("2.34"));
}
