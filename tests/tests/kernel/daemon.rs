//! `limiter run`.

use std::net::IpAddr;
use std::os::unix::net::UnixDatagram;

use limiter_tests::address::Family::V4;
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, Outcome, PATIENCE, eventually};

use crate::support::{DECIDE, PORT, assert_mentions, http_status, passed, quota};

const DENY_A_FILE: &str = "deny = ['@list']\n[lists]\nlist = { files = ['list.txt'] }\n";

fn start(lab: &Lab) -> Daemon {
    Daemon::start(&mut lab.command("run"))
}

fn logs(daemon: &Daemon, words: &str) {
    eventually(&format!("the log says {words}"), || {
        daemon.log().contains(words)
    });
}

#[test]
fn host_only_it_applies_tells_systemd_follows_sighup_and_leaves_the_protection_on() {
    let Some(lab) = Lab::new() else { return };
    let systemd = UnixDatagram::bind(lab.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    lab.write_policy(&quota("site", 5, ""));
    let mut daemon = Daemon::start(lab.command("run").env("NOTIFY_SOCKET", lab.path("notify")));
    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
    assert_eq!(passed(&lab, 1, PORT), 5);
    assert_mentions(&lab.command("run").fails_with(1), &["running already"]);

    lab.write_policy("[[broken");
    daemon.process.signal("HUP");
    logs(&daemon, "limiter.toml:2");
    assert_eq!(passed(&lab, 2, PORT), 5);
    lab.write_policy(&quota("site", 9, ""));
    daemon.process.signal("HUP");
    logs(&daemon, "applied");
    assert_eq!(passed(&lab, 3, PORT), 9);

    daemon.process.signal("TERM");
    assert!(daemon.process.0.wait().unwrap().success());
    assert_eq!([passed(&lab, 3, PORT), passed(&lab, 4, PORT)], [0, 9]);
}

#[test]
fn host_only_a_file_that_does_not_apply_gives_way_to_the_last_confirmed_policy() {
    let Some(lab) = Lab::new() else { return };
    lab.write_policy("[[broken");
    assert_mentions(&lab.command("run").fails_with(1), &["limiter.toml:2"]);

    lab.apply(&quota("site", 5, ""));
    let _taken = lab.host.listen(([127, 0, 0, 1], 8429));
    for (caller, file, words) in [
        (1, "[[broken".to_owned(), "limiter.toml:1"),
        (2, "interfaces = ['eht0']".to_owned(), "eht0"),
        (
            3,
            format!("interfaces = ['eth0']\n{DECIDE}"),
            "cannot listen",
        ),
    ] {
        lab.write("limiter.toml", file);
        assert_mentions(&start(&lab).log(), &["last confirmed policy", words]);
        assert_eq!(passed(&lab, caller, PORT), 5);
    }
}

#[test]
fn it_protects_the_interfaces_that_exist_and_the_others_as_they_come() {
    let Some(lab) = Lab::new() else { return };
    lab.write(
        "limiter.toml",
        format!("interfaces = ['eth0', 'late']\n{}", quota("site", 5, "")),
    );
    let daemon = start(&lab);
    assert_mentions(&daemon.log(), &["waiting for an interface named late"]);
    assert_eq!(passed(&lab, 1, PORT), 5);
    for _ in 0..2 {
        assert_mentions(&lab.command("status --check").fails_with(1), &["late"]);
        lab.host.veth("late", &lab.client, "late");
        eventually("it is attached", || lab.status().interfaces.len() == 2);
        lab.limiter("status --check");
        lab.host.sh("ip link del late");
    }
    assert_eq!(passed(&lab, 1, PORT), 0);
}

#[test]
fn host_only_a_list_that_changes_is_reloaded_and_a_broken_one_is_not() {
    let Some(lab) = Lab::new() else { return };
    lab.host.veth("eth1", &lab.client, "eth1");
    lab.write("list.txt", "198.51.100.1\n");
    lab.write(
        "limiter.toml",
        format!("interfaces = ['eth0', 'eth1']\nallow = '::/0'\n{DENY_A_FILE}"),
    );
    let daemon = start(&lab);
    lab.limiter("detach eth1");
    // An edit that nobody has applied is not taken along.
    lab.write_policy("");

    lab.write("list.txt", "198.51.100.2\n");
    logs(&daemon, "reloaded");
    assert_eq!(daemon.log().matches("`allow` holds every").count(), 1);
    assert_eq!([passed(&lab, 1, PORT), passed(&lab, 2, PORT)], [50, 0]);
    assert_eq!(lab.status().interfaces.len(), 1);

    lab.write("list.txt", "198.51.100.3\n198.51.");
    eventually("status tells of it", || {
        lab.limiter("status").contains("list.txt:2")
    });
    assert_eq!([passed(&lab, 2, PORT), passed(&lab, 3, PORT)], [0, 50]);

    lab.write("list.txt", "198.51.100.3\n");
    eventually("it is mended", || !lab.limiter("status").contains("Drift"));
    assert_eq!([passed(&lab, 2, PORT), passed(&lab, 3, PORT)], [50, 0]);
}

#[test]
fn host_only_every_change_has_reached_the_http_tier_when_its_command_ends() {
    let Some(lab) = Lab::new() else { return };
    let rule = "[[http]]\nname = 'site'\nrate = '1/h'\nburst = 1\n";
    assert_mentions(&lab.apply(&format!("{DECIDE}{rule}")), &["not running"]);
    assert_mentions(
        &lab.command("status --check").fails_with(1),
        &["not running"],
    );
    let _daemon = start(&lab);
    let caller: IpAddr = V4.caller(1);
    assert_eq!(
        [http_status(&lab, caller), http_status(&lab, caller)],
        [200, 429]
    );
    for (command, status) in [
        ("mode observe", 200),
        ("mode policy", 429),
        ("allow add 198.51.100.1", 200),
        ("allow remove 198.51.100.1", 429),
        ("limit set site --burst 1000", 200),
        ("deny add 198.51.100.1", 403),
        ("deny remove 198.51.100.1 --confirm-within 1h", 200),
    ] {
        lab.limiter(command);
        assert_eq!(http_status(&lab, caller), status, "after {command}");
    }
    lab.limiter("limit set site --burst 999 --confirm-within 100ms");
    eventually("the trial is undone", || http_status(&lab, caller) == 403);
    lab.limiter("status --check");

    lab.write("state/state.json", "damaged");
    assert_mentions(
        &lab.command("mode observe").fails_with(1),
        &["nothing is refused now"],
    );
    assert_eq!(http_status(&lab, caller), 200);
}

#[test]
fn host_only_a_port_that_is_taken_changes_neither_tier() {
    let Some(lab) = Lab::new() else { return };
    lab.write_policy(&quota("site", 5, ""));
    let _daemon = start(&lab);
    let _taken = lab.host.listen(([127, 0, 0, 1], 8429));
    for section in ["decide", "metrics"] {
        lab.write_policy(&format!(
            "[{section}]\nlisten = '127.0.0.1:8429'\n{}",
            quota("site", 9, "")
        ));
        for command in ["apply --dry-run", "apply"] {
            assert_mentions(&lab.command(command).fails_with(1), &[section, "8429"]);
        }
    }
    assert_eq!(passed(&lab, 1, PORT), 5);
}

#[test]
fn host_only_a_restart_is_advised_only_for_a_listener_in_its_own_way() {
    let Some(lab) = Lab::new() else { return };
    let listen = |section: &str, address: &str| {
        lab.write(
            "limiter.toml",
            format!("{section}.listen = '{address}:8429'"),
        );
    };
    listen("decide", "127.0.0.1");
    let _daemon = start(&lab);
    listen("decide", "0.0.0.0");
    assert_mentions(&lab.command("apply").fails_with(1), &["restart"]);
    listen("decide", "203.0.113.1");
    assert_mentions(&lab.command("apply").fails_with(1), &["ip -brief address"]);

    listen("metrics", "192.0.2.1");
    lab.limiter("apply");
    listen("metrics", "0.0.0.0");
    assert_mentions(
        &lab.command("apply").fails_with(1),
        &["restart", "192.0.2.1:8429"],
    );
}

#[test]
fn host_only_an_http_only_setup_is_not_told_of_interfaces_or_missing_rules() {
    let Some(lab) = Lab::new() else { return };
    lab.write(
        "limiter.toml",
        format!("{DECIDE}[[room]]\nname = 'sale'\npaths = ['/']\nadmit = '1/s'\nburst = 1\npass = '1min'\n"),
    );
    let said = ["apply", "status", "allow add 192.0.2.9"]
        .map(|it| lab.limiter(it))
        .concat();
    assert_mentions(&said, &["sale", "It takes effect once"]);
    assert!(
        !said.contains("Not attached") && !said.contains("no rules"),
        "{said}"
    );
}
