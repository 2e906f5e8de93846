//! Protection outlasts applies, upgrades and reboots.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use limiter_tests::address::Family::V4;
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, Namespace, Outcome, Packet, limiter_binary, released_binary};

use crate::support::{
    PORT, assert_mentions, drain, inbound, open, outbound, passed, quota, transfer,
};

/// limiter with other bytes for its programs: they differ in the padding of their ELF header.
fn another_build(lab: &Lab) -> PathBuf {
    let object = include_bytes!("../../../limiter-user/bpf/limiter.o");
    let mut binary = fs::read(limiter_binary()).unwrap();
    // The object is aligned, and its first twenty bytes end with the machine, which is BPF.
    let mut starts = (0..binary.len()).step_by(4);
    let start = starts.find(|&it| binary[it..].starts_with(&object[..20]));
    binary[start.expect("the object is in the binary") + 15] ^= 1;
    lab.write("patched", binary);
    // A file that this process wrote may still be open in a child that another test is starting.
    let folder = lab.path("").display().to_string();
    lab.host.sh(&format!(
        "cd {folder}; cp patched another-build; chmod +x another-build"
    ));
    lab.path("another-build")
}

fn program_id(lab: &Lab) -> u64 {
    let link: serde_json::Value =
        serde_json::from_str(&lab.host.sh("ip -json link show eth0")).unwrap();
    link[0]["xdp"]["prog"]["id"].as_u64().unwrap()
}

fn apply_and_upgrade_under_traffic(applies: u64) {
    let Some(lab) = Lab::new() else { return };
    // Each apply moves the lists' tree and the kept rule to other slots.
    let policy = |round: u64| {
        let lists = format!(
            "allow = ['198.51.100.1']\ndeny = ['198.51.100.0/30', '100.64.{}.0/24']\n",
            round % 200
        );
        let mut rules = [
            quota("kept", 5, "callers = 100"),
            quota("changing", 10 + round, "callers = 100"),
        ];
        rules.rotate_left(round as usize % 2);
        lab.write_policy(&(lists + &rules.concat()));
    };
    policy(0);
    lab.limiter("apply");
    lab.limiter("deny add 198.51.100.8");
    let (first_program, upgrade) = (program_id(&lab), another_build(&lab));

    // Allowed, denied by the policy, denied by a live entry, and limited.
    let callers = [1, 2, 8, 9];
    let sockets = callers.map(|n| lab.host.udp(V4.host_port(PORT + u16::from(n))));
    let frames = callers.map(|n| Packet::udp(V4.caller(n), PORT + u16::from(n)).frame());
    let batch: Vec<_> = frames.iter().cycle().take(400).cloned().collect();
    let (mut sent, mut received) = (0, [0; 4]);
    thread::scope(|scope| {
        let changes = scope.spawn(|| {
            for round in 1..=applies {
                policy(round);
                let build = if round > applies / 2 {
                    &upgrade
                } else {
                    limiter_binary()
                };
                lab.command_of(build, "apply").succeeds();
            }
        });
        while !changes.is_finished() {
            lab.deliver(&batch);
            sent += 100;
            received
                .iter_mut()
                .zip(&sockets)
                .for_each(|(sum, it)| *sum += drain(it));
        }
    });
    assert_ne!(program_id(&lab), first_program);
    assert_eq!(received, [sent, 0, 0, 5]);
    assert_eq!(lab.status().rule("kept").admitted, 5);
    lab.command_of(&upgrade, "status --check").succeeds();
    assert_mentions(
        &lab.command("status --check").fails_with(1),
        &["another build"],
    );
}

#[test]
fn applies_and_an_upgrade_misjudge_no_packet() {
    apply_and_upgrade_under_traffic(6);
}

#[test]
fn host_only_nor_do_a_thousand() {
    apply_and_upgrade_under_traffic(1000);
}

#[test]
fn host_only_an_old_daemon_does_not_undo_an_upgrade() {
    let Some(lab) = Lab::new() else { return };
    lab.host.veth("eth1", &lab.client, "eth1");
    lab.write("limiter.toml", "interfaces = ['eth0', 'eth1']");
    let _daemon = Daemon::start(&mut lab.command("run"));
    lab.command_of(&another_build(&lab), "apply").succeeds();
    let upgraded = program_id(&lab);
    lab.host.sh("ip link del eth1");
    lab.host.veth("eth1", &lab.client, "eth1");
    limiter_tests::eventually("eth1 is attached again", || {
        lab.status().interfaces.len() == 2
    });
    assert_eq!(program_id(&lab), upgraded);
}

#[test]
fn host_only_pins_of_another_layout_are_replaced_and_never_read() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(&quota("site", 5, ""));
    drop(inbound(&lab, V4.caller(3), 80));
    lab.host
        .sh("cd /sys/fs/bpf/limiter; mv maps-v3 maps-v0; mv build-* build-0");
    assert_mentions(
        &lab.command("deny add 198.51.100.1").fails_with(1),
        &["another version", "limiter apply"],
    );
    assert_eq!(passed(&lab, 1, PORT), 5);

    lab.limiter("apply");
    lab.limiter("status --check");
    assert_eq!(
        lab.host.sh("cd /sys/fs/bpf/limiter; echo maps-*"),
        "maps-v3\n"
    );
    assert_eq!(passed(&lab, 2, PORT), 5);
    let flows_were_kept = &lab.json("explain 198.51.100.3")["verified"];
    assert_eq!(flows_were_kept, true);
}

