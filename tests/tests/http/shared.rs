//! Rooms and the store through `limiter run`, on loopback and without root.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;

use limiter_tests::http::{App, Connection, Daemon, Message, head};
use limiter_tests::{Outcome, Redis, eventually, limiter_binary};
use serde_json::{Value, json};
use tempfile::TempDir;

/// One box: a policy, a state folder, and an application behind its proxy.
pub struct Host {
    pub app: App,
    binary: PathBuf,
    pub folder: TempDir,
    running: Option<(Daemon, SocketAddr)>,
}

impl Host {
    pub fn start(policy: &str) -> Self {
        Self::of_build(limiter_binary().into(), policy)
    }

    pub fn of_build(binary: PathBuf, policy: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = listener.local_addr().unwrap();
        let mut host = Self {
            app: App::serve(listener),
            binary,
            folder: TempDir::new().unwrap(),
            running: None,
        };
        let policy = format!(
            "trusted_proxies = ['127.0.0.1']\nproxy = {{ listen = '127.0.0.1:0', upstream = 'http://{upstream}' }}\n{policy}"
        );
        fs::write(host.folder.path().join("limiter.toml"), policy).unwrap();
        host.restart();
        host
    }

    fn stop(&mut self) {
        if let Some((mut daemon, _)) = self.running.take() {
            daemon.process.signal("TERM");
            daemon.process.0.wait().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.stop();
        let daemon = Daemon::start(&mut self.command("run"));
        let address = || {
            daemon
                .log()
                .split("listens on ")
                .nth(1)?
                .lines()
                .next()?
                .parse()
                .ok()
        };
        eventually("it listens", || address().is_some());
        let address = address().unwrap();
        self.running = Some((daemon, address));
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .args(arguments.split_whitespace())
            .env_remove("SSH_CONNECTION");
        for (name, file) in [
            ("CONFIG", "limiter.toml"),
            ("STATE_DIR", "state"),
            ("PIN_DIR", "pins"),
            ("REFUSAL_LOG", "refusals"),
        ] {
            command.env(format!("LIMITER_{name}"), self.folder.path().join(file));
        }
        command
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.command(arguments).arg("--json").succeeds()).unwrap()
    }

    pub fn daemon(&self) -> &Daemon {
        &self.running.as_ref().unwrap().0
    }

    pub fn refusal_log(&self) -> String {
        fs::read_to_string(self.folder.path().join("refusals")).unwrap()
    }

    pub fn connect(&self) -> Connection {
        Connection::to(self.running.as_ref().unwrap().1)
    }

    pub fn ask(&self, header: &str) -> Message {
        self.connect().ask("GET /", &[header])
    }

    fn denies(&self, client: &str) -> bool {
        self.ask(&format!("X-Forwarded-For: {client}")).status() == 403
    }
}

#[test]
fn a_room_obeys_commands_and_outlasts_a_restart() {
    let mut host = Host::start("room = [{ name = 'sale', admit = '1/day', burst = 1, seats = 5 }]");
    let [pass, ticket] =
        [(); 2].map(|()| format!("Cookie: {}", host.ask("A: b").header("set-cookie")));
    let pass = format!("Cookie: {}", host.ask(&pass).header("set-cookie"));
    host.restart();
    assert_eq!(host.ask(&pass).status(), 200);
    assert!(host.ask("A: b").body.contains("number 2 "));
    assert!(host.ask(&ticket).body.contains("number 1 "));
    assert_eq!(
        host.json("status")["http"]["rooms"],
        json!([{"name": "sale", "phase": "open", "waiting": 2, "admitted": 1, "seats_left": 4}])
    );

    assert_eq!(host.json("room close sale")["phase"], "paused");
    assert!(
        host.command("room open sale")
            .succeeds()
            .contains("is open: 2 waiting")
    );
    host.command("room reset sale").succeeds();
    assert!(host.ask("A: b").body.contains("Taking you in"));
    assert_eq!(host.ask(&pass).status(), 503);
    assert!(
        host.command("room open sail")
            .fails_with(1)
            .contains("no such room")
    );
    host.stop();
    assert!(
        host.command("room open sale")
            .fails_with(1)
            .contains("not running")
    );
}

