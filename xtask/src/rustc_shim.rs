//! Stands between cargo and rustc so that the eBPF object is the same from any folder.
//!
//! Cargo salts a crate's symbol names with its path, which is absolute for a dependency outside
//! the workspace, as limiter-common is for limiter-ebpf. Those names end up in the object.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

/// Set while we are the wrapper. It holds the user's own wrapper, or nothing.
const NEXT_WRAPPER: &str = "XTASK_NEXT_RUSTC_WRAPPER";

pub fn install(cargo: &mut Command) -> Result<()> {
    let next = env::var_os("RUSTC_WRAPPER").unwrap_or_default();
    cargo.env(NEXT_WRAPPER, next);
    cargo.env("RUSTC_WRAPPER", env::current_exe()?);
    Ok(())
}

/// Becomes rustc if this process was started as its wrapper.
pub fn run_if_called_by_cargo() -> Result<()> {
    let Some(next) = env::var_os(NEXT_WRAPPER) else {
        return Ok(());
    };
    let for_bpf = env::args_os().any(|word| word == crate::ebpf::TARGET);
    let next = (!for_bpf && !next.is_empty()).then_some(next);
    let mut words = next.into_iter().chain(env::args_os().skip(1)).map(|word| {
        if for_bpf && word.as_encoded_bytes().starts_with(b"metadata=") {
            let mut salt = OsString::from("metadata=");
            salt.extend(env::var_os("CARGO_PKG_VERSION"));
            salt
        } else {
            word
        }
    });
    let program = words.next().context("cargo named no compiler")?;
    Err(Command::new(program).args(words).exec()).context("cannot start rustc")
}
