//! Which UDP, ICMP and other datagrams are replies.
//!
//! A server's answer looks like the start of a conversation, and must not exempt its caller. So
//! a port that is seen to answer a call is marked as served, and nothing sent to it is a reply.
//! A few calls mark nothing: otherwise a flood at random ports would mark them all.

use bytemuck::{Pod, Zeroable};

use super::records::{Record, Records, Seconds};
use super::{Flow, UDP, make_known};
use crate::machine::Shared;
use crate::packet::Packet;
use crate::word::Word;

const CONVERSATION_FOR: u32 = 120;
/// How long a server may take over its answer.
const CALL_FOR: u32 = 30;
const SERVED_FOR: u32 = 120;
/// A caller is known after an exchange this long (just under ten seconds)…
const KNOWN_AFTER: u32 = 9;
/// …with no gap this long. Chance repeats in a random flood do not string together so.
const LONGEST_GAP: u32 = 5;

/// Marking every ephemeral port this way would take a million admitted packets a second.
const BESIEGED_LEAD: u32 = 1024;

/// A service's word is zero, this, or the time until which it is served.
const HAS_BEGUN: u64 = 1;

#[derive(Zeroable)]
#[repr(C)]
pub struct Datagrams {
    /// A word for each UDP port, then one for each other IP protocol.
    services: [Word; (1 << 16) + (1 << 8)],
    /// The latest calls. It is written unread, and is small enough to stay in cache.
    calls: [Word; 1 << 15],
    conversations: Records<{ 1 << 16 }>,
    /// Callers on their way to being known. The state is the exchange's age.
    exchanges: Records<{ 1 << 16 }>,
}

impl Datagrams {
    #[inline(always)]
    fn service(&self, protocol: u8, port: u16) -> &Word {
        match protocol == UDP {
            true => &self.services[usize::from(port)],
            false => &self.services[(1 << 16) + usize::from(protocol)],
        }
    }

    /// False for a served or unused port, to which nothing is a reply.
    #[inline(always)]
    pub fn has_begun(&self, protocol: u8, port: u16) -> bool {
        self.service(protocol, port).get() == HAS_BEGUN
    }

    #[inline(always)]
    pub fn serve(&self, protocol: u8, port: u16, now: Seconds) {
        let (service, until) = (self.service(protocol, port), now.plus(SERVED_FOR).0.into());
        if service.get() != until {
            service.set(until);
        }
    }
}

#[inline(always)]
pub fn is_reply(shared: &Shared, flow: &Flow, now: Seconds) -> bool {
    let tables = &shared.memory.datagrams;
    if !tables.has_begun(flow.protocol, flow.local_port) {
        return false;
    }
    let key = flow.key(shared);
    let Some(record) = tables.conversations.get(key, now) else {
        return false;
    };
    // One request may be answered by a long stream.
    if record.expires() < now.plus(CONVERSATION_FOR / 2) {
        tables.conversations.put(key, 0, now.plus(CONVERSATION_FOR));
    }
    true
}

#[inline(always)]
pub fn was_begun(shared: &Shared, flow: &Flow, now: Seconds) -> bool {
    shared
        .memory
        .datagrams
        .conversations
        .get(flow.key(shared), now)
        .is_some()
}

/// The port that most of one CPU's calls go to, found by a majority vote.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BusiestPort {
    port: u32,
    lead: u32,
}

impl BusiestPort {
    /// Counts a call, and says whether its port is far ahead of all others.
    #[inline(always)]
    fn is_besieged(&mut self, protocol: u8, port: u16) -> bool {
        let port = u32::from(protocol) << 16 | u32::from(port);
        if self.port != port {
            *self = match self.lead {
                0 => Self { port, lead: 0 },
                lead => Self {
                    lead: lead - 1,
                    ..*self
                },
            };
            return false;
        }
        if self.lead < 2 * BESIEGED_LEAD {
            self.lead += 1;
        }
        self.lead > BESIEGED_LEAD
    }
}

#[inline(always)]
pub fn note_call(shared: &Shared, busiest: &mut BusiestPort, packet: &Packet, now: Seconds) {
    let tables = &shared.memory.datagrams;
    // A besieged port counts as served, which spares its flood a write that all CPUs contend for.
    if busiest.is_besieged(packet.protocol, packet.destination_port) {
        let service = tables.service(packet.protocol, packet.destination_port);
        let (served_until, needed) = (service.get(), now.plus(CALL_FOR).0.into());
        if served_until != HAS_BEGUN {
            if served_until < needed {
                service.set(needed);
            }
            return;
        }
    }
    let key = Flow::arriving(packet).key(shared);
    key.pick(&tables.calls)
        .set(Record::new(key, 0, now.plus(CALL_FOR)).0);
}

#[inline(always)]
pub fn begin(shared: &Shared, flow: &Flow, now: Seconds) {
    let tables = &shared.memory.datagrams;
    tables
        .conversations
        .put(flow.key(shared), 0, now.plus(CONVERSATION_FOR));
    let service = tables.service(flow.protocol, flow.local_port);
    if service.get() != HAS_BEGUN {
        service.set(HAS_BEGUN);
    }
}

#[inline(always)]
pub fn leaving(shared: &Shared, flow: &Flow, is_connected: impl FnOnce() -> bool, now: Seconds) {
    let tables = &shared.memory.datagrams;
    let key = flow.key(shared);
    let served_until = tables.service(flow.protocol, flow.local_port).get();
    // A reply that came before its conversation was recorded was noted as a call.
    let answers = served_until > u64::from(now.0).max(HAS_BEGUN)
        || (Record(key.pick(&tables.calls).get()).holds(key, now)
            && tables.conversations.get(key, now).is_none());
    // A connected socket on an ephemeral port is a client, whatever was forged at that port. Just
    // after an attach, when nobody saw who spoke first, so is one that talks to a fixed port.
    let memory = &shared.memory;
    let is_client = || {
        is_connected() || (memory.is_newly_attached(now) && !memory.is_ephemeral(flow.remote_port))
    };
    if !answers || (memory.is_ephemeral(flow.local_port) && is_client()) {
        return begin(shared, flow, now);
    }

    tables.serve(flow.protocol, flow.local_port, now);
    let expires = now.plus(LONGEST_GAP);
    let age = tables.exchanges.get(key, now).map_or(0, |record| {
        (record.state() + expires.0.saturating_sub(record.expires().0)).min(KNOWN_AFTER)
    });
    tables.exchanges.put(key, age, expires);
    if age == KNOWN_AFTER {
        make_known(shared, flow, now);
    }
}
