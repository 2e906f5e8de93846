//! Sessions are recognised from what the host sends, and nothing else earns one.

use std::time::Duration;

use limiter_common::traffic::Traffic;
use limiter_tests::Packet;
use limiter_tests::address::Family;

use crate::{Host, noise, stranger};

/// Makes the nth payload that one end sends. `end` is different for the two.
type Payload = fn(end: u8, n: u8) -> Vec<u8>;

fn starting(start: &[u8]) -> Vec<u8> {
    [start, &noise(96 - start.len())].concat()
}

/// Each with its IP protocol and its port.
const PROTOCOLS: [(&str, u8, u16, Payload); 14] = [
    ("WireGuard", 17, 51820, |end, n| {
        starting(&[4, 0, 0, 0, end, 9, 9, 9, n, 0, 0, 0, 0, 0, 0, 0])
    }),
    ("DTLS", 17, 5684, |_, n| {
        starting(&[23, 0xfe, 0xfd, 0, 1, 0, 0, 0, 0, 0, n, 0, 83])
    }),
    ("QUIC's data", 17, 443, |end, _| {
        starting(&[fastrand::u8(0x40..0x60), end, 7, 7, 7, 7, 7, 7, 7])
    }),
    ("OpenVPN", 17, 1195, |_, n| {
        starting(&[0x48, 0, 0, 1, 0, 0, 0, n])
    }),
    ("OpenVPN 2.4", 17, 1195, |_, n| {
        starting(&[0x30, 0, 0, 0, n])
    }),
    ("OpenVPN with a static key", 17, 1194, |_, _| noise(96)),
    ("ESP in UDP", 17, 4500, |end, n| {
        starting(&[0xc1, end, 0xc3, 4, 0, 0, 0, n])
    }),
    ("VXLAN", 17, 4789, |_, _| {
        starting(&[8, 0, 0, 0, 0, 0, 42, 0])
    }),
    ("Geneve", 17, 6081, |_, _| {
        starting(&[0, 0, 0x65, 0x58, 0, 0, 42, 0])
    }),
    ("ESP", 50, 0, |_, _| noise(96)),
    ("AH", 51, 0, |_, _| noise(96)),
    ("GRE", 47, 0, |_, _| starting(&[0, 0, 8, 0])),
    ("IPIP", 4, 0, |_, _| starting(&[0x45])),
    ("IPv6 in IP", 41, 0, |_, _| starting(&[0x60])),
];

#[test]
fn each_protocol_runs_free_whoever_speaks_first_after_idling_and_after_roaming() {
    fastrand::seed(1);
    for (name, protocol, port, payload) in PROTOCOLS {
        for (family, host_speaks_first) in Family::BOTH.into_iter().zip([false, true]) {
            let mut host = Host::with_quota(400, "per = 'total'");
            let junk = |n| Packet::udp(stranger(n), 9).frame();
            let is_overlay = matches!(port, 4789 | 6081);
            let packet = |caller, end, n| {
                let mut packet = match protocol {
                    17 => Packet::udp(family.caller(caller), port),
                    _ => Packet::bare(family.caller(caller), protocol),
                };
                if end == 1 {
                    packet = match is_overlay {
                        true => packet.source_port(port).reversed(),
                        false => packet.reversed(),
                    };
                }
                if is_overlay {
                    packet = packet.source_port(fastrand::u16(49152..));
                }
                packet.payload(payload(end, n)).ttl(60)
            };
            let converse = |host: &mut Host, caller, stage| {
                if host_speaks_first {
                    host.send(&packet(caller, 1, 0));
                }
                for n in 1..20 {
                    assert!(host.passes(&packet(caller, 2, n)), "{name}, {stage}");
                    host.send(&packet(caller, 1, n));
                }
                host.count(&Vec::from_iter((0..1000).map(junk)));
                let frames = Vec::from_iter((0..2000).map(|_| packet(caller, 2, 20).frame()));
                assert_eq!(host.count(&frames), 2000, "{name}, {stage}");
            };
            converse(&mut host, 1, "at first");
            host.now += Duration::from_secs(3000);
            let late = packet(1, 2, 21).frame();
            assert_eq!(host.verdict(&late).traffic(), Traffic::Session, "{name}");
            converse(&mut host, 2, "roaming under an empty total");
        }
    }
}

/// Makes the answer to the nth request.
type Server = fn(request: &[u8], n: u32) -> Vec<u8>;

