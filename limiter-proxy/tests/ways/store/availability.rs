//! Connecting to a store, losing it, and getting it back.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use limiter_http::Limiter;
use limiter_tests::{Outcome, Redis, eventually, installed};

use super::{PATIENT, THREE_AN_HOUR, admitted, each_kind, report, status, store, until_in_use};
use crate::rig::{Rig, Way, block_on};

const AMPLE: &str = "http = [{ name = 'r', rate = '1/h', burst = 9000 }]\n";

#[test]
fn without_the_store_on_failure_applies_until_it_is_back() {
    let Some(mut redis) = Redis::start("") else {
        return;
    };
    let rule = "http = [{ name = 'r', paths = ['/a'], rate = '1/h', burst = 6 }]\n";
    for (keys, admitted, refusal) in [
        ("", 6, 429),
        ("on_failure = 'divide', boxes = 3", 2, 429),
        ("on_failure = 'refuse'", 0, 503),
    ] {
        redis.stop();
        let rig = Rig::new(
            Way::Proxy,
            &(store(&redis.url(), &format!("{PATIENT}, {keys}")) + rule),
        );
        let statuses = [(); 8].map(|()| rig.ask("GET /a", &[]).status());
        assert_eq!(
            statuses.iter().filter(|it| **it == 200).count(),
            admitted,
            "{keys}"
        );
        assert_eq!(
            (statuses[7], rig.ask("GET /b", &[]).status()),
            (refusal, 200)
        );
        redis.restart();
        until_in_use(&rig);
        assert_eq!(rig.admits(8, "GET /a", &[]), 6);
    }
}

#[test]
fn a_store_that_hangs_delays_one_request_and_is_used_again_later() {
    each_kind(|servers| {
        let rule = "http = [{ name = 'r', rate = '1/s', burst = 100000 }]\n";
        let rig = Rig::new(
            Way::Proxy,
            &(store(&servers[0].url(), "deadline = '500ms'") + rule),
        );
        until_in_use(&rig);
        servers.iter().for_each(|server| server.signal("STOP"));
        // Were each to wait out the deadline, these would take over four minutes.
        let start = Instant::now();
        let mut connection = rig.connect();
        assert!((0..500).all(|_| connection.ask("GET /", &[]).status() == 200));
        assert!(start.elapsed() < Duration::from_secs(120));
        assert_eq!(report(&rig.limiter).failed, 500);
        servers.iter().for_each(|server| server.signal("CONT"));
        eventually("it decides again", || {
            connection.ask("GET /", &[]);
            report(&rig.limiter).decided > 0
        });
    });
}

#[test]
fn a_busy_runtime_connects_by_itself_and_does_not_rely_on_that_after_a_pause() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let limiter = Limiter::from_toml(&(store(&redis.url(), PATIENT) + AMPLE)).unwrap();
    let callers = || {
        let clients = redis.ask("CLIENT LIST");
        let callers = clients.lines().filter(|line| line.contains("cmd=evalsha"));
        Vec::from_iter(callers.map(|line| line.split([' ', '=']).nth(1).unwrap().to_owned()))
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let ask = |times| (0..times).for_each(|_| assert_eq!(runtime.block_on(status(&limiter)), 200));
    ask(99);
    let before = callers();
    eventually("it has a connection of its own", || {
        ask(200);
        callers().len() > before.len()
    });
    // As a server's `timeout` would.
    let own = callers().into_iter().find(|id| !before.contains(id));
    redis.ask(&format!("CLIENT KILL ID {}", own.unwrap()));
    std::thread::sleep(Duration::from_millis(1100));
    ask(5);
    assert_eq!(report(&limiter).failed, 0);
}

#[test]
fn a_stall_of_the_callers_runtime_is_not_the_stores_failure() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let policy = store(&redis.url(), "deadline = '4s', on_failure = 'refuse'") + AMPLE;
    let limiter = Limiter::from_toml(&policy).unwrap();
    block_on(async {
        for _ in 0..150 {
            assert_eq!(status(&limiter).await, 200);
        }
        // The answer comes only once the runtime has run again, as if the call were still unsent.
        redis.signal("STOP");
        let stall = async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            std::thread::sleep(Duration::from_millis(4100));
            tokio::time::sleep(Duration::from_millis(50)).await;
            redis.signal("CONT");
        };
        assert_eq!(tokio::join!(status(&limiter), stall).0, 200);
    });
}

#[test]
fn a_restarted_store_is_given_its_scripts_again() {
    each_kind(|servers| {
        let rig = Rig::new(
            Way::Proxy,
            &(store(&servers[0].url(), PATIENT) + THREE_AN_HOUR),
        );
        assert_eq!(rig.admits(1, "GET /", &[]), 1);
        servers
            .iter()
            .for_each(|server| drop(server.ask("SCRIPT FLUSH")));
        assert_eq!(
            (rig.admits(5, "GET /", &[]), report(&rig.limiter).failed),
            (2, 0)
        );

        servers.iter_mut().for_each(Redis::restart);
        let before = report(&rig.limiter).decided;
        eventually("it decides again", || {
            rig.advance_ms(3_600_000);
            rig.ask("GET /", &[]);
            report(&rig.limiter).decided > before
        });
    });
}

#[test]
fn a_cluster_that_is_down_at_the_start_is_used_once_it_is_up() {
    let Some(mut nodes) = Redis::cluster() else {
        return;
    };
    nodes.iter_mut().for_each(Redis::stop);
    let policy = store(&nodes[0].url(), PATIENT) + THREE_AN_HOUR;
    let rig = Rig::new(Way::Proxy, &policy);
    assert_eq!(rig.admits(5, "GET /", &[]), 3, "by this box's own bucket");
    nodes.iter_mut().for_each(Redis::restart);
    until_in_use(&rig);
    assert_eq!(rig.admits(5, "GET /", &[]), 3, "by the store's");
}

