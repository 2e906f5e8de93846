//! Requests on kept connections, from h2load. The handshakes are over before the timing starts.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use limiter_tests::{Outcome, cpu_nanos};

use super::compare;
use crate::http::Load;
use crate::http::servers::{BROWSER, Rig, Server};
use crate::report::{self, Target};

pub const WINDOW: Duration = Duration::from_millis(500);

/// What h2load is to send.
#[derive(Clone, Copy)]
pub struct Requests<'a> {
    pub path: &'a str,
    pub connections: u16,
    /// How many HTTP/2 streams each connection keeps open; `None` for HTTP/1.1.
    pub streams: Option<u16>,
    pub are_refused: bool,
}

impl Requests<'_> {
    /// Microseconds a request in the `servers`, of which the first gets the requests.
    pub fn cost(self, rig: &Rig, servers: &[&Server]) -> f64 {
        let (scheme, warm_up) = match rig.has_tls {
            true => ("https", 100 + self.connections / 2 * 3),
            false => ("http", 100 + self.connections / 4),
        };
        let mut h2load = rig.on(rig.client_cpu, "h2load");
        h2load
            .arg(format!(
                "{scheme}://127.0.0.1:{}/{}",
                servers[0].port, self.path
            ))
            .args(["--tls13-ciphers=TLS_AES_128_GCM_SHA256", "--groups=X25519"])
            .arg(format!("--clients={}", self.connections))
            .arg(self.streams.map_or("--h1".into(), |it| format!("-m{it}")))
            .arg(format!("--warm-up-time={warm_up}ms"))
            .arg(format!("--duration={}ms", WINDOW.as_millis()))
            .args(BROWSER.iter().flat_map(|header| ["-H", header]));
        let mut h2load = h2load.stdout(Stdio::piped()).background();
        let output = BufReader::new(h2load.0.stdout.take().expect("a pipe"));
        let mut lines = output.lines().map_while(Result::ok);
        let mut line_with = |words| lines.find(|line| line.contains(words)).expect(words);
        let spent = || -> u64 { servers.iter().map(|it| cpu_nanos(it.process.0.id())).sum() };
        line_with("Main benchmark duration is started");
        let before = spent();
        line_with("Main benchmark duration is over");
        let spent = spent() - before;
        // Of 2xx, 3xx, 4xx and 5xx.
        let statuses = line_with("status codes:");
        let counts = statuses.split(' ').filter_map(|it| it.parse::<u64>().ok());
        let counts = Vec::from_iter(counts);
        let (all, meant) = (
            counts.iter().sum(),
            counts[2 * usize::from(self.are_refused)],
        );
        assert!(meant > 0 && meant + 1 >= all, "{statuses}");
        spent as f64 / 1000.0 / all as f64
    }

    fn costs(self, rig: &Rig, load: Load, servers: &[Server; 2]) -> [f64; 2] {
        report::medians(load.rounds, servers.each_ref(), |it| self.cost(rig, &[it]))
    }
}

pub fn refusal(rig: &Rig, load: Load) {
    let servers = [rig.nginx_proxy("1r/m", ""), rig.limiter("1/min", 1)];
    for (words, streams, target) in [
        ("HTTP/1.1", None, Target::AtLeast(1.2)),
        ("HTTP/2", Some(1), Target::AtLeast(1.2)),
        ("HTTP/2, 16 streams at a time", Some(16), Target::None),
    ] {
        let requests = Requests {
            path: "",
            connections: load.connections,
            streams,
            are_refused: true,
        };
        let title = format!("Server CPU a 429 on a kept TLS connection: {words}");
        compare(&title, requests.costs(rig, load, &servers), target);
    }
}

pub fn proxy(rig: &Rig, load: Load, connections: &[u16]) {
    let (_upstream, servers) = (rig.upstream(), rig.admitting_proxies());
    let tls = if rig.has_tls { "with" } else { "without" };
    for &connections in connections {
        for (words, bytes) in [("100 B", 100), ("4 kB", 4000), ("64 kB", 64_000)] {
            let requests = Requests {
                path: &rig.file_of(bytes),
                connections,
                streams: None,
                are_refused: false,
            };
            compare(
                &format!(
                    "Server CPU a proxied request {tls} TLS: {words}, {connections} at a time"
                ),
                requests.costs(rig, load, &servers),
                Target::AtLeast(1.0),
            );
        }
    }
}
