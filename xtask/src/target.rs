//! The machines that limiter is built for, and the cross toolchain for Arm.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::process::{Run, cargo};
use crate::{toolchain, tools};

const ARM: &str = "aarch64-unknown-linux-gnu";

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Host,
    Arm,
}

impl Target {
    /// This machine, and Arm if that is another.
    pub fn all() -> impl Iterator<Item = Self> {
        let is_cross = Self::Host.machine() != Self::Arm.machine();
        [Self::Host]
            .into_iter()
            .chain(is_cross.then_some(Self::Arm))
    }

    /// What `uname -m` prints there.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Host => env::consts::ARCH,
            Self::Arm => "aarch64",
        }
    }

    /// What Debian and container images call it.
    pub fn architecture(self) -> &'static str {
        match self.machine() {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            same => same,
        }
    }

    /// `gcc`, or one of binutils' programs.
    pub fn tool(self, name: &str) -> Command {
        match self {
            Self::Host => Command::new(name),
            Self::Arm => Command::new(format!("aarch64-linux-gnu-{name}")),
        }
    }
}

/// `cargo ARGUMENTS` for Arm. It has a target folder of its own, so other builds need not wait.
pub fn cargo_for_arm(arguments: &str) -> Result<Command> {
    tools::require(&[tools::ARM_COMPILER])?;
    let mut command = cargo();
    command.args(arguments.split(' '));
    command.args(["--target", ARM, "--target-dir=target/arm"]);
    let settings = "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU";
    let gcc = Target::Arm.tool("gcc");
    command.env(format!("{settings}_LINKER"), gcc.get_program());
    let sysroot = format!("--sysroot={}", arm_sysroot()?.display());
    command.env(format!("{settings}_RUSTFLAGS"), sysroot);
    Ok(command)
}

/// Has the standard library for Arm: rustup's if it can be had, or else one built from source.
fn arm_sysroot() -> Result<PathBuf> {
    let libraries = Path::new("lib/rustlib").join(ARM).join("lib");
    let official = toolchain::sysroot()?;
    let own = crate::cache("arm-std").join(toolchain::version()?);
    let has_them = |sysroot: &&PathBuf| sysroot.join(&libraries).exists();
    if let Some(sysroot) = [&official, &own].into_iter().find(has_them) {
        return Ok(sysroot.clone());
    }
    if toolchain::rustup(["target", "add", ARM]) {
        return Ok(official);
    }

    eprintln!("building the standard library for Arm in {}", own.display());
    toolchain::rust_source()?;
    let (project, partial) = (own.join("project"), own.join("partial"));
    fs::create_dir_all(project.join("src"))?;
    fs::write(project.join("src/lib.rs"), "")?;
    let manifest = "[package]\nname = 'empty'\nedition = '2024'\n[workspace]";
    fs::write(project.join("Cargo.toml"), manifest)?;
    cargo()
        .current_dir(&project)
        .args(["build", "--quiet", "--release", "--target", ARM])
        .args(["--target-dir=target", "-Zbuild-std=std,test"])
        .env("RUSTC_BOOTSTRAP", "1")
        // LTO reads it.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Cembed-bitcode=yes")
        .run()?;
    // Under another name until it is whole, in case this is interrupted.
    fs::rename(project.join(format!("target/{ARM}/release/deps")), &partial)?;
    fs::remove_dir_all(project)?;
    fs::create_dir_all(own.join(&libraries).with_file_name(""))?;
    fs::rename(partial, own.join(libraries))?;
    Ok(own)
}
