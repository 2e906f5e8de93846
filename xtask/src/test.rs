//! `cargo xtask test`: every test, in every place where it can run.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::guests::{self, KERNEL_TESTS};
use crate::process::{Run, cargo, given_limiter, joined, limiter_binary};
use crate::target::Target;
use crate::vm::Series;
use crate::{container, debian, ebpf, gateways, packages, released, root, tools};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests that have one of these in their names
    filters: Vec<String>,
    /// Run only in these places
    #[arg(long, value_name = "PLACE", value_delimiter = ',')]
    #[arg(default_value = "workspace,6.1,6.12,arm,nics,packages")]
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
    /// The core kernel tests in QEMU, on Linux 6.1 for arm64
    Arm,
    /// The `drivers::` kernel tests in QEMU, over vmxnet3 and e1000e
    Nics,
    /// The .deb, the tarball and `cargo install`, in QEMU; a filter leaves them out
    Packages,
}

impl Place {
    /// The cargo command of a place that is this machine.
    fn on_host(self) -> Option<&'static str> {
        match self {
            Self::Workspace => Some("test --workspace --no-fail-fast"),
            Self::Host => Some(KERNEL_TESTS),
            _ => None,
        }
    }

    fn tools(self) -> &'static [&'static [tools::Tool]] {
        use tools::*;
        match self {
            Self::Workspace | Self::Host => &[LAB, TESTS, SESSIONS, DIST],
            Self::Linux6_1 | Self::Linux6_12 | Self::Nics => &[LAB, VM],
            Self::Arm => &[VM, ARM_COMPILER, ARM_VM, DIST],
            Self::Packages => &[LAB, VM, PACKAGES, DIST],
        }
    }
}

/// The builds overlap, since a link with LTO takes only one core. The tests on this machine follow,
/// and then the VMs, one to a core.
pub fn run(Options { filters, mut only }: Options) -> Result<()> {
    ebpf::ensure_fresh()?;
    only.retain(|place| *place != Place::Packages || filters.is_empty());
    let (on_host, in_guests): (Vec<_>, Vec<_>) = only.iter().partition(|it| it.on_host().is_some());
    let on_host = Vec::from_iter(on_host.into_iter().filter_map(Place::on_host));

    // First, since apt may replace the C library and the linker.
    let needed = only.iter().flat_map(|place| place.tools());
    tools::require(&Vec::from_iter(needed.copied()))?;

    thread::scope(|scope| {
        let binaries = scope.spawn(|| timed("building limiter", || Binaries::for_places(&only)));
        let tests = scope.spawn(|| timed("building the tests", || build_tests(&on_host)));
        let for_arm = || timed("building for Arm", guests::build_for_arm);
        let for_arm = only.contains(&Place::Arm).then(|| scope.spawn(for_arm));
        let (binaries, released) = (joined(binaries)?, joined(tests)?);

        for arguments in &on_host {
            let mut command = host_tests(arguments, &binaries.limiter, released.as_deref())?;
            timed(arguments, || command.arg("--").args(&filters).run())?;
        }
        let for_arm = for_arm.map(joined).transpose()?;
        side_by_side(in_guests, |place| {
            let in_guest = |series| guests::test(series, &binaries.limiter, &filters);
            match (place, &for_arm, &binaries.installed) {
                (Place::Linux6_1, ..) => in_guest(Series::Linux6_1),
                (Place::Linux6_12, ..) => in_guest(Series::Linux6_12),
                (Place::Nics, ..) => in_guest(Series::Nics),
                (Place::Arm, Some(built), _) => {
                    guests::test_arm(built, &binaries.limiter, &filters)
                }
                (Place::Packages, _, Some(installed)) => {
                    packages::test(&binaries.limiter, installed)
                }
                _ => unreachable!("each VM's programs are built above"),
            }
        })
    })
}

struct Binaries {
    limiter: PathBuf,
    /// What `cargo install` made.
    installed: Option<PathBuf>,
}

impl Binaries {
    /// `cargo install` makes a release build too, so where it runs, that is the one to test.
    fn for_places(places: &[Place]) -> Result<Self> {
        let installs = places.contains(&Place::Packages);
        let installed = installs.then(packages::cargo_install).transpose()?;
        let limiter = given_limiter()?.or(installed.clone());
        let limiter = limiter.map_or_else(limiter_binary, Ok)?;
        Ok(Self { limiter, installed })
    }
}

/// Builds the tests of these cargo commands, and gives the last release for them to upgrade from.
fn build_tests(commands: &[&str]) -> Result<Option<PathBuf>> {
    for arguments in commands {
        cargo().args(arguments.split(' ')).arg("--no-run").run()?;
    }
    match commands {
        [] => Ok(None),
        _ => released::binary(),
    }
}

fn host_tests(arguments: &str, limiter: &Path, released: Option<&Path>) -> Result<Command> {
    let image = root().join("target/image");
    container::lay_out(Target::Host, limiter, &image)?;
    let mut command = cargo();
    command
        .args(arguments.split(' '))
        .env("LIMITER_BINARY", limiter)
        .envs(released.map(|it| ("LIMITER_RELEASED", it)))
        .env("LIMITER_FAIL2BAN", debian::fail2ban()?)
        .env("LIMITER_IMAGE", image)
        .env("PATH", gateways::path()?);
    Ok(command)
}

/// Runs every place, in order and as many at a time as there are cores, whichever fail.
fn side_by_side(places: Vec<Place>, test: impl Fn(Place) -> Result<()> + Sync) -> Result<()> {
    let waiting = Mutex::new(places.into_iter());
    let next = || waiting.lock().expect("nothing panics here").next();
    let run = |place: Place| {
        let value = clap::ValueEnum::to_possible_value(&place).expect("no place is hidden");
        let error = timed(value.get_name(), || test(place)).err()?;
        Some(format!("{}: {error:#}", value.get_name()))
    };
    let work = || Vec::from_iter(std::iter::from_fn(next).filter_map(run));
    let cores = thread::available_parallelism()?.get();
    let failures: Vec<_> = thread::scope(|scope| {
        let workers = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        workers.into_iter().flat_map(joined).collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn timed<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    eprintln!("xtask: {name} took {} s", start.elapsed().as_secs());
    result
}
