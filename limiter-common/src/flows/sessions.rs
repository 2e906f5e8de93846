//! Which peers the host has accepted for a session over UDP or a tunnel protocol.
//!
//! The evidence is always something that the host sends, that is no echo, and that a forged packet
//! cannot draw from it.

use super::flow::Flow;
use super::known::{self, Rank};
use super::maps::FlowMaps;
use super::payload;
use super::ports::Port;
use super::records::CoarseTime;
use super::services;
use crate::hash::Hash;
use crate::packet::{Frame, Packet, Shape, field};

/// About an hour without a packet from the peer.
const SESSION_FOR: u32 = 3400;
const REFRESH_AFTER: u32 = 30;
/// Longer than QUIC servers wait for a handshake to finish.
const HANDSHAKE_FOR: u32 = 64;
/// WireGuard gives up a handshake's keys after three minutes.
const INDEX_FOR: u32 = 180;

const IKE: u16 = 500;
const IPSEC_NAT: u16 = 4500;
const OPENVPN: u16 = 1194;

// OpenVPN's opcodes, which are the top five bits of its first byte.
const OPENVPN_CONTROL: u8 = 4;
const OPENVPN_DATA_V1: u8 = 6;
const OPENVPN_SERVER_RESET: u8 = 8;
const OPENVPN_DATA_V2: u8 = 9;

/// An overlay's source port is a hash of the inner packet, so its sessions go by the other alone.
#[inline(always)]
fn session_flow(flow: Flow, shape: Shape, packet: &Packet) -> Flow {
    match shape {
        Shape::Overlay => Flow {
            remote_port: 0,
            local_port: packet.destination_port,
            ..flow
        },
        _ => flow,
    }
}

#[inline(always)]
fn establish<M: FlowMaps>(maps: &M, flow: &Flow, key: Hash, now: CoarseTime) {
    maps.put(&maps.sessions().established, key, 0, now.plus(SESSION_FOR));
    let port = maps.ports().get(flow.protocol, flow.local_port);
    port.flag::<M>(Port::SESSIONS);
    known::renew(maps, flow, Some(Rank::Verified), now);
}

/// Whether an arriving packet is of a session.
#[inline(always)]
pub fn is_established<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    frame: &F,
    packet: &Packet,
    port: Port<'_>,
    now: CoarseTime,
) -> bool {
    let shape = Shape::of(frame, packet);
    let flow = &session_flow(Flow::arriving(packet), shape, packet);
    let (key, tables) = (flow.key(maps.keys()), maps.sessions());
    match tables.established.get(key, now) {
        Some(record) if record.expires() > now.plus(SESSION_FOR - REFRESH_AFTER) => return true,
        Some(_) => {}
        // A peer that has roamed. The host's next packet to it makes a record of its new address.
        None if shape == Shape::WireGuard => {
            let key = wireguard_index(maps, frame, packet, flow);
            return key.is_some_and(|(_, key)| tables.handshakes.get(key, now).is_some());
        }
        None if !port.has(Port::QUIC) => return false,
        // Only a peer that received the host's first packets knows the connection ID in them.
        None => {
            let offset = if shape == Shape::QuicLong { 6 } else { 1 };
            let id = frame.load(packet.payload_start() + offset);
            let key = id.map(|id| key.with(u32::from_ne_bytes(id)));
            if key.is_none_or(|key| tables.handshakes.get(key, now).is_none()) {
                return false;
            }
        }
    }
    establish(maps, flow, key, now);
    true
}

/// A WireGuard message's type, and a key for its first index. In a handshake that is the sender's
/// random choice, which the other end then puts in the same place in its data.
#[inline(always)]
fn wireguard_index<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    frame: &F,
    packet: &Packet,
    flow: &Flow,
) -> Option<(u8, Hash)> {
    let [kind, _, _, _, index @ ..] = frame.load::<8>(packet.payload_start())?;
    let key = services::key(maps, flow.local, flow.local_port);
    Some((kind, key.with(u32::from_ne_bytes(index))))
}

/// How much a packet from a stranger looks like the start of a session, or one that has moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resemblance {
    None,
    /// It goes to a port that has sessions, or is kept for them, or one byte fits.
    Weak,
    Strong,
}

#[inline(always)]
pub fn resemblance<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    frame: &F,
    packet: &Packet,
) -> Resemblance {
    let has_sessions = || {
        let port = maps.ports().get(packet.protocol, packet.destination_port);
        port.has(Port::SESSIONS) || matches!(packet.destination_port, IKE | IPSEC_NAT | OPENVPN)
    };
    match Shape::of(frame, packet) {
        Shape::None => Resemblance::None,
        Shape::OpenVpn => Resemblance::Weak,
        Shape::Opaque if has_sessions() => Resemblance::Weak,
        Shape::Opaque => Resemblance::None,
        _ => Resemblance::Strong,
    }
}