#[test]
fn boxes_share_counters_and_live_entries() {
    let Some(mut redis) = Redis::start("") else {
        return;
    };
    let policy = format!(
        "store = {{ url = '{}', deadline = '60s' }}
        http = [{{ name = 'r', from = ['203.0.113.1'], rate = '1/day', burst = 2 }}]",
        redis.url()
    );
    let [one, mut two] = [(); 2].map(|()| Host::start(&policy));
    let status = |host: &Host| host.ask("X-Forwarded-For: 203.0.113.1").status();
    assert_eq!(status(&one), 200);
    assert!(
        two.command("explain 203.0.113.1")
            .succeeds()
            .contains("1 of 2")
    );
    assert_eq!([status(&two), status(&one), status(&two)], [200, 429, 429]);

    one.command("deny add 192.0.2.1 192.0.2.2 --for 1h --note scraper")
        .succeeds();
    eventually("the entries travel", || two.denies("192.0.2.2"));
    assert_eq!(two.json("deny list"), one.json("deny list"));

    // What is done while a box is away holds on both sides when it is back.
    two.stop();
    one.command("deny remove 192.0.2.1").succeeds();
    two.command("deny add 192.0.2.3").succeeds();
    two.restart();
    eventually("they merge", || {
        one.denies("192.0.2.3") && !two.denies("192.0.2.1")
    });
    assert!(!one.denies("192.0.2.1"));

    // A store that has lost its data takes no entry with it.
    redis.stop();
    eventually("status says so", || {
        one.json("status")["drift"].to_string().contains("store")
    });
    redis.restart();
    two.command("allow add 192.0.2.3").succeeds();
    eventually("the entry travels", || !one.denies("192.0.2.3"));
    let three = Host::start(&policy);
    eventually("a new box hears of the old", || three.denies("192.0.2.2"));
    assert!(one.denies("192.0.2.2") && two.denies("192.0.2.2"));
}

#[test]
fn three_boxes_hold_one_concurrent_limit_also_after_one_is_killed() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let policy = format!(
        "store = {{ url = '{}', deadline = '60s' }}\nhttp = [{{ name = 'r', concurrent = 5 }}]",
        redis.url()
    );
    let hosts = [(); 3].map(|()| Host::start(&policy));
    let _unanswered = hosts.each_ref().map(|host| host.app.hold());
    let mut clients = Vec::new();
    // Whether a new request reaches the application, where it stays. If not, it is refused.
    let mut is_admitted = |host: &Host| {
        let mut client = Connection::to(host.running.as_ref().unwrap().1);
        let before = host.app.seen().len();
        let socket = client.send(&head("GET /", &[])).0.get_ref();
        socket.set_nonblocking(true).unwrap();
        let is_seen = || host.app.seen().len() > before;
        eventually("it is decided", || {
            is_seen() || socket.peek(&mut [0]).is_ok()
        });
        socket.set_nonblocking(false).unwrap();
        assert!(is_seen() || client.response().status() == 429);
        clients.push(client);
        is_seen()
    };
    let admitted = [0, 1, 2, 0, 1, 2, 0, 1].map(|index| is_admitted(&hosts[index]));
    assert_eq!(
        admitted,
        [true, true, true, true, true, false, false, false]
    );

    // The first has two. The others' requests grow older than a lease lasts, and still count.
    let (daemon, _) = hosts[0].running.as_ref().unwrap();
    let ids = [daemon.process.0.id(), daemon.http_process().unwrap()];
    let mut kill = Command::new("kill");
    kill.arg("-KILL")
        .args(ids.map(|id| id.to_string()))
        .succeeds();
    eventually("its leases expire", || is_admitted(&hosts[2]));
    let admitted = [1, 2, 1, 2].map(|index| is_admitted(&hosts[index]));
    assert_eq!(admitted, [true, false, false, false]);
}

