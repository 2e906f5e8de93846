//! Automatic mitigation, live: `[auto]`, `limiter run` and `limiter attacks`.

use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use limiter_tests::SpoofedFlood::{self, NtpReflection, RandomBytesAtTheGame, Syn};
use limiter_tests::http::{App, Connection, Daemon};
use limiter_tests::{Lab, Outcome, Packet, Tcp, Visitors, eventually, installed};
use serde_json::Value;

use crate::support::assert_mentions;

/// Thirty times the visitors' rate.
const RATE: u32 = 6000;
const AUTO: &str = "[auto]\nfloor = '1500/s'\n";

fn start(lab: &Lab) -> Daemon {
    Daemon::start(&mut lab.command("run"))
}

fn wait_for_baseline(lab: &Lab) {
    eventually("a baseline is saved", || {
        lab.path("state/baseline").exists()
    });
}

fn wait_for_rule(lab: &Lab) -> String {
    let mut name = None;
    eventually("an automatic rule counts the flood", || {
        sleep(Duration::from_millis(200));
        let mut rules = lab.status().rules.into_iter();
        name = rules.find(|it| it.counts.seen() > 0).map(|it| it.name);
        name.is_some()
    });
    name.unwrap()
}

/// How many of 500 more of the flood's frames get in.
fn passed(lab: &Lab, flood: SpoofedFlood) -> usize {
    let program = lab.ingress();
    (0..500).filter(|_| program.passes(&flood.frame())).count()
}

fn refuses_only(kind: SpoofedFlood) {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    lab.write("limiter.toml", AUTO);
    assert_mentions(
        &lab.limiter("attach eth0 --auto"),
        &["1,500", "systemctl start"],
    );
    let visitors = Visitors::start(&lab);
    let daemon = start(&lab);
    wait_for_baseline(&lab);
    sleep(Duration::from_secs(3));

    let flood = kind.start(&lab, RATE);
    assert!(wait_for_rule(&lab).starts_with("auto-"));
    let refused = || lab.json("status")["packets"]["refused"].as_u64().unwrap();
    // Read in this order, a delay between the two can only favour the limiter.
    let before = (refused(), flood.frames_so_far());
    eventually("the flood has gone on", || {
        flood.frames_so_far() > before.1 + 3 * u64::from(RATE)
    });
    assert_mentions(&lab.limiter("status"), &["192.0.2.1 is under way", "auto-"]);
    let (sent, refused, visits) = (flood.stop().frames, refused(), visitors.stop());
    let log = daemon.log();
    println!("{kind:?}: {refused} of {sent} refused, {visits:?}\n{log}");
    assert!(
        100 * (refused - before.0) >= 97 * (sent - before.1),
        "{log}"
    );
    assert!(
        visits.served > 100 && visits.failed <= visits.served / 500,
        "{visits:?}"
    );
}

#[test]
fn host_only_a_syn_flood_is_refused_and_new_customers_are_not() {
    refuses_only(Syn);
}

#[test]
fn host_only_a_reflection_is_refused_and_new_customers_are_not() {
    refuses_only(NtpReflection);
}

#[test]
fn host_only_random_bytes_at_a_game_are_refused_and_new_players_are_not() {
    refuses_only(RandomBytesAtTheGame);
}

#[test]
fn host_only_observe_modes_refuse_nothing_and_the_rules_end_with_the_daemon() {
    let Some(lab) = Lab::new() else { return };
    lab.write("limiter.toml", AUTO);
    lab.limiter("attach eth0 --auto --observe");
    assert_mentions(&lab.command("status --check").fails_with(1), &["[auto]"]);
    // It starts in mid-flood, with no baseline.
    let flood = NtpReflection.start(&lab, RATE);
    let daemon = start(&lab);
    let name = wait_for_rule(&lab);
    assert_eq!(passed(&lab, NtpReflection), 500);
    assert!(lab.status().rule(&name).would_refuse > 0);

    let is_refused = || passed(&lab, NtpReflection) < 50;
    lab.limiter("attach eth0 --auto");
    eventually("the flood is refused", is_refused);
    lab.limiter("mode observe");
    assert_eq!(passed(&lab, NtpReflection), 500);
    lab.limiter("mode policy");
    eventually("the flood is refused again", is_refused);
    lab.limiter("detach");
    lab.limiter("apply");
    // On a busy machine, loading the programs can outlast a flood.
    flood.stop();
    let _flood = NtpReflection.start(&lab, RATE);
    eventually("the rules are back in new maps", is_refused);

    drop(daemon);
    sleep(Duration::from_millis(5100));
    assert_eq!(passed(&lab, NtpReflection), 500);
    let attacks = lab.json("attacks")["attacks"].take();
    assert!(attacks.as_array().unwrap().last().unwrap()["end"].is_string());
}

