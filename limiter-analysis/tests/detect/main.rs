//! Automatic mitigation against generated customers and floods, on a simulated clock.
//! `--nocapture` shows each result.

mod customers;
mod floods;
mod newcomers;
mod scenario;
mod wire;

use std::net::IpAddr;
use std::process::Command;
use std::time::Duration;

use bytemuck::Zeroable;
use customers::{Customers, connection, dns_query, syn};
use fastrand::Rng;
use floods::{DEVELOPMENT, Flood, HELD_OUT, one_of, spoofed};
use jiff::Timestamp;
use limiter_analysis::detect::{Baseline, Detector, NoRule, STEP};
use limiter_common::traffic::Traffic;
use limiter_common::verdict::Reason;
use limiter_common::verdict::samples::Sample;
use limiter_tests::{Outcome as _, installed, pcap};
use scenario::{Outcome, Scenario};
use wire::{Packet, bytes};

fn sudden(times: f64, mut surge: impl FnMut(&mut Rng) -> Vec<Packet>) -> Outcome {
    Scenario::SUDDEN.run(
        |time| if time < 8.0 { 0.0 } else { times },
        |_, random| surge(random),
    )
}

/// Whether at least `flood` of the flood was refused, and at most `customers` of them.
fn meets(name: &str, outcome: &Outcome, flood: f64, customers: f64) -> bool {
    println!("{name}: {}", outcome.summary());
    outcome.flood.refused() >= flood && outcome.customers.refused() <= customers
}

/// The share of the frames on which tcpdump, with the signatures' filters, differs from the rules.
fn tcpdump_disagreement(outcome: &Outcome) -> f64 {
    let signatures = outcome.attacks.iter().flat_map(|it| &it.signatures);
    let filter = Vec::from_iter(signatures.map(|it| format!("({})", it.tcpdump))).join(" or ");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("frames.pcap");
    // A later fragment is refused with its first, which a filter cannot follow.
    let is_later = |frame: &[u8]| frame[12] == 8 && (frame[20] & 0x1f, frame[21]) != (0, 0);
    let names_later = filter.contains("0x1fff != 0");
    let frames = outcome
        .frames
        .iter()
        .filter(|it| names_later || !is_later(&it.0));
    let mut wrong = 0;
    for is_refused in [false, true] {
        let frames = frames.clone().filter(|it| it.1 == is_refused);
        let frames = Vec::from_iter(frames.map(|it| (Duration::from_secs(1), it.0.clone())));
        let expected = if is_refused { frames.len() } else { 0 };
        std::fs::write(&path, pcap(1, frames)).unwrap();
        let mut tcpdump = Command::new("tcpdump");
        let matched = tcpdump.arg("-nqr").arg(&path).arg(&filter).succeeds();
        wrong += matched.lines().count().abs_diff(expected);
    }
    wrong as f64 / outcome.frames.len() as f64
}

