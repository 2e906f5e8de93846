//! Installs the packages in a VM, under a real dpkg and systemd: see tests/packages.sh.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, cargo, empty, which};
use crate::target::Target;
use crate::vm::{Series, Vm};
use crate::{dist, root};

const PROGRAMS: [&str; 8] = [
    "deb-systemd-helper",
    "deb-systemd-invoke",
    "dpkg",
    "dpkg-deb",
    "dpkg-split",
    "perl",
    "systemctl",
    "tar",
];

const SYSTEMD: [&str; 3] = ["/systemd/systemd", "/systemd-executor", "/systemd-shutdown"];

/// `installed` is what [`cargo_install`] made.
pub fn test(limiter: &Path, installed: &Path) -> Result<()> {
    let folder = root().join("target/packages");
    let packages = dist::build(Target::Host, limiter, limiter, &folder)?;
    let vm = Vm::in_folder("packages", Series::Linux6_1, limiter, &[])?;
    let image = vm.image();
    image.add_file(&packages.deb, "/packages/limiter.deb")?;
    image.add_file(&packages.tarball, "/packages/limiter.tar.gz")?;
    image.add_program(installed, "/packages/limiter")?;
    image.add_file(&root().join("tests/packages.sh"), "/packages/test.sh")?;

    for name in PROGRAMS {
        let program = which(name).with_context(|| format!("{name} is missing"))?;
        image.add_program(&program, &format!("/usr/bin/{name}"))?;
    }
    let owned = Command::new("dpkg")
        .args(["--listfiles", "dpkg", "perl-base", "systemd"])
        .read()?;
    for file in owned.lines().filter(|it| Path::new(it).is_file()) {
        if SYSTEMD.iter().any(|name| file.ends_with(name)) {
            image.add_program(file.as_ref(), file)?;
        } else if file.contains("/perl-base/") || file.starts_with("/usr/share/dpkg/") {
            image.add_file(file.as_ref(), file)?;
        }
    }
    vm.run("/bin/sh /packages/test.sh", "[ deb] ")
}

/// Installs from a git URL, as the README says to. The repository is a snapshot of the checkout.
pub fn cargo_install() -> Result<PathBuf> {
    let folder = root().join("target/installed");
    let repository = folder.join("repository");
    empty(&folder)?;
    Command::new("git")
        .args(["init", "--quiet", "--bare"])
        .arg(&repository)
        .run()?;
    for step in [
        "add --all",
        "-c user.name=xtask -c user.email= commit --quiet --no-gpg-sign -m Snapshot",
    ] {
        let mut git = Command::new("git");
        git.current_dir(root())
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", root());
        git.args(step.split(' ')).run()?;
    }
    // Sharing the target folder spares compiling the dependencies again. cargo takes a git checkout
    // never to change, so it would reuse an earlier snapshot's build of our own crates.
    cargo().args(["clean", "--release", "--workspace"]).run()?;
    cargo()
        .args([
            "install",
            "--locked",
            "--target-dir=target",
            "limiter-user",
            "--git",
        ])
        .arg(format!("file://{}", repository.display()))
        .arg("--root")
        .arg(&folder)
        .env_remove("RUSTC_BOOTSTRAP")
        .run()?;
    Ok(folder.join("bin/limiter"))
}
