//! Server CPU a request. Each server has one thread and a core to itself; wrk and the upstream
//! share another.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use limiter_tests::{Background, Lab, Outcome, cpu_nanos, cpus, eventually, limiter_binary};

use super::Load;
use crate::report::{self, Target};

const UPSTREAM: u16 = 3000;
const DECIDE: u16 = 8004;
pub const BROWSER: [&str; 6] = [
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Language: en-GB,en;q=0.5",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Cookie: session=0123456789abcdef0123456789abcdef; theme=dark",
    "Referer: http://shop.example/",
];

pub struct Rig {
    pub lab: Lab,
    pub server_cpu: usize,
    pub client_cpu: usize,
    pub has_tls: bool,
    connections: u16,
}

pub struct Server {
    pub process: Background,
    pub port: u16,
}

impl Rig {
    pub fn new(load: Load) -> Result<Self> {
        let cpus = cpus();
        ensure!(cpus.len() > 1, "this benchmark needs two CPUs");
        Ok(Self {
            lab: Lab::over_veth().context("this benchmark needs root")?,
            server_cpu: cpus[0],
            client_cpu: cpus[cpus.len() - 1],
            has_tls: false,
            connections: load.connections,
        })
    }

    /// Gives the proxies a certificate, with a key of the kind that `openssl req -newkey` is told.
    pub fn with_tls(mut self, key: &str) -> Self {
        self.lab.host.sh(&format!(
            "cd {:?}
            openssl req -x509 -nodes -newkey {key} -subj /CN=shop.example -keyout key.pem -out cert.pem",
            self.lab.path("")
        ));
        self.has_tls = true;
        self
    }

    pub fn on(&self, cpu: usize, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.lab.host.command("taskset");
        command.args(["-c", &cpu.to_string()]).arg(program);
        command
    }

    /// Starts a server whose last argument is to be the file that holds `configuration`.
    fn start(&self, command: &mut Command, port: u16, configuration: &str) -> Server {
        let file = format!("{port}.conf");
        self.lab.write(&file, configuration);
        let process = command
            .arg(self.lab.path(&file))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .background();
        let connect = || TcpStream::connect(("127.0.0.1", port)).is_ok();
        eventually("the server listens", || self.lab.host.run(connect));
        Server { process, port }
    }

    pub fn nginx_with(&self, cpu: usize, port: u16, http: &str) -> Server {
        let pid = self.lab.path(&format!("{port}.pid"));
        let configuration = format!(
            "daemon off; master_process off; pid {pid:?}; error_log /dev/null crit;
            events {{ worker_connections 4096; }}
            http {{ access_log off; keepalive_requests 1000000000; {http} }}"
        );
        self.start(self.on(cpu, "nginx").arg("-c"), port, &configuration)
    }

    /// With TLS it sends one session ticket, as limiter does.
    fn nginx(&self, http: &str, location: &str) -> Server {
        let tls = match self.has_tls {
            true => {
                " ssl http2; ssl_certificate cert.pem; ssl_certificate_key key.pem;
                ssl_protocols TLSv1.3; ssl_conf_command NumTickets 1"
            }
            false => "",
        };
        let server = format!("listen 8001 backlog=4096 deferred{tls}; location / {{ {location} }}");
        self.nginx_with(
            self.server_cpu,
            8001,
            &format!("{http} server {{ {server} }}"),
        )
    }

    /// Serves the files of [`Rig::file_of`].
    pub fn upstream(&self) -> Server {
        let http = format!(
            "sendfile on; tcp_nopush on; open_file_cache max=16;
            server {{ listen {UPSTREAM} backlog=4096 deferred; root {:?}; }}",
            self.lab.path("")
        );
        self.nginx_with(self.client_cpu, UPSTREAM, &http)
    }

    /// Makes a file of that size, and gives its name.
    pub fn file_of(&self, bytes: usize) -> String {
        let name = bytes.to_string();
        if !self.lab.path(&name).exists() {
            self.lab.write(&name, vec![b'x'; bytes]);
        }
        name
    }

