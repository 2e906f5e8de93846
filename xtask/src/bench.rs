//! `cargo xtask bench` and `cargo xtask demo`: each builds its crate and runs it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::{Run, build, is_root, limiter_binary};
use crate::vm::{Series, Vm};
use crate::{ebpf, released, tools};

#[derive(clap::Args)]
pub struct Options {
    /// Build everything and stop; target/release/limiter-bench then takes the same arguments
    #[arg(long)]
    no_run: bool,
    /// A benchmark's name and arguments (`help` lists them); without one, all run
    #[arg(trailing_var_arg = true)]
    arguments: Vec<String>,
}

fn command_as_root(limiter: &Path) -> Command {
    let mut command = tools::as_root();
    command.arg(format!("LIMITER_BINARY={}", limiter.display()));
    command
}

pub fn bench(options: Options) -> Result<()> {
    tools::require(&[tools::LAB, tools::BENCHMARKS, tools::SESSIONS])?;
    let limiter = limiter_binary()?;
    let bench = build("build --release --package=limiter-bench", "limiter-bench")?;
    fs::copy(ebpf::BENCH.compile()?, bench.with_extension("o"))?;
    if options.no_run {
        return Ok(());
    }
    if !is_root() {
        eprintln!("using sudo: the benchmarks make namespaces and load eBPF programs");
    }
    let released = released::binary()?.map(|it| format!("LIMITER_RELEASED={}", it.display()));
    command_as_root(&limiter)
        .args(released)
        .arg(bench)
        .args(options.arguments)
        .run()
}

pub fn demo(in_vm: bool) -> Result<()> {
    tools::require(&[tools::LAB])?;
    let limiter = limiter_binary()?;
    let demo = build("build --package=limiter-demo", "limiter-demo")?;
    if is_root() && !in_vm {
        return command_as_root(&limiter).arg(demo).run();
    }
    eprintln!("running the demo in a VM, which needs no root");
    let vm = Vm::new(Series::Linux6_1, &limiter, &[(&demo, "limiter-demo")])?;
    vm.run("limiter-demo", "")
}
