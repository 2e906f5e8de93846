//! Which UDP, ICMP and other datagrams are replies.
//!
//! A server's answer looks like the start of a conversation, and must not exempt its caller. So
//! requests are recorded, a port that answers one is marked as served, and nothing sent to a served
//! port is a reply. Requests alone mark nothing, or a flood would turn clients into servers.

use bytemuck::{Pod, Zeroable};

use super::flow::{Flow, Sender};
use super::known::{self, Rank};
use super::maps::FlowMaps;
use super::ports::Port;
use super::records::{CoarseTime, Record};
use super::{fragments, payload, services};
use crate::hash::Hash;
use crate::packet::{Frame, Kind, Packet};

pub(super) const CONVERSATION_FOR: u32 = 120;
/// How long a server may take over its answer.
pub(super) const REQUEST_FOR: u32 = 30;
const SERVED_FOR: u32 = 120;
/// A caller is known after an exchange of this many steps (five seconds)…
const KNOWN_AFTER: u32 = 5;
/// …with no gap this long. Chance repeats in a random flood do not string together so.
const LONGEST_GAP: u32 = 5;
/// More newcomers than this at one port may be a flood that no rule counts yet. They are only
/// [`Rank::New`] until this age…
const MAX_NEWCOMERS: u64 = 500;
const SEEN_IN_CROWD_AFTER: u32 = 10;
/// …and their further steps are 2 to this power times as long, which comes to about ten minutes.
const CROWD_STEP_BITS: u32 = 7;

/// A request's state: a socket was listening when it came.
const HAD_LISTENER: u32 = 1;
/// A conversation's state: it may be older than the attach, and nobody saw who began it.
const ASSUMED: u32 = 1;
/// A port that sends more than this in a second on such a conversation is answering a flood.
const MAX_ASSUMED_RATE: u32 = 128;

/// The port that most of one CPU's requests go to, found by a majority vote.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BusiestPort {
    port: u32,
    lead: u32,
}

impl BusiestPort {
    const FLOODED_LEAD: u32 = 1024;

    #[inline(always)]
    fn count(&mut self, packet: &Packet) {
        let port = u32::from(packet.protocol) << 16 | u32::from(packet.destination_port);
        match self.lead {
            lead if self.port == port => self.lead = (lead + 1).min(2 * Self::FLOODED_LEAD),
            0 => self.port = port,
            lead => self.lead = lead - 1,
        }
    }

    #[inline(always)]
    fn is_flooded(&self, packet: &Packet) -> bool {
        self.lead > Self::FLOODED_LEAD && self.port as u16 == packet.destination_port
    }
}

#[inline(always)]
pub fn is_reply(maps: &impl FlowMaps, key: Hash, now: CoarseTime) -> bool {
    let begun = &maps.conversations().begun;
    let Some(record) = begun.get(key, now) else {
        return false;
    };
    // One request may be answered by a long stream.
    if record.expires() < now.plus(CONVERSATION_FOR / 2) {
        maps.put(begun, key, record.state(), now.plus(CONVERSATION_FOR));
    }
    true
}

/// Counts an admitted request, and says whether it needs a record. A flood at a port with no
/// listener is spared that write, which all CPUs would contend for.
#[inline(always)]
pub fn needs_record(
    maps: &impl FlowMaps,
    busiest: &mut BusiestPort,
    packet: &Packet,
    now: CoarseTime,
) -> bool {
    busiest.count(packet);
    let port = maps.ports().get(packet.protocol, packet.destination_port);
    !busiest.is_flooded(packet)
        || port.unrecorded_until() != now.plus(REQUEST_FOR)
        || port.is_served(now)
}