/// Servers that answer anyone.
const SERVERS: [(&str, Server); 10] = [
    ("echo", |request, _| request.into()),
    ("echo and more", |request, _| [request, b"ok"].concat()),
    ("DNS that only sets a flag", |request, _| {
        let mut answer = request.to_vec();
        answer[2] |= 0x80;
        answer
    }),
    ("DNS", |request, n| {
        let header = [0x80 | request[2] & 0x79, 0x80, 0, 1, 0, n as u8, 0, 0, 0, 0];
        [&request[..2], &header, &request[12..]].concat()
    }),
    ("a transaction ID", |request, _| {
        [&request[..2], b"\x81\x80ok", &noise(40)].concat()
    }),
    ("a type", |request, _| {
        [&request[..1], b"a status line of the server's".as_slice()].concat()
    }),
    ("text", |_, n| format!("Hello{n:03} {n:030}").into()),
    ("a counter", |_, n| {
        [&n.to_le_bytes()[..], &noise(60)].concat()
    }),
    ("ciphertext", |_, _| noise(96)),
    ("QUIC's version negotiation", |request, n| {
        [&[0x80 | n as u8, 0, 0, 0, 0, 40, 7, 0], &request[..40]].concat()
    }),
];

#[test]
fn a_servers_flooder_stays_limited_whatever_bytes_it_sends() {
    fastrand::seed(2);
    let quic_initial: Payload = |_, _| starting(b"\xc3\0\0\0\x01\x04abcd\x04abcd");
    let payloads = PROTOCOLS.map(|it| (it.0, it.3));
    let mut host = Host::with_quota(200, "");
    let mut flooders = 0;
    for (port, (server, answer)) in (53..).zip(SERVERS) {
        for (name, payload) in payloads.into_iter().chain([("QUIC", quic_initial)]) {
            for source_port in [40_000, 4500, 4789, 1194, 53, port] {
                flooders += 1;
                let request = Packet::udp(stranger(flooders), port).source_port(source_port);
                let mut passed = 0;
                for n in 0..400 {
                    let mut bytes = payload(2, n as u8);
                    // What a careless DNS server completes.
                    bytes[2] &= if n % 2 == 0 { 0xff } else { 0x7f };
                    if host.passes(&request.clone().payload(&*bytes)) {
                        passed += 1;
                        host.answer(&request, answer(&bytes, n));
                    }
                }
                assert_eq!(passed, 200, "{name} from port {source_port} at {server}");
            }
        }
    }
}

#[test]
fn a_quic_peer_proves_itself_with_the_servers_connection_id() {
    let mut host = Host::with_quota(50, "");
    let long =
        |to: &[u8], from: &[u8]| starting(&[b"\xc3\0\0\0\x01\x08", to, b"\x08", from].concat());
    let short = |to: &[u8]| starting(&[&[fastrand::u8(0x40..0x60)], to].concat());
    for (caller, id, expected) in [(1, b"guessing", 49), (2, b"server's", 100)] {
        let request = Packet::udp(stranger(caller), 443);
        assert!(host.passes(&request.clone().payload(long(b"anything", b"client's"))));
        host.answer(&request, long(b"client's", b"server's"));
        // Data that the server sends before the handshake is done.
        (0..30).for_each(|_| host.answer(&request, short(b"client's")));
        assert_eq!(host.count(&request.payload(short(id)).times(100)), expected);
    }
}

#[test]
fn a_wireguard_peer_that_roams_is_known_by_the_hosts_index() {
    let mut host = Host::with_quota(5, "");
    let first = Packet::udp(stranger(1), 51820);
    let mut callers = (2..).map(stranger);
    let mut roams = |host: &mut Host, index: u8| {
        let data = starting(&[4, 0, 0, 0, index, 9, 9, 9]);
        let moved = Packet::udp(callers.next().unwrap(), 51820).payload(data);
        host.count(&moved.times(100))
    };
    // The second handshake renews the keys of a session.
    for index in [1, 2] {
        assert_eq!(roams(&mut host, index), 5);
        host.answer(&first, &starting(&[2, 0, 0, 0, index, 9, 9, 9])[..92]);
        host.now += Duration::from_secs(120);
        assert_eq!(roams(&mut host, index), 100);
    }
    assert_eq!(roams(&mut host, 1), 5);
}

#[test]
fn only_a_rule_that_names_sessions_counts_them() {
    let (_, _, port, payload) = PROTOCOLS[0];
    let request = Packet::udp(stranger(1), port).payload(payload(2, 0));
    for (keys, expected) in [("traffic = ['udp']", 100), ("traffic = ['session']", 5)] {
        let mut host = Host::with_quota(5, keys);
        host.passes(&request);
        host.answer(&request, payload(1, 0));
        assert_eq!(host.count(&request.times(100)), expected);
    }
}
