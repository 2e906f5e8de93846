//! `cargo xtask`: everything a developer runs, with whatever it needs set up on the way.

mod ebpf;
mod process;
mod rustc_shim;
mod toolchain;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;

use crate::process::{Run, cargo};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the eBPF programs into limiter-user/bpf/limiter.o
    BuildEbpf {
        /// Change nothing, and fail unless the committed object has the same bytes
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt's check and clippy on every crate, the eBPF ones too
    Lint,
}

fn main() -> Result<()> {
    rustc_shim::run_if_called_by_cargo()?;
    match Task::parse() {
        Task::BuildEbpf { check: false } => ebpf::rewrite_object(),
        Task::BuildEbpf { check: true } => ebpf::compare_object(),
        Task::Lint => lint(),
    }
}

fn lint() -> Result<()> {
    let standalone = [ebpf::PRODUCT];
    for folder in standalone.iter().map(|it| it.folder).chain(["."]) {
        let mut rustfmt = cargo();
        rustfmt.current_dir(root().join(folder));
        rustfmt.args(["fmt", "--check"]).run()?;
    }
    cargo()
        .args(["clippy", "--workspace", "--all-targets", "--locked"])
        .args(["--", "--deny=warnings"])
        .run()?;
    standalone.iter().try_for_each(ebpf::Crate::clippy)
}

/// The top of the checkout.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask sits inside the checkout")
}

/// A folder for downloads and tools, which outlives `cargo clean` and is shared by checkouts.
fn cache(name: &str) -> PathBuf {
    home().join(".cache").join(format!("limiter-{name}"))
}

fn home() -> PathBuf {
    std::env::home_dir().expect("a user who runs cargo has a home folder")
}
