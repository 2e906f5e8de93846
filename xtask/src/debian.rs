//! Debian's packages, downloaded and unpacked but never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::tools;

/// The folder with fail2ban's files. Installed, its service would change this machine's firewall.
pub fn fail2ban() -> Result<PathBuf> {
    let cache = crate::cache("fail2ban");
    let fetch = || download(&cache, || Ok("fail2ban".into()));
    unpacked(&cache, fetch, |_| Ok(()))
}

/// The folder in `cache` with the files of the packages there. If there are none, `fetch` gets
/// them. `finish` works on the files, once.
pub fn unpacked(
    cache: &Path,
    fetch: impl FnOnce() -> Result<()>,
    finish: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    // Two VMs may want one kernel, and apt runs only one update at a time.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let folder = cache.join("unpacked");
    if folder.exists() {
        return Ok(folder);
    }
    fs::create_dir_all(cache)?;
    if packages_in(cache)?.is_empty() {
        fetch()?;
    }
    let packages = packages_in(cache)?;
    ensure!(!packages.is_empty(), "apt-get downloaded no package");
    // Under another name until it is whole, in case this is interrupted.
    let partial = cache.join("partial");
    for package in packages {
        let mut unpack = Command::new("dpkg-deb");
        unpack.arg("--extract").args([&package, &partial]).run()?;
    }
    finish(&partial)?;
    fs::rename(partial, &folder)?;
    Ok(folder)
}

/// Downloads the package that `name` tells, for this machine.
pub fn download(folder: &Path, name: impl Fn() -> Result<String>) -> Result<()> {
    let download = || download_with(Command::new("apt-get"), &[&name()?], folder);
    // Updating takes root, so it is done only when the lists turn out to be stale.
    download().or_else(|_| tools::update_package_lists().and_then(|()| download()))
}

fn download_with(mut apt_get: Command, names: &[&str], folder: &Path) -> Result<()> {
    let (list, place) = (names.join(" "), folder.display());
    eprintln!("downloading Debian's {list} to {place}");
    apt_get.current_dir(folder).args(["-qq", "download"]);
    apt_get.args(names).run()
}

/// apt for arm64, with lists of its own and nothing installed. It needs no root.
pub struct ArmApt(PathBuf);

impl ArmApt {
    pub fn updated() -> Result<Self> {
        let apt = Self(crate::cache("arm-apt"));
        fs::create_dir_all(apt.0.join("lists/partial"))?;
        apt.command("apt-get").args(["-qq", "update"]).run()?;
        Ok(apt)
    }

    /// `apt-get` or `apt-cache`.
    pub fn command(&self, program: &str) -> Command {
        let mut apt = Command::new(program);
        apt.args(["-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]);
        apt.args(["State", "Cache"].map(|it| format!("-oDir::{it}={}", self.0.display())));
        apt.arg("-oDir::State::status=/dev/null");
        apt
    }

    pub fn download(&self, names: &[&str], folder: &Path) -> Result<()> {
        download_with(self.command("apt-get"), names, folder)
    }

    pub fn download_with_dependencies(&self, names: &[&str], folder: &Path) -> Result<()> {
        let mut install = self.command("apt-get");
        install.args(["install", "--simulate", "--no-install-recommends"]);
        let plan = install.args(names).read()?;
        let steps = plan.lines().filter_map(|it| it.strip_prefix("Inst "));
        let names = Vec::from_iter(steps.filter_map(|it| it.split(' ').next()));
        self.download(&names, folder)
    }
}

fn packages_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let files = fs::read_dir(folder)?.flatten().map(|it| it.path());
    let is_package = |file: &PathBuf| file.extension() == Some("deb".as_ref());
    Ok(files.filter(is_package).collect())
}
