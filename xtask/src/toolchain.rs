//! What stable Rust needs to compile for the BPF target: the library's source, and bpf-linker.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{Run, cargo};
use crate::tools;

/// The committed object comes from this compiler, and the linker below reads its LLVM's bitcode.
const RUST_VERSION: &str = "1.95";
const LINKER: &str = "bpf-linker@0.13.0";
const LINKER_FEATURE: &str = "llvm-22";

/// Such as `1.95.0`.
pub fn version() -> Result<String> {
    let line = Command::new("rustc").arg("--version").read()?;
    Ok(line
        .split(' ')
        .nth(1)
        .context("rustc has no version")?
        .into())
}

pub fn sysroot() -> Result<PathBuf> {
    Ok(Command::new("rustc").arg("--print=sysroot").read()?.into())
}

/// Whether rustup could do it. Behind a package mirror it often cannot download anything.
pub fn rustup(arguments: [&str; 3]) -> bool {
    eprintln!("running rustup {}", arguments.join(" "));
    let output = Command::new("rustup").args(arguments).output();
    output.is_ok_and(|it| it.status.success())
}

/// The standard library's source, from rustup or else from conda-forge.
pub fn rust_source() -> Result<PathBuf> {
    const PLACE: &str = "lib/rustlib/src/rust";
    let source = sysroot()?.join(PLACE);
    if !source.join("library").exists() && !rustup(["component", "add", "rust-src"]) {
        let prefix = crate::cache("rust-src");
        tools::from_conda_forge(&format!("rust-src={}", version()?), &prefix)
            .context("`rustup component add rust-src` failed, and so did conda-forge")?;
        fs::create_dir_all(source.with_file_name(""))?;
        let mut link = Command::new("ln");
        link.arg("-sfn")
            .args([&prefix.join(PLACE), &source])
            .run()?;
    }
    Ok(source)
}

pub struct Toolchain {
    pub sysroot: PathBuf,
    pub rust_source: PathBuf,
    pub linker: PathBuf,
}

impl Toolchain {
    /// Finds the parts, and installs those that are missing.
    pub fn set_up() -> Result<Self> {
        let version = version()?;
        ensure!(
            version.starts_with(&format!("{RUST_VERSION}.")),
            "the eBPF programs are compiled with Rust {RUST_VERSION}, and this is {version}\n  \
             try: rustup toolchain install {RUST_VERSION}, then cargo +{RUST_VERSION} xtask …"
        );
        let toolchain = Self {
            sysroot: sysroot()?,
            rust_source: rust_source()?,
            linker: crate::cache("bpf-linker").join("bin/bpf-linker"),
        };
        if !toolchain.linker.exists() {
            toolchain.install_linker()?;
        }
        Ok(toolchain)
    }

    /// Builds the linker against the compiler's own LLVM, so that no system LLVM is needed.
    fn install_linker(&self) -> Result<()> {
        let prefix = crate::cache("bpf-linker");
        eprintln!("installing {LINKER} in {}", prefix.display());
        let llvm = fs::read_dir(self.sysroot.join("lib"))?
            .flatten()
            .find(|file| {
                file.file_name()
                    .to_string_lossy()
                    .starts_with("libLLVM.so.")
            })
            .context("this Rust has no libLLVM of its own; install Rust with rustup")?;
        let libraries = prefix.join("lib");
        if libraries.exists() {
            fs::remove_dir_all(&libraries)?;
        }
        fs::create_dir_all(&libraries)?;
        for name in [llvm.file_name(), "libLLVM.so".into()] {
            symlink(llvm.path(), libraries.join(name))?;
        }
        cargo()
            .args(["install", LINKER, "--locked", "--no-default-features"])
            .args(["--features", LINKER_FEATURE, "--root"])
            .arg(&prefix)
            .env("LLVM_PREFIX", &prefix)
            // LLVM does its work.
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_RELEASE_LTO", "off")
            .run()
    }

    pub fn objcopy(&self) -> Result<Command> {
        let libraries = Command::new("rustc").arg("--print=target-libdir").read()?;
        let program = PathBuf::from(libraries).with_file_name("bin/rust-objcopy");
        let mut command = Command::new(program);
        command.env("LD_LIBRARY_PATH", self.sysroot.join("lib"));
        Ok(command)
    }
}
