//! Floods. The detector was tuned on [`DEVELOPMENT`], and is judged on [`HELD_OUT`] too.

use std::net::Ipv4Addr;

use fastrand::Rng;

use crate::customers::GAME;
use crate::wire::{ACK, PSH, Packet, Peer, RST, SYN, bytes};

pub type Flood = fn(&mut Rng) -> Vec<Packet>;

pub const DEVELOPMENT: [(&str, Flood); 9] = [
    ("bare SYNs", bare_syns),
    ("ACKs", acks),
    ("NTP reflection", ntp_reflection),
    ("orphan fragments", orphan_fragments),
    ("random bytes at the game", game_junk),
    ("random ports", random_ports),
    ("pings", pings),
    ("GRE", gre),
    ("many protocols", many_protocols),
];

pub const HELD_OUT: [(&str, Flood); 10] = [
    ("dressed-up SYNs", dressed_syns),
    ("SYN-ACK reflection", syn_ack_reflection),
    ("fragmented DNS reflection", dns_reflection),
    ("one tool's DNS queries", dns_tool),
    ("a whole subnet", whole_subnet),
    ("random bytes at QUIC over IPv6", quic_junk),
    ("a botnet's data segments", botnet_segments),
    ("game queries", game_queries),
    ("resets", resets),
    ("several at once", several),
];

/// With the TTLs and ports of customers.
pub fn spoofed(random: &mut Rng) -> Peer {
    Peer::random(random, false)
}

/// One of a fixed set of hosts.
pub fn one_of(random: &mut Rng, hosts: u64) -> Peer {
    spoofed(&mut Rng::with_seed(1000 + random.u64(..hosts)))
}

fn junk(random: &mut Rng, least: usize, most: usize) -> Vec<u8> {
    let length = random.usize(least..=most);
    bytes(random, &[], length)
}

pub fn bare_syns(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).tcp(443, SYN, (20, random.u16(..)), &[])]
}

pub fn dressed_syns(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).tcp(443, SYN, (40, random.u16(..)), &[])]
}

fn acks(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).tcp(443, ACK, (32, random.u16(..)), &[])]
}

fn resets(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).tcp(random.u16(..), RST, (20, 0), &[])]
}

fn botnet_segments(random: &mut Rng) -> Vec<Packet> {
    vec![one_of(random, 300).tcp(80, PSH | ACK, (20, 1024), &junk(random, 512, 512))]
}

pub fn syn_ack_reflection(random: &mut Rng) -> Vec<Packet> {
    let server = Peer {
        port: [80, 443][random.usize(..2)],
        ..one_of(random, 5000)
    };
    let form = [(24, 29200), (40, 65160), (32, 8192)][random.usize(..3)];
    vec![server.tcp(random.u16(1024..), SYN | ACK, form, &[])]
}

pub fn ntp_reflection(random: &mut Rng) -> Vec<Packet> {
    let server = Peer {
        port: 123,
        ..one_of(random, 400)
    };
    vec![server.udp(GAME, &bytes(random, &[0xd7, 0, 3, 0x2a], 440))]
}

pub fn dns_reflection(random: &mut Rng) -> Vec<Packet> {
    let server = Peer {
        port: 53,
        ..one_of(random, 2000)
    };
    let answer = server.udp(random.u16(1024..), &junk(random, 1000, 4000));
    answer.fragments(random.u16(..))
}

pub fn orphan_fragments(random: &mut Rng) -> Vec<Packet> {
    let mut packet = spoofed(random).raw(17, &junk(random, 200, 1400));
    packet.fragment = [random.u16(..), random.u16(1..4000)];
    vec![packet]
}

pub fn game_junk(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).udp(GAME, &junk(random, 40, 200))]
}

fn game_queries(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).udp(GAME, b"\xff\xff\xff\xffTSource Engine Query\0")]
}

fn quic_junk(random: &mut Rng) -> Vec<Packet> {
    vec![Peer::random(random, true).udp(443, &junk(random, 1200, 1252))]
}

pub fn dns_tool(random: &mut Rng) -> Vec<Packet> {
    let [a, b] = random.u16(..).to_be_bytes();
    let query = bytes(random, &[a, b, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 12], 42);
    vec![spoofed(random).udp(53, &query)]
}

fn random_ports(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).udp(random.u16(..), &junk(random, 0, 1400))]
}

fn whole_subnet(random: &mut Rng) -> Vec<Packet> {
    let mut packet = spoofed(random).udp(80, &[0; 512]);
    packet.to = Ipv4Addr::new(192, 0, 2, random.u8(..)).into();
    vec![packet]
}

fn pings(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).raw(1, &bytes(random, &[8, 0], 1008))]
}

fn gre(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).raw(47, &bytes(random, &[0, 0, 8, 0], 540))]
}

fn many_protocols(random: &mut Rng) -> Vec<Packet> {
    vec![spoofed(random).raw(random.u8(140..=255), &junk(random, 20, 600))]
}

fn several(random: &mut Rng) -> Vec<Packet> {
    let floods = [
        bare_syns,
        ntp_reflection,
        game_junk,
        dns_tool,
        syn_ack_reflection,
        pings,
    ];
    floods[random.usize(..floods.len())](random)
}