#[test]
fn host_only_an_attack_is_announced_and_kept() {
    let Some(lab) = Lab::new() else { return };
    let hook = App::serve(lab.host.listen(([127, 0, 0, 1], 8080)));
    lab.write("hook", "http://127.0.0.1:8080/secret\n");
    lab.write_policy(&format!(
        "metrics.listen = '127.0.0.1:9429'\n{AUTO}webhook_file = 'hook'"
    ));
    assert_mentions(&lab.limiter("attacks"), &["No attack"]);
    // The oldest records make room, and one that is damaged hides no other.
    fs::create_dir_all(lab.path("state/attacks")).unwrap();
    (1..=100).for_each(|id| lab.write(&format!("state/attacks/{id}.json"), "{"));
    let daemon = start(&lab);
    let metrics = || {
        let mut connection = lab.host.run(|| Connection::to(([127, 0, 0, 1], 9429)));
        connection.ask("GET /metrics", &[]).body
    };

    // A receiver that does not answer delays no rule.
    let held = hook.hold();
    let flood = NtpReflection.start(&lab, RATE);
    let name = wait_for_rule(&lab);
    drop(held);
    assert_mentions(&metrics(), &["limiter_attack_active 1", &name]);
    assert_mentions(&lab.limiter("top"), &["Attack 101", &name]);
    assert_mentions(&lab.limiter("explain 203.0.113.200"), &[&name, "automatic"]);
    sleep(Duration::from_secs(2));
    flood.stop();
    let alerts = || {
        hook.seen()
            .into_iter()
            .map(|it| serde_json::from_str::<Value>(&it.body).unwrap())
    };
    eventually("the end is posted", || {
        alerts().any(|it| it["event"] == "attack-ended")
    });
    let (request, first) = (hook.seen().remove(0), alerts().next().unwrap());
    assert_eq!(request.first_line, "POST /secret HTTP/1.1");
    assert_eq!(request.header("content-type"), "application/json");
    assert_eq!(first["event"], "attack-started");
    for field in ["text", "content"] {
        assert_mentions(first[field].as_str().unwrap(), &["Attack 101", "under way"]);
    }
    assert_mentions(&daemon.log(), &["under way", &name, "ended after"]);
    assert!(!daemon.log().contains("secret"));
    eventually("the metrics show the end", || {
        metrics().contains("limiter_attack_active 0")
    });
    eventually("the oldest record is gone", || {
        !lab.path("state/attacks/1.json").exists()
    });

    let attack = lab.json("attacks")["attacks"][0].take();
    assert!(attack["id"] == 101 && attack["end"].is_string(), "{attack}");
    let [page, capture] = ["attack.html", "attack.pcap"].map(|it| lab.path(it));
    let files = format!("--html {} --pcap {}", page.display(), capture.display());
    let report = lab.limiter(&format!("attacks 101 {files}"));
    assert_mentions(&report, &["192.0.2.1", "tcpdump", "[[packet]]"]);
    assert_mentions(&fs::read_to_string(page).unwrap(), &["<svg", &name]);
    assert_mentions(
        &lab.command("attacks 999").fails_with(1),
        &["no attack 999"],
    );
    let over_policy = format!("attacks 101 --pcap {}", lab.path("limiter.toml").display());
    assert_mentions(&lab.command(&over_policy).fails_with(1), &["overwrite"]);
    if installed("tcpdump") {
        let count = |filter: &str| {
            let mut tcpdump = Command::new("tcpdump");
            let input = fs::File::open(&capture).unwrap();
            tcpdump
                .args(["-nqr", "-", filter])
                .stdin(input)
                .succeeds()
                .lines()
                .count()
        };
        let filter = attack["signatures"][0]["tcpdump"].as_str().unwrap();
        assert_eq!([count("udp src port 123"), count(filter)], [1000; 2]);
    }
}

