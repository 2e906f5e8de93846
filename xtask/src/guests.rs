//! The kernel tests in QEMU.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{Run, at_low_priority, build, executables};
use crate::target::{Target, cargo_for_arm};
use crate::vm::{Crashed, NICS, Series, Vm};
use crate::{dist, root};

/// `--package` would choose other features than the workspace's tests do, and so build it all again.
pub const KERNEL_TESTS: &str = "test --workspace --test=kernel";

/// What runs on Arm when no filter is given: each kind of work that the programs and the command do.
const CORE: [&str; 12] = [
    "answers::a_rejected_segment_gets_a_reset",
    "answers::a_request_gets_a_whole_429",
    "attaching::the_quick_start",
    "challenges::a_published_port",
    "drivers::floods_are_limited",
    "lists::allow_wins_over_deny",
    "model::",
    "parsing::later_fragments_follow_their_first",
    "parsing::tags_options",
    "rates::two_cores_racing",
    "verifier::",
    "watching::top_shows_sources",
];

pub struct Programs {
    limiter: PathBuf,
    tests: PathBuf,
}

impl Programs {
    pub fn for_host(limiter: &Path) -> Result<Self> {
        let tests = build(&format!("{KERNEL_TESTS} --no-run"), "kernel")?;
        let limiter = limiter.to_owned();
        Ok(Self { limiter, tests })
    }

    /// A guest that has them as `limiter` and `kernel-tests`.
    pub fn guest(&self, series: Series) -> Result<Vm> {
        Vm::new(series, &self.limiter, &[(&self.tests, "kernel-tests")])
    }

    /// The tests that `filters` select, less those for this machine only.
    fn names(&self, filters: &[String]) -> Result<Vec<String>> {
        let mut tests = Command::new(&self.tests);
        let listing = tests.arg("--list").args(filters).read()?;
        let names = listing.lines().filter_map(|it| it.strip_suffix(": test"));
        let names = names.filter(|it| !it.contains("host_only"));
        Ok(names.map(str::to_owned).collect())
    }
}

/// A debug build, on what CPU time the other work leaves.
pub fn build_for_arm() -> Result<Programs> {
    let mut cargo = cargo_for_arm("build --quiet --workspace --bin=limiter --test=kernel")?;
    // aya reads all of the kernel's types whenever it loads a program.
    cargo.arg("--config=profile.dev.package.aya-obj.opt-level=1");
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
    let [limiter, tests] = executables(&mut at_low_priority(&cargo), ["limiter", "kernel"])?;
    Ok(Programs { limiter, tests })
}

/// The tests run the `limiter` of the .deb. `host` is this machine's.
pub fn test_arm(built: &Programs, host: &Path, filters: &[String]) -> Result<()> {
    let listed = Programs::for_host(host)?;
    let mut names = listed.names(filters)?;
    if filters.is_empty() {
        for core in CORE {
            let exists = names.iter().any(|it| it.starts_with(core));
            ensure!(exists, "no kernel test's name starts with {core}");
        }
        names.retain(|name| CORE.iter().any(|it| name.starts_with(it)));
    }
    let folder = root().join("target/arm/dist");
    let deb = dist::build(Target::Arm, &built.limiter, host, &folder)?.deb;
    let mut unpack = Command::new("dpkg-deb");
    unpack.arg("--extract").args([&deb, &folder]).run()?;
    let packaged = Programs {
        limiter: folder.join("usr/bin/limiter"),
        tests: built.tests.clone(),
    };
    run(&packaged, Series::Arm, names)
}

pub fn test(series: Series, limiter: &Path, filters: &[String]) -> Result<()> {
    let programs = Programs::for_host(limiter)?;
    let mut names = programs.names(filters)?;
    names.retain(|name| series != Series::Nics || name.starts_with("drivers::"));
    run(&programs, series, names)
}

fn run(programs: &Programs, series: Series, names: Vec<String>) -> Result<()> {
    let label = format!("[{:>4}] ", series.name());
    if names.is_empty() {
        eprintln!("{label}no test for this VM has such a name");
        return Ok(());
    }
    let vm = programs.guest(series)?;
    if series == Series::Nics {
        return NICS.iter().try_for_each(|card| {
            let setup = format!("use_cards pci {card}");
            boot_and_test(&vm, &setup, &names, &format!("[{card}] "))
        });
    }
    let (second_boot, first_boot): (Vec<_>, Vec<_>) =
        (names.into_iter()).partition(|name| name.contains("after_reboot"));
    let mut boots = [first_boot, second_boot].into_iter();
    boots.try_for_each(|names| match names.is_empty() {
        true => Ok(()),
        false => boot_and_test(&vm, "", &names, &label),
    })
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
