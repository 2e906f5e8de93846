//! What the host is in the middle of, learned from both directions of its traffic.
//!
//! Each kind of record has a table of its own, so what a flood can create never evicts what a
//! real caller has earned.

mod budgets;
mod datagrams;
mod fragments;
mod known;
mod records;
mod tcp;

pub use budgets::{Budget, spend};
use bytemuck::Zeroable;
pub use datagrams::BusiestPort;
pub use fragments::{FirstFragment, MOST_FRAGMENTS};
pub use known::{is_known, make_known};
use network_types::ip::IpProto;
pub use records::Seconds;
pub use tcp::{Opener, TurnedAway};

use crate::address::{Address, Family};
use crate::hash::Hash;
use crate::machine::{Machine, Shared};
use crate::packet::{Frame, Kind, Packet, parse_quoted};
use crate::traffic::Traffic;
use crate::word::Word;

const NEWLY_ATTACHED_FOR: u32 = 10;
const TCP: u8 = IpProto::Tcp as u8;
const UDP: u8 = IpProto::Udp as u8;

#[derive(Zeroable)]
#[repr(C)]
pub struct Memory {
    /// The ports that this host gives to its own connections: the first, and the last << 16.
    ephemeral_ports: Word,
    newly_attached_until: Word,
    budgets: budgets::Budgets,
    pub fragments: fragments::Fragments,
    pub datagrams: datagrams::Datagrams,
    pub tcp: tcp::Connections,
    known: known::Known,
}

// No set of records straddles two cache lines.
const _: () = assert!(core::mem::offset_of!(Shared, memory.tcp) % 64 == 0);

/// An exchange between this host, or a guest behind it, and a remote address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub family: Family,
    pub protocol: u8,
    pub remote: Address,
    pub remote_port: u16,
    pub local: Address,
    pub local_port: u16,
}

impl Flow {
    #[inline(always)]
    pub fn arriving(packet: &Packet) -> Self {
        Self {
            family: packet.family,
            protocol: packet.protocol,
            remote: packet.source,
            remote_port: packet.source_port,
            local: packet.destination,
            local_port: packet.destination_port,
        }
    }

    #[inline(always)]
    pub fn leaving(packet: &Packet) -> Self {
        Self::arriving(packet).reversed()
    }

    #[inline(always)]
    pub fn reversed(self) -> Self {
        Self {
            remote: self.local,
            remote_port: self.local_port,
            local: self.remote,
            local_port: self.remote_port,
            ..self
        }
    }

    #[inline(always)]
    pub fn key(&self, shared: &Shared) -> Hash {
        let ports = u64::from(self.remote_port) << 16 | u64::from(self.local_port);
        let detail = u64::from(self.protocol) << 32 | ports;
        shared.secret.pair(self.remote, self.local, detail)
    }
}

impl Memory {
    pub fn note_attach(&self, now: Seconds) {
        self.newly_attached_until
            .set(now.plus(NEWLY_ATTACHED_FOR).0.into());
    }

    #[inline(always)]
    fn is_newly_attached(&self, now: Seconds) -> bool {
        self.newly_attached_until.get() > now.0.into()
    }

    pub fn set_ephemeral_ports(&self, first: u16, last: u16) {
        self.ephemeral_ports
            .set(u64::from(last) << 16 | u64::from(first));
    }

    #[inline(always)]
    pub fn is_ephemeral(&self, port: u16) -> bool {
        let range = self.ephemeral_ports.get();
        (range as u16..=(range >> 16) as u16).contains(&port)
    }
}

/// What an arriving packet counts as, by its headers alone.
#[inline(always)]
pub fn apparent_traffic(packet: &Packet) -> Traffic {
    match packet.kind {
        Kind::Udp => Traffic::Udp,
        Kind::Tcp if packet.tcp_flags.opens() => Traffic::TcpSyn,
        Kind::Tcp => Traffic::TcpStray,
        Kind::EchoRequest | Kind::EchoReply | Kind::IcmpError | Kind::Icmp => Traffic::Icmp,
        Kind::Other | Kind::Unreadable | Kind::Concealed | Kind::LaterFragment => Traffic::Other,
    }
}

/// What a packet of the two commonest floods counts as, which takes no search of the records.
#[inline(always)]
pub fn obvious_traffic(shared: &Shared, packet: &Packet) -> Option<Traffic> {
    if packet.kind == Kind::Udp
        && !shared
            .memory
            .datagrams
            .has_begun(UDP, packet.destination_port)
    {
        return Some(Traffic::Udp);
    }
    packet.tcp_flags.opens().then_some(Traffic::TcpSyn)
}

/// What a packet that is not [obvious](obvious_traffic) counts as; `None` for a reply to what
/// this host began.
#[inline(always)]
pub fn classify<F: Frame + ?Sized>(
    machine: &impl Machine,
    frame: &F,
    packet: &Packet,
    now: Seconds,
) -> Option<Traffic> {
    let shared = machine.shared();
    let flow = Flow::arriving(packet);
    let is_reply = match packet.kind {
        Kind::Udp | Kind::Other => datagrams::is_reply(shared, &flow, now),
        Kind::Tcp => match tcp::arriving(machine, &flow, packet, now) {
            Some(Opener::Remote) => return Some(Traffic::Tcp),
            opener => opener.is_some(),
        },
        Kind::EchoReply => datagrams::was_begun(shared, &flow, now),
        Kind::IcmpError => parse_quoted(frame, packet).is_some_and(|quoted| {
            let flow = Flow::leaving(&quoted);
            match flow.protocol {
                TCP => tcp::was_sent(shared, &flow, quoted.sequence, now),
                _ => datagrams::was_begun(shared, &flow, now),
            }
        }),
        Kind::EchoRequest
        | Kind::Icmp
        | Kind::Unreadable
        | Kind::Concealed
        | Kind::LaterFragment => false,
    };
    (!is_reply).then(|| apparent_traffic(packet))
}

/// Notes a packet that is no reply and is going up the stack.
#[inline(always)]
pub fn note_call(shared: &Shared, busiest: &mut BusiestPort, packet: &Packet, now: Seconds) {
    if matches!(packet.kind, Kind::Udp | Kind::Other) {
        datagrams::note_call(shared, busiest, packet, now);
    }
}

/// Notes a packet that the host sends or forwards. `is_connected` says whether it comes from a
/// connected socket of this host's own.
#[inline(always)]
pub fn note_leaving<F: Frame + ?Sized>(
    shared: &Shared,
    frame: &F,
    packet: &Packet,
    is_connected: impl FnOnce() -> bool,
    now: Seconds,
) {
    let flow = Flow::leaving(packet);
    match packet.kind {
        Kind::Tcp => {
            let has_data = frame.bytes() > packet.payload_offset.into();
            tcp::leaving(shared, &flow, packet, has_data, now);
        }
        Kind::Udp | Kind::Other => datagrams::leaving(shared, &flow, is_connected, now),
        Kind::EchoRequest => datagrams::begin(shared, &flow, now),
        _ => {}
    }
}

/// Records a flow that is older than the program's attachment.
pub fn adopt(shared: &Shared, flow: &Flow, opener: Opener, now: Seconds) {
    match (flow.protocol, opener) {
        (TCP, _) => tcp::establish(shared, flow.key(shared), opener, now),
        (_, Opener::Local) => datagrams::begin(shared, flow, now),
        (_, Opener::Remote) => shared
            .memory
            .datagrams
            .serve(flow.protocol, flow.local_port, now),
    }
}