    /// nginx and limiter, with a limit that nothing reaches.
    pub fn admitting_proxies(&self) -> [Server; 2] {
        [
            self.nginx_proxy("1000000r/s", "burst=1000000 nodelay"),
            self.limiter("1000000/s", 1_000_000),
        ]
    }

    /// nginx as a limiting proxy, tuned: deferred accepts, kept upstream connections, and large buffers in memory.
    pub fn nginx_proxy(&self, rate: &str, burst: &str) -> Server {
        let http = format!(
            "limit_req_zone $binary_remote_addr zone=site:16m rate={rate}; limit_req_status 429;
            upstream app {{ server 127.0.0.1:{UPSTREAM}; keepalive 1000; keepalive_requests 1000000000; }}"
        );
        let location = format!(
            "limit_req zone=site {burst}; proxy_pass http://app; proxy_http_version 1.1;
            proxy_set_header Connection ''; proxy_set_header Host $host;
            proxy_set_header X-Forwarded-For $remote_addr; proxy_set_header X-Forwarded-Host $host;
            proxy_set_header X-Forwarded-Proto $scheme; proxy_buffering off;
            proxy_buffer_size 256k; proxy_buffers 4 256k; proxy_busy_buffers_size 256k;"
        );
        self.nginx(&http, &location)
    }

    pub fn haproxy(&self) -> Server {
        let configuration = "global\n nbthread 1\n maxconn 4096\nfrontend site\n mode http\n \
            bind :8002 defer-accept\n timeout client 30s\n \
            stick-table type ip size 250k expire 1m store http_req_rate(1m)\n \
            http-request track-sc0 src\n \
            http-request deny deny_status 429 if { sc_http_req_rate(0) gt 0 }\n";
        self.start(
            self.on(self.server_cpu, "haproxy").arg("-f"),
            8002,
            configuration,
        )
    }

    pub fn limiter(&self, rate: &str, burst: u64) -> Server {
        self.limiter_with(&format!(
            "{{ name = 'site', rate = '{rate}', burst = {burst} }}"
        ))
    }

    pub fn limiter_with(&self, rules: &str) -> Server {
        let decide = format!("decide.listen = '127.0.0.1:{DECIDE}'");
        self.limiter_on("127.0.0.1", &format!("http = [{rules}]\n{decide}"))
    }

    /// Adds a proxy on `address` to `policy`.
    pub fn limiter_on(&self, address: &str, policy: &str) -> Server {
        let tls = match self.has_tls {
            true => "tls = [{ cert_file = 'cert.pem', key_file = 'key.pem' }]",
            false => "",
        };
        let policy = format!(
            "{policy}\n[proxy]\nlisten = '{address}:8003'\nupstream = '127.0.0.1:{UPSTREAM}'\n{tls}"
        );
        self.run_limiter(8003, &policy)
    }

    pub fn run_limiter(&self, port: u16, policy: &str) -> Server {
        let mut command = self.on(self.server_cpu, limiter_binary());
        command
            .arg("--state-dir")
            .arg(self.lab.path("state"))
            .args(["run", "--config"]);
        self.start(&mut command, port, policy)
    }

    /// Microseconds of the server's CPU a request, over a second of wrk.
    pub fn measure(&self, server: &Server, path: &str, headers: &[&str], refused: bool) -> f64 {
        let mut wrk = self.on(self.client_cpu, "wrk");
        wrk.args(headers.iter().flat_map(|header| ["-H", header]));
        let before = cpu_nanos(server.process.0.id());
        let all = requests(
            &mut wrk,
            self.connections,
            &format!("http://127.0.0.1:{}/{path}", server.port),
            refused,
        );
        let spent = cpu_nanos(server.process.0.id()) - before;
        spent as f64 / 1000.0 / all as f64
    }
}

