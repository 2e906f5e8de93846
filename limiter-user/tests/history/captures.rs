//! Captures: their link layers, their direction, and the packet rules over them.

use std::net::IpAddr;

use limiter_tests::{Outcome, Packet, Tcp, corpus, pcap};

use crate::{Workdir, totals};

const ETHERNET: u32 = 1;

fn source(last: u8) -> IpAddr {
    [198, 51, 100, last].into()
}

fn with_packet_rule(keys: &str) -> Workdir {
    let dir = Workdir::new();
    dir.write(
        "limiter.toml",
        format!("[[packet]]\nname = \"all\"\n{keys}"),
    );
    dir
}

/// One frame every 10 ms.
fn capture(link: u32, frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    pcap(
        link,
        (0..)
            .map(|index| std::time::Duration::from_millis(10 * index))
            .zip(frames),
    )
}

/// Three seconds of DNS clients, and NTP reflection at 2,000 packets a second from `start`.
fn reflection_from(start: u32) -> Vec<u8> {
    let at = |tick: u32| std::time::Duration::from_micros(500) * tick;
    let client = |tick: u32| Packet::udp(source((tick / 40 % 100) as u8), 53);
    let reflector = |tick: u32| Packet::udp(source(200 + (tick % 20) as u8), 80).source_port(123);
    let frames = (0..8000).filter_map(|tick| match tick % 40 {
        0 => Some((at(tick), client(tick).frame())),
        _ => (tick >= start * 2000).then(|| (at(tick), reflector(tick).sized(482).frame())),
    });
    pcap(ETHERNET, frames)
}

#[test]
fn replay_mitigates_a_flood_and_advise_leaves_it_out() {
    let dir = Workdir::new();
    dir.write("limiter.toml", "[auto]\nfloor = \"500/s\"");
    let report = dir.replay(reflection_from(3));
    let [_, _, refused] = totals(&report);
    assert!((1400..=1950).contains(&refused), "{refused}");
    let attacks = report["attacks"].as_array().unwrap();
    let words = attacks[0]["signatures"][0]["words"].as_str().unwrap();
    assert!(
        attacks.len() == 1 && words.contains("source port 123"),
        "{words}"
    );
    let text = dir.limiter(&["replay", "access.log"]).succeeds();
    assert!(text.contains("name = \"auto-1-1\""), "{text}");

    let advice = dir.json(&["advise", "access.log"]);
    assert_eq!(advice["streams"][0]["worst_second"]["max"], 1.0);
    dir.write("access.log", reflection_from(0));
    let error = dir.limiter(&["advise", "access.log"]).fails_with(1);
    assert!(error.contains("during an attack"), "{error}");
}

#[test]
fn a_client_that_would_connect_through_an_automatic_cookie_is_not_refused() {
    let dir = Workdir::new();
    dir.write("limiter.toml", "[auto]\nfloor = \"500/s\"");
    let traffic = |completes: bool| {
        let frames = (0..10_000).flat_map(|tick: u32| {
            let from = IpAddr::V4((0x6440_0000 + tick.wrapping_mul(7919) % (1 << 22)).into());
            let segment = |syn, sequence, acknowledges| {
                let header = Tcp {
                    syn,
                    sequence,
                    acknowledges,
                    ..Tcp::default()
                };
                Packet::tcp(from, 80, header)
            };
            let handshake = [
                segment(true, tick, None),
                segment(true, 70, Some(tick + 1)).reversed(),
                segment(false, tick + 1, Some(71)),
            ];
            let packets = match tick % 40 {
                0 if completes || tick < 6000 => 3,
                0 => 2,
                _ => usize::from(tick >= 6000),
            };
            let at = std::time::Duration::from_micros(500) * tick;
            handshake
                .map(|it| (at, it.frame()))
                .into_iter()
                .take(packets)
        });
        let report = dir.replay(pcap(ETHERNET, frames));
        assert_eq!(report["attacks"][0]["signatures"][0]["syn_cookies"], true);
        totals(&report)[2]
    };
    // A hundred clients come during the flood, most of them once it has been found.
    let spared = traffic(false) - traffic(true);
    assert!((50..=100).contains(&spared), "{spared}");
}

#[test]
fn the_capture_s_own_clock_refills_the_bucket_on_every_link_layer() {
    let dir = with_packet_rule("rate = \"10/s\"\nburst = 5\nmode = \"observe\"");
    for address in [source(7), "2001:db8:1::7".parse().unwrap()] {
        let frame = Packet::udp(address, 53).frame();
        let (ether_type, ip) = (&frame[12..14], &frame[14..]);
        for (link, packet) in [
            (ETHERNET, frame.clone()),
            (101, ip.to_vec()),
            (113, [&[0; 14], ether_type, ip].concat()),
            (276, [ether_type, &[0; 18], ip].concat()),
        ] {
            // Two seconds: the burst, and twenty more.
            let report = dir.replay(capture(link, vec![packet; 201]));
            assert_eq!(totals(&report), [201, 0, 176], "link {link}");
            assert_eq!(report["rules"][0]["paths"][0]["name"], "udp to port 53");
        }
    }
}

