//! Other people's programs that the tasks need. To add one, add a line to a list.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{Run, is_root, which};

/// A program, and the Debian package that has it.
pub struct Tool(pub &'static str, pub &'static str);

/// What the lab runs. These are also carried into the VM, with their libraries.
pub const LAB: &[Tool] = &[
    Tool("chrt", "util-linux"),
    Tool("curl", "curl"),
    Tool("ethtool", "ethtool"),
    Tool("ip", "iproute2"),
    Tool("ipvsadm", "ipvsadm"),
    Tool("nft", "nftables"),
    Tool("tc", "iproute2"),
];

/// What tests run on this machine only.
pub const TESTS: &[Tool] = &[
    // The reference for how a frame is classified.
    Tool("tshark", "tshark"),
    // Runs the filters of attacks' signatures.
    Tool("tcpdump", "tcpdump"),
    // Checks the metrics and the example alerts.
    Tool("promtool", "prometheus"),
    // A terminal for `top`.
    Tool("tmux", "tmux"),
    Tool("chromium", "chromium"),
    // Build and run the container image.
    Tool("buildah", "buildah"),
    Tool("crun", "crun"),
    Tool("caddy", "caddy"),
    Tool("/usr/bin/django-admin", "python3-django"),
    Tool("dnsmasq", "dnsmasq-base"),
    Tool("haproxy", "haproxy"),
    Tool("keepalived", "keepalived"),
    Tool("faketime", "faketime"),
    // Runs fail2ban, and a receiver of webhooks.
    Tool("/usr/bin/python3", "python3"),
    Tool("redis-server", "redis-server"),
    Tool("nginx", "nginx-light"),
    Tool("wrk", "wrk"),
];

/// What tests and benchmarks run real sessions with.
pub const SESSIONS: &[Tool] = &[
    Tool("gtlsclient", "ngtcp2-client"),
    Tool("gtlsserver", "ngtcp2-server"),
    Tool("openssl", "openssl"),
    Tool("openvpn", "openvpn"),
    Tool("wg", "wireguard-tools"),
    Tool("wireguard-go", "wireguard-go"),
];

/// The peers that benchmarks measure, and their load generators.
pub const BENCHMARKS: &[Tool] = &[
    // For its hashlimit match.
    Tool("iptables", "iptables"),
    Tool("goaccess", "goaccess"),
    Tool("h2load", "nghttp2-client"),
    Tool("haproxy", "haproxy"),
    Tool("nginx", "nginx-light"),
    Tool("redis-server", "redis-server"),
    Tool("wrk", "wrk"),
];

pub const DIST: &[Tool] = &[
    Tool("dpkg-deb", "dpkg"),
    Tool("strip", "binutils"),
    Tool("update-ca-certificates", "ca-certificates"),
];

pub const ARM_COMPILER: &[Tool] = &[
    Tool("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
    Tool(
        "/usr/aarch64-linux-gnu/lib/libc.so",
        "libc6-dev-arm64-cross",
    ),
];

pub const ARM_VM: &[Tool] = &[Tool("qemu-system-aarch64", "qemu-system-arm")];

/// What installs and runs the packages in the VM.
pub const PACKAGES: &[Tool] = &[
    Tool("deb-systemd-helper", "init-system-helpers"),
    Tool("git", "git"),
    Tool("systemctl", "systemd"),
];

pub const VM: &[Tool] = &[
    Tool("busybox", "busybox-static"),
    Tool("modprobe", "kmod"),
    Tool("qemu-system-x86_64", "qemu-system-x86"),
];

/// Packages that start a server when they are installed, and its unit.
const SERVICES: [(&str, &str); 8] = [
    ("caddy", "caddy"),
    ("haproxy", "haproxy"),
    ("ipvsadm", "ipvsadm"),
    ("keepalived", "keepalived"),
    ("nginx-light", "nginx"),
    ("openvpn", "openvpn"),
    ("prometheus", "prometheus"),
    ("redis-server", "redis-server"),
];

/// Installs those that are missing, saying so.
pub fn require(lists: &[&[Tool]]) -> Result<()> {
    let tools = lists.iter().copied().flatten();
    let missing = tools.filter(|tool| which(tool.0).is_none());
    let (programs, packages): (BTreeSet<_>, BTreeSet<_>) =
        missing.map(|tool| (tool.0, tool.1)).unzip();
    if programs.is_empty() {
        return Ok(());
    }
    ensure!(
        which("apt-get").is_some(),
        "these programs are missing, and there is no apt-get to install them: {}",
        Vec::from_iter(programs).join(", ")
    );
    let packages = Vec::from_iter(packages);
    eprintln!("installing with apt-get: {}", packages.join(" "));
    update_package_lists()?;
    apt_get()
        .args(["install", "--yes", "--no-install-recommends"])
        .args(&packages)
        .run()?;
    turn_off_services(&packages)
}

/// The tests start servers of their own, and these would listen on the machine's addresses.
fn turn_off_services(packages: &[&str]) -> Result<()> {
    let installed = SERVICES.iter().filter(|it| packages.contains(&it.0));
    let units: Vec<_> = installed.map(|it| it.1).collect();
    if units.is_empty() || !Path::new("/run/systemd/system").exists() {
        return Ok(());
    }
    eprintln!("turning off their services: {}", units.join(" "));
    let disable = ["systemctl", "disable", "--now"];
    as_root().args(disable).args(units).run()
}

pub fn from_conda_forge(package: &str, prefix: &Path) -> Result<()> {
    eprintln!(
        "installing {package} from conda-forge in {}",
        prefix.display()
    );
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--channel=conda-forge"])
        .args([package, "--prefix"])
        .arg(prefix)
        .run()
}

pub fn update_package_lists() -> Result<()> {
    apt_get().arg("update").run()
}

fn apt_get() -> Command {
    let mut command = as_root();
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
    command.args(["-o", "DPkg::Lock::Timeout=300"]);
    command
}

/// `env`, through sudo unless this is root: settings and a command follow.
pub fn as_root() -> Command {
    if is_root() {
        return Command::new("env");
    }
    let mut sudo = Command::new("sudo");
    sudo.arg("env");
    sudo
}