/// The guest is routed with no conntrack, so only the old program's records know its flows.
#[test]
fn host_only_an_upgrade_from_the_last_release_breaks_no_connection() {
    let Some(released) = released_binary() else {
        return;
    };
    let Some(lab) = Lab::new() else { return };
    let (guest, address) = (Namespace::create(), IpAddr::from([198, 18, 0, 2]));
    lab.host.veth("inside", &guest, "eth0");
    lab.host.sysctl("net.ipv4.ip_forward", "1");
    lab.host
        .sh("ip address add 198.18.0.1/24 dev inside; ip link set inside up");
    lab.client.sh("ip route add 198.18.0.0/24 via 192.0.2.1");
    guest.sh("ip address add 198.18.0.2/24 dev eth0; ip link set eth0 up
        ip route add 192.0.2.0/24 via 198.18.0.1
        ip route add 198.51.100.0/24 via 198.18.0.1");
    let strays = quota("strays", 1, "traffic = ['tcp-stray']\nper = 'total'");
    lab.write_policy(&(strays + &quota("udp", 5, "traffic = ['udp']")));
    lab.command_of(&released, "apply").succeeds();
    lab.command_of(&released, "deny add 198.51.100.9")
        .succeeds();
    let server = (address, 80).into();
    let connections = [
        open((&lab.client, V4.caller(1)), (&guest, server), server),
        outbound(&lab, (&guest, address), 80),
        inbound(&lab, V4.caller(2), 80),
    ];
    let (asker, stream) = (guest.udp((address, 0)), lab.client.udp((V4.client(), 7000)));
    asker.send_to(b"go", stream.local_addr().unwrap()).unwrap();
    let (_, subscriber) = stream.recv_from(&mut [0; 2]).unwrap();
    let before = program_id(&lab);

    lab.limiter("apply");
    assert_ne!(program_id(&lab), before);
    lab.limiter("status --check");
    // The remote ends speak first.
    let [[a, b], [d, c], [e, f]] = &connections;
    for (remote, local) in [(a, b), (c, d), (e, f)] {
        transfer(remote, local, 100_000);
    }
    for _ in 0..20 {
        stream.send_to(b"x", subscriber).unwrap();
        asker.recv(&mut [0]).unwrap();
    }
    let status = lab.status();
    assert_eq!(status.rule("strays").seen() + status.rule("udp").seen(), 0);
    assert_eq!([8, 9].map(|caller| passed(&lab, caller, PORT)), [5, 0]);
    let folders = lab.host.sh("cd /sys/fs/bpf/limiter; echo maps-*");
    assert_eq!(folders, "maps-v3\n");
}

/// tests/fixtures/state-v1 is never written again: a new format gets a folder beside it.
#[test]
fn host_only_a_state_folder_of_version_1_opens() {
    let Some(lab) = Lab::new() else { return };
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/state-v1");
    Command::new("cp")
        .args(["-r", fixture])
        .arg(lab.path("state"))
        .succeeds();
    let daemon = Daemon::start(&mut lab.command("run"));
    assert_eq!(
        [1, 2, 3, 4].map(|caller| passed(&lab, caller, PORT)),
        [50, 0, 0, 5]
    );
    assert_mentions(
        &lab.limiter("explain 198.51.100.2"),
        &["is denied", "@blocklist"],
    );
    drop(daemon);

    let state = fs::read_to_string(lab.path("state/state.json")).unwrap();
    let mut state: serde_json::Value = serde_json::from_str(&state).unwrap();
    state["version"] = 3.into();
    state["state"] = "of another shape".into();
    lab.write("state/state.json", state.to_string());
    assert_mentions(
        &lab.command("deny add 198.51.100.5").fails_with(1),
        &["version 3", "newer"],
    );
}

/// The files are on the VM's disk.
fn on_disk(lab: &Lab, arguments: &str) -> Command {
    lab.command(&format!(
        "{arguments} --config /mnt/disk/limiter.toml --state-dir /mnt/disk/state"
    ))
}

#[test]
#[ignore = "needs the VM"]
fn what_was_confirmed_is_kept() {
    let Some(lab) = Lab::new() else { return };
    for command in [
        "attach eth0 --rate 1/h --burst 5",
        "allow add 198.51.100.1",
        "deny add 198.51.100.2 --for 1day",
        "deny add 198.51.100.3 --confirm-within 1day",
    ] {
        on_disk(&lab, command).succeeds();
    }
    let policy = fs::read_to_string("/mnt/disk/limiter.toml").unwrap();
    fs::write(
        "/mnt/disk/limiter.toml",
        policy.replace("burst = 5", "burst = 9"),
    )
    .unwrap();
    on_disk(&lab, "apply --confirm-within 1day").succeeds();
    assert_eq!(
        [1, 2, 3, 4].map(|caller| passed(&lab, caller, PORT)),
        [50, 0, 0, 9]
    );
}

#[test]
#[ignore = "needs the VM"]
fn what_was_confirmed_is_kept_after_reboot() {
    let Some(lab) = Lab::new() else { return };
    let daemon = Daemon::start(&mut on_disk(&lab, "run"));
    assert_mentions(&daemon.log(), &["last confirmed policy"]);
    assert_eq!(
        [1, 2, 3, 4].map(|caller| passed(&lab, caller, PORT)),
        [50, 0, 5, 5]
    );
}
