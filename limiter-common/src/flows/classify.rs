//! What a packet counts as, and which tracker learns from it.

use bytemuck::{Pod, Zeroable};

use super::flow::{Flow, Opener, Sender};
use super::maps::FlowMaps;
use super::ports::Port;
use super::records::CoarseTime;
use super::udp::BusiestPort;
use super::{egress, services, sessions, tcp, udp};
use crate::address::Address;
use crate::packet::{Frame, Kind, Packet, TCP, UDP, parse_quoted};
use crate::traffic::Traffic;

/// What an arriving packet counts as, by its headers alone.
#[inline(always)]
pub fn apparent_traffic(packet: &Packet) -> Traffic {
    match packet.kind {
        Kind::Udp => Traffic::Udp,
        Kind::Tcp if packet.tcp_flags.opens() => Traffic::TcpSyn,
        Kind::Tcp => Traffic::TcpStray,
        Kind::EchoRequest | Kind::EchoReply | Kind::IcmpError | Kind::Icmp => Traffic::Icmp,
        Kind::Other | Kind::Unreadable | Kind::HiddenL4 | Kind::LaterFragment => Traffic::Other,
    }
}

/// What a packet of the three commonest floods counts as, which takes no search of the records.
#[inline(always)]
pub fn obvious_traffic(maps: &impl FlowMaps, packet: &Packet) -> Option<Traffic> {
    if packet.kind == Kind::Udp {
        let port = maps.ports().get(UDP, packet.destination_port);
        return (!port.has(Port::CLIENT | Port::SESSIONS | Port::BEFORE_NAT))
            .then_some(Traffic::Udp);
    }
    if packet.tcp_flags.opens() {
        return Some(Traffic::TcpSyn);
    }
    (packet.kind == Kind::EchoRequest).then_some(Traffic::Icmp)
}

/// What a TCP segment that is no SYN counts as; `None` for a reply to what this host began.
#[inline(always)]
pub fn classify_tcp(maps: &impl FlowMaps, packet: &Packet, now: CoarseTime) -> Option<Traffic> {
    match tcp::arriving(maps, packet, now).or_else(|| egress::opener(maps, packet, now)) {
        Some(Opener::Local) => None,
        Some(Opener::Remote) => Some(Traffic::Tcp),
        None => Some(Traffic::TcpStray),
    }
}

#[inline(always)]
fn is_begun(maps: &impl FlowMaps, packet: &Packet, now: CoarseTime) -> bool {
    udp::is_reply(maps, Flow::arriving(packet).key(maps.keys()), now)
}

/// The same of any other packet that is not [obvious](obvious_traffic).
#[inline(always)]
pub fn classify_datagram<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    frame: &F,
    packet: &Packet,
    now: CoarseTime,
) -> Option<Traffic> {
    let is_reply = match packet.kind {
        Kind::Udp | Kind::Other => {
            let port = maps.ports().get(packet.protocol, packet.destination_port);
            if port.has(Port::CLIENT) && is_begun(maps, packet, now) {
                return None;
            }
            if port.has(Port::SESSIONS) && sessions::is_established(maps, frame, packet, port, now)
            {
                return Some(Traffic::Session);
            }
            false
        }
        Kind::EchoReply => is_begun(maps, packet, now),
        Kind::IcmpError => parse_quoted(frame, packet).is_some_and(|quoted| {
            let key = Flow::leaving(&quoted).key(maps.keys());
            match quoted.protocol {
                TCP => tcp::was_sent(maps, key, quoted.sequence, now),
                _ => {
                    maps.conversations().begun.get(key, now).is_some()
                        || maps.sessions().established.get(key, now).is_some()
                }
            }
        }),
        _ => false,
    };
    let is_reply = is_reply || egress::is_reply(maps, packet, now);
    (!is_reply).then(|| apparent_traffic(packet))
}

/// What one CPU keeps, so that a flood's admitted packets need no records.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tracker {
    busiest_port: BusiestPort,
    /// The last destination whose answers were known to be in sight.
    two_way: Address,
}

/// Whether [`note_admitted`] could learn anything.
#[inline(always)]
pub fn may_begin_flow(
    maps: &impl FlowMaps,
    tracker: &mut Tracker,
    packet: &Packet,
    now: CoarseTime,
) -> bool {
    match packet.kind {
        Kind::Udp | Kind::Other => udp::needs_record(maps, &mut tracker.busiest_port, packet, now),
        kind => kind == Kind::Tcp && packet.destination != tracker.two_way,
    }
}

/// Learns from a packet that belongs to no flow and is going up the stack.
#[inline(always)]
pub fn note_admitted<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    tracker: &mut Tracker,
    frame: &F,
    packet: &Packet,
    now: CoarseTime,
) {
    match packet.kind {
        Kind::Tcp if services::is_two_way(maps, packet.destination, now) => {
            tracker.two_way = packet.destination;
        }
        Kind::Tcp => tcp::note_admitted(maps, packet, now),
        _ => {
            udp::note_request(maps, &tracker.busiest_port, frame, packet, now);
            egress::note_request(maps, packet, now);
        }
    }
}

/// Learns from anything but TCP that the host sends or forwards. See [`udp::note_sent`] for
/// `is_calm`.
#[inline(always)]
pub fn note_datagram_sent<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    frame: &F,
    packet: &Packet,
    sender: Sender,
    is_calm: impl FnOnce() -> bool,
    now: CoarseTime,
) {
    match packet.kind {
        Kind::Udp | Kind::Other if !sessions::note_sent(maps, frame, packet, now) => {
            udp::note_sent(maps, frame, packet, sender, is_calm, now);
        }
        Kind::EchoRequest => udp::begin(maps, &Flow::leaving(packet), now),
        _ => return,
    }
    egress::note_sent(maps, packet, now);
}
