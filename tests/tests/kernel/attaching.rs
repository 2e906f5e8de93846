//! `attach`, `status` and `detach`.

use limiter_tests::address::Family::{V4, V6};
use limiter_tests::{Counts, Lab, Outcome, Packet};

use crate::support::{PORT, assert_mentions, quota, wait_for_undo};

const ATTACH: &str = "attach eth0 --rate 1/h --burst 20";

#[test]
fn the_quick_start_limits_allows_reports_and_detaches() {
    let Some(lab) = Lab::new() else { return };
    let flood = Packet::udp(V4.caller(10), PORT).times(1000);
    assert_mentions(&lab.limiter(ATTACH), &["eth0", "20"]);
    assert_eq!(lab.deliver(&flood), 20);

    let status = lab.status();
    let (interface, rule) = (&status.interfaces[0], &status.rules[0]);
    assert_eq!(
        (&*interface.name, interface.xdp_mode.as_deref()),
        ("eth0", Some("native"))
    );
    assert_eq!(
        [&rule.name, &rule.tier, &rule.mode],
        ["default", "packet", "enforce"]
    );
    assert_eq!(
        rule.counts,
        Counts {
            admitted: 20,
            refused: 980,
            would_refuse: 0
        }
    );
    assert_mentions(&lab.limiter("status"), &["eth0", "default", "980"]);

    lab.limiter("allow add 198.51.100.10");
    assert_eq!(lab.deliver(&flood), 1000);
    assert_eq!(lab.status().packets.allowed, 1000);

    let policy = lab.policy();
    lab.limiter("detach");
    assert_eq!(
        lab.deliver(&Packet::udp(V4.caller(11), PORT).times(100)),
        100
    );
    assert_eq!(lab.policy(), policy);
    assert_eq!(lab.host.sh("find /sys/fs/bpf -path '*/limiter/*'"), "");
    assert!(!lab.host.sh("ip link show eth0").contains("xdp"));
}

#[test]
fn generic_mode_limits_too() {
    let Some(lab) = Lab::new() else { return };
    lab.limiter(&format!("{ATTACH} --xdp-mode generic"));
    assert_mentions(&lab.host.sh("ip link show eth0"), &["xdpgeneric"]);
    assert_eq!(
        lab.status().interfaces[0].xdp_mode.as_deref(),
        Some("generic")
    );
    for source in [V4.caller(1), V6.caller(1)] {
        assert_eq!(lab.deliver(&Packet::udp(source, PORT).times(100)), 20);
    }
}

#[test]
fn attach_narrows_its_rule_by_traffic_and_port() {
    let Some(lab) = Lab::new() else { return };
    lab.limiter(&format!("{ATTACH} --traffic udp --ports {PORT}"));
    let source = V4.caller(1);
    assert_eq!(lab.deliver(&Packet::ping(source).times(50)), 50);
    assert_eq!(lab.deliver(&Packet::udp(source, PORT + 1).times(50)), 50);
    assert_eq!(lab.deliver(&Packet::udp(source, PORT).times(50)), 20);
}

#[test]
fn interfaces_are_attached_together_and_detached_singly() {
    let Some(lab) = Lab::new() else { return };
    lab.host.veth("eth1", &lab.client, "eth1");
    lab.limiter("attach eth0 eth1 --rate 1/h --burst 20");
    let mut names: Vec<_> = lab
        .status()
        .interfaces
        .into_iter()
        .map(|it| it.name)
        .collect();
    names.sort();
    assert_eq!(names, ["eth0", "eth1"]);
    assert_mentions(&lab.host.sh("ip link show eth1"), &["xdp"]);

    lab.limiter("detach eth1");
    assert!(!lab.host.sh("ip link show eth1").contains("xdp"));
    assert_eq!(lab.deliver(&Packet::udp(V4.caller(1), PORT).times(100)), 20);
}

#[test]
fn a_missing_interface_is_named_and_nothing_is_attached() {
    let Some(lab) = Lab::new() else { return };
    let error = lab
        .command("attach eth0 eth9 --rate 1/h --burst 20")
        .fails_with(1);
    assert_mentions(&error, &["eth9"]);
    assert!(!lab.path("limiter.toml").exists());
    assert_eq!(
        lab.deliver(&Packet::udp(V4.caller(1), PORT).times(100)),
        100
    );
}

