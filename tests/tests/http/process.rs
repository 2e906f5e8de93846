//! `limiter run` as the HTTP tier: its privileges, its changes and its end.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::process::Command;

use limiter_tests::address::Family::V4;
use limiter_tests::http::{App, Connection, Daemon, head};
use limiter_tests::{Lab, Outcome, eventually, installed, limiter_binary};

struct Site {
    lab: Lab,
    app: App,
}

impl Site {
    fn new(rules: &str) -> Option<Self> {
        let lab = Lab::over_veth()?;
        let app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
        let site = Self { lab, app };
        site.write(8080, rules);
        Some(site)
    }

    fn write(&self, port: u16, rules: &str) {
        let proxy = format!(
            "proxy = {{ listen = '127.0.0.1:{port}', upstream = 'http://127.0.0.1:3000' }}"
        );
        self.lab.write("limiter.toml", format!("{proxy}\n{rules}"));
    }

    fn run(&self) -> Daemon {
        Daemon::start(&mut self.lab.command("run"))
    }

    fn connect(&self, port: u16) -> Option<Connection> {
        let stream = self
            .lab
            .host
            .run(|| TcpStream::connect(("127.0.0.1", port)));
        stream.ok().map(Connection::over)
    }

    fn status(&self, port: u16) -> u16 {
        self.connect(port)
            .expect("it listens")
            .ask("GET /", &[])
            .status()
    }
}

const ONE_A_DAY: &str = "http = [{ name = 'site', rate = '1/day', burst = 1 }]";

fn assert_powerless(daemon: &Daemon, user: u32) {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.http_process().unwrap()));
    for thread in threads.unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let none = ["Inh", "Prm", "Eff", "Amb"].map(|set| format!("Cap{set}:\t0000000000000000"));
        let rest = [
            format!("Uid:\t{user}\t{user}\t{user}\t{user}"),
            "NoNewPrivs:\t1".to_owned(),
        ];
        assert!(
            none.iter().chain(&rest).all(|line| status.contains(line)),
            "{status}"
        );
    }
}

#[test]
fn under_root_it_serves_port_80_and_private_lists_with_no_privilege() {
    let Some(site) = Site::new("") else { return };
    site.lab.write("denied.txt", "127.0.0.1");
    fs::set_permissions(
        site.lab.path("denied.txt"),
        PermissionsExt::from_mode(0o600),
    )
    .unwrap();
    site.write(
        80,
        "deny = ['@denied']\nlists.denied.files = ['denied.txt']",
    );
    let daemon = site.run();
    assert_eq!(site.status(80), 403);
    assert_powerless(&daemon, 65_534);
}

#[test]
fn it_needs_no_root_and_sheds_capabilities_that_it_is_given() {
    let Some(site) = installed("setpriv").then(|| Site::new(ONE_A_DAY)).flatten() else {
        return;
    };
    let folder = site.lab.path("");
    fs::copy(limiter_binary(), folder.join("limiter")).unwrap();
    chown(&folder, Some(4242), None).unwrap();
    for (capabilities, first) in [("-all", 200), ("+net_admin", 429)] {
        let mut run = site.lab.host.command("setpriv");
        run.args(["--reuid=4242", "--regid=4242", "--clear-groups"]);
        run.args(["--inh-caps", capabilities, "--ambient-caps", capabilities]);
        run.arg(folder.join("limiter")).arg("run");
        run.env("LIMITER_CONFIG", folder.join("limiter.toml"))
            .env("LIMITER_STATE_DIR", folder.join("state"));
        let daemon = Daemon::start(&mut run);
        assert_eq!([site.status(8080), site.status(8080)], [first, 429]);
        assert_powerless(&daemon, 4242);
        drop(daemon);
        eventually("the port is free", || site.connect(8080).is_none());
    }
}

#[test]
fn commands_reach_it_before_they_return() {
    let Some(site) = Site::new(ONE_A_DAY) else {
        return;
    };
    let _daemon = site.run();
    let mut kept = site.connect(8080).unwrap();
    assert_eq!(kept.ask("GET /", &[]).status(), 200);
    for (command, status) in [
        ("limit set other --tier http --rate 9/s --burst 9", 429),
        ("deny add 127.0.0.1", 403),
        ("mode observe", 200),
        ("mode policy", 403),
        ("deny remove 127.0.0.1", 429),
    ] {
        site.lab.limiter(command);
        assert_eq!(kept.ask("GET /", &[]).status(), status, "after {command}");
    }
    let counts = site.lab.status().rule("site");
    assert_eq!(
        (counts.admitted, counts.refused, counts.would_refuse),
        (1, 2, 1)
    );
    site.lab.limiter("deny add 127.0.0.1 --for 1s");
    eventually("the entry expires", || site.status(8080) == 429);

    site.write(8081, ONE_A_DAY);
    site.lab.limiter("apply");
    assert_eq!(site.status(8081), 429);
    eventually("the old port closes", || site.connect(8080).is_none());
}