#[inline(always)]
pub fn note_request<M: FlowMaps, F: Frame + ?Sized>(
    maps: &M,
    busiest: &BusiestPort,
    frame: &F,
    packet: &Packet,
    now: CoarseTime,
) {
    let (ports, until) = (maps.ports(), now.plus(REQUEST_FOR));
    let port = ports.get(packet.protocol, packet.destination_port);
    let is_ephemeral = ports.is_ephemeral(packet.destination_port);
    let is_flooded = busiest.is_flooded(packet);
    if is_flooded && port.is_served(now) {
        // So many requests overwrite one another before they are answered.
        port.serve::<M>(until);
    }
    // A client may yet take an ephemeral port, and must not be mistaken for a forwarded server.
    let may_skip = is_flooded
        && !is_ephemeral
        && !port.has(Port::CLIENT | Port::BEFORE_NAT)
        && !port.is_served(now);
    let has_listener =
        packet.kind == Kind::Udp && (is_ephemeral || may_skip) && maps.has_udp_listener(packet);
    if may_skip && !has_listener {
        port.skip_records::<M>(until);
    }
    let key = Flow::arriving(packet).key(maps.keys());
    let state = if has_listener { HAD_LISTENER } else { 0 };
    key.pick(&ports.requests)
        .set(Record::new(key, state, until).0);
    payload::note_heard(maps, frame, packet, key, now);
}

/// Records that the host began `flow`.
#[inline(always)]
pub fn begin(maps: &impl FlowMaps, flow: &Flow, now: CoarseTime) {
    record_conversation(maps, flow, flow.key(maps.keys()), 0, now);
}

#[inline(always)]
fn record_conversation<M: FlowMaps>(maps: &M, flow: &Flow, key: Hash, state: u32, now: CoarseTime) {
    let begun = &maps.conversations().begun;
    maps.put(begun, key, state, now.plus(CONVERSATION_FOR));
    let port = maps.ports().get(flow.protocol, flow.local_port);
    port.flag::<M>(Port::CLIENT);
    fragments::expect(maps, flow, now);
}

/// Records that the host answers requests on a port.
#[inline(always)]
pub fn serve<M: FlowMaps>(maps: &M, protocol: u8, port: u16, now: CoarseTime) {
    let port = maps.ports().get(protocol, port);
    port.serve::<M>(now.plus(SERVED_FOR));
}

/// Learns from a datagram that the host sends. `is_calm` says whether every `total` rule that
/// counts this flow's requests has tokens to spare.
#[inline(always)]
pub fn note_sent<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    frame: &F,
    packet: &Packet,
    sender: Sender,
    is_calm: impl FnOnce() -> bool,
    now: CoarseTime,
) {
    let flow = &Flow::leaving(packet);
    let key = flow.key(maps.keys());
    let port = maps.ports().get(flow.protocol, flow.local_port);
    if !port.is_served(now)
        && let Some(state) = conversation_state(maps, frame, packet, key, sender, now)
    {
        return record_conversation(maps, flow, key, state, now);
    }
    serve(maps, flow.protocol, flow.local_port, now);
    note_answer(maps, flow, key, is_calm, now);
}

#[inline(always)]
pub(super) fn request(maps: &impl FlowMaps, key: Hash, now: CoarseTime) -> Option<Record> {
    Some(Record(key.pick(&maps.ports().requests).get())).filter(|it| it.holds(key, now))
}