#[test]
fn a_box_that_loses_its_state_takes_no_entry_from_the_others() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let store = format!("store = {{ url = '{}', deadline = '60s' }}", redis.url());
    let [mut unlucky, other] = [(); 2].map(|()| Host::start(&store));
    other.command("deny add 192.0.2.1").succeeds();
    let agreed = unlucky.folder.path().join("state/shared.json");
    eventually("the entry travels", || {
        fs::read_to_string(&agreed).is_ok_and(|it| it.contains("192.0.2.1"))
    });
    unlucky.stop();
    fs::remove_file(agreed.with_file_name("state.json")).unwrap();
    unlucky.restart();
    eventually("it gets the entry back", || unlucky.denies("192.0.2.1"));
    assert!(other.denies("192.0.2.1"));
}

#[test]
fn newer_and_longer_entries_outlast_a_power_cut_that_leaves_the_store_a_snapshot() {
    let Some(mut redis) = Redis::start("") else {
        return;
    };
    let mut host = Host::start(&format!(
        "store = {{ url = '{}', deadline = '60s' }}",
        redis.url()
    ));
    let agreed = host.folder.path().join("state/shared.json");
    let stored = |redis: &Redis| {
        let rows = redis.ask("HVALS {limiter}:entries");
        let mut rows = Vec::from_iter(
            rows.lines()
                .filter(|it| it.starts_with('{'))
                .map(String::from),
        );
        rows.sort();
        rows
    };
    host.command("deny add 192.0.2.1 --for 1h").succeeds();
    eventually("it is stored", || stored(&redis).len() == 1);
    redis.ask("SAVE");
    host.command("deny add 192.0.2.1 192.0.2.2").succeeds();
    eventually("both are agreed", || {
        fs::read_to_string(&agreed).is_ok_and(|it| it.contains("192.0.2.2"))
    });
    let newest = stored(&redis);
    assert_eq!(newest.len(), 2);
    host.stop();
    redis.restart();
    assert_eq!(stored(&redis).len(), 1);
    host.restart();
    eventually("they are written back", || stored(&redis) == newest);
    assert!(host.denies("192.0.2.2"));
}

#[test]
fn a_ban_reaches_the_other_boxes_and_is_lifted_on_all() {
    const OFFENDER: &str = "X-Forwarded-For: 198.51.100.7";
    let Some(redis) = Redis::start("") else {
        return;
    };
    let store = format!("store = {{ url = '{}', deadline = '60s' }}", redis.url());
    let rule = "http = [{ name = 'site', rate = '1/h', burst = 1, escalate = { after = 2, within = '1h', for = '1h' } }]";
    let (offended, other) = (
        Host::start(&format!("{store}\n{rule}")),
        Host::start(&store),
    );
    assert_eq!(other.ask(OFFENDER).status(), 200);
    eventually("the box with no such rule refuses the offender", || {
        offended.ask(OFFENDER);
        other.ask(OFFENDER).status() == 429
    });
    assert_eq!(other.json("deny list")["entries"][0]["ban"]["rule"], "site");
    other.command("deny remove 198.51.100.7").succeeds();
    eventually("the ban is lifted", || {
        offended.json("deny list")["entries"] == json!([])
    });
}

#[test]
fn a_store_that_keeps_failing_and_recovering_is_logged_a_few_times() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    // The health check passes, and every request's call fails.
    redis.ask("SET {limiter}:upgrade wrong-type");
    let host = Host::start(&format!(
        "store.url = '{}'\nhttp = [{{ name = 'r', rate = '9999/s', burst = 9999 }}]",
        redis.url()
    ));
    let (daemon, address) = host.running.as_ref().unwrap();
    eventually("it has failed ten times", || {
        assert_eq!(Connection::to(*address).ask("GET /", &[]).status(), 200);
        let errors = redis.ask("INFO errorstats");
        let count = errors.split("WRONGTYPE:count=").nth(1);
        count.is_some_and(|it| it.lines().next().unwrap().parse::<u32>().unwrap() >= 10)
    });
    let log = daemon.log();
    let lines = log.lines().filter(|line| line.contains("the store is"));
    assert!(
        (2..=12).contains(&lines.count()) && log.contains("WRONGTYPE"),
        "{log}"
    );
}
