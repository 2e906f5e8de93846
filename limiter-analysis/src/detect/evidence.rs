//! What tells floods from customers where the baseline cannot.

use limiter_common::packet::Fragment;
use limiter_common::traffic::Traffic;

use super::induce::{commonest_bytes, constant_bits};
use super::matcher::Test;
use super::record::{Field, Observed, Record, by_frequency, distinct};

/// The UDP services that are abused for reflection, and from whose ports no client sends.
#[rustfmt::skip]
const AMPLIFIERS: [(u16, &str); 30] = [
    (7, "Echo"), (17, "QOTD"), (19, "CharGen"), (53, "DNS"), (69, "TFTP"),
    (111, "Portmap"), (123, "NTP"), (137, "NetBIOS"), (161, "SNMP"), (177, "XDMCP"),
    (389, "CLDAP"), (427, "SLP"), (520, "RIP"), (623, "IPMI"), (1194, "OpenVPN"),
    (1434, "MSSQL"), (1900, "SSDP"), (3283, "ARMS"), (3389, "RDP"), (3478, "STUN"),
    (3702, "WS-Discovery"), (5093, "Sentinel"), (5351, "NAT-PMP"), (5353, "mDNS"), (5683, "CoAP"),
    (10001, "Ubiquiti"), (10074, "TP240"), (11211, "Memcached"), (32414, "Plex"), (37810, "DHDiscover"),
];
/// Peers that use one port at both ends, as NTP's do, send less than this.
const AMPLIFIED_LENGTH: u16 = 200;
/// In packets a second.
pub const FASTEST_CLIENT: f64 = 1000.0;
const BARE_TCP_HEADER: u16 = 20;
const SYN: u16 = 0x02;
const RST: u16 = 0x04;
const ACK: u16 = 0x10;

/// Packets that customers do not send in bulk. Replies to this host never come this far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anomaly {
    SynWithoutOptions,
    /// A SYN-ACK that answers nothing, or flags that no connection uses.
    Flags,
    Reflection {
        port: u16,
    },
    FirstFragment,
    LaterFragment,
}

/// The service whose reflected answer this UDP packet would be. `length` is the IP packet's.
pub fn amplifier(source_port: u16, port: u16, length: u16) -> Option<&'static str> {
    let is_peer = source_port == port && (port >= 1024 || length < AMPLIFIED_LENGTH);
    let service = AMPLIFIERS.iter().find(|it| it.0 == source_port);
    service.filter(|_| !is_peer).map(|it| it.1)
}

fn are_odd(flags: u16) -> bool {
    flags & SYN != 0 || flags & (ACK | RST) == 0
}

impl Anomaly {
    pub fn of(record: &Record) -> Option<Self> {
        let port = record.get(Field::SourcePort);
        let is_reflected =
            || amplifier(port, record.get(Field::Port), record.get(Field::Length)).is_some();
        Some(match record.kind.traffic() {
            _ if record.kind.is_later_fragment => Self::LaterFragment,
            Traffic::TcpSyn if record.get(Field::TcpHeader) == BARE_TCP_HEADER => {
                Self::SynWithoutOptions
            }
            Traffic::TcpStray if are_odd(record.get(Field::TcpFlags)) => Self::Flags,
            Traffic::Udp if is_reflected() => Self::Reflection { port },
            _ if record.get(Field::Fragment) == Fragment::First as u16 => Self::FirstFragment,
            _ => return None,
        })
    }

    pub fn test(self, flood: &[&Observed]) -> Option<Test> {
        Some(match self {
            Self::SynWithoutOptions => Test::equals(Field::TcpHeader, BARE_TCP_HEADER),
            Self::Flags => {
                let flags = distinct(flood.iter().map(|it| it.record.get(Field::TcpFlags)));
                Test::In(Field::TcpFlags, flags.iter().map(|it| (*it, *it)).collect())
            }
            Self::Reflection { port } => Test::equals(Field::SourcePort, port),
            Self::FirstFragment => Test::equals(Field::Fragment, Fragment::First as u16),
            Self::LaterFragment => return None,
        })
    }
}

/// Whether the host has been answering many of the senders.
pub fn are_known(samples: &[&Observed]) -> bool {
    const MANY: usize = 8;
    let known = Vec::from_iter(samples.iter().filter(|sample| sample.rank.is_some()));
    3 * known.len() >= samples.len() && distinct(known.iter().map(|it| it.source)).len() >= MANY
}

/// Whether flows recur, at a client's pace. A spoofed flood's never do.
pub fn are_conversations(samples: &[&Observed], rate: f64) -> bool {
    let flows = by_frequency(samples.iter().map(|sample| sample.record.flow())).len();
    let repeats = samples.len() - flows;
    repeats * 200 >= samples.len() && rate <= FASTEST_CLIENT * flows as f64
}

/// Whether most are from strangers, and either wrong in themselves or UDP with no protocol.
pub fn is_mostly_junk(samples: &[Observed]) -> bool {
    let strangers = samples.iter().filter(|it| it.rank.is_none());
    let (anomalous, mut plain): (Vec<&Observed>, Vec<_>) =
        strangers.partition(|it| Anomaly::of(&it.record).is_some());
    plain.retain(|it| it.record.kind.traffic() == Traffic::Udp);
    if Payloads::of(&plain) != Payloads::Junk {
        plain.clear();
    }
    2 * (anomalous.len() + plain.len()) > samples.len()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payloads {
    /// Random, empty, or one byte repeated.
    Junk,
    Identical,
    /// A header, and parts that vary: what a protocol looks like.
    Structured,
}

impl Payloads {
    pub fn of(samples: &[&Observed]) -> Self {
        let records = Vec::from_iter(samples.iter().map(|sample| &sample.record));
        let is_filler = |record: &&&Record| record.payload().windows(2).all(|it| it[0] == it[1]);
        let has_header = commonest_bytes(&records)
            .iter()
            .any(|(_, count)| count * 5 >= records.len())
            || !constant_bits(&records).is_empty();
        if !has_header || 2 * records.iter().filter(is_filler).count() > records.len() {
            return Self::Junk;
        }
        let forms = records.iter().map(|it| (it.payload, it.get(Field::Length)));
        match distinct(forms).len() {
            1 => Self::Identical,
            _ => Self::Structured,
        }
    }
}