#[test]
fn a_byte_rule_counts_what_the_capture_cut_off() {
    let mut file = capture(ETHERNET, []);
    let frame = Packet::udp(source(7), 53).sized(1000).frame();
    for _ in 0..10 {
        file.extend(
            [0, 0, 64, 1000_u32]
                .iter()
                .flat_map(|field| field.to_le_bytes()),
        );
        file.extend(&frame[..64]);
    }
    let dir = with_packet_rule("rate = \"1kB/s\"\nburst = \"4kB\"");
    assert_eq!(totals(&dir.replay(&file)), [10, 0, 6]);
    // A capture that breaks off keeps what came before.
    assert_eq!(totals(&dir.replay(&file[..file.len() - 9])), [9, 1, 5]);
    file.extend([0; 4096]);
    assert_eq!(totals(&dir.replay(&file)), [10, 1, 6]);
}

#[test]
fn each_action_says_what_the_refused_would_have_got() {
    let syns = Packet::tcp(source(7), 80, Tcp::syn()).times(6);
    let datagrams = Packet::udp(source(7), 80).times(3);
    let file = capture(ETHERNET, syns.into_iter().chain(datagrams));
    for (action, answer) in [
        ("reject", "a reset"),
        ("challenge", "a SYN cookie"),
        ("http-429", "a handshake"),
    ] {
        let keys = "ports = 80\nper = 'subnet'\nrate = '1/h'\nburst = 2";
        let report = with_packet_rule(&format!("{keys}\naction = '{action}'")).replay(&file);
        let rule = &report["rules"][0];
        assert_eq!(
            [&rule["admitted"], &rule["refused"], &rule["answered"]],
            [2, 7, 4],
            "{action}"
        );
        let note = format!("4 would have got {answer}");
        assert!(report["notes"].to_string().contains(&note), "{report}");
    }
}

#[test]
fn the_host_s_own_packets_and_their_replies_are_not_limited() {
    let dir = with_packet_rule("rate = \"1/day\"\nburst = 1");
    let answer = |id: u16| Packet::udp(source(53), 40_000 + id).source_port(53);
    let lookups = (0..10).flat_map(|id| [answer(id).reversed().frame(), answer(id).frame()]);
    let callers = Packet::tcp(source(7), 443, Tcp::syn()).times(4);
    let report = dir.replay(capture(ETHERNET, lookups.chain(callers)));
    assert_eq!(totals(&report), [24, 0, 3]);
    assert!(report["notes"].to_string().contains("192.0.2.1"));
    assert_eq!(
        dir.json(&["replay", "access.log", "--all-inbound"])["refused"],
        21
    );
}

#[test]
fn advice_on_a_capture_admits_the_players_and_refuses_the_flooder() {
    let players = (0..3000).map(|index| Packet::udp(source((index % 20) as u8), 27_015).frame());
    let flood = Packet::udp(source(200), 27_015).times(600);
    let dir = Workdir::new();
    dir.write("game.pcap", capture(ETHERNET, players.chain(flood)));
    let advice = dir.json(&["advise", "game.pcap"]);
    dir.write("limiter.toml", advice["toml"].as_str().unwrap());
    let replay = dir.json(&["replay", "game.pcap"]);
    assert_eq!(replay["rules"], advice["outcome"]["rules"]);
    assert_eq!(replay["rules"][0]["callers_refused"], 1);
    assert_eq!(replay["rules"][0]["callers"][0]["caller"], "198.51.100.200");
}

#[test]
fn refused_packets_are_written_whole_with_their_own_times() {
    let dir = with_packet_rule("rate = '1/h'\nburst = 2");
    let frame = |number: u8| {
        let mut frame = Packet::udp(source(7), 53).sized(900).frame();
        frame[899] = number;
        frame
    };
    let timed = |number: u8| {
        (
            std::time::Duration::from_millis(number.into()),
            frame(number),
        )
    };
    dir.write("in.pcap", pcap(ETHERNET, (0..5).map(timed)));
    // The second run replaces the output of the first.
    for _ in 0..2 {
        let report = dir.json(&["replay", "in.pcap", "--refused", "out.pcap"]);
        assert_eq!(totals(&report), [5, 0, 3]);
    }
    let packets = |bytes: Vec<u8>| {
        let mut reader = pcap_file::pcap::PcapReader::new(&bytes[..]).unwrap();
        let next = || {
            reader
                .next_packet()
                .map(|it| it.map(|it| (it.timestamp(), it.data().to_vec())).unwrap())
        };
        Vec::from_iter(std::iter::from_fn(next))
    };
    let written = std::fs::read(dir.path("out.pcap")).unwrap();
    assert_eq!(packets(written), packets(pcap(ETHERNET, (2..5).map(timed))));

    dir.write("log", crate::line("192.0.2.1", 0, "/", "curl"));
    for (input, output, cause) in [
        ("out.pcap", "in.pcap", "would overwrite in.pcap"),
        ("out.pcap", "./out.pcap", "being replayed"),
        ("log", "new.pcap", "hold none"),
        ("in.pcap", "/dev/full", "cannot write"),
    ] {
        let error = dir
            .limiter(&["replay", input, "--refused", output])
            .fails_with(1);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn every_real_capture_is_read_whole() {
    let Some(folder) = corpus("captures") else {
        return;
    };
    if !limiter_tests::installed("tshark") {
        return;
    }
    let dir = with_packet_rule("rate = \"1/s\"\nburst = 1");
    for file in std::fs::read_dir(folder).unwrap() {
        let path = file.unwrap().path();
        let counted = std::process::Command::new("capinfos")
            .args(["-Trc", "-M"])
            .arg(&path)
            .succeeds();
        let packets: u64 = counted.split_whitespace().last().unwrap().parse().unwrap();
        let report = dir.json(&["replay", path.to_str().unwrap()]);
        assert_eq!(totals(&report)[..2], [packets, 0], "{path:?}");
    }
}