/// Runs wrk for a second, and gives how many answers it got: all refusals, or none.
pub fn requests(wrk: &mut Command, connections: u16, url: &str, refused: bool) -> u64 {
    let output = wrk
        .args(["-t1", &format!("-c{connections}"), "-d1s", url])
        .succeeds();
    let number = |text: &str| {
        text.split_whitespace()
            .find_map(|word| word.parse::<u64>().ok())
    };
    let count = |label| {
        output
            .lines()
            .find(|line| line.contains(label))
            .and_then(number)
    };
    let (all, failed) = (
        count("requests in").expect(&output),
        count("Non-2xx").unwrap_or(0),
    );
    let as_meant = if refused {
        failed + 1 >= all
    } else {
        failed == 0
    };
    assert!(as_meant, "{url} answered otherwise:\n{output}");
    all
}

pub fn refusal(load: Load) -> Result<()> {
    let rig = Rig::new(load)?;
    let servers = [
        rig.nginx_proxy("1r/m", ""),
        rig.haproxy(),
        rig.limiter("1/min", 1),
    ];
    for (words, headers) in [
        ("a bare request on a kept connection", &[][..]),
        ("a browser's request on a kept connection", &BROWSER),
        ("a bare request on a new connection", &["Connection: close"]),
    ] {
        let measure = |server: &&Server| rig.measure(server, "", headers, true);
        let [nginx, haproxy, ours] = report::medians(load.rounds, servers.each_ref(), measure);
        report::heading(&format!("Server CPU a 429: {words}"));
        report::figure("nginx limit_req", nginx, "µs");
        report::figure("HAProxy stick table", haproxy, "µs");
        report::figure("limiter", ours, "µs");
        report::ratio(
            "limiter over the cheaper of the two",
            ours / nginx.min(haproxy),
            Target::AtMost(1.0),
        );
    }
    Ok(())
}

pub fn proxy(load: Load) -> Result<()> {
    let rig = Rig::new(load)?;
    let (_upstream, servers) = (rig.upstream(), rig.admitting_proxies());
    for (words, bytes, headers) in [
        ("a bare request, for 100 B", 100, &[][..]),
        ("a browser's request, for 4 kB", 4000, &BROWSER),
        ("a browser's request, for 64 kB", 64_000, &BROWSER),
        ("a browser's request, for 1 MB", 1_000_000, &BROWSER),
    ] {
        let file = rig.file_of(bytes);
        let measure = |server: &&Server| rig.measure(server, &file, headers, false);
        let [nginx, ours] = report::medians(load.rounds, servers.each_ref(), measure);
        report::heading(&format!("Server CPU a proxied request: {words}"));
        report::figure("nginx with limit_req", nginx, "µs");
        report::figure("limiter", ours, "µs");
        report::ratio("limiter over nginx", ours / nginx, Target::AtMost(1.0));
    }
    Ok(())
}

/// The peer is nginx doing the same job: `limit_req` on the forwarded address, and an empty answer.
pub fn decide(load: Load) -> Result<()> {
    let described = [
        "X-Forwarded-For: 192.0.2.7",
        "X-Forwarded-Method: GET",
        "X-Forwarded-Uri: /cart",
    ];
    let headers = [&BROWSER[..], &described].concat();
    for (outcome, theirs, extra, ours, burst) in [
        ("refused", "1r/m", "", "1/min", 1),
        (
            "admitted",
            "1000000r/s",
            "burst=1000000 nodelay",
            "1000000/s",
            1_000_000,
        ),
    ] {
        let rig = Rig::new(load)?;
        let http = format!(
            "limit_req_zone $http_x_forwarded_for zone=site:16m rate={theirs}; limit_req_status 429;"
        );
        // `return` would answer before `limit_req` runs.
        let location = format!("limit_req zone=site {extra}; empty_gif;");
        let servers = [
            rig.nginx(&http, &location),
            Server {
                port: DECIDE,
                ..rig.limiter(ours, burst)
            },
        ];
        let measure = |server: &&Server| rig.measure(server, "check", &headers, burst == 1);
        let [nginx, ours] = report::medians(load.rounds, servers.each_ref(), measure);
        report::heading(&format!(
            "Server CPU a decision for another server: {outcome}"
        ));
        report::figure("nginx with limit_req", nginx, "µs");
        report::figure("limiter", ours, "µs");
        report::ratio("limiter over nginx", ours / nginx, Target::None);
    }
    Ok(())
}
