//! `cargo xtask test`: every test, in every place where it can run.

use std::path::Path;
use std::process::Command;
use std::{env, thread};

use anyhow::{Result, ensure};

use crate::process::{Run, build, cargo, limiter_binary};
use crate::vm::{Crashed, NICS, Series, Vm};
use crate::{ebpf, packages, tools};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests that have one of these in their names
    filters: Vec<String>,
    /// Run only in these places
    #[arg(long, value_name = "PLACE", value_delimiter = ',')]
    #[arg(default_value = "workspace,6.1,6.12,nics,packages")]
    only: Vec<Place>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Place {
    /// All of `cargo test` on this machine, which includes `host`
    Workspace,
    /// The kernel tests on this machine's kernel; they need root
    Host,
    /// The kernel tests in QEMU, over veth
    #[value(name = "6.1")]
    Linux6_1,
    /// The kernel tests in QEMU, over virtio-net
    #[value(name = "6.12")]
    Linux6_12,
    /// The core kernel tests in QEMU, over vmxnet3 and e1000e
    Nics,
    /// The .deb, the tarball and `cargo install`, in QEMU; a filter leaves them out
    Packages,
}

const KERNEL_TESTS: &str = "test --package=limiter-tests --test=kernel";

pub fn run(Options { filters, only }: Options) -> Result<()> {
    ebpf::ensure_fresh()?;
    let limiter = limiter_binary()?;
    let mut guests = Vec::new();
    for place in &only {
        match place {
            Place::Workspace => on_host("test --workspace --no-fail-fast", &limiter, &filters)?,
            Place::Host => on_host(KERNEL_TESTS, &limiter, &filters)?,
            Place::Linux6_1 => guests.push(Series::Linux6_1),
            Place::Linux6_12 => guests.push(Series::Linux6_12),
            Place::Nics | Place::Packages => {}
        }
    }
    if !guests.is_empty() {
        in_guests(&guests, &limiter, &filters)?;
    }
    if only.contains(&Place::Nics) {
        over_nics(&limiter, &filters)?;
    }
    if only.contains(&Place::Packages) && filters.is_empty() {
        packages::test(&limiter)?;
    }
    Ok(())
}

fn on_host(arguments: &str, limiter: &Path, filters: &[String]) -> Result<()> {
    tools::require(&[tools::LAB, tools::TESTS, tools::SESSIONS])?;
    cargo()
        .args(arguments.split(' '))
        .arg("--")
        .args(filters)
        .env("LIMITER_BINARY", limiter)
        .envs(crate::released::binary()?.map(|it| ("LIMITER_RELEASED", it)))
        .env("LIMITER_FAIL2BAN", crate::debian::fail2ban()?)
        .env("PATH", crate::gateways::path()?)
        .run()
}

/// A guest that also has the kernel tests, as `kernel-tests`.
pub fn guest(series: Series, limiter: &Path) -> Result<Vm> {
    let tests = build(&format!("{KERNEL_TESTS} --no-run"))?;
    Vm::new(series, limiter, &[(&tests, "kernel-tests")])
}

/// The kernel tests that `filters` select, less those for this machine only.
fn guest_tests(filters: &[String]) -> Result<Vec<String>> {
    let tests = build(&format!("{KERNEL_TESTS} --no-run"))?;
    let listing = Command::new(tests).arg("--list").args(filters).read()?;
    let names = listing.lines().filter_map(|it| it.strip_suffix(": test"));
    Ok(names
        .filter(|it| !it.contains("host_only"))
        .map(str::to_owned)
        .collect())
}

fn over_nics(limiter: &Path, filters: &[String]) -> Result<()> {
    let mut names = guest_tests(filters)?;
    names.retain(|name| name.starts_with("drivers::"));
    if names.is_empty() {
        return Ok(());
    }
    let vm = guest(Series::Nics, limiter)?;
    NICS.iter().try_for_each(|card| {
        boot_and_test(
            &vm,
            &format!("use_cards pci {card}"),
            &names,
            &format!("[{card}] "),
        )
    })
}

fn in_guests(guests: &[Series], limiter: &Path, filters: &[String]) -> Result<()> {
    let (second_boot, first_boot): (Vec<_>, Vec<_>) = guest_tests(filters)?
        .into_iter()
        .partition(|name| name.contains("after_reboot"));
    let mut boots = vec![first_boot, second_boot];
    boots.retain(|names| !names.is_empty());
    if boots.is_empty() {
        eprintln!("no test for the VMs has such a name");
    }

    let vms = guests.iter().map(|series| guest(*series, limiter));
    let vms = vms.collect::<Result<Vec<_>>>()?;
    let failures: Vec<_> = thread::scope(|scope| {
        let start = |(vm, series): (Vm, &Series)| {
            let (label, boots) = (format!("[{:>4}] ", series.name()), &boots);
            scope.spawn(move || {
                boots
                    .iter()
                    .try_for_each(|it| boot_and_test(&vm, "", it, &label))
            })
        };
        let runs: Vec<_> = vms.into_iter().zip(guests).map(start).collect();
        let results = runs
            .into_iter()
            .map(|run| run.join().expect("a VM's thread"));
        results
            .filter_map(|it| Some(format!("{:#}", it.err()?)))
            .collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// QEMU 7.2's emulation can, rarely, corrupt the guest's flags register, which shows in an oops as
/// reserved bits of EFLAGS being set. So the tests that a crash cut off get one more boot, and the
/// log says so. A test that failed gets none.
fn boot_and_test(vm: &Vm, setup: &str, names: &[String], label: &str) -> Result<()> {
    let ci = env::var("CI").is_ok_and(|value| value == "true");
    let script = |names: &[String]| {
        let options = "--include-ignored --test-threads=2 --color=never --exact";
        format!(
            "{setup}\nCI={ci} kernel-tests {options} {}",
            names.join(" ")
        )
    };
    let (mut left, mut has_failure) = (names.to_vec(), false);
    let first = vm.watch(&script(names), |line| {
        println!("{label}{line}");
        left.retain(|name| !line.ends_with(&format!("test {name} ... ok")));
        has_failure |= line.contains(" ... FAILED");
    });
    if has_failure || left.is_empty() || !first.as_ref().is_err_and(|it| it.is::<Crashed>()) {
        return first;
    }
    println!(
        "{label}SECOND TRY, after a crash of the guest, of {}",
        left.join(", ")
    );
    vm.run(&script(&left), label)
}