/// Learns from a datagram that the host sends, and says whether it is of a session.
#[inline(always)]
pub fn note_sent<M: FlowMaps, F: Frame + ?Sized>(
    maps: &M,
    frame: &F,
    packet: &Packet,
    now: CoarseTime,
) -> bool {
    let shape = Shape::of(frame, packet);
    let flow = &session_flow(Flow::leaving(packet), shape, packet);
    let is_of_session = is_or_establishes(maps, frame, packet, shape, flow, now);
    if is_of_session
        && shape == Shape::WireGuard
        && let Some((1 | 2, key)) = wireguard_index(maps, frame, packet, flow)
    {
        maps.put(&maps.sessions().handshakes, key, 0, now.plus(INDEX_FOR));
    }
    is_of_session
}

#[inline(always)]
fn is_or_establishes<M: FlowMaps, F: Frame + ?Sized>(
    maps: &M,
    frame: &F,
    packet: &Packet,
    shape: Shape,
    flow: &Flow,
    now: CoarseTime,
) -> bool {
    let (key, tables) = (flow.key(maps.keys()), maps.sessions());
    let port = maps.ports().get(flow.protocol, flow.local_port);
    if port.has(Port::SESSIONS) && tables.established.get(key, now).is_some() {
        return true;
    }
    let is_evidence = match shape {
        Shape::None => false,
        Shape::IpTunnel | Shape::QuicLong => true,
        // Its own header, then Ethernet and ARP or IP.
        Shape::Overlay => packet.udp_bytes() >= 8 + 28,
        Shape::WireGuard => is_wireguard(frame, packet),
        Shape::Dtls => is_past_dtls_handshake(frame, packet),
        Shape::Opaque | Shape::OpenVpn => completes_evidence(maps, frame, packet, key, port, now),
    };
    if !is_evidence {
        return false;
    }
    if shape != Shape::IpTunnel {
        // An echo can be told only if its request was recorded.
        let requests = maps.ports().get(packet.protocol, packet.source_port);
        let is_blind = requests.unrecorded_until() > now && !requests.is_served(now);
        let ends = Flow::leaving(packet).key(maps.keys());
        if is_blind
            || maps.ports().is_attaching()
            || payload::is_echo(maps, frame, packet, ends, now)
        {
            return false;
        }
    }
    if shape == Shape::QuicLong {
        if let Some(id) = source_connection_id(frame, packet) {
            port.flag::<M>(Port::SESSIONS | Port::QUIC);
            for key in [key, key.with(id)] {
                maps.put(&tables.handshakes, key, 0, now.plus(HANDSHAKE_FOR));
            }
        }
        return false;
    }
    // A QUIC server may send data in answer to a forged first packet.
    if port.has(Port::QUIC) && tables.handshakes.get(key, now).is_some() {
        maps.put(&tables.handshakes, key, 0, now.plus(HANDSHAKE_FOR));
        return false;
    }
    establish(maps, flow, key, now);
    true
}

/// WireGuard sends each of these only to a peer whose key it has.
#[inline(always)]
fn is_wireguard<F: Frame + ?Sized>(frame: &F, packet: &Packet) -> bool {
    let Some(bytes) = frame.load::<24>(packet.payload_start()) else {
        return false;
    };
    let word = |at: usize| u32::from_le_bytes(field(&bytes, at));
    let (index, counter_high, ciphertext) = (word(4), word(12), word(20));
    let has_its_length = match bytes[0] {
        1 => packet.udp_bytes() == 148,
        2 => packet.udp_bytes() == 92,
        _ => packet.udp_bytes() >= 32 && counter_high == 0,
    };
    has_its_length && index != 0 && ciphertext != 0
}

/// Whether the first record is encrypted, or opens the last flight of the handshake.
#[inline(always)]
fn is_past_dtls_handshake<F: Frame + ?Sized>(frame: &F, packet: &Packet) -> bool {
    const CHANGE_CIPHER: u8 = 20;
    const HANDSHAKE: u8 = 22;
    const NEW_SESSION_TICKET: u8 = 4;
    match frame.load::<16>(packet.payload_start()) {
        Some([_, _, _, 0, 1..=0xff, 0, .., high, low, _, _, _]) => {
            u32::from(u16::from_be_bytes([high, low])) + 13 <= packet.udp_bytes().into()
        }
        Some([CHANGE_CIPHER, _, _, 0, 0, .., 0, 1, 1, _, _]) => true,
        Some([HANDSHAKE, _, _, 0, 0, .., NEW_SESSION_TICKET, _, _]) => true,
        _ => false,
    }
}

