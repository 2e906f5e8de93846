//! Which TCP segments belong to a connection, and who opened it.

use super::records::{Record, Records, Seconds};
use super::{Flow, make_known};
use crate::hash::Hash;
use crate::machine::{Machine, Shared, Socket};
use crate::packet::{Packet, TcpFlags};
use bytemuck::Zeroable;

/// Longer than Linux waits between two retransmissions of a SYN or SYN-ACK.
const HANDSHAKE_FOR: u32 = 64;
/// About five days, as in conntrack.
const OPEN_FOR: u32 = 400_000;
const CLOSING_FOR: u32 = 120;
/// An open connection's record is written again once it is this old.
const REFRESH_AFTER: u32 = 30;

const CLOSING: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opener {
    Local = 0,
    Remote = 1,
}

impl Opener {
    #[inline(always)]
    fn of(record: Record) -> Self {
        match record.state() & Self::Remote as u32 {
            0 => Self::Local,
            _ => Self::Remote,
        }
    }

    /// For a connection whose handshake was not seen.
    #[inline(always)]
    fn guess(shared: &Shared, flow: &Flow) -> Self {
        match shared.memory.is_ephemeral(flow.local_port) {
            true => Self::Local,
            false => Self::Remote,
        }
    }
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Connections {
    /// SYNs and SYN-ACKs sent. The key includes the number that answers them, so a source that
    /// never saw the segment gains nothing from its record.
    handshakes: Records<{ 1 << 16 }>,
    established: Records<{ 1 << 18 }>,
    /// Connections that XDP itself answers, by flow and by the number that they acknowledge.
    turned_away: Records<{ 1 << 15 }>,
}

/// How much of XDP's own side of a connection the caller has acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnedAway {
    Greeted,
    Told,
}

impl Connections {
    #[inline(always)]
    pub fn is_open(&self, flow: Hash, now: Seconds) -> bool {
        self.established
            .get(flow, now)
            .is_some_and(|record| record.state() & CLOSING == 0)
    }

    #[inline(always)]
    pub fn turn_away(&self, flow: Hash, acknowledged: u32, stage: TurnedAway, now: Seconds) {
        self.turned_away.put(
            flow.beside(acknowledged),
            stage as u32,
            now.plus(HANDSHAKE_FOR),
        );
    }

    #[inline(always)]
    pub fn turned_away(&self, flow: Hash, acknowledged: u32, now: Seconds) -> Option<TurnedAway> {
        match self
            .turned_away
            .get(flow.beside(acknowledged), now)?
            .state()
        {
            0 => Some(TurnedAway::Greeted),
            _ => Some(TurnedAway::Told),
        }
    }
}

/// Who opened the connection that this segment, which is no SYN, belongs to.
#[inline(always)]
pub fn arriving(
    machine: &impl Machine,
    flow: &Flow,
    packet: &Packet,
    now: Seconds,
) -> Option<Opener> {
    let shared = machine.shared();
    let tables = &shared.memory.tcp;
    let key = flow.key(shared);
    let record = tables.established.get(key, now);
    let is_reset = packet.tcp_flags.any(TcpFlags::RST);
    if let Some(record) = record
        && record.state() & CLOSING == 0
        && !is_reset
    {
        return Some(Opener::of(record));
    }

    // A closing record may be of an earlier connection on the same ports.
    let handshake = tables.handshakes.get(key.with(packet.acknowledged), now);
    let (opener, is_closing) = match (handshake, record) {
        (Some(handshake), _) => (Opener::of(handshake), is_reset),
        (None, Some(record)) => (Opener::of(record), true),
        (None, None) => match machine.socket_for(packet) {
            // The connection is older than the attachment, or its record was evicted.
            Socket::Connected => (Opener::guess(shared, flow), is_reset),
            Socket::OwedByCookie => (Opener::Remote, false),
            Socket::None => return None,
        },
    };
    // Only the host's own segments prolong a closing connection.
    if !is_closing || record.is_none_or(|record| record.state() & CLOSING == 0) {
        write(shared, flow, key, opener, is_closing, now);
    }
    Some(opener)
}

#[inline(always)]
pub fn leaving(shared: &Shared, flow: &Flow, packet: &Packet, has_data: bool, now: Seconds) {
    let tables = &shared.memory.tcp;
    let key = flow.key(shared);
    let flags = packet.tcp_flags;
    if flags.any(TcpFlags::SYN) {
        let opener = if flags.opens() {
            Opener::Local
        } else {
            Opener::Remote
        };
        let answer = key.with(packet.sequence.wrapping_add(1));
        return tables
            .handshakes
            .put(answer, opener as u32, now.plus(HANDSHAKE_FOR));
    }

    let ends = flags.any(TcpFlags::FIN | TcpFlags::RST);
    let (opener, is_closing) = match tables.established.get(key, now) {
        Some(record) if !ends && record.expires() > now.plus(OPEN_FOR - REFRESH_AFTER) => return,
        // Data shows that the reset which marked it as closing was forged.
        Some(record) => (
            Opener::of(record),
            ends || (record.state() & CLOSING != 0 && !has_data),
        ),
        // Anyone can draw a reset or a bare ACK with a forged segment, but not data.
        None if has_data && !flags.any(TcpFlags::RST) => (Opener::guess(shared, flow), ends),
        None => return,
    };
    write(shared, flow, key, opener, is_closing, now);
}

/// Whether the host could have sent the segment that an ICMP error quotes.
#[inline(always)]
pub fn was_sent(shared: &Shared, flow: &Flow, sequence: u32, now: Seconds) -> bool {
    let tables = &shared.memory.tcp;
    let key = flow.key(shared);
    tables.established.get(key, now).is_some()
        || tables
            .handshakes
            .get(key.with(sequence.wrapping_add(1)), now)
            .is_some()
}

pub fn establish(shared: &Shared, key: Hash, opener: Opener, now: Seconds) {
    shared
        .memory
        .tcp
        .established
        .put(key, opener as u32, now.plus(OPEN_FOR));
}

#[inline(always)]
fn write(shared: &Shared, flow: &Flow, key: Hash, opener: Opener, is_closing: bool, now: Seconds) {
    let (state, lifetime) = match is_closing {
        true => (opener as u32 | CLOSING, CLOSING_FOR),
        false => (opener as u32, OPEN_FOR),
    };
    shared
        .memory
        .tcp
        .established
        .put(key, state, now.plus(lifetime));
    if opener == Opener::Remote {
        make_known(shared, flow, now);
    }
}