#[test]
fn a_rate_without_a_burst_is_wrong_usage() {
    let Some(lab) = Lab::new() else { return };
    assert_mentions(
        &lab.command("attach eth0 --rate 10/s").fails_with(2),
        &["--burst"],
    );
}

#[test]
fn without_privileges_the_message_says_which_are_needed() {
    let Some(lab) = Lab::new() else { return };
    lab.write_policy(&quota("site", 5, ""));
    for arguments in [ATTACH, "apply"] {
        let error = lab.unprivileged(arguments).fails_with(1);
        assert_mentions(&error, &["root", "CAP_NET_ADMIN"]);
    }
}

#[test]
fn another_xdp_program_is_named_and_never_replaced() {
    let Some(lab) = Lab::new() else { return };
    lab.limiter(ATTACH);
    // With other folders, this one knows nothing of the first.
    let mut second = lab.command("attach eth0 --rate 1/h --burst 5 --pin-dir /sys/fs/bpf/second");
    second.env("LIMITER_CONFIG", lab.path("second.toml"));
    second.env("LIMITER_STATE_DIR", lab.path("second"));
    assert_mentions(&second.fails_with(1), &["eth0", "limiter_ingress"]);
    assert_eq!(lab.deliver(&Packet::udp(V4.caller(1), PORT).times(100)), 20);
}

#[test]
fn memory_is_fixed_when_a_policy_is_applied() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(&quota("site", 5, "callers = 1000"));
    let small = lab.status().memory_bytes;
    let strangers: Vec<_> = (0..3000)
        .map(|_| Packet::udp(V4.spoofed(), PORT).frame())
        .collect();
    lab.deliver(&strangers);
    assert_eq!(lab.status().memory_bytes, small);

    lab.apply(&quota("site", 5, "callers = 1000000"));
    assert!(lab.status().memory_bytes >= small + 8 * 1_000_000);
}

#[test]
fn host_only_detach_removes_nothing_of_anyone_elses() {
    let Some(lab) = Lab::new() else { return };
    let files = lab.path("files").display().to_string();
    for (pins, theirs) in [
        (&*files, "ingress links build-1 maps-v1"),
        (
            "/sys/fs/bpf",
            "ingress_map egress-filter links2 build-cache",
        ),
    ] {
        lab.host
            .sh(&format!("mkdir -p {pins} && cd {pins} && mkdir {theirs}"));
        let before = lab.host.sh(&format!("ls {pins}"));
        if pins != files {
            lab.limiter(&format!("attach eth0 --pin-dir {pins}"));
        }
        lab.limiter(&format!("detach --pin-dir {pins}"));
        assert_eq!(lab.host.sh(&format!("ls {pins}")), before);
    }
}

#[test]
fn host_only_a_command_that_cannot_see_the_pins_claims_no_success() {
    let Some(lab) = Lab::new() else { return };
    lab.limiter(ATTACH);
    for command in ["detach", "mode observe", "allow add 198.51.100.1", "apply"] {
        let mut command = lab.command(&format!("{command} --pin-dir /sys/fs/bpf/other"));
        assert_mentions(&command.fails_with(1), &["eth0", "--pin-dir"]);
    }
    lab.limiter("status --check");
}

#[test]
fn host_only_the_xdp_mode_follows_the_policy_and_no_trial_leaves_it_changed() {
    let Some(lab) = Lab::over_veth() else { return };
    let is_generic = || lab.host.sh("ip link show eth0").contains("xdpgeneric");
    lab.write_policy("");
    lab.limiter("attach eth0 --xdp-mode generic --confirm-within 100ms");
    wait_for_undo(&lab);
    lab.apply("");
    assert!(!is_generic());

    for (policy, generic) in [("xdp_mode.eth0 = 'generic'", true), ("", false)] {
        lab.write_policy(policy);
        let error = lab.command("apply --confirm-within 1h").fails_with(1);
        assert_mentions(&error, &["XDP mode", "without --confirm-within"]);
        assert_eq!(is_generic(), !generic);
        lab.limiter("apply");
        assert_eq!(is_generic(), generic);
    }
}
