//! `cargo xtask`: everything a developer runs, with whatever it needs set up on the way.

mod bench;
mod container;
mod debian;
mod dist;
mod ebpf;
mod elf;
mod gateways;
mod guests;
mod lint;
mod packages;
mod process;
mod released;
mod rustc_shim;
mod target;
mod test;
mod toolchain;
mod tools;
mod vm;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;

use crate::guests::{Programs, build_for_arm};
use crate::process::limiter_binary;
use crate::vm::Series;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the eBPF programs into limiter-user/bpf/limiter.o
    BuildEbpf {
        /// Change nothing, and fail unless the committed object has the same bytes
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt's check and clippy on every crate, the eBPF and fuzzing ones too
    Lint,
    /// Run every test: here, and the kernel tests also in QEMU on Linux 6.1 and 6.12, and on Arm
    Test(test::Options),
    /// Measure limiter beside its peers, and print each ratio with its target
    Bench(bench::Options),
    /// Show a flood being refused beside a polite client, in throwaway namespaces
    Demo {
        /// Run it in QEMU even as root
        #[arg(long)]
        vm: bool,
    },
    /// Build a .deb, a tarball and a container image's files, here and for Arm, in target/dist
    Dist {
        /// Build only for this machine
        #[arg(long)]
        host_only: bool,
    },
    /// Open a shell in QEMU, with `limiter` and `kernel-tests`
    Vm {
        #[arg(long, default_value = "6.12")]
        kernel: Series,
        /// Run this shell script instead
        script: Option<String>,
    },
}

fn main() -> Result<()> {
    rustc_shim::run_if_called_by_cargo()?;
    match Task::parse() {
        Task::BuildEbpf { check: false } => ebpf::rewrite_object(),
        Task::BuildEbpf { check: true } => ebpf::compare_object(),
        Task::Lint => lint::run(),
        Task::Test(options) => test::run(options),
        Task::Bench(options) => bench::bench(options),
        Task::Demo { vm } => bench::demo(vm),
        Task::Dist { host_only } => dist::run(host_only),
        Task::Vm { kernel, script } => {
            let programs = match kernel {
                Series::Arm => build_for_arm()?,
                _ => Programs::for_host(&limiter_binary()?)?,
            };
            let vm = programs.guest(kernel)?;
            script.map_or_else(|| vm.shell(), |script| vm.run(&script, ""))
        }
    }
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
