//! Names the floods among some samples. It has no baseline, so it goes by what never is ordinary
//! traffic, by who has never been heard from, and by what the rules refuse.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use limiter_analysis::detect::amplifier;
use limiter_common::packet::{Fragment, TcpFlags};
use limiter_common::traffic::Traffic;
use limiter_common::verdict::Reason;
use limiter_http::internal::Caller;
use limiter_policy::Prefix;
use serde::Serialize;

use super::breakdown::{Field, Value, Volume, group};
use crate::kernel::PacketSample;
use crate::sampled_event::Verdict;
use crate::tally::BySource;

/// In packets a second, of one kind.
const LEAST_RATE: f64 = 1000.0;
const LEAST_RATE_OVER_LIMIT: f64 = 100.0;
/// An address or a port is the target if it gets this much of the flood.
const TARGET_SHARE: f64 = 0.8;

#[derive(Serialize)]
pub struct Flood {
    pub name: String,
    /// False for UDP that no rule refuses, which a busy server's new callers send too.
    pub certain: bool,
    /// `None` if it has many.
    pub destination: Option<String>,
    pub port: Option<String>,
    #[serde(flatten)]
    pub volume: Volume,
    pub sources_sampled: usize,
    pub spread_thin: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Syn,
    SynAck,
    Rst,
    Ack,
    OddFlags,
    Reflection(&'static str),
    Udp,
    Fragments,
    Icmp,
    Protocol(u8),
}

impl Kind {
    /// `None` for what the host asked for or has accepted.
    fn of(sample: &PacketSample, is_known: impl Fn(IpAddr) -> bool) -> Option<Self> {
        let passes = Verdict::from(sample.reason) == Verdict::Admitted;
        let is_exempt = matches!(
            sample.reason,
            Reason::Allowed | Reason::Reply | Reason::Control | Reason::Intercepted
        );
        if is_exempt || (passes && is_known(sample.source)) {
            return None;
        }
        let flags = TcpFlags(sample.raw.tcp_flags);
        Some(match sample.traffic {
            Traffic::Tcp | Traffic::Session => return None,
            _ if sample.raw.fragment == Fragment::Later as u8 => Self::Fragments,
            Traffic::TcpSyn => Self::Syn,
            Traffic::TcpStray if flags.any(TcpFlags::RST) => Self::Rst,
            Traffic::TcpStray if flags.any(TcpFlags::SYN) => Self::SynAck,
            Traffic::TcpStray if flags.any(TcpFlags::ACK) => Self::Ack,
            Traffic::TcpStray => Self::OddFlags,
            Traffic::Udp => amplifier(
                sample.raw.source_port,
                sample.raw.destination_port,
                sample.raw.length,
            )
            .map_or(Self::Udp, Self::Reflection),
            Traffic::Icmp => Self::Icmp,
            Traffic::Other => Self::Protocol(sample.raw.protocol),
        })
    }

    /// With less of the suspect packets, it is a side effect of a larger flood.
    fn least_share(self) -> f64 {
        match self {
            // Customers send these, and are refused along with the flood.
            Self::Syn | Self::Udp => 0.2,
            // Random source ports fall on the amplifiers' too.
            _ => 0.01,
        }
    }

    fn name(self) -> String {
        match self {
            Self::Syn => "SYN flood".into(),
            Self::SynAck => "SYN-ACK reflection".into(),
            Self::Rst => "RST flood".into(),
            Self::Ack => "ACK flood".into(),
            Self::OddFlags => "TCP flood with invalid flags".into(),
            Self::Reflection(service) => format!("{service} reflection"),
            Self::Udp => "UDP flood".into(),
            Self::Fragments => "IP fragment flood".into(),
            Self::Icmp => "ICMP flood".into(),
            Self::Protocol(number) => match Value::Protocol(number).to_string() {
                name if name == number.to_string() => format!("IP protocol {number} flood"),
                name => format!("{} flood", name.to_uppercase()),
            },
        }
    }
}

/// The largest first. `is_known` is asked now, when a real client's handshake is done.
pub fn among(
    samples: &[PacketSample],
    span: Duration,
    is_known: impl Fn(IpAddr) -> bool,
) -> Vec<Flood> {
    let mut kinds: BTreeMap<Kind, Vec<&PacketSample>> = BTreeMap::new();
    for sample in samples {
        if let Some(kind) = Kind::of(sample, &is_known) {
            kinds.entry(kind).or_default().push(sample);
        }
    }
    let all = Volume::of(kinds.values().flatten().copied(), span);
    let floods = kinds.iter().filter_map(|(&kind, samples)| {
        let flood = Flood::of(kind, samples, span)?;
        (flood.volume.tally.share_of(all.tally) >= kind.least_share()).then_some(flood)
    });
    let mut floods = Vec::from_iter(floods);
    floods.sort_by(|a, b| b.volume.packets.total_cmp(&a.volume.packets));
    floods
}

impl Flood {
    fn of(kind: Kind, samples: &[&PacketSample], span: Duration) -> Option<Self> {
        let volume = Volume::of(samples.iter().copied(), span);
        let is_over_limit = volume.refused + volume.would_refuse >= LEAST_RATE_OVER_LIMIT;
        if !volume.tally.is_well_sampled() || (volume.packets < LEAST_RATE && !is_over_limit) {
            return None;
        }
        let target = |field: Field| {
            let mut groups = group(samples, field).into_iter();
            let (value, _) = groups.find(|(_, it)| {
                Volume::of(it.iter().copied(), span).packets >= TARGET_SHARE * volume.packets
            })?;
            Some(value.to_string())
        };
        let mut sources = BySource::default();
        for it in samples {
            sources.add(Caller::of_address(it.source, Prefix::ADDRESS), it.weight);
        }
        Some(Self {
            name: kind.name(),
            certain: is_over_limit || kind != Kind::Udp,
            destination: target(Value::destination),
            port: target(Value::port),
            volume,
            sources_sampled: sources.sources.len(),
            spread_thin: sources.is_spread_thin(),
        })
    }
}
