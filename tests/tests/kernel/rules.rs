//! Which packets a rule counts, and whose bucket they come from.

use std::net::IpAddr;

use limiter_tests::address::Family::{self, V4};
use limiter_tests::{Counts, Lab, Packet, Tcp};

use crate::support::{PORT, quota, tally};

#[test]
fn each_kind_of_traffic_goes_to_its_rule() {
    const GRE: u8 = 47;
    let Some(lab) = Lab::new() else { return };
    let kinds = ["tcp-syn", "tcp-stray", "udp", "icmp", "other", "tcp"];
    lab.apply(
        &kinds
            .map(|kind| tally(kind, &format!("traffic = ['{kind}']")))
            .concat(),
    );
    for source in Family::BOTH.map(|family| family.caller(1)) {
        let frames = [
            Packet::tcp(source, PORT, Tcp::syn()).times(1),
            Packet::tcp(source, PORT, Tcp::ack()).times(2),
            Packet::udp(source, PORT).times(3),
            Packet::ping(source).times(4),
            Packet::bare(source, GRE).payload([0; 8]).times(5),
        ];
        lab.deliver(&frames.concat());
    }
    let status = lab.status();
    assert_eq!(
        kinds.map(|kind| status.rule(kind).admitted),
        [2, 4, 6, 8, 10, 0]
    );
}

#[test]
fn ports_narrow_a_rule() {
    let Some(lab) = Lab::new() else { return };
    let rules = [
        ("some", "ports = [80, '8000-8099']"),
        ("rest", "except_ports = [80, 65535]"),
        ("reflected", "source_ports = [123]"),
    ];
    lab.apply(&rules.map(|(name, keys)| tally(name, keys)).concat());
    let udp = |port| Packet::udp(V4.caller(1), port);
    let mut frames = [79, 80, 7999, 8000, 8099, 8100, 65535]
        .map(|port| udp(port).frame())
        .to_vec();
    frames.push(udp(80).source_port(123).frame());
    lab.deliver(&frames);
    let status = lab.status();
    assert_eq!(rules.map(|(name, _)| status.rule(name).admitted), [4, 5, 1]);
}

#[test]
fn per_and_prefix_decide_who_shares_a_bucket() {
    let Some(lab) = Lab::new() else { return };
    let narrower = "prefix = { v4 = 25, v6 = 56 }";
    // The keys, a source, one that shares its bucket, and one that does not.
    let cases = [
        ("", ["100.64.0.1", "100.64.0.1", "100.64.0.2"]),
        (
            "",
            ["2001:db8:1::1", "2001:db8:1:0:ffff::9", "2001:db8:1:1::1"],
        ),
        (
            "per = 'subnet'",
            ["100.64.0.1", "100.64.0.255", "100.64.1.1"],
        ),
        (
            "per = 'subnet'",
            ["2001:db8:1::1", "2001:db8:1:ffff::1", "2001:db8:2::1"],
        ),
        (narrower, ["100.64.0.1", "100.64.0.127", "100.64.0.128"]),
        (
            narrower,
            ["2001:db8:1::1", "2001:db8:1:ff::1", "2001:db8:1:100::1"],
        ),
    ];
    let rules = cases.iter().zip(1..).map(|((keys, _), port)| {
        quota(
            &format!("case-{port}"),
            5,
            &format!("ports = [{port}]\n{keys}"),
        )
    });
    lab.apply(&rules.collect::<String>());
    for ((keys, sources), port) in cases.into_iter().zip(1..) {
        let passed =
            sources.map(|it| lab.deliver(&Packet::udp(it.parse().unwrap(), port).times(9)));
        assert_eq!(passed, [5, 0, 5], "{keys:?} from {sources:?}");
    }
}

#[test]
fn a_host_that_rotates_through_its_ipv6_64_has_one_bucket() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(&quota("site", 5, ""));
    let source = || IpAddr::V6((0x2001_0db8_0001 << 80 | u128::from(fastrand::u64(..))).into());
    let frames: Vec<_> = (0..500)
        .map(|_| Packet::udp(source(), PORT).frame())
        .collect();
    assert_eq!(lab.deliver(&frames), 5);
}

#[test]
fn a_total_rule_has_one_bucket_for_both_families() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(&quota("all", 30, "per = 'total'"));
    let frames = (0..100).map(|n| Packet::udp(Family::BOTH[n % 2].spoofed(), PORT).frame());
    assert_eq!(lab.deliver(&frames.collect::<Vec<_>>()), 30);
}

#[test]
fn a_refusal_by_one_rule_charges_no_other() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(&(quota("all", 12, "per = 'total'") + &quota("each", 5, "")));
    let passed = [1, 2, 3].map(|n| lab.deliver(&Packet::udp(V4.caller(n), PORT).times(100)));
    assert_eq!(passed, [5, 5, 2]);
    assert_eq!(lab.status().rule("each").admitted, 12);
}

#[test]
fn an_observing_rule_counts_and_refuses_nothing() {
    let Some(lab) = Lab::new() else { return };
    let flood = Packet::udp(V4.caller(1), PORT).times(100);
    lab.apply(&(quota("trial", 5, "mode = 'observe'") + &quota("real", 60, "")));
    assert_eq!(lab.deliver(&flood[..50]), 50);
    let expected = Counts {
        admitted: 5,
        refused: 0,
        would_refuse: 45,
    };
    assert_eq!(lab.status().rule("trial"), expected);
    assert_eq!(lab.deliver(&flood), 10);

    lab.apply(&format!(
        "mode = 'observe'\ndeny = ['198.51.100.2']\n{}",
        quota("real", 60, "")
    ));
    assert_eq!(lab.deliver(&flood), 100);
    assert_eq!(lab.deliver(&Packet::udp(V4.caller(2), PORT).times(10)), 10);
}
