//! Debian's packages, downloaded and unpacked but never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::tools;

/// The folder with fail2ban's files. Installed, its service would change this machine's firewall.
pub fn fail2ban() -> Result<PathBuf> {
    unpacked(
        &crate::cache("fail2ban"),
        || Ok("fail2ban".into()),
        |_| Ok(()),
    )
}

/// The folder in `cache` with the files of a package. Unless they are there already, `name` tells
/// which package, and `finish` gets to work on them.
pub fn unpacked(
    cache: &Path,
    name: impl Fn() -> Result<String>,
    finish: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder = cache.join("unpacked");
    if folder.exists() {
        return Ok(folder);
    }
    fs::create_dir_all(cache)?;
    if package_in(cache).is_none() {
        let download = || {
            let name = name()?;
            eprintln!("downloading Debian's {name} to {}", cache.display());
            let mut apt = Command::new("apt-get");
            apt.current_dir(cache)
                .args(["-qq", "download", &name])
                .run()
        };
        // Updating takes root, so it is done only when the lists turn out to be stale.
        download().or_else(|_| tools::update_package_lists().and_then(|()| download()))?;
    }
    let package = package_in(cache).context("apt-get downloaded no package")?;
    // Under another name until it is whole, in case this is interrupted.
    let partial = cache.join("partial");
    let mut unpack = Command::new("dpkg-deb");
    unpack.arg("--extract").args([&package, &partial]).run()?;
    finish(&partial)?;
    fs::rename(partial, &folder)?;
    Ok(folder)
}

fn package_in(folder: &Path) -> Option<PathBuf> {
    let mut files = fs::read_dir(folder).ok()?.flatten().map(|it| it.path());
    files.find(|file| file.extension() == Some("deb".as_ref()))
}