/// The state of the conversation that a datagram from an unserved port belongs to; `None` if it
/// answers a request.
#[inline(always)]
fn conversation_state<F: Frame + ?Sized>(
    maps: &impl FlowMaps,
    frame: &F,
    packet: &Packet,
    key: Hash,
    sender: Sender,
    now: CoarseTime,
) -> Option<u32> {
    let ports = maps.ports();
    let is_newly_attached = ports.is_newly_attached(now);
    if let Some(conversation) = maps.conversations().begun.get(key, now) {
        let is_assumed = conversation.state() == ASSUMED && is_newly_attached;
        return match is_assumed {
            true => (count_this_second(maps, key, now) <= MAX_ASSUMED_RATE).then_some(ASSUMED),
            false => Some(0),
        };
    }
    let Some(request) = request(maps, key, now) else {
        let port = ports.get(packet.protocol, packet.source_port);
        return match sender {
            Sender::Connected => Some(0),
            _ if port.unrecorded_until() > now => None,
            _ => Some(if ports.is_attaching() { ASSUMED } else { 0 }),
        };
    };
    // The peer spoke first, unless that was forged, or the flow is older than the attach.
    if packet.kind != Kind::Udp || payload::is_echo(maps, frame, packet, key, now) {
        return None;
    }
    if is_dns_query(frame, packet) {
        return Some(0);
    }
    if !ports.is_ephemeral(packet.source_port) {
        return None;
    }
    let calls_fixed_port = !ports.is_ephemeral(packet.destination_port);
    match (sender, request.state() == HAD_LISTENER) {
        (Sender::Connected | Sender::Unconnected, false) => Some(0),
        // A guest's sockets are out of sight, but no client calls from a privileged port.
        (_, false) if packet.destination_port < 1024 => Some(0),
        (Sender::Unconnected, true) if is_newly_attached && calls_fixed_port => Some(ASSUMED),
        _ => None,
    }
}

/// No server sends one in answer to anything.
#[inline(always)]
fn is_dns_query<F: Frame + ?Sized>(frame: &F, packet: &Packet) -> bool {
    packet.destination_port == 53
        && matches!(
            frame.load(packet.payload_start()),
            Some([_, _, ..0x08, _, 0, 1, 0, 0, 0, 0, _, _])
        )
}

#[inline(always)]
fn count_this_second(maps: &impl FlowMaps, key: Hash, now: CoarseTime) -> u32 {
    let key = key.with(now.0);
    let (word, tag) = (key.pick(&maps.recent().evidence), key.0 << 32);
    let count = match word.get() ^ tag {
        count @ ..=0xffff => count + 1,
        _ => 1,
    };
    word.set(tag | count);
    count as u32
}

/// A server answers forged sources too, so only an exchange in calm times makes a caller known.
#[inline(always)]
fn note_answer(
    maps: &impl FlowMaps,
    flow: &Flow,
    key: Hash,
    is_calm: impl FnOnce() -> bool,
    now: CoarseTime,
) {
    let (exchanges, expires) = (&maps.conversations().exchanges, now.plus(LONGEST_GAP));
    let mut age = 0;
    if let Some(record) = exchanges.get(key, now) {
        if record.expires() >= expires {
            return;
        }
        if is_calm() {
            age = record.state();
            let steps = |bits| (expires.0 >> bits) - (record.expires().0 >> bits);
            let is_crowded = age < SEEN_IN_CROWD_AFTER && is_crowded(maps, flow, now);
            age = match (is_crowded, age + steps(0)) {
                (_, young @ ..KNOWN_AFTER) => young,
                (true, _) => (age + steps(CROWD_STEP_BITS)).max(KNOWN_AFTER),
                (false, _) => SEEN_IN_CROWD_AFTER,
            };
        }
        let rank = match age {
            ..KNOWN_AFTER => None,
            KNOWN_AFTER..SEEN_IN_CROWD_AFTER => Some(Rank::New),
            SEEN_IN_CROWD_AFTER.. => Some(Rank::Seen),
        };
        known::renew(maps, flow, rank, now);
    }
    maps.put(exchanges, key, age, expires);
}

/// Counts a newcomer's step into the debt of its port, which each step of time repays by
/// [`MAX_NEWCOMERS`].
#[inline(always)]
fn is_crowded(maps: &impl FlowMaps, flow: &Flow, now: CoarseTime) -> bool {
    let repaid_at = services::key(maps, flow.local, flow.local_port).pick(&maps.recent().newcomers);
    let now = u64::from(now.0) * MAX_NEWCOMERS;
    let debt = repaid_at.get().saturating_sub(now);
    if debt < 4 * MAX_NEWCOMERS {
        repaid_at.set(now + debt + 1);
    }
    debt >= MAX_NEWCOMERS
}
