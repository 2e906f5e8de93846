//! `cargo xtask lint`: rustfmt's check and clippy, on every crate.

use std::process::Command;
use std::thread;

use anyhow::Result;

use crate::process::{Run, cargo, joined};
use crate::{ebpf, root};

const BPF: [ebpf::Crate; 2] = [ebpf::PRODUCT, ebpf::BENCH];

pub fn run() -> Result<()> {
    for folder in BPF.iter().map(|it| it.folder).chain([".", "fuzz"]) {
        cargo_in(folder).args(["fmt", "--check"]).run()?;
    }
    // Each has its own target folder, and long stretches on one core.
    thread::scope(|scope| {
        let bpf = scope.spawn(|| BPF.iter().try_for_each(ebpf::Crate::clippy));
        // Its lock file follows the product's dependencies, and its default feature takes a C++ compiler.
        let fuzz = scope.spawn(|| clippy("fuzz", "--all-targets --no-default-features"));
        clippy(".", "--all-targets --workspace --locked")?;
        // As an application builds the layer that has no store.
        clippy(".", "--package=limiter-http --no-default-features")?;
        joined(fuzz).and(joined(bpf))
    })
}

fn cargo_in(folder: &str) -> Command {
    let mut command = cargo();
    command.current_dir(root().join(folder));
    command
}

fn clippy(folder: &str, options: &str) -> Result<()> {
    let mut cargo = cargo_in(folder);
    cargo.args(["clippy", "--quiet"]).args(options.split(' '));
    cargo.args(["--", "--deny=warnings"]).run()
}