#[test]
fn sentinel_leads_to_the_master_and_then_to_its_successor() {
    let secured = "requirepass sesame\nmasterauth sesame\nrepl-diskless-sync-delay 0";
    let Some(mut master) = Redis::start(secured) else {
        return;
    };
    let replica = Redis::start(&format!("{secured}\nreplicaof 127.0.0.1 {}", master.port)).unwrap();
    eventually("the replica follows", || {
        replica
            .ask("-a sesame INFO replication")
            .contains("master_link_status:up")
    });
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main sesame\n\
         sentinel down-after-milliseconds main 4000\nsentinel failover-timeout main 5000",
        master.port
    );
    let sentinel = Redis::start(&watch).unwrap();
    let url = sentinel.url().replace("//", "//:sesame@");
    let rig = Rig::new(
        Way::Proxy,
        &(store(&url, &format!("{PATIENT}, sentinel = 'main'")) + THREE_AN_HOUR),
    );
    assert_eq!(rig.admits(2, "GET /", &[]), 2);
    eventually("the replica has the bucket, and is known", || {
        replica.ask("-a sesame KEYS *").contains(":r:")
            && sentinel.ask("SENTINEL REPLICAS main").contains("slave")
    });
    master.stop();
    eventually("the failure is seen", || {
        report(&rig.limiter).fault.is_some()
    });
    until_in_use(&rig);
    // The second charge may not have reached the replica.
    assert!((1..=2).contains(&rig.admits(5, "GET /", &[])));
    assert_eq!(report(&rig.limiter).failed, 0);
}

#[test]
fn a_master_that_sentinel_replaces_is_left_while_it_still_answers() {
    let (Some(old), Some(new)) = (Redis::start(""), Redis::start("")) else {
        return;
    };
    let sentinel =
        Redis::start(&format!("sentinel monitor main 127.0.0.1 {} 1", old.port)).unwrap();
    let store = store(&sentinel.url(), &format!("{PATIENT}, sentinel = 'main'"));
    let rig = Rig::new(Way::Proxy, &(store + THREE_AN_HOUR));
    until_in_use(&rig);
    sentinel.ask("SENTINEL REMOVE main");
    sentinel.ask(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", new.port));
    eventually("the new master is probed", || {
        new.ask("KEYS *").contains("probe")
    });
    until_in_use(&rig);
    assert_eq!(rig.admits(1, "GET /", &[]), 1);
    let has_counter = [&old, &new].map(|it| it.ask("KEYS *").contains(":r:"));
    assert_eq!(has_counter, [false, true]);
}

#[test]
fn tls_and_a_password_come_from_files_and_a_fault_shows_no_password() {
    let folder = tempfile::tempdir().unwrap();
    if !installed("openssl") {
        return;
    }
    let script = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        $new -subj /CN=authority -keyout ca.key -out ca.pem
        $new -subj /CN=store -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    Command::new("sh")
        .args(["-ec", script])
        .current_dir(&folder)
        .succeeds();
    let path = folder.path().display();
    let settings = format!(
        "port 0\ntls-port PORT\ntls-cert-file {path}/cert.pem\ntls-key-file {path}/key.pem\n\
         tls-auth-clients no\nrequirepass se/same"
    );
    let Some(redis) = Redis::start(&settings) else {
        return;
    };
    for (password, trust, fault) in [
        ("se%2Fsame", "ca_file = 'ca.pem'", None),
        ("wrong-sesame", "ca_file = 'ca.pem'", Some("WRONGPASS")),
        ("se%2Fsame", "", Some("certificate")),
    ] {
        let url = format!("\u{feff}rediss://:{password}@127.0.0.1:{}\r\n", redis.port);
        fs::write(folder.path().join("url"), url).unwrap();
        let policy = format!("{THREE_AN_HOUR}[store]\nurl_file = 'url'\n{PATIENT}\n{trust}");
        fs::write(folder.path().join("limiter.toml"), policy).unwrap();
        let limiter = Limiter::load(folder.path().join("limiter.toml")).unwrap();
        assert_eq!(admitted(&[&limiter], 5), 3);
        match (report(&limiter).fault, fault) {
            (None, None) => assert_eq!(report(&limiter).failed, 0),
            (Some(said), Some(cause)) => {
                assert!(said.contains(cause) && !said.contains("same"), "{said}")
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn hosts_that_failed_over_return_to_the_first_url() {
    let (Some(mut first), Some(second)) = (Redis::start(""), Redis::start("")) else {
        return;
    };
    let policy = format!(
        "store = {{ url = ['{}', '{}'], {PATIENT} }}\nhttp = [{{ name = 'r', per = 'query:k', rate = '1/h', burst = 1 }}]",
        first.url(),
        second.url()
    );
    first.stop();
    let failed_over = Rig::new(Way::Layer, &policy);
    until_in_use(&failed_over);
    first.restart();
    let started_later = Rig::new(Way::Layer, &policy);
    let mut key = 0;
    eventually("they share a limit", || {
        key += 1;
        let admits = |rig: &Rig| rig.admits(1, &format!("GET /?k={key}"), &[]);
        admits(&failed_over) + admits(&started_later) == 1
    });
    assert_eq!(report(&failed_over.limiter).failed, 0);
}