#[test]
fn a_killed_http_process_is_replaced_and_no_connection_is_refused() {
    let Some(site) = Site::new("") else { return };
    let daemon = site.run();
    site.lab
        .host
        .sh(&format!("kill -KILL {}", daemon.http_process().unwrap()));
    eventually("the daemon notices", || daemon.log().contains("has ended"));
    assert_eq!(site.status(8080), 200);
}

#[test]
fn it_answers_commands_again_after_a_shortage_of_descriptors() {
    let Some(site) = installed("prlimit").then(|| Site::new("")).flatten() else {
        return;
    };
    let daemon = site.run();
    let allow_files = |count: u32| {
        let limit = format!("--pid={} --nofile={count}:", daemon.process.0.id());
        Command::new("prlimit").args(limit.split(' ')).succeeds();
    };
    allow_files(3);
    let _caller = UnixStream::connect(site.lab.path("state/control.sock")).unwrap();
    // Nothing shows that the accept has failed. If it has not yet, the test is only weaker.
    std::thread::sleep(std::time::Duration::from_millis(300));
    allow_files(1000);
    assert_eq!(site.lab.json("status")["daemon"], true);
}

#[test]
fn sigterm_lets_a_request_in_flight_finish() {
    let Some(site) = Site::new("") else { return };
    let mut daemon = site.run();
    let held = site.app.hold();
    let mut client = site.connect(8080).unwrap();
    client.send(&head("GET /", &[]));
    eventually("the request arrives", || site.app.seen().len() == 1);
    daemon.process.signal("TERM");
    eventually("the port closes", || site.connect(8080).is_none());
    drop(held);
    assert_eq!(client.response().body, "hello\n");
    assert!(daemon.process.0.wait().unwrap().success());
}

#[test]
fn sigterm_to_both_processes_lets_a_request_in_flight_finish() {
    let host = crate::shared::Host::start("");
    let (daemon, held) = (host.daemon(), host.app.hold());
    let mut client = host.connect();
    let address = client.0.get_ref().peer_addr().unwrap();
    client.send(&head("GET /", &[]));
    eventually("the request arrives", || host.app.seen().len() == 1);
    // The daemon hears of its own signal only when the HTTP process is draining already.
    let child = daemon.http_process().unwrap();
    let mut idle = host.connect();
    assert_eq!(idle.ask("CONNECT a:1", &[]).status(), 501);
    daemon.process.signal("STOP");
    Command::new("sh")
        .args(["-c", &format!("kill {child}")])
        .succeeds();
    daemon.process.signal("TERM");
    idle.until_closed();
    daemon.process.signal("CONT");
    eventually("the port closes", || TcpStream::connect(address).is_err());
    drop(held);
    assert_eq!(client.response().body, "hello\n");
}

#[test]
fn under_the_units_flags_a_restart_does_not_wait_for_a_request_in_flight() {
    const UNIT: &str = include_str!("../../../packaging/limiter.service");
    let Some(site) = Site::new("") else { return };
    let mut lines = UNIT.lines();
    let run = lines.find_map(|it| it.strip_prefix("ExecStart=/usr/bin/limiter "));
    let mut daemon = Daemon::start(&mut site.lab.command(run.unwrap()));
    let held = site.app.hold();
    let mut client = site.connect(8080).unwrap();
    client.send(&head("GET /", &[]));
    eventually("the request arrives", || site.app.seen().len() == 1);
    daemon.process.signal("TERM");
    assert!(daemon.process.0.wait().unwrap().success());
    drop(held);
    assert_eq!(client.response().body, "hello\n");
    eventually("the port closes", || site.connect(8080).is_none());
}

#[test]
fn under_the_units_flags_a_restart_or_a_crash_refuses_no_connection() {
    let Some(site) = Site::new("") else { return };
    let start = || Daemon::start(&mut site.lab.command("run --drain-apart"));
    let mut daemon = start();
    for signal in ["TERM", "KILL", "TERM"] {
        daemon.process.signal(signal);
        daemon.process.0.wait().unwrap();
        let mut client = site.connect(8080).expect("the port stays open");
        client.send(&head("POST /", &[]));
        daemon = start();
        assert_eq!(client.response().status(), 200, "after SIG{signal}");
    }
    // A restart is also how a listener moves to an address that overlaps its old one.
    daemon.process.signal("TERM");
    daemon.process.0.wait().unwrap();
    let wildcard = "proxy = { listen = '0.0.0.0:8080', upstream = '127.0.0.1:3000' }";
    site.lab.write("limiter.toml", wildcard);
    let _daemon = start();
    assert_eq!(site.status(8080), 200);
    site.lab.write("limiter.toml", "interfaces = []");
    site.lab.limiter("apply");
    eventually("the port closes", || site.connect(8080).is_none());
}

