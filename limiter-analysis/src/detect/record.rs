//! What the detector keeps of a sampled packet.

use std::hash::BuildHasher;
use std::net::IpAddr;

use foldhash::quality::FixedState;
use limiter_common::flows::known::Rank;
use limiter_common::packet::{Fragment, ICMP, ICMPV6, PAYLOAD_BYTES, TCP, UDP};
use limiter_common::traffic::Traffic;
use limiter_common::verdict::Reason;
use limiter_common::verdict::samples::Sample;
use serde::{Deserialize, Serialize};

/// Bit 0 first. The ECN bits above them are ignored.
pub const TCP_FLAGS: [&str; 6] = ["fin", "syn", "rst", "psh", "ack", "urg"];
pub const TCP_FLAG_MASK: u8 = 0x3f;
/// How much longer IPv6's header is than IPv4's.
const IPV6_EXTRA: u16 = 20;

/// A number that a packet rule can test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    Port,
    SourcePort,
    Fragment,
    TcpFlags,
    TcpHeader,
    TcpWindow,
    Length,
    Ttl,
    Protocol,
}

/// The packets that one signature can span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Kind {
    traffic: u8,
    pub protocol: u8,
    pub is_later_fragment: bool,
}

impl Kind {
    /// Each of these is a kind of its own. All other protocols are one, since a flood may use any.
    pub const COMMON_PROTOCOLS: [u8; 4] = [ICMP, TCP, UDP, ICMPV6];
    /// The `protocol` of that kind. The number is reserved.
    pub const RARE_PROTOCOL: u8 = 255;

    pub fn traffic(self) -> Traffic {
        let known = Traffic::ALL.get(usize::from(self.traffic));
        known.copied().unwrap_or(Traffic::Other)
    }

    pub fn has_ports(self) -> bool {
        self.traffic().has_ports() && matches!(self.protocol, TCP | UDP)
    }

    pub fn fields(self) -> &'static [Field] {
        use Field::*;
        match self.protocol {
            Self::RARE_PROTOCOL => &[Protocol, Length, Ttl],
            _ if !self.has_ports() => &[Length, Ttl],
            TCP => &[
                Port, SourcePort, TcpFlags, TcpHeader, TcpWindow, Length, Ttl,
            ],
            _ => &[Port, SourcePort, Length, Ttl],
        }
    }
}

/// It is saved with the baseline, so it holds only a hash of the source.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub kind: Kind,
    pub is_ipv6: bool,
    pub caller: u32,
    /// The caller had no rank yet, so this is one of its first packets.
    pub is_newcomer: bool,
    /// By [`Field`].
    values: [u16; 9],
    pub payload: [u8; PAYLOAD_BYTES],
    payload_bytes: u8,
}

impl Record {
    pub fn get(&self, field: Field) -> u16 {
        self.values[field as usize]
    }

    pub fn payload(&self) -> &[u8] {
        &self.payload[..usize::from(self.payload_bytes).min(PAYLOAD_BYTES)]
    }

    pub fn flow(&self) -> (u32, u16, u16) {
        (
            self.caller,
            self.get(Field::SourcePort),
            self.get(Field::Port),
        )
    }

    /// The same packet over IPv6 or IPv4: customers of one may turn up on the other.
    pub fn in_family(mut self, is_ipv6: bool) -> Self {
        let length = &mut self.values[Field::Length as usize];
        *length = match (self.is_ipv6, is_ipv6) {
            (false, true) => length.saturating_add(IPV6_EXTRA),
            (true, false) => length.saturating_sub(IPV6_EXTRA),
            _ => *length,
        };
        self
    }
}

/// A recent sample.
#[derive(Clone, Copy, Debug)]
pub struct Observed {
    pub record: Record,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub weight: f64,
    pub rank: Option<Rank>,
    /// A later fragment that is refused with its first, and needs no rule of its own.
    pub follows_refusal: bool,
}

impl From<&Sample> for Observed {
    fn from(sample: &Sample) -> Self {
        let kind = Kind {
            traffic: sample.traffic,
            protocol: match Kind::COMMON_PROTOCOLS.contains(&sample.protocol) {
                true => sample.protocol,
                false => Kind::RARE_PROTOCOL,
            },
            is_later_fragment: sample.fragment == Fragment::Later as u8,
        };
        let port = |port| if kind.has_ports() { port } else { 0 };
        let destination = IpAddr::from(sample.destination);
        Self {
            record: Record {
                kind,
                is_ipv6: destination.is_ipv6(),
                caller: FixedState::with_seed(0).hash_one(sample.source) as u32,
                is_newcomer: sample.rank == 0,
                values: [
                    port(sample.destination_port),
                    port(sample.source_port),
                    sample.fragment.into(),
                    (sample.tcp_flags & TCP_FLAG_MASK).into(),
                    sample.tcp_header_bytes.into(),
                    sample.tcp_window,
                    sample.length,
                    sample.ttl.into(),
                    sample.protocol.into(),
                ],
                payload: sample.payload,
                payload_bytes: sample.payload_bytes,
            },
            source: sample.source.into(),
            destination,
            weight: sample.weight.into(),
            follows_refusal: sample.reason == Reason::FragmentRefused as u8,
            rank: (sample.rank.checked_sub(1)).map(|it| Rank::from_number(it.into())),
        }
    }
}

/// How many packets the samples stand for.
pub fn packets<'a>(samples: impl IntoIterator<Item = &'a Observed>) -> f64 {
    samples.into_iter().map(|sample| sample.weight).sum()
}

/// How many different callers sent the records.
pub fn callers<'a>(records: impl IntoIterator<Item = &'a Record>) -> usize {
    distinct(records.into_iter().map(|record| record.caller)).len()
}

/// Each value and how often it occurs, the commonest first.
pub fn by_frequency<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> Vec<(T, usize)> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    let runs = values.chunk_by(|a, b| a == b);
    let mut counts = Vec::from_iter(runs.map(|run| (run[0], run.len())));
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    counts
}

pub fn distinct<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values.dedup();
    values
}
