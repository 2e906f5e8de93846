//! What stable Rust needs to compile for the BPF target: the library's source, and bpf-linker.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{Run, cargo};

/// The committed object comes from this compiler, and the linker below reads its LLVM's bitcode.
const RUST_VERSION: &str = "1.95";
const LINKER: &str = "bpf-linker@0.13.0";
const LINKER_FEATURE: &str = "llvm-22";

pub struct Toolchain {
    pub sysroot: PathBuf,
    pub rust_source: PathBuf,
    pub linker: PathBuf,
}

impl Toolchain {
    /// Finds the parts, and installs those that are missing.
    pub fn set_up() -> Result<Self> {
        let version = Command::new("rustc").arg("--version").read()?;
        ensure!(
            version.starts_with(&format!("rustc {RUST_VERSION}.")),
            "the eBPF programs are compiled with Rust {RUST_VERSION}, and this is {version}\n  \
             try: rustup toolchain install {RUST_VERSION}, then cargo +{RUST_VERSION} xtask …"
        );
        let sysroot = PathBuf::from(Command::new("rustc").arg("--print=sysroot").read()?);
        let toolchain = Self {
            rust_source: sysroot.join("lib/rustlib/src/rust"),
            linker: crate::cache("bpf-linker").join("bin/bpf-linker"),
            sysroot,
        };
        if !toolchain.rust_source.join("library").exists() {
            eprintln!("installing the standard library's source (rust-src)");
            Command::new("rustup")
                .args(["component", "add", "rust-src"])
                .run()?;
        }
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
