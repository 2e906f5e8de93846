//! The match keys, held to a model that shares nothing with the compiler: it decides from what a
//! packet was built of, and from what each rule was written of.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use limiter_common::compile::Simulator;
use limiter_policy::compile::compile;
use limiter_policy::{Lists, Policy};
use limiter_tests::address::Family;
use limiter_tests::{Lab, Packet, Tcp, Verdict};

use crate::support::{assert_mentions, passed, quota, tally};

#[derive(Clone, Debug)]
struct Facts {
    destination: IpAddr,
    protocol: u8,
    /// The source's, then the destination's.
    ports: Option<[u16; 2]>,
    length: usize,
    ttl: u8,
    fragment: &'static str,
    /// Flags, window and header length.
    tcp: Option<(String, u16, usize)>,
    payload: Vec<u8>,
}

type Test = fn(&Facts) -> bool;

/// Each key, some values as they are written, and what each means.
#[rustfmt::skip]
const KEYS: [(&str, &[(&str, Test)]); 11] = [
    ("to", &[
        ("'192.0.2.1'", |it| it.destination.to_string() == "192.0.2.1"),
        ("'192.0.2.128/25'", |it| it.destination.to_string() == "192.0.2.200"),
        ("'2001:db8::/126'", |it| it.destination.to_string() == "2001:db8::1"),
        ("'@wide'", |it| it.destination.is_ipv6()),
    ]),
    ("ports", &[
        ("80", |it| it.ports.is_some_and(|it| it[1] == 80)),
        ("'udp/443'", |it| it.protocol == 17 && it.ports.is_some_and(|it| it[1] == 443)),
        ("'tcp/400-9000'", |it| it.protocol == 6 && it.ports.is_some_and(|it| it[1] >= 400)),
    ]),
    ("source_ports", &[
        ("'udp/80'", |it| it.protocol == 17 && it.ports.is_some_and(|it| it[0] == 80)),
        ("'443-8080'", |it| it.ports.is_some_and(|it| it[0] >= 443)),
    ]),
    ("protocols", &[
        ("'udp'", |it| it.protocol == 17),
        ("6", |it| it.protocol == 6),
        ("'sctp'", |it| it.protocol == 132),
        ("'1-58'", |it| it.protocol <= 58),
    ]),
    ("length", &[
        ("40", |it| it.length == 40),
        ("'0-60'", |it| it.length <= 60),
        ("'200-65535'", |it| it.length >= 200),
    ]),
    ("ttl", &[("64", |it| it.ttl == 64), ("'100-200'", |it| it.ttl == 128)]),
    ("fragment", &[
        ("'first'", |it| it.fragment == "first"),
        ("'later'", |it| it.fragment == "later"),
    ]),
    ("tcp_flags", &[
        ("'syn'", |it| it.tcp.as_ref().is_some_and(|it| it.0 == "S")),
        ("'syn+ack'", |it| it.tcp.as_ref().is_some_and(|it| it.0 == "SA")),
        ("'ack+psh'", |it| it.tcp.as_ref().is_some_and(|it| it.0 == "AP")),
        ("'none'", |it| it.tcp.as_ref().is_some_and(|it| it.0.is_empty())),
    ]),
    ("tcp_window", &[
        ("0", |it| it.tcp.as_ref().is_some_and(|it| it.1 == 0)),
        ("'1000-65535'", |it| it.tcp.as_ref().is_some_and(|it| it.1 >= 1000)),
    ]),
    ("tcp_header", &[
        ("20", |it| it.tcp.as_ref().is_some_and(|it| it.2 == 20)),
        ("'32-60'", |it| it.tcp.as_ref().is_some_and(|it| it.2 >= 32)),
    ]),
    ("payload", &[
        ("'ffff'", |it| it.payload.starts_with(&[0xff; 2])),
        ("'00'", |it| it.payload.starts_with(&[0])),
        ("{ at = 2, hex = '80', mask = '80' }", |it| it.payload.get(2) >= Some(&0x80)),
        ("{ at = 15, hex = '00' }", |it| it.payload.get(15) == Some(&0)),
    ]),
];

/// Each condition's tests, and whether it is an `except_`.
type Rule = Vec<(Vec<Test>, bool)>;

fn rule(rng: &mut Rng, name: &str) -> (String, Rule) {
    let (mut text, mut rule) = (String::new(), Rule::new());
    for (key, values) in rng.choose_multiple(KEYS, 3) {
        for is_except in [false, true] {
            if rng.u8(..3) == 0 {
                let count = rng.usize(1..=2);
                let (written, tests): (Vec<_>, _) = rng
                    .choose_multiple(values.iter().copied(), count)
                    .into_iter()
                    .unzip();
                let lead = if is_except { "except_" } else { "" };
                text += &format!("{lead}{key} = [{}]\n", written.join(", "));
                rule.push((tests, is_except));
            }
        }
    }
    (tally(name, &text), rule)
}

const LISTS: &str = "lists = { wide = { addresses = ['2001:db8::/32'] } }\n";

fn policy(rng: &mut Rng) -> (String, Vec<Rule>) {
    let is_valid = |text: &str| Policy::parse(&format!("{LISTS}{text}"), Path::new("")).is_ok();
    let (mut text, mut rules) = (LISTS.to_owned(), Vec::new());
    while rules.len() < 48 {
        // Some ask for both UDP's ports and TCP's flags.
        let (written, rule) = rule(rng, &format!("rule-{}", rules.len()));
        if is_valid(&written) {
            text += &written;
            rules.push(rule);
        }
    }
    (text, rules)
}

