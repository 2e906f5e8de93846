//! Customers whom the baseline lacks must get in while a flood is refused.

use fastrand::Rng;
use limiter_analysis::detect::NoRule;

use crate::customers::connection;
use crate::floods::{one_of, spoofed};
use crate::scenario::{Outcome, Scenario};
use crate::wire::{Packet, SYN, bytes};
use crate::{assert_no_rule, meets, sudden};

const PORT: u16 = 5000;

/// The callers of [`PORT`] act 500 times a second, until a flood begins at eight seconds.
fn after(callers: impl Fn(&mut Rng) -> Packet, flood: fn(&mut Rng) -> Packet) -> Outcome {
    let scenario = Scenario {
        listeners: |_| &[PORT],
        ..Scenario::SUDDEN
    };
    scenario.run(
        |time| if time < 8.0 { 0.5 } else { 30.0 },
        |time, random| {
            if time >= 8.0 {
                return vec![flood(random)];
            }
            let request = callers(random);
            let mut answer = spoofed(random).udp(PORT, b"answer");
            answer.from = request.from;
            answer.body[..2].copy_from_slice(&request.body[..2]);
            vec![request, answer.reversed()]
        },
    )
}

fn junk(random: &mut Rng) -> Packet {
    let length = random.usize(20..1400);
    spoofed(random).udp(PORT, &bytes(random, &[], length))
}

fn player(random: &mut Rng, players: u64, header: &[u8]) -> Packet {
    let length = random.usize(50..130);
    one_of(random, players).udp(PORT, &bytes(random, header, length))
}

#[test]
fn syns_at_a_port_that_the_baseline_lacks_get_cookies() {
    let outcome = sudden(30.0, |random| {
        vec![spoofed(random).tcp(8443, SYN, (40, 62727), &[])]
    });
    assert!(meets("a new system's SYNs", &outcome, 0.99, 0.001));
    assert_eq!(outcome.flood.dropped, 0);
    let crowd = sudden(20.0, |random| {
        let peer = spoofed(random);
        let mut packets = connection(random, peer, 8443);
        packets[0] = peer.tcp(8443, SYN, (40, 62727), &[]);
        packets
    });
    assert_no_rule("its real clients", &crowd);
}

#[test]
fn a_health_check_does_not_stand_for_customers() {
    let probe = |random: &mut Rng| one_of(random, 1).udp(PORT, &bytes(random, b"\x38\0", 14));
    assert_no_rule("a standby", &after(probe, junk));
}

#[test]
fn a_match_that_nobody_joined_does_not_show_how_players_join() {
    for (players, header) in [(12, &b""[..]), (12, b"GS"), (60, b"GS")] {
        let outcome = after(|random| player(random, players, header), junk);
        assert_no_rule("a match", &outcome);
    }
}

#[test]
fn handshakes_of_many_lengths_are_not_taken_for_a_flood() {
    let callers = |random: &mut Rng| {
        if random.u8(..40) > 0 {
            return player(random, 12, b"");
        }
        let length = random.usize(400..900);
        spoofed(random).udp(PORT, &bytes(random, &[], length))
    };
    assert_no_rule("joins", &after(callers, junk));
}

#[test]
fn a_rule_is_withdrawn_from_a_port_that_opens() {
    let scenario = Scenario {
        listeners: |time| if time < 8.7 { &[] } else { &[PORT] },
        judged: 8.9..9.5,
        ..Scenario::SUDDEN
    };
    let level = |time| if time < 8.0 { 0.0 } else { 30.0 };
    let one_port = scenario.run(level, |_, random| vec![junk(random)]);
    assert_eq!(one_port.attacks[0].signatures.len(), 1);
    assert_eq!(one_port.flood.dropped, 0);

    let all_ports = scenario.run(level, |_, random| {
        vec![spoofed(random).udp(random.u16(..), &bytes(random, &[], 100))]
    });
    assert!(meets("all ports", &all_ports, 0.99, 0.001));
    let signatures = all_ports.attacks[0].signatures.iter();
    let spares = Vec::from_iter(signatures.map(|it| it.words.contains("5000")));
    assert_eq!(spares, [false, true]);
}

#[test]
fn one_fast_sender_that_imitates_players_gets_no_rule_and_that_reason() {
    let outcome = after(
        |random| player(random, 12, b""),
        |random| {
            let mut packet = player(random, 12, b"");
            packet.from = [198, 18, 0, 1].into();
            packet.body[..2].copy_from_slice(&random.u16(32768..).to_be_bytes());
            packet
        },
    );
    assert_no_rule("a booter", &outcome);
    assert_eq!(outcome.attacks[0].no_rule, Some(NoRule::FewSenders));
}

#[test]
fn one_sender_does_not_close_a_port_that_the_baseline_lacks() {
    let scenario = Scenario {
        listeners: |_| &[PORT],
        ..Scenario::SUDDEN
    };
    let outcome = scenario.run(
        |time| if time < 8.0 { 0.0 } else { 30.0 },
        |_, random| {
            let mut packet = junk(random);
            packet.from = [198, 18, 0, 1].into();
            vec![packet]
        },
    );
    assert_no_rule("one sender", &outcome);
}