#[test]
fn host_only_an_alert_goes_over_https_from_an_unprivileged_process_until_it_is_taken() {
    let Some(lab) = Lab::new().filter(|_| installed("python3") && installed("openssl")) else {
        return;
    };
    // The mount is this namespace's own.
    lab.host.sh(&format!(
        "cd {:?} && openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=hook -keyout hook.key -out hook.pem \
           -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE
         mount -t tmpfs -o mode=755 none /etc/ssl/certs && cp hook.pem /etc/ssl/certs/ca-certificates.crt",
        lab.path("")
    ));
    let mut receiver = lab.host.command("python3");
    receiver.args(["-c", include_str!("webhook.py")]);
    let _receiver = receiver.arg(lab.path("")).background();
    lab.write_policy(&format!("{AUTO}webhook = 'https://127.0.0.1/hook'"));
    let (_daemon, _flood) = (start(&lab), NtpReflection.start(&lab, RATE));
    let posts = || fs::read_to_string(lab.path("posts")).unwrap_or_default();
    eventually("the alert is taken", || posts().contains("204"));
    assert!(
        posts().starts_with("503 ") && !posts().contains(" 0\n"),
        "{}",
        posts()
    );
}

#[test]
fn host_only_the_baseline_outlasts_a_restart_and_a_damaged_one_is_replaced() {
    let Some(lab) = Lab::new() else { return };
    lab.write_policy(AUTO);
    let (visitors, daemon) = (Visitors::start(&lab), start(&lab));
    wait_for_baseline(&lab);
    drop((daemon, visitors));
    // With the visitors gone, only the file can give a rate.
    let daemon = start(&lab);
    eventually("the baseline is read", || {
        lab.json("status")["auto"]["normal_packets_per_second"].as_u64() > Some(0)
    });
    drop(daemon);
    lab.write("state/baseline", [7; 100]);
    let daemon = start(&lab);
    eventually("it says so", || {
        daemon.log().contains("learning normal traffic anew")
    });
}

#[test]
fn host_only_advice_from_observing_leaves_out_a_whole_attack() {
    let Some(lab) = Lab::new() else { return };
    lab.write_policy(AUTO);
    let _daemon = start(&lab);
    wait_for_baseline(&lab);
    let customer = Packet::tcp([198, 51, 100, 1].into(), 443, Tcp::syn());
    let program = lab.ingress();
    assert!((0..3).all(|_| program.passes(&customer.frame())));
    let streams = || {
        let streams = lab.json("advise")["streams"].take();
        let counts = |it: &Value| format!("{} {}", it["events"], it["stream"]);
        Vec::from_iter(streams.as_array().unwrap().iter().map(counts))
    };
    assert_eq!(streams(), [r#"3 "connections""#]);

    let flood = NtpReflection.start(&lab, RATE);
    wait_for_rule(&lab);
    sleep(Duration::from_secs(3));
    flood.stop();
    assert_eq!(streams(), [r#"3 "connections""#]);
}

#[test]
fn host_only_a_standby_does_not_block_a_port_on_which_it_listens() {
    let Some(lab) = Lab::new() else { return };
    lab.write_policy(AUTO);
    let _daemon = start(&lab);
    wait_for_baseline(&lab);
    let listen = |address: &str| lab.host.run(|| UdpSocket::bind((address, 27015)).unwrap());
    let server = listen("::");
    let _flood = RandomBytesAtTheGame.start(&lab, RATE);
    eventually("it says why there is no rule", || {
        lab.json("status")["auto"]["attack"]["no_rule"] == "no-baseline"
    });
    assert_eq!(passed(&lab, RandomBytesAtTheGame), 500);
    drop(server);
    let local = listen("127.0.0.1");
    wait_for_rule(&lab);
    drop(local);
    let _server = listen("::");
    eventually("the rule is withdrawn", || {
        passed(&lab, RandomBytesAtTheGame) == 500
    });
}

#[test]
fn host_only_a_port_that_answers_with_no_listener_is_not_blocked() {
    let Some(lab) = Lab::new() else { return };
    lab.write_policy(AUTO);
    let _daemon = start(&lab);
    wait_for_baseline(&lab);
    let game = SocketAddr::from(([192, 0, 2, 1], 27015));
    // As a forwarded port does, it has answered and has no socket.
    let (server, client) = (
        lab.host.udp(game),
        lab.client.run(|| UdpSocket::bind("0.0.0.0:0").unwrap()),
    );
    client.send_to(b"join", game).unwrap();
    let (_, player) = server.recv_from(&mut [0]).unwrap();
    server.send_to(b"welcome", player).unwrap();
    drop(server);
    let _flood = RandomBytesAtTheGame.start(&lab, RATE);
    eventually("it says why there is no rule", || {
        lab.json("status")["auto"]["attack"]["no_rule"] == "no-baseline"
    });
    assert_eq!(passed(&lab, RandomBytesAtTheGame), 500);
}