fn matches(rule: &Rule, facts: &Facts) -> bool {
    let holds =
        |(tests, is_except): &(Vec<Test>, bool)| tests.iter().any(|it| it(facts)) != *is_except;
    rule.iter().all(holds)
}

/// A whole packet or a first fragment, and what is true of it.
fn packet(rng: &mut Rng, id: u16) -> (Vec<u8>, Facts) {
    let family = rng.choice(Family::BOTH).unwrap();
    let addresses = [
        ["192.0.2.1", "192.0.2.200"],
        ["2001:db8::1", "2001:db8:7::1"],
    ];
    let destination = addresses[family as usize][rng.usize(..2)].parse().unwrap();
    let ports = [(); 2].map(|()| rng.choice([80, 443, 8080]).unwrap());
    let length = rng.choice([0, 0, 1, 3, 15, 16, 40, 600]).unwrap();
    let payload = Vec::from_iter((0..length).map(|_| rng.choice([0, 0xff, 0xff]).unwrap()));
    let (flags, window) = (
        rng.choice(["", "S", "SA", "AP", "A"]).unwrap(),
        rng.choice([0, 1024]).unwrap(),
    );
    let tcp = Tcp {
        syn: flags.contains('S'),
        psh: flags.contains('P'),
        ece: rng.bool(),
        acknowledges: flags.contains('A').then_some(7),
        options: rng.choice([0, 1, 5]).unwrap(),
        ..Tcp::default()
    };
    let (source, ttl) = (family.spoofed(), rng.choice([30, 64, 128]).unwrap());
    let (packet, protocol) = match rng.u8(..5) {
        0 | 1 => (Packet::udp(source, ports[1]), 17),
        2 | 3 => (Packet::tcp(source, ports[1], tcp).window(window), 6),
        _ => (Packet::bare(source, 132), 132),
    };
    let packet = packet
        .source_port(ports[0])
        .destination(destination)
        .ttl(ttl);
    let tags = rng.usize(..3);
    let packet = packet.payload(&*payload).tags(tags).options(rng.usize(..2));
    let is_cut = length == 600 && rng.bool();
    let mut frame = match is_cut {
        true => packet.fragments(id, 400).swap_remove(0),
        false => packet.frame(),
    };
    let facts = Facts {
        destination,
        protocol,
        ports: (protocol != 132).then_some(ports),
        length: frame.len() - 14 - 4 * tags,
        ttl,
        fragment: if is_cut { "first" } else { "none" },
        tcp: (protocol == 6).then(|| (flags.to_owned(), window, 20 + 4 * tcp.options)),
        payload: if protocol == 132 { Vec::new() } else { payload },
    };
    // Padding is no payload.
    frame.resize(frame.len().max(60) + rng.choice([0, 20]).unwrap(), 0);
    (frame, facts)
}

fn hold_to_the_model(
    seeds: std::ops::Range<u64>,
    run: impl Fn(&limiter_tests::Program, &[u8], &mut Rng),
) {
    for seed in seeds {
        let Some(lab) = Lab::new() else { return };
        let rng = &mut Rng::with_seed(seed);
        let (text, rules) = policy(rng);
        lab.apply(&text);
        let policy = Policy::parse(&text, Path::new("")).unwrap();
        let lists = Lists::load(&policy, Path::new("")).unwrap();
        let mut simulator = Simulator::new(compile(&policy, &lists).unwrap());
        let (program, mut expected) = (lab.ingress(), [0; 48]);
        for id in 0..1500 {
            let (frame, facts) = packet(rng, id);
            run(&program, &frame, rng);
            simulator.ingress(&frame, Duration::from_secs(id.into()));
            for (index, rule) in rules.iter().enumerate() {
                expected[index] += u64::from(matches(rule, &facts));
                let counted = simulator.counters().rules[index].admitted;
                let words = || policy.packet[index].in_words();
                assert_eq!(counted, expected[index], "{facts:?}\n{}", words());
            }
        }
        assert!(expected.iter().filter(|it| (1..1500).contains(*it)).count() > 24);
        let counted = lab.status().rules.into_iter().map(|it| it.counts.admitted);
        assert_eq!(Vec::from_iter(counted), expected, "seed {seed}");
    }
}

#[test]
fn each_key_matches_as_the_model_says() {
    hold_to_the_model(0..2, |program, frame, _| assert!(program.passes(frame)));
}

#[test]
fn host_only_on_split_frames_too() {
    hold_to_the_model(2..8, |program, frame, rng| {
        let first = rng.usize(14..frame.len().min(120));
        assert_eq!(program.verdict_when_split(frame, first), Verdict::Pass);
    });
}

#[test]
fn limit_set_writes_a_block_rule_that_explain_and_check_know() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(&quota("game", 5, ""));
    let said = lab.limiter(
        "limit set game --rate 0/s --ports udp/27015 --to 192.0.2.0/24 --except-payload ffff,4753",
    );
    let words = "Blocks UDP at 192.0.2.0/24 to port 27015, but not with payload ffff or 4753";
    for text in [
        said,
        lab.limiter("check"),
        lab.limiter("explain 198.51.100.1"),
    ] {
        assert_mentions(&text, &[words]);
    }
    let player = Packet::udp(Family::V4.caller(1), 27015).payload(*b"GS");
    assert_eq!(
        (lab.deliver(&player.times(20)), passed(&lab, 1, 27015)),
        (20, 0)
    );
    lab.limiter("limit set each --per destination,port --rate 1/h --burst 7");
    assert_eq!(
        [1, 2, 1].map(|port| passed(&lab, port as u8, port)),
        [7, 7, 0]
    );
}
