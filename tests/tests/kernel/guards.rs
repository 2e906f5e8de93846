//! A list cannot lock its operator out, or lapse, without a word.

use limiter_tests::address::Family::V4;
use limiter_tests::{Lab, Outcome, Packet};

use crate::lists::DENY_A_FILE;
use crate::support::{PORT, assert_mentions};

const SSH_PEER: &str = "198.51.100.22";

fn over_ssh(lab: &Lab, arguments: &str) -> std::process::Command {
    let mut command = lab.command(arguments);
    command.env("SSH_CONNECTION", format!("{SSH_PEER} 50000 192.0.2.1 22"));
    command
}

fn is_denied(lab: &Lab, caller: u8) -> bool {
    lab.deliver(&[Packet::udp(V4.caller(caller), PORT).frame()]) == 0
}

#[test]
fn denying_the_ssh_peer_takes_force() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("");
    let error = over_ssh(&lab, "deny add 198.51.100.0/24").fails_with(1);
    assert_mentions(&error, &[SSH_PEER, "--force"]);
    assert!(!is_denied(&lab, 22));
    assert!(!lab.limiter("deny list").contains("198.51.100.0"));

    over_ssh(&lab, "deny add 198.51.100.0/24 --force").succeeds();
    assert!(is_denied(&lab, 22));
}

#[test]
fn so_does_a_blocklist_that_holds_it_unless_it_is_allowed() {
    let Some(lab) = Lab::new() else { return };
    lab.write("bad.txt", "198.51.100.0/24\n");
    lab.write_policy(DENY_A_FILE);
    assert_mentions(
        &over_ssh(&lab, "apply").fails_with(1),
        &[SSH_PEER, "--force"],
    );
    assert!(!is_denied(&lab, 22));

    lab.write_policy(&format!("allow = ['{SSH_PEER}']\n{DENY_A_FILE}"));
    over_ssh(&lab, "apply").succeeds();
    assert_eq!([is_denied(&lab, 22), is_denied(&lab, 23)], [false, true]);
}

#[test]
fn and_so_does_removing_the_entry_that_allows_it() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("deny = ['198.51.100.0/24']");
    lab.limiter(&format!("allow add {SSH_PEER}"));
    let error = over_ssh(&lab, &format!("allow remove {SSH_PEER}")).fails_with(1);
    assert_mentions(&error, &[SSH_PEER, "--force"]);
    assert!(!is_denied(&lab, 22));
}

#[test]
fn a_blocklist_with_private_ranges_or_the_gateway_is_pointed_out() {
    let Some(lab) = Lab::new() else { return };
    // The client forwards nothing, so this leads nowhere.
    lab.host.sh("ip route add default via 192.0.2.2");
    lab.write("bad.txt", "10.0.0.0/8\n192.0.2.0/24\n");
    assert_mentions(
        &lab.apply(DENY_A_FILE),
        &["private", "gateway", "192.0.2.2"],
    );
}

#[test]
fn a_broken_list_is_named_and_the_last_good_one_stays() {
    let Some(lab) = Lab::new() else { return };
    lab.write("bad.txt", "198.51.100.1\n");
    lab.apply(DENY_A_FILE);
    for (contents, place) in [
        ("# The feed is down.\n", "bad.txt"),
        ("", "bad.txt"),
        ("198.51.100.2\n198.51.", "bad.txt:2"),
        (r#"{"prefixes": ["198.51.100.2/32", "198.51"#, "bad.txt"),
        ("198.51.100.2\n198.51.100.300\n198.51.100.3\n", "bad.txt:2"),
    ] {
        lab.write("bad.txt", contents);
        assert_mentions(&lab.command("apply").fails_with(1), &[place]);
        assert_eq!(
            [is_denied(&lab, 1), is_denied(&lab, 2)],
            [true, false],
            "{contents:?}"
        );
    }
}

#[test]
fn host_only_and_so_does_each_roundabout_way_to_it() {
    let Some(lab) = Lab::new() else { return };
    let takes_force = |command: &str| {
        assert_mentions(&over_ssh(&lab, command).fails_with(1), &["--force"]);
        assert!(!is_denied(&lab, 22), "after {command}");
    };
    lab.host
        .sh("ip link add other type veth peer name its-peer");
    lab.limiter("attach other");
    lab.limiter("deny add 198.51.100.0/24");
    takes_force("attach eth0");

    lab.limiter(&format!("allow add {SSH_PEER} --for 1h"));
    lab.limiter("attach eth0");
    takes_force(&format!("allow remove {SSH_PEER}"));

    // The denial would outlast the trial that allows the peer.
    lab.limiter("deny remove 198.51.100.0/24");
    lab.limiter(&format!("allow add {SSH_PEER} --confirm-within 1h"));
    takes_force("deny add 198.51.100.0/24");
}

#[test]
fn host_only_a_denial_says_what_allows_the_address_all_the_same() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("allow = ['198.51.100.1', '@office']\nlists.office.addresses = ['198.51.100.8/29']");
    lab.limiter("allow add 198.51.100.2");
    for (caller, allowed) in [(1, "198.51.100.1"), (2, "198.51.100.2"), (9, "@office")] {
        let said = lab.limiter(&format!("deny add {}", V4.caller(caller)));
        assert_mentions(&said, &[&format!("so {allowed} can still get in")]);
    }
    assert!(!lab.limiter("deny add 198.51.100.3").contains("Allow wins"));
}

#[test]
fn host_only_taking_an_entry_back_by_its_note_leaves_the_others() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("");
    for earlier in ["", "--for 1h", "--note mine", "--for 1h --note mine"] {
        lab.limiter(&format!("deny add 198.51.100.1 {earlier}"));
        for _ in 0..2 {
            lab.limiter("deny add 198.51.100.1 --note jail");
        }
        assert_eq!(lab.limiter("deny list").lines().count(), 2);
        lab.limiter("deny remove --note jail");
        assert!(is_denied(&lab, 1), "{earlier}");
        lab.limiter("deny remove 198.51.100.1");
        assert!(!is_denied(&lab, 1), "{earlier}");
    }
}

#[test]
fn host_only_a_live_allowance_ends_the_warning_about_ssh() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("");
    assert_mentions(
        &lab.limiter("limit set flood --per total --rate 9/s --burst 9"),
        &["SSH"],
    );
    lab.limiter(&format!("allow add {SSH_PEER}"));
    assert!(!lab.limiter("apply").contains("SSH"));
}
