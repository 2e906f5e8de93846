//! A real `redis-server`, on loopback.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use crate::{Background, Outcome, eventually, installed};

/// It ends on drop, and saves nothing.
pub struct Redis {
    pub port: u16,
    settings: String,
    folder: TempDir,
    process: Option<Background>,
}

/// Below the ports that the kernel hands out, so that nothing takes a stopped server's.
fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next =
        || 10_000 + ((std::process::id() % 40 * 500 + TRIED.fetch_add(1, Relaxed)) % 20_000) as u16;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(next)
        .take(20_000)
        .find(is_free)
        .expect("a free port")
}

impl Redis {
    /// `settings` are lines of redis.conf, in which `PORT` is its port and `SPARE` another.
    pub fn start(settings: &str) -> Option<Self> {
        if !installed("redis-server") {
            return None;
        }
        // Another process may take the port first.
        let attempt = |_| {
            let port = free_port();
            let settings = format!("port PORT\nbind 127.0.0.1\nsave ''\n{settings}\n");
            let mut server = Self {
                port,
                settings: settings
                    .replace("PORT", &port.to_string())
                    .replace("SPARE", &free_port().to_string()),
                folder: TempDir::new().expect("a folder"),
                process: None,
            };
            server.try_start().then_some(server)
        };
        Some((0..5).find_map(attempt).expect("redis-server starts"))
    }

    /// Three masters that share the slots.
    pub fn cluster() -> Option<[Self; 3]> {
        let node = || Self::start("cluster-enabled yes\ncluster-port SPARE");
        let nodes = [node()?, node()?, node()?];
        let bus = nodes[0]
            .ask("CONFIG GET cluster-port")
            .replace("cluster-port", "");
        for (node, slots) in nodes.iter().zip(["0 5000", "5001 10000", "10001 16383"]) {
            node.ask(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
            node.ask(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", nodes[0].port));
        }
        let is_ready = |node: &Self| node.ask("CLUSTER INFO").contains("cluster_state:ok");
        eventually("the cluster forms", || nodes.iter().all(is_ready));
        Some(nodes)
    }

    fn try_start(&mut self) -> bool {
        let (config, log) = (
            self.folder.path().join("redis.conf"),
            self.folder.path().join("log"),
        );
        fs::write(&config, &self.settings).expect("writing redis.conf");
        let mut command = Command::new("redis-server");
        command.arg(config).current_dir(self.folder.path());
        if self.settings.contains("sentinel monitor") {
            command.arg("--sentinel");
        }
        let output = fs::File::create(&log).expect("a log");
        let mut process = command.stdout(output).stderr(Stdio::null()).background();
        let mut is_up = false;
        eventually("redis-server starts or ends", || {
            let log = fs::read_to_string(&log).expect("the log");
            is_up = log.contains("Ready to accept") || log.contains("+monitor");
            is_up || process.0.try_wait().expect("its status").is_some()
        });
        self.process = Some(process);
        is_up
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Starts it again, empty, on the same port.
    pub fn restart(&mut self) {
        self.stop();
        eventually("redis-server starts again", || self.try_start());
    }

    /// Sends it a signal such as `STOP`.
    pub fn signal(&self, name: &str) {
        self.process.as_ref().expect("it runs").signal(name);
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// What `redis-cli` prints for a command.
    pub fn ask(&self, command: &str) -> String {
        let mut client = Command::new("redis-cli");
        client.args(["-p", &self.port.to_string()]);
        client.args(command.split_whitespace()).succeeds()
    }
}
