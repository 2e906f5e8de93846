//! A cached refusal is repeated only where the rules would give it.

use std::net::IpAddr;
use std::time::Duration;

use limiter_common::gcra::Ticks;
use limiter_common::rules::acl::Live;
use limiter_tests::address::Family::{V4, V6};
use limiter_tests::{Packet, Tcp};

use crate::Host;

/// Floods until the sampler, which takes packets the long way, passes over most.
fn flood(host: &mut Host, packet: &Packet) -> usize {
    host.count(&packet.times(3000))
}

#[test]
fn a_flooding_source_keeps_all_that_its_rule_does_not_count() {
    for family in [V4, V6] {
        let mut host = Host::with_quota(5, "traffic = ['udp']\nexcept_ports = [53]");
        let source = family.caller(1);
        let request = Packet::udp(source, 40_000);
        assert_eq!(flood(&mut host, &request), 5);
        host.answer(&Packet::udp(source, 40_001), *b"asking");
        for spared in [
            Packet::udp(source, 53),
            Packet::udp(source, 40_001),
            Packet::udp(source, 3784).ttl(255),
            Packet::tcp(source, 40_000, Tcp::syn()),
            Packet::udp(family.spoofed(), 40_000),
        ] {
            assert_eq!(flood(&mut host, &request), 0);
            assert!(host.passes(&spared), "{spared:?}");
        }
    }
}

#[test]
fn a_source_that_floods_pings_may_still_answer_one() {
    for (family, echo_reply) in [(V4, 0), (V6, 129)] {
        let mut host = Host::with_quota(5, "traffic = ['icmp']");
        let ping = Packet::ping(family.caller(1));
        assert_eq!(flood(&mut host, &ping), 5);
        host.send(&ping.clone().reversed());
        assert_eq!(flood(&mut host, &ping), 0);
        assert!(host.passes(&Packet::icmp(family.caller(1), echo_reply, 0, 1)));
    }
}

#[test]
fn fields_are_matched_on_every_packet() {
    let mut host = Host::with_quota(5, "except_payload = ['abcd']");
    let packet = Packet::udp(V4.caller(1), 9);
    assert_eq!(flood(&mut host, &packet), 5);
    assert!(host.passes(&packet.payload([0xab, 0xcd])));
}

#[test]
fn each_token_is_given_on_time_and_every_refusal_is_counted() {
    let mut host = Host::new("[[packet]]\nname = 'r'\nrate = '100/s'\nburst = 1");
    let packet = Packet::udp(V4.caller(1), 9);
    for _ in 0..5 {
        assert_eq!(flood(&mut host, &packet), 1);
        host.now += Duration::from_nanos(9_999_999);
        assert_eq!(flood(&mut host, &packet), 0);
        host.now += Duration::from_nanos(1);
        assert!(host.passes(&packet));
        host.now += Duration::from_millis(10);
    }
    let counters = host.simulator.counters();
    assert_eq!(counters.packets.refused, 5 * 5999);
    assert_eq!(counters.rules[0].refused, 5 * 5999);
}

#[test]
fn an_allow_entry_takes_effect_at_once() {
    let mut host = Host::with_quota(5, "");
    host.simulator.set_live(Vec::new(), &[]);
    let packet = Packet::udp(V4.caller(1), 9);
    assert_eq!(flood(&mut host, &packet), 5);
    let allowed = Live {
        allowed_until: Ticks(u64::MAX),
        ..Live::default()
    };
    let entries = vec![(V4.caller(1).into(), allowed)];
    host.simulator.set_live(entries, &[]);
    assert_eq!(flood(&mut host, &packet), 3000);
}

#[test]
fn no_forged_address_stands_for_an_allowed_one() {
    for (allowed, forged) in [
        ("198.51.100.7", "::ffff:198.51.100.7"),
        ("2001:db8:1::7", "a001:db8:1:0:8000::7"),
    ] {
        let mut host = Host::new(&format!(
            "allow = ['{allowed}']\n[[packet]]\nname = 'r'\nrate = '1/day'\nburst = 5"
        ));
        let [allowed, forged] = [allowed, forged].map(|it| it.parse::<IpAddr>().unwrap());
        assert_eq!(flood(&mut host, &Packet::udp(forged, 9)), 5);
        assert_eq!(flood(&mut host, &Packet::udp(allowed, 9)), 3000);
    }
}
