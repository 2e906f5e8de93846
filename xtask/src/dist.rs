//! `cargo xtask dist`: a .deb, a tarball and a container image's files, in target/dist.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{RELEASE, Run, empty, executables, limiter_binary};
use crate::target::{Target, cargo_for_arm};
use crate::{container, elf, root, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const UNIT: &str = "lib/systemd/system/limiter.service";
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/limiter"),
    ("fish", "share/fish/vendor_completions.d/limiter.fish"),
    ("zsh", "share/zsh/vendor-completions/_limiter"),
];

pub struct Packages {
    pub deb: PathBuf,
    pub tarball: PathBuf,
}

#[derive(Clone, Copy)]
struct Build<'a> {
    target: Target,
    limiter: &'a Path,
    /// One that runs on this machine, to write the completions and the manual.
    host: &'a Path,
}

pub fn run(host_only: bool) -> Result<()> {
    tools::require(&[tools::DIST])?;
    let (host, folder) = (limiter_binary()?, root().join("target/dist"));
    empty(&folder)?;
    for target in Target::all().filter(|it| *it == Target::Host || !host_only) {
        let [limiter] = match target {
            Target::Host => [host.clone()],
            Target::Arm => executables(&mut cargo_for_arm(RELEASE)?, ["limiter"])?,
        };
        let Packages { deb, tarball } = build(target, &limiter, &host, &folder)?;
        let image = folder.join(format!("image-{}", target.architecture()));
        container::lay_out(target, &limiter, &image)?;
        for made in [deb, tarball, image] {
            println!("{}", made.display());
        }
    }
    Ok(())
}

/// Packages `limiter` in `folder`. `host` is a `limiter` that runs on this machine.
pub fn build(target: Target, limiter: &Path, host: &Path, folder: &Path) -> Result<Packages> {
    let build = Build {
        target,
        limiter,
        host,
    };
    Ok(Packages {
        deb: deb(build, folder)?,
        tarball: tarball(build, folder)?,
    })
}

fn deb(build: Build, folder: &Path) -> Result<PathBuf> {
    let tree = folder.join("deb");
    empty(&tree)?;
    lay_out(build, &tree.join("usr"), "/usr")?;
    let (scripts, docs) = (tree.join("DEBIAN"), tree.join("usr/share/doc/limiter"));
    for script in ["postinst", "prerm", "postrm"] {
        write(
            &scripts.join(script),
            read(&format!("packaging/debian/{script}"))?,
            0o755,
        )?;
    }
    fs::copy(docs.join("LICENSE-MIT"), docs.join("copyright"))?;

    let architecture = build.target.architecture();
    let libc = elf::oldest_glibc(build.target, build.limiter)?;
    let size = Command::new("du")
        .args(["-sk", "usr"])
        .current_dir(&tree)
        .read()?;
    let size = size.trim_end_matches("\tusr");
    let control = format!(
        "Package: limiter\nVersion: {VERSION}\nArchitecture: {architecture}\n\
         Maintainer: The limiter project\nInstalled-Size: {size}\n\
         Depends: libc6 (>= {libc}), libgcc-s1\nSection: net\nPriority: optional\n\
         Description: refuses floods at the NIC, and gives the rest a good 429\n \
         Rate limits for packets in XDP and for HTTP requests, under one policy file.\n \
         The packet tier needs Linux 6.1 or later.\n"
    );
    write(&scripts.join("control"), control, 0o644)?;
    make_public(&tree)?;
    let deb = folder.join(format!("limiter_{VERSION}_{architecture}.deb"));
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .args([&tree, &deb])
        .read()?;
    fs::remove_dir_all(tree)?;
    Ok(deb)
}

/// It unpacks into /usr/local.
fn tarball(build: Build, folder: &Path) -> Result<PathBuf> {
    let name = format!("limiter-{VERSION}-{}-linux", build.target.machine());
    let (tree, tarball) = (folder.join(&name), folder.join(format!("{name}.tar.gz")));
    empty(&tree)?;
    lay_out(build, &tree, "/usr/local")?;
    make_public(&tree)?;
    let mut tar = Command::new("tar");
    tar.current_dir(folder)
        .args(["--owner=0", "--group=0", "--sort=name", "-czf"]);
    tar.arg(&tarball).arg(name).run()?;
    fs::remove_dir_all(tree)?;
    Ok(tarball)
}

/// Fills `tree` with what is to be installed under `prefix`.
fn lay_out(build: Build, tree: &Path, prefix: &str) -> Result<()> {
    stripped(build.target, build.limiter, &tree.join("bin/limiter"))?;
    let unit = read("packaging/limiter.service")?.replace("/usr/bin/", &format!("{prefix}/bin/"));
    write(&tree.join(UNIT), unit, 0o644)?;

    // The builder's own settings would show in the help as if they were defaults.
    let ask = || {
        let mut command = Command::new(build.host);
        command.env_clear();
        command
    };
    for (shell, place) in COMPLETIONS {
        write(
            &tree.join(place),
            ask().args(["completions", shell]).read()? + "\n",
            0o644,
        )?;
    }
    let manual = tree.join("share/man/man1");
    fs::create_dir_all(&manual)?;
    ask().arg("man-pages").arg(&manual).run()?;
    Command::new("gzip").arg("-9nr").arg(&manual).run()?;

    let docs = tree.join("share/doc/limiter");
    for example in ["limiter.toml", "alerts.yml", "dashboard.json"] {
        write(
            &docs.join("examples").join(example),
            read(&format!("packaging/{example}"))?,
            0o644,
        )?;
    }
    Command::new("cp")
        .current_dir(root())
        .args(["-r", "docs", "examples", "README.md", "CHANGELOG.md"])
        .args(["LICENSE-APACHE", "LICENSE-MIT"])
        .arg(&docs)
        .run()
}

/// Copies a program, without its symbols.
pub fn stripped(target: Target, from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.with_file_name(""))?;
    target.tool("strip").arg("-o").args([to, from]).run()
}

/// Undoes the builder's umask.
pub fn make_public(tree: &Path) -> Result<()> {
    Command::new("chmod")
        .args(["-R", "u=rwX,go=rX"])
        .arg(tree)
        .run()
}

fn read(source: &str) -> Result<String> {
    fs::read_to_string(root().join(source)).with_context(|| format!("reading {source}"))
}

fn write(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, content)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}