/// The first four bytes of the ID that the sender of a long header chose for itself.
#[inline(always)]
fn source_connection_id<F: Frame + ?Sized>(frame: &F, packet: &Packet) -> Option<u32> {
    let lengths = packet.payload_start() + 5;
    let [destination_bytes] = frame.load(lengths)?;
    match frame.load(lengths + 1 + usize::from(destination_bytes))? {
        [4..=20, a, b, c, d] => Some(u32::from_ne_bytes([a, b, c, d])),
        _ => None,
    }
}

/// Whether this packet, with the host's earlier ones on its flow, shows a protocol that has no
/// fixed bytes to know it by.
#[inline(always)]
fn completes_evidence<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    frame: &F,
    packet: &Packet,
    flow: Hash,
    port: Port<'_>,
    now: CoarseTime,
) -> bool {
    /// Out of 16. A real stream gets there in about seven packets, and a server's few kinds of
    /// answer never do.
    const RANDOM: u32 = 5;
    /// A stateless reset is no longer than the shortest datagram that QUIC must carry.
    const LONGEST_RESET: u16 = 1200;
    const IKE_AUTH: u8 = 35;

    let Some(bytes) = frame.load::<24>(packet.payload_start()) else {
        return false;
    };
    let start = u64::from_be_bytes(field(&bytes, 0));
    // The flag of an answer, and then one question or nothing at all.
    if matches!(
        bytes,
        [_, _, 0x80..=0xff, _, 0, 1, ..] | [_, _, 0x80..=0xff, _, 0, 0, 0, 0, ..]
    ) {
        return false;
    }
    let (opcode, first_two) = (bytes[0] >> 3, [bytes[0], bytes[1]]);
    if packet.source_port == IPSEC_NAT {
        // IKE, which gets this far only after a key exchange; or ESP, which counts its packets.
        return match start >> 32 {
            0 => bytes[4 + 17] == 0x20 && bytes[4 + 18] == IKE_AUTH,
            _ => follows(maps, flow, start, start.wrapping_add(1)),
        };
    }
    let is_openvpn = match opcode {
        // Its session ID comes again in a control packet once the client has acknowledged it.
        OPENVPN_SERVER_RESET | OPENVPN_CONTROL => {
            let session = flow.with((start >> 16) as u32);
            let variety = variety(maps, session, [opcode, bytes[13] ^ bytes[23]]);
            variety >= 2
                && opcode == OPENVPN_CONTROL
                && !payload::repeats_start(maps, flow, first_two, now)
        }
        // With an AEAD cipher, data packets are counted in the clear.
        OPENVPN_DATA_V1 if bytes[1] == 0 => follows(maps, flow, start >> 24, (start >> 24) + 1),
        OPENVPN_DATA_V2 if bytes[4] == 0 => follows(maps, flow, start, start + 1),
        _ => false,
    };
    if is_openvpn {
        return true;
    }
    // With older ciphers, or a static key, only its port tells it from noise.
    if packet.source_port == OPENVPN {
        let variety = variety(maps, flow, [bytes[8], bytes[23]]);
        return opcode != OPENVPN_SERVER_RESET && variety >= RANDOM;
    }
    // A QUIC connection that has migrated, or whose handshake was not seen: the peer's connection
    // ID is constant and random, between a scrambled first byte and ciphertext.
    let id = (start >> 24) as u32;
    if bytes[0] >= 0x80 || id & 0x00ff_ff00 == 0 {
        return false;
    }
    let variety = variety(maps, flow.with(id).with(now.0 >> 6), [bytes[0], bytes[23]]);
    let is_quic = match port.has(Port::QUIC) {
        true => variety >= 2 || packet.udp_bytes() > LONGEST_RESET,
        false => variety >= RANDOM,
    };
    is_quic && !payload::repeats_start(maps, flow, first_two, now)
}

/// Whether the flow's last such packet announced `this`. Announces `next`.
#[inline(always)]
fn follows(maps: &impl FlowMaps, flow: Hash, this: u64, next: u64) -> bool {
    let word = flow.pick(&maps.recent().evidence);
    let announced = word.get();
    word.set(next ^ flow.0);
    announced == this ^ flow.0
}

/// How many values the low four bits of each byte have had under `key`: the lesser count.
#[inline(always)]
fn variety(maps: &impl FlowMaps, key: Hash, [first, second]: [u8; 2]) -> u32 {
    let key = Hash::of(key.0);
    let (word, tag) = (key.pick(&maps.recent().evidence), key.0 << 32);
    let before = word.get();
    let earlier = if (before ^ tag) >> 32 == 0 {
        before
    } else {
        tag
    };
    let seen = earlier | 1 << (first & 15) | 1 << 16 << (second & 15);
    if seen != before {
        word.set(seen);
    }
    let count = |bits: u64| (bits as u16).count_ones();
    count(seen).min(count(seen >> 16))
}
