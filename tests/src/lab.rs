//! A protected host and a client, joined by one link and to nothing else.

use std::env;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nix::unistd::{setgid, setuid};
use serde_json::Value;
use tempfile::TempDir;

use crate::address::{CLIENT_MAC, Family, HOST_MAC, INTERFACE};
use crate::wire::{Cable, deliver};
use crate::{Namespace, Outcome, Program, Status, Tap, eventually, is_root, packet_socket};

/// The release binary: the one that `LIMITER_BINARY` names, or else a fresh build.
pub fn limiter_binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(path) = env::var_os("LIMITER_BINARY") {
            return fs::canonicalize(path).expect("LIMITER_BINARY");
        }
        let messages = Command::new(env!("CARGO"))
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(["build", "--release", "--package=limiter-user"])
            .arg("--message-format=json-render-diagnostics")
            .succeeds();
        let executable = |line| {
            let message: Value = serde_json::from_str(line).ok()?;
            message["executable"].as_str().map(PathBuf::from)
        };
        messages.lines().find_map(executable).expect("a binary")
    });
    &BINARY
}

/// Both ends of the link are called `eth0`; see [`Family`] for the addresses.
pub struct Lab {
    // First, so that the devices are taken back while their namespaces still exist.
    _cable: Option<Cable>,
    pub host: Namespace,
    pub client: Namespace,
    folder: TempDir,
}

impl Lab {
    /// Over network cards where the VM offers them, else veth. `None`, having said so, without root.
    pub fn new() -> Option<Self> {
        Self::build(Cable::plug)
    }

    /// For tests that change the link itself.
    pub fn over_veth() -> Option<Self> {
        Self::build(|_| None)
    }

    /// For tests in which XDP sends replies. A veth takes those only while it has GRO on.
    pub fn for_replies() -> Option<Self> {
        let lab = Self::new()?;
        if lab._cable.is_none() {
            lab.client.sh("ethtool -K eth0 gro on");
        }
        Some(lab)
    }

    fn build(plug: impl FnOnce([&Namespace; 2]) -> Option<Cable>) -> Option<Self> {
        if !is_root() {
            return None;
        }
        let (host, client) = (Namespace::create(), Namespace::create());
        let cable = plug([&host, &client]);
        if cable.is_none() {
            host.veth(INTERFACE, &client, INTERFACE);
        }
        let [host_mac, client_mac] =
            [HOST_MAC, CLIENT_MAC].map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
        // With fixed neighbours, every frame on the link is one that the test sent.
        host.sh(&format!(
            "ip -batch - <<END
            link set eth0 address {host_mac} up
            address add 192.0.2.1/24 dev eth0
            address add 2001:db8::1/64 dev eth0
            neighbour replace 192.0.2.2 lladdr {client_mac} dev eth0
            neighbour replace 2001:db8::2 lladdr {client_mac} dev eth0
            route add 198.51.100.0/24 via 192.0.2.2
            route add 100.64.0.0/10 via 192.0.2.2
            route add 2001:db8::/32 via 2001:db8::2\nEND"
        ));
        client.sysctl("net.ipv6.ip_nonlocal_bind", "1");
        client.sh(&format!(
            "ip -batch - <<END
            link set eth0 address {client_mac} arp off up
            address add 192.0.2.2/24 dev eth0
            address add 2001:db8::2/64 dev eth0
            neighbour replace 192.0.2.1 lladdr {host_mac} dev eth0
            neighbour replace 2001:db8::1 lladdr {host_mac} dev eth0
            route add local 198.51.100.0/24 dev lo
            route add local 2001:db8:1::/48 dev lo\nEND"
        ));
        let lab = Self {
            _cable: cable,
            host,
            client,
            folder: TempDir::with_prefix("limiter-lab-").unwrap(),
        };
        lab.wait_for_link();
        Some(lab)
    }

    /// The kernel starts a link's queues, and IPv6 on it, a moment after `ip` returns.
    fn wait_for_link(&self) {
        for (side, address) in [
            (&self.host, Family::V6.host()),
            (&self.client, Family::V6.client()),
        ] {
            eventually("the link is up", || {
                let state = side.sh("ip link show eth0; ip -6 route show table local");
                state.contains("state UP") && state.contains(&format!("local {address} "))
            });
        }
    }

    /// A path in this lab's own folder, which also holds `limiter.toml` and `state`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).expect(name);
    }

    /// The text of the policy file.
    pub fn policy(&self) -> String {
        fs::read_to_string(self.path("limiter.toml")).expect("the policy file")
    }

    /// Writes a policy file for `eth0` that goes on with `rest`.
    pub fn write_policy(&self, rest: &str) {
        self.write("limiter.toml", format!("interfaces = [\"eth0\"]\n{rest}\n"));
    }

    #[track_caller]
    pub fn apply(&self, rest: &str) -> String {
        self.write_policy(rest);
        self.limiter("apply")
    }

    /// `limiter ARGUMENTS` on the host. Pins go to the default place, which is the host's own.
    pub fn command(&self, arguments: &str) -> Command {
        self.command_of(limiter_binary(), arguments)
    }

    /// The same, as the user `nobody`.
    pub fn unprivileged(&self, arguments: &str) -> Command {
        const NOBODY: u32 = 65534;
        // By descriptor, since that user may not be let into the folder that holds the binary.
        let binary = File::open(limiter_binary()).unwrap();
        let path = format!("/proc/self/fd/{}", binary.as_raw_fd());
        let mut command = self.command_of(path.as_ref(), arguments);
        let become_nobody = move || {
            let _open_until_exec = &binary;
            setgid(NOBODY.into())?;
            Ok(setuid(NOBODY.into())?)
        };
        // SAFETY: between fork and exec this makes two system calls and allocates nothing.
        unsafe { command.pre_exec(become_nobody) };
        command
    }

    /// The same, of another build.
    pub fn command_of(&self, binary: &Path, arguments: &str) -> Command {
        let mut command = self.host.command(binary);
        command
            .args(arguments.split_whitespace())
            .env("LIMITER_CONFIG", self.path("limiter.toml"))
            .env("LIMITER_STATE_DIR", self.path("state"))
            .env_remove("LIMITER_PIN_DIR")
            .env_remove("SSH_CONNECTION");
        command
    }

    /// Runs `limiter ARGUMENTS`, requires success, and returns all that it said.
    #[track_caller]
    pub fn limiter(&self, arguments: &str) -> String {
        self.command(arguments).says()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        let output = self.command(arguments).arg("--json").succeeds();
        serde_json::from_str(&output).expect(&output)
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        serde_json::from_value(self.json("status")).expect("the fields of `status --json`")
    }

    /// Whether `status --check` finds the policy file in force, and nothing amiss.
    pub fn is_as_written(&self) -> bool {
        let check = self.command("status --check").output();
        check.expect("running limiter").status.success()
    }

    /// Sends frames from the client, losing none on the way, and counts those that XDP let in.
    pub fn deliver(&self, frames: &[Vec<u8>]) -> usize {
        let tap = Tap::open(&self.host, INTERFACE);
        deliver(&packet_socket(&self.client, INTERFACE), &tap, frames)
    }

    /// The attached XDP program, to be run on frames that never touch a wire.
    pub fn ingress(&self) -> Program {
        self.host
            .run(|| Program::pinned_xdp("/sys/fs/bpf/limiter/ingress"))
    }

    pub fn egress(&self) -> Program {
        self.host
            .run(|| Program::pinned_tc("/sys/fs/bpf/limiter/egress"))
    }
}
