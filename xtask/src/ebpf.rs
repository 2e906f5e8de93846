//! Compiles eBPF crates, and keeps the committed object true to its sources.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::process::{Run, cargo};
use crate::toolchain::Toolchain;
use crate::{root, rustc_shim};

pub const TARGET: &str = "bpfel-unknown-none";
pub const PRODUCT: Crate = Crate {
    folder: "limiter-ebpf",
    binary: "limiter-ebpf",
};
pub const BENCH: Crate = Crate {
    folder: "bench/ebpf",
    binary: "limiter-bench-ebpf",
};

const OBJECT: &str = "limiter-user/bpf/limiter.o";
const DIGEST: &str = "limiter-user/bpf/sources.sha256";
const SOURCES: [&str; 5] = [
    "limiter-common/Cargo.toml",
    "limiter-common/src",
    "limiter-ebpf/Cargo.lock",
    "limiter-ebpf/Cargo.toml",
    "limiter-ebpf/src",
];

/// A crate outside the workspace that builds only for the BPF target.
pub struct Crate {
    pub folder: &'static str,
    binary: &'static str,
}

impl Crate {
    /// `cargo SUBCOMMAND` on this crate, with no trace of this machine in what it compiles.
    fn cargo(&self, toolchain: &Toolchain, subcommand: &str) -> Result<Command> {
        let cargo_home = env::var_os("CARGO_HOME").map_or(crate::home().join(".cargo"), Into::into);
        let mut renames = vec![(root().to_owned(), "/limiter")];
        // A registry's folder is named after its address, which a mirror changes.
        let registries = fs::read_dir(cargo_home.join("registry/src"))?.flatten();
        renames.extend(registries.map(|registry| (registry.path(), "/registry")));
        renames.push((toolchain.rust_source.clone(), "/rust"));
        renames.push((toolchain.rust_source.canonicalize()?, "/rust"));

        let mut flags = vec![
            "-Ctarget-cpu=v3".to_owned(),
            "-Cdebuginfo=2".to_owned(),
            "-Clink-arg=--btf".to_owned(),
            // Without these, headers are read a byte at a time, and zeroing is a call to a loop.
            "-Clink-arg=--cpu-features=+allows-misaligned-mem-access".to_owned(),
            "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
            format!("-Clinker={}", toolchain.linker.display()),
        ];
        for (from, to) in renames {
            flags.push(format!("--remap-path-prefix={}={to}", from.display()));
        }

        let mut command = cargo();
        command
            .current_dir(root().join(self.folder))
            .args([subcommand, "--release", "--target", TARGET])
            .args(["-Zbuild-std=core", "--target-dir"])
            .arg(target_dir())
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            // Networking programs are the same on every machine; this picks one set of bindings.
            .env("AYA_BPF_TARGET_ARCH", "x86_64");
        rustc_shim::install(&mut command)?;
        Ok(command)
    }

    /// Compiles it, and returns the object: stripped of DWARF, with its BTF.
    pub fn compile(&self) -> Result<PathBuf> {
        let toolchain = Toolchain::set_up()?;
        self.cargo(&toolchain, "build")?.run()?;
        let built = target_dir().join(TARGET).join("release").join(self.binary);
        let stripped = built.with_extension("o");
        let mut objcopy = toolchain.objcopy()?;
        objcopy
            .arg("--strip-debug")
            .args([&built, &stripped])
            .run()?;
        Ok(stripped)
    }

    pub fn clippy(&self) -> Result<()> {
        self.cargo(&Toolchain::set_up()?, "clippy")?
            .args(["--", "--deny=warnings"])
            .run()
    }
}

fn target_dir() -> PathBuf {
    root().join("target/ebpf")
}

pub fn rewrite_object() -> Result<()> {
    let built = PRODUCT.compile()?;
    let object = root().join(OBJECT);
    fs::create_dir_all(object.with_file_name(""))?;
    fs::write(&object, fs::read(built)?)?;
    fs::write(root().join(DIGEST), digest_of_sources()?)?;
    eprintln!("wrote {OBJECT} ({} bytes)", object.metadata()?.len());
    Ok(())
}

pub fn compare_object() -> Result<()> {
    ensure_fresh()?;
    ensure!(
        fs::read(PRODUCT.compile()?)? == fs::read(root().join(OBJECT))?,
        "{OBJECT} is not what its sources compile to\n  try: cargo xtask build-ebpf"
    );
    eprintln!("{OBJECT} matches its sources, byte for byte");
    Ok(())
}

/// Fails if the sources changed after the object was built. It needs no BPF toolchain.
pub fn ensure_fresh() -> Result<()> {
    let recorded = fs::read_to_string(root().join(DIGEST)).context(DIGEST)?;
    ensure!(
        recorded == digest_of_sources()?,
        "{OBJECT} is older than its sources\n  try: cargo xtask build-ebpf"
    );
    Ok(())
}

fn digest_of_sources() -> Result<String> {
    let mut digest = Sha256::new();
    for source in SOURCES {
        add_to_digest(Path::new(source), &mut digest).context(source)?;
    }
    Ok(format!("{:x}\n", digest.finalize()))
}

fn add_to_digest(relative: &Path, digest: &mut Sha256) -> Result<()> {
    let path = root().join(relative);
    if path.is_dir() {
        let entries = fs::read_dir(path)?.flatten();
        let mut children: Vec<_> = entries.map(|it| relative.join(it.file_name())).collect();
        // Editors leave backups and swap files beside the sources.
        children.retain(|it| it.extension() == Some("rs".as_ref()) || root().join(it).is_dir());
        children.sort();
        return children.iter().try_for_each(|it| add_to_digest(it, digest));
    }
    digest.update(relative.as_os_str().as_encoded_bytes());
    digest.update(Sha256::digest(fs::read(path)?));
    Ok(())
}