#[test]
fn one_callers_idle_connections_go_first_when_descriptors_run_short() {
    let rules = format!("deny = ['{}']", V4.caller(66));
    let Some(site) = installed("prlimit").then(|| Site::new("")).flatten() else {
        return;
    };
    let proxy = "proxy = { listen = '0.0.0.0:8080', upstream = '127.0.0.1:3000', client_timeout = '1h', idle_timeout = '1h' }";
    site.lab.write("limiter.toml", format!("{proxy}\n{rules}"));
    let threads = std::thread::available_parallelism().unwrap().get();
    let files = 128 + 64 * threads;
    let mut run = site.lab.host.command("prlimit");
    run.arg(format!("--nofile={files}"))
        .arg(limiter_binary())
        .arg("run");
    run.env("LIMITER_CONFIG", site.lab.path("limiter.toml"))
        .env("LIMITER_STATE_DIR", site.lab.path("state"));
    let _daemon = Daemon::start(&mut run);
    let connect = |caller| {
        let stream = site
            .lab
            .client
            .connect(V4.caller(caller), V4.host_port(8080));
        Connection::over(stream.unwrap())
    };
    let mut customer = connect(1);
    for (caller, request) in [
        (66, head("GET /", &[])),
        (67, "GET / HTTP/1.1\r\n".to_owned()),
        (68, head("POST /", &["Content-Length: 9"])),
    ] {
        assert_eq!(customer.ask("GET /", &[]).status(), 200);
        let mut held = Vec::from_iter((0..files).map(|_| connect(caller)));
        held.iter_mut()
            .for_each(|it| _ = it.0.get_mut().write_all(request.as_bytes()));
        assert_eq!(connect(2).ask("GET /", &[]).status(), 200, "{request}");
        assert_eq!(customer.ask("GET /", &[]).status(), 200, "{request}");
    }
    let http = &site.lab.json("status")["http"];
    assert!(
        http["evicted_connections"].as_u64().unwrap() > files as u64,
        "{http}"
    );
}

#[test]
fn status_shows_a_miswired_gateway() {
    let Some(site) = Site::new("decide.listen = '127.0.0.1:8429'") else {
        return;
    };
    let _daemon = site.run();
    site.lab.limiter("status --check");
    assert_eq!(
        site.connect(8429).unwrap().ask("GET /check", &[]).status(),
        500
    );
    assert!(
        site.lab
            .limiter("status")
            .contains("without X-Forwarded-Uri")
    );
    assert!(
        !site
            .lab
            .command("status --check")
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
fn a_port_in_use_is_named() {
    let Some(site) = Site::new("") else { return };
    let _holder = site.lab.host.listen(([127, 0, 0, 1], 8080));
    let error = site.lab.command("run").fails_with(1);
    assert!(
        error.contains("cannot listen on 127.0.0.1:8080") && error.contains("try:"),
        "{error}"
    );
}

#[test]
fn curl_retries_once_and_gets_in() {
    let rule = "http = [{ name = 'site', rate = '1/3s', burst = 1 }]";
    let Some(site) = installed("curl").then(|| Site::new(rule)).flatten() else {
        return;
    };
    let _daemon = site.run();
    // Its own first pause is a second, so only following Retry-After gets it in with one retry.
    eventually("curl is refused at first", || {
        site.status(8080);
        let options = "--noproxy * --no-progress-meter --fail --retry 1 http://127.0.0.1:8080/";
        let said = site
            .lab
            .host
            .command("curl")
            .args(options.split(' '))
            .says();
        assert!(said.contains("hello"), "{said}");
        said.contains("Will retry in")
    });
}

#[test]
fn usage_outlasts_a_restart_with_a_new_limit_and_a_crash() {
    let rule = |burst| format!("http = [{{ name = 'site', rate = '1/day', burst = {burst} }}]");
    let Some(site) = Site::new(&rule(2)) else {
        return;
    };
    let mut daemon = site.run();
    assert_eq!([(); 3].map(|()| site.status(8080)), [200, 200, 429]);
    daemon.process.signal("TERM");
    assert!(daemon.process.0.wait().unwrap().success());

    site.write(8080, &rule(3));
    let daemon = site.run();
    let saved =
        || ["usage.0", "usage.1"].map(|it| fs::read(site.lab.path("state").join(it)).unwrap());
    let crash_once_saved = |before| {
        eventually("it is saved", || saved() != before);
        let crashed = daemon.http_process().unwrap().to_string();
        Command::new("kill").args(["-KILL", &crashed]).succeeds();
        eventually("there is a new process", || {
            daemon
                .http_process()
                .is_some_and(|it| it.to_string() != crashed)
        });
    };
    let before = saved();
    assert_eq!([(); 2].map(|()| site.status(8080)), [200, 429]);
    crash_once_saved(before);
    assert_eq!(site.status(8080), 429);

    // No request follows it.
    let before = saved();
    site.lab.limiter("reset 127.0.0.1");
    crash_once_saved(before);
    assert_eq!(site.status(8080), 200);
}