fn all_are_refused(floods: &[(&str, Flood)]) {
    let has_tcpdump = installed("tcpdump");
    let fails = |(name, flood): &&(&str, Flood)| {
        let outcome = sudden(30.0, flood);
        !meets(name, &outcome, 0.99, 0.001) || has_tcpdump && tcpdump_disagreement(&outcome) > 0.003
    };
    let failed = Vec::from_iter(floods.iter().filter(fails).map(|it| it.0));
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
fn development_floods_are_refused_and_their_filters_agree() {
    all_are_refused(&DEVELOPMENT);
}

#[test]
fn held_out_floods_are_refused_and_their_filters_agree() {
    all_are_refused(&HELD_OUT);
}

/// Slower traffic, for the long runs.
fn long(calm_rate: f64, seconds: f64) -> Scenario {
    Scenario {
        calm_rate,
        floor: 5 * calm_rate as u64,
        seconds: 60.0 + seconds,
        judged: 60.0..f64::MAX,
        ..Scenario::SUDDEN
    }
}

#[test]
fn a_flood_that_changes_shape_is_followed() {
    let outcome = long(100.0, 90.0).run(
        |time| if time < 60.0 { 0.0 } else { 30.0 },
        |time, random| {
            let mut floods = HELD_OUT.iter().chain(&DEVELOPMENT);
            floods.nth((time as usize - 60) / 5).unwrap().1(random)
        },
    );
    assert!(meets("changing", &outcome, 0.9, 0.001));
    assert_eq!(outcome.attacks.len(), 1);
}

#[test]
fn pulses_are_one_attack_whose_rules_end_after_it() {
    let is_on = |time: f64| (60.0..90.0).contains(&time) && time % 10.0 < 2.0;
    let outcome = long(100.0, 50.0).run(
        |time| if is_on(time) { 30.0 } else { 0.0 },
        |_, random| floods::game_junk(random),
    );
    assert!(meets("pulses", &outcome, 0.9, 0.001));
    let [attack] = &outcome.attacks[..] else {
        panic!("not one attack")
    };
    let ends = [attack.end, attack.signatures[0].end].map(|end| end.unwrap().as_second());
    assert_eq!((attack.start.as_second(), ends), (61, [83, 103]));
}

#[test]
fn a_ten_minute_ramp_does_not_teach_the_baseline() {
    let outcome = long(40.0, 600.0).run(
        |time| (time - 60.0).max(0.0) / 20.0,
        |_, random| floods::game_junk(random),
    );
    assert!(meets("ramp", &outcome, 0.9, 0.001));
}

#[test]
fn floods_are_refused_with_no_baseline() {
    use floods::*;
    let scenario = Scenario {
        seconds: 2.5,
        judged: 1.5..2.5,
        ..Scenario::SUDDEN
    };
    for flood in [
        bare_syns,
        syn_ack_reflection,
        ntp_reflection,
        dns_reflection,
        orphan_fragments,
    ] {
        let outcome = scenario.run(|_| 30.0, |_, random| flood(random));
        assert!(meets("no baseline", &outcome, 0.99, 0.01));
    }
    let outcome = scenario.run(|_| 30.0, |_, random| dressed_syns(random));
    assert!(meets("no baseline, dressed-up SYNs", &outcome, 0.99, 1.0));
    assert_eq!(outcome.customers.dropped, 0);
}

#[test]
fn a_flood_that_was_learned_as_normal_is_refused_when_it_returns() {
    let scenario = Scenario {
        seconds: 25.0,
        judged: 23.5..25.0,
        ..long(200.0, 0.0)
    };
    let outcome = scenario.run(
        |time| {
            if (10.0..23.0).contains(&time) {
                0.0
            } else {
                30.0
            }
        },
        |_, random| floods::game_junk(random),
    );
    assert!(meets("second wave", &outcome, 0.99, 0.001));
}

#[test]
fn a_flood_under_the_floor_does_not_hide_a_later_one() {
    let scenario = Scenario {
        calm_rate: 100.0,
        floor: 2000,
        seconds: 42.0,
        judged: 40.5..42.0,
        ..Scenario::SUDDEN
    };
    for flood in [floods::game_junk, floods::ntp_reflection] {
        let level = |time| match time {
            10.0..30.0 => 15.0,
            40.0.. => 40.0,
            _ => 0.0,
        };
        let outcome = scenario.run(level, |_, random| flood(random));
        assert!(meets("after a probe", &outcome, 0.99, 0.001));
    }
}

#[track_caller]
fn assert_no_rule(name: &str, outcome: &Outcome) {
    println!("{name}: {}", outcome.summary());
    assert!(
        outcome
            .attacks
            .iter()
            .all(|it| it.signatures.is_empty() && it.no_rule.is_some())
    );
    assert_eq!(outcome.flood.refused() + outcome.customers.refused(), 0.0);
}

#[test]
fn flash_crowds_get_no_rule() {
    let mut crowd = Customers::new(3);
    assert_no_rule("everything", &sudden(20.0, |_| crowd.act()));
    let web = |random: &mut Rng| {
        let peer = spoofed(random);
        connection(random, peer, 443)
    };
    assert_no_rule("the web site", &sudden(20.0, web));
    let players = |random: &mut Rng| {
        let length = random.usize(40..200);
        vec![one_of(random, 900).udp(customers::GAME, &bytes(random, b"GS", length))]
    };
    assert_no_rule("the game", &sudden(20.0, players));
}

#[test]
fn players_who_join_during_an_attack_get_no_rule() {
    let neighbour = IpAddr::from([192, 0, 2, 12]);
    for (name, one_in, flood, port, header) in [
        (
            "the usual game",
            20,
            floods::ntp_reflection as Flood,
            customers::GAME,
            &b"GS"[..],
        ),
        ("an encrypted game", 20, floods::ntp_reflection, 4000, b""),
        (
            "a match above the floor",
            4,
            floods::ntp_reflection,
            4000,
            b"",
        ),
        (
            "the flooded game",
            20,
            floods::game_junk,
            customers::GAME,
            b"",
        ),
    ] {
        let outcome = long(200.0, 14.0).run(
            |time| if time < 60.0 { 0.0 } else { 30.0 },
            |_, random| {
                if random.u8(..one_in) > 0 {
                    return flood(random);
                }
                let mut packet = one_of(random, 6).udp(port, &bytes(random, header, 100));
                packet.to = neighbour;
                vec![packet]
            },
        );
        assert!(meets(name, &outcome, 0.95 - 1.0 / f64::from(one_in), 0.001));
        let signatures = &outcome.attacks[0].signatures;
        assert!(
            signatures
                .iter()
                .all(|it| it.rule.contains("to = [\"192.0.2.1\"]")),
            "{name}"
        );
    }
}

#[test]
fn a_baseline_of_five_callers_allows_only_specific_signatures() {
    let run = |times: f64, surge: &mut dyn FnMut(&mut Rng) -> Vec<Packet>| {
        let scenario = Scenario {
            customers: || Customers::few(5),
            ..Scenario::SUDDEN
        };
        scenario.run(
            |time| if time < 8.0 { 0.0 } else { times },
            |_, random| surge(random),
        )
    };
    let mut crowd = Customers::new(3);
    assert_no_rule("a crowd", &run(20.0, &mut |_| crowd.act()));
    assert_no_rule("junk", &run(30.0, &mut floods::game_junk));
    let zeros = run(30.0, &mut |random| {
        vec![spoofed(random).udp(customers::GAME, &[0; 100])]
    });
    assert!(meets("zeros", &zeros, 0.99, 0.001));
}

#[test]
fn a_busy_host_with_no_baseline_is_not_under_attack() {
    let mut crowd = Customers::new(3);
    let scenario = Scenario {
        seconds: 2.5,
        judged: 0.0..2.5,
        floor: 1000,
        ..Scenario::SUDDEN
    };
    assert_eq!(scenario.run(|_| 10.0, |_, _| crowd.act()).attacks, []);
}

#[test]
fn new_services_get_no_rule() {
    let services: [(&str, Flood); 5] = [
        ("TCP", |random| {
            let peer = spoofed(random);
            connection(random, peer, 8443)
        }),
        ("voice", |random| {
            vec![one_of(random, 400).udp(9987, &bytes(random, b"\x80\x6f", 172))]
        }),
        ("encrypted", |random| {
            vec![one_of(random, 400).udp(4000, &bytes(random, &[], 300))]
        }),
        ("one-shot", |random| {
            vec![spoofed(random).udp(3478, &bytes(random, b"\0\x01\0\0\x21\x12\xa4\x42", 20))]
        }),
        ("fragmented", |random| {
            one_of(random, 400)
                .udp(5060, &bytes(random, b"INVITE ", 1800))
                .fragments(random.u16(..))
        }),
    ];
    for (name, service) in services {
        assert_no_rule(name, &sudden(20.0, service));
    }
}

#[test]
fn a_service_that_the_baseline_has_not_seen_is_never_blocked_whole() {
    let run = |flood: Flood| {
        let scenario = Scenario {
            listeners: |_| &[5000],
            ..Scenario::SUDDEN
        };
        scenario.run(
            |time| if time < 8.0 { 0.0 } else { 30.0 },
            |_, random| flood(random),
        )
    };
    let junk = run(|random| vec![spoofed(random).udp(5000, &bytes(random, &[], 100))]);
    assert_no_rule("junk", &junk);
    assert_eq!(junk.attacks[0].no_rule, Some(NoRule::NoBaseline));
    let closed = run(|random| vec![spoofed(random).udp(5001, &bytes(random, &[], 100))]);
    assert!(meets("a closed port", &closed, 0.99, 0.001));
    let zeros = run(|random| vec![spoofed(random).udp(5000, &[0; 100])]);
    assert!(meets("zeros", &zeros, 0.99, 0.001));
    let spread = run(|random| vec![spoofed(random).udp(random.u16(..), &bytes(random, &[], 100))]);
    assert!(meets("random ports", &spread, 0.99, 0.001));
    assert!(spread.attacks[0].signatures[0].words.contains("5000"));
}

/// The rules for a flood at a WireGuard port, whose `users` have each sent one handshake.
fn rules_at_a_vpn(users: u8, start: &[u8], length: usize) -> String {
    rules_beside_sessions(|_| b"\x04\0\0\0".into(), users, start, length)
}

fn rules_beside_sessions(
    session: fn(&mut Rng) -> Vec<u8>,
    users: u8,
    start: &[u8],
    length: usize,
) -> String {
    let mut random = Rng::with_seed(5);
    let mut detector = Detector::new(1000.0, Baseline::default(), 1);
    let sample = |random: &mut Rng, traffic: Traffic, start: &[u8], length: usize| Sample {
        source: IpAddr::from([100, 64, random.u8(..), random.u8(..)]).into(),
        destination: wire::HOST.into(),
        payload: bytes(random, start, 16).try_into().unwrap(),
        payload_bytes: 16,
        weight: 1,
        source_port: random.u16(32_768..61_000),
        destination_port: 51820,
        protocol: 17,
        traffic: traffic as u8,
        reason: Reason::Unmatched as u8,
        length: length as u16,
        ttl: random.u8(50..60),
        ..Sample::zeroed()
    };
    for step in 0..120 {
        detector.advance(STEP * step.into(), Timestamp::UNIX_EPOCH);
        let of_session = session(&mut random);
        detector.observe(&sample(&mut random, Traffic::Session, &of_session, 156));
        if step < users {
            detector.observe(&sample(&mut random, Traffic::Udp, b"\x01\0\0\0", 176));
        }
        for _ in 0..if step < 100 { 0 } else { 500 } {
            detector.observe(&Sample {
                ttl: random.u8(..),
                ..sample(&mut random, Traffic::Udp, start, length)
            });
        }
    }
    detector.rules()
}

#[test]
fn a_vpn_s_new_and_roaming_users_get_no_rule() {
    assert_eq!(rules_at_a_vpn(10, b"\x01\0\0\0", 176), "");
    assert_eq!(rules_at_a_vpn(10, b"", 156), "");
    assert_eq!(rules_at_a_vpn(80, b"\x04\0\0\0", 156), "");
    let rules = rules_at_a_vpn(80, b"", 156);
    assert!(
        rules.contains(r#"except_payload = ["0100", "04"]"#),
        "{rules}"
    );
}

#[test]
fn a_rule_for_junk_spares_every_kind_of_packet_that_sessions_send() {
    let openvpn = rules_beside_sessions(
        |random| vec![[0x20, 0x20, 0x48][random.usize(..3)]],
        80,
        b"",
        156,
    );
    assert!(
        openvpn.contains(r#"hex = "20", mask = "f8" }, { at = 0, hex = "48", mask = "f8""#),
        "{openvpn}"
    );
    let quic = rules_beside_sessions(|random| vec![random.u8(0x40..0x80), 7, 7], 80, b"", 156);
    assert!(quic.contains(r#"hex = "40", mask = "c0""#), "{quic}");
    assert_eq!(rules_beside_sessions(|_| Vec::new(), 80, b"", 156), "");
}

#[test]
fn a_botnet_that_the_host_never_answers_is_refused_after_ten_seconds() {
    let scenario = Scenario {
        judged: 71.5..f64::MAX,
        ..long(100.0, 13.0)
    };
    let outcome = scenario.run(
        |time| if time < 60.0 { 0.0 } else { 30.0 },
        |_, random| vec![one_of(random, 500).udp(9000, b"hi")],
    );
    assert!(meets("unanswered", &outcome, 0.99, 0.001));
}

#[test]
fn a_crowd_that_the_host_answers_at_a_new_port_never_gets_a_rule() {
    let outcome = long(100.0, 14.0).run(
        |time| if time < 60.0 { 0.0 } else { 40.0 },
        |_, random| {
            let player = one_of(random, 1000);
            let mut state = || player.udp(9000, &bytes(random, &[], 100));
            vec![state(), state().reversed()]
        },
    );
    assert_no_rule("a launch", &outcome);
}

#[test]
fn copied_syns_get_cookies() {
    let outcome = sudden(30.0, |random| {
        let peer = spoofed(random);
        vec![syn(random, peer, 443)]
    });
    assert!(meets("copied SYNs", &outcome, 0.99, 1.0));
    assert!(
        outcome.attacks[0]
            .signatures
            .iter()
            .all(|it| it.syn_cookies)
    );
    assert_eq!(outcome.customers.dropped, 0);
}

#[test]
fn copied_queries_get_no_rule_and_a_reason() {
    let outcome = sudden(30.0, |random| {
        let peer = spoofed(random);
        vec![dns_query(random, peer)]
    });
    assert_no_rule("copied queries", &outcome);
    assert_eq!(outcome.attacks[0].no_rule, Some(NoRule::LikeCustomers));
}

#[test]
fn a_flood_from_verified_callers_gets_no_rule_and_that_reason() {
    let mut connected = std::collections::HashSet::new();
    let outcome = sudden(30.0, |random| {
        let peer = one_of(random, 4);
        match connected.insert(peer.address) {
            true => connection(random, peer, 443),
            false => vec![peer.udp(443, &bytes(random, &[], 1200))],
        }
    });
    assert_no_rule("verified callers", &outcome);
    assert_eq!(outcome.attacks[0].no_rule, Some(NoRule::VerifiedCallers));
}

#[test]
fn a_calm_week_above_the_floor_has_no_attack_across_restarts() {
    let (mut baseline, mut random) = (Baseline::default(), Rng::with_seed(4));
    for day in 0..7 {
        let mut detector = Detector::new(10_000.0, baseline, 1);
        for minute in 0..1440 {
            // Eight times as busy at noon as at midnight.
            let rate =
                22_500.0 - 17_500.0 * (f64::from(minute) / 1440.0 * std::f64::consts::TAU).cos();
            for _ in 0..10 {
                detector.observe(&Sample {
                    weight: (rate * 6.0 * (0.5 + random.f64())) as u32,
                    protocol: 17,
                    traffic: Traffic::Udp as u8,
                    ..Sample::zeroed()
                });
            }
            let now = Duration::from_secs(60) * (day * 1440 + minute);
            assert_eq!(detector.advance(now, Timestamp::UNIX_EPOCH), None);
        }
        let saved = postcard::to_stdvec(detector.baseline()).unwrap();
        baseline = postcard::from_bytes(&saved).unwrap();
        assert!(baseline.is_ready() && baseline == *detector.baseline());
    }
}
