//! Arriving packets by one header field at a time.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use limiter_common::packet::{Fragment, TCP, UDP};
use serde::Serialize;

use crate::kernel::PacketSample;
use crate::sampled_event::Verdict;
use crate::tally::Tally;

const LONGEST: usize = 10;
/// A value with less of the packets, and of the bits, gets no row of its own.
const LEAST_SHARE: f64 = 0.01;
/// The last length of each range.
const LENGTH_RANGES: [u16; 6] = [127, 255, 511, 1023, 1500, u16::MAX];

#[derive(Serialize)]
pub struct Breakdown {
    pub total: Volume,
    pub protocols: Vec<Row>,
    pub destinations: Vec<Row>,
    pub ports: Vec<Row>,
    pub source_ports: Vec<Row>,
    pub lengths: Vec<Row>,
    pub ttls: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    /// As a policy would write it, or `(other)`.
    pub value: String,
    #[serde(flatten)]
    pub volume: Volume,
}

/// Each figure is a number a second.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Volume {
    pub packets: f64,
    pub bits: f64,
    pub refused: f64,
    pub would_refuse: f64,
    #[serde(skip)]
    pub tally: Tally,
}

impl Volume {
    pub fn of<'a>(samples: impl IntoIterator<Item = &'a PacketSample>, span: Duration) -> Self {
        let mut volume = Self::default();
        for sample in samples {
            let packets = sample.weight as f64 / span.as_secs_f64();
            volume.tally.add(sample.weight);
            volume.packets += packets;
            volume.bits += packets * 8.0 * f64::from(sample.raw.bytes);
            match sample.reason.into() {
                Verdict::Admitted => {}
                Verdict::Refused => volume.refused += packets,
                Verdict::WouldRefuse => volume.would_refuse += packets,
            }
        }
        volume
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Value {
    Protocol(u8),
    Address(IpAddr),
    Port { protocol: u8, number: u16 },
    Number(u16),
    Range(u16, u16),
}

impl Value {
    pub fn destination(sample: &PacketSample) -> Option<Self> {
        Some(Self::Address(sample.raw.destination.into()))
    }

    pub fn port(sample: &PacketSample) -> Option<Self> {
        Self::port_of(sample, sample.raw.destination_port)
    }

    fn port_of(sample: &PacketSample, number: u16) -> Option<Self> {
        let protocol = sample.raw.protocol;
        let has_ports =
            matches!(protocol, TCP | UDP) && sample.raw.fragment != Fragment::Later as u8;
        has_ports.then_some(Self::Port { protocol, number })
    }

    fn length_range(sample: &PacketSample) -> Option<Self> {
        let index = LENGTH_RANGES.partition_point(|&last| last < sample.raw.length);
        let first = index.checked_sub(1).map_or(0, |it| LENGTH_RANGES[it] + 1);
        Some(Self::Range(first, LENGTH_RANGES[index]))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Protocol(number) => out.write_str(match number {
                1 => "icmp",
                TCP => "tcp",
                UDP => "udp",
                47 => "gre",
                50 => "esp",
                58 => "icmpv6",
                _ => return write!(out, "{number}"),
            }),
            Self::Address(address) => write!(out, "{address}"),
            Self::Port { protocol, number } => write!(out, "{}/{number}", Self::Protocol(protocol)),
            Self::Number(number) => write!(out, "{number}"),
            Self::Range(first, last) => write!(out, "{first}-{last}"),
        }
    }
}

/// `None` for a packet that lacks the field.
pub(super) type Field = fn(&PacketSample) -> Option<Value>;

pub(super) fn group<'a>(
    samples: &[&'a PacketSample],
    field: Field,
) -> HashMap<Value, Vec<&'a PacketSample>> {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    for &sample in samples {
        if let Some(value) = field(sample) {
            groups.entry(value).or_default().push(sample);
        }
    }
    groups
}

impl Breakdown {
    pub fn of(samples: &[PacketSample], span: Duration) -> Self {
        let total = Volume::of(samples, span);
        let stands_out = |it: &Volume| {
            it.tally.is_reliable(total.tally)
                && (it.packets / total.packets).max(it.bits / total.bits) >= LEAST_SHARE
        };
        // What gets no row under one field is tried under the next, coarser one.
        let rows = |fields: &[Field]| {
            let (mut rest, mut rows) = (Vec::from_iter(samples), Vec::new());
            for &field in fields {
                let groups = group(&rest, field).into_iter();
                let groups = groups.map(|(value, it)| (Volume::of(it.clone(), span), value, it));
                let mut groups = Vec::from_iter(groups);
                groups.sort_by(|a, b| b.0.packets.total_cmp(&a.0.packets).then(a.1.cmp(&b.1)));
                rest.clear();
                let most = rows.len() + LONGEST;
                for (volume, value, members) in groups {
                    match rows.len() < most && stands_out(&volume) {
                        true => rows.push((value.to_string(), volume)),
                        false => rest.extend(members),
                    }
                }
            }
            let other = Some(Volume::of(rest, span)).filter(|it| it.tally.is_reliable(total.tally));
            rows.extend(other.map(|it| ("(other)".to_owned(), it)));
            rows.sort_by(|a, b| b.1.packets.total_cmp(&a.1.packets));
            Vec::from_iter(
                rows.into_iter()
                    .map(|(value, volume)| Row { value, volume }),
            )
        };
        Self {
            total,
            protocols: rows(&[|it| Some(Value::Protocol(it.raw.protocol))]),
            destinations: rows(&[Value::destination]),
            ports: rows(&[Value::port]),
            source_ports: rows(&[|it| Value::port_of(it, it.raw.source_port)]),
            lengths: rows(&[|it| Some(Value::Number(it.raw.length)), Value::length_range]),
            ttls: rows(&[|it| Some(Value::Number(it.raw.ttl.into()))]),
        }
    }

    pub(super) fn tables(&self) -> [(&'static str, &[Row]); 6] {
        [
            ("Protocol", &self.protocols),
            ("Destination", &self.destinations),
            ("Port", &self.ports),
            ("Length", &self.lengths),
            ("Source port", &self.source_ports),
            ("TTL", &self.ttls),
        ]
    }
}
