//! The record of an attack.

use std::fmt;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const MAX_POINTS: usize = 600;
const MAX_TARGETS: usize = 16;
const MAX_LISTED_SIGNATURES: usize = 64;

/// Its counts are estimates from samples, of the traffic that automatic rules can count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attack {
    pub id: u64,
    pub start: Timestamp,
    /// `None` while it lasts.
    pub end: Option<Timestamp>,
    /// At most 16.
    pub targets: Vec<IpNet>,
    /// `None` if there was no baseline.
    pub normal_packets_per_second: Option<u64>,
    pub peak_packets_per_second: u64,
    pub peak_bits_per_second: u64,
    pub packets: u64,
    /// By any rule.
    pub refused: u64,
    /// At most 64: the oldest that are no longer in force make room.
    pub signatures: Vec<Signature>,
    /// Why it has no signature, if it has none.
    pub no_rule: Option<NoRule>,
    /// At most 600 points, which grow longer as the attack does.
    pub timeline: Vec<Point>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    /// Its rule's name, which starts with `auto-`.
    pub name: String,
    pub words: String,
    /// The share of normal traffic that it matches, from 0 to 1. `None` without a baseline.
    pub normal_share: Option<f64>,
    /// Whether it answers with SYN cookies, which real clients get through.
    pub syn_cookies: bool,
    pub tcpdump: String,
    /// A `[[packet]]` table.
    pub rule: String,
    pub start: Timestamp,
    /// `None` while it is in force.
    pub end: Option<Timestamp>,
    /// The packets that it matched.
    pub packets: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NoRule {
    LikeCustomers,
    RealClients,
    VerifiedCallers,
    NoBaseline,
    AwaitingHandshakes,
    FewSenders,
}

impl fmt::Display for NoRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::LikeCustomers => "nothing sets the extra traffic apart from normal traffic, so a rule would refuse customers too",
            Self::RealClients => "the senders behave like real clients, so this may be a flash crowd or a new service",
            Self::VerifiedCallers => "most of it comes from callers that have finished a handshake, whom automatic rules never refuse; `limiter top` shows who they are",
            Self::NoBaseline => "too little normal traffic has been seen to tell this from customers",
            Self::FewSenders => "most of it comes from a few fast senders, and automatic rules name no sources; `limiter top` shows who they are",
            Self::AwaitingHandshakes => "it is too early to tell whether these SYNs are real clients'; if they are not, SYN cookies follow",
        })
    }
}

/// The traffic of one stretch of an attack.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub at: Timestamp,
    pub seconds: f64,
    pub packets: u64,
    pub bytes: u64,
    pub refused: u64,
}

impl Point {
    pub(super) fn absorb(&mut self, later: &Self) {
        self.seconds += later.seconds;
        self.packets += later.packets;
        self.bytes += later.bytes;
        self.refused += later.refused;
    }
}

/// Each holds the attack as it then stood.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Started(Attack),
    /// A signature was added or withdrawn.
    Changed(Attack),
    Ended(Attack),
}

impl Attack {
    pub(super) fn new(id: u64, start: Timestamp, normal_rate: Option<f64>) -> Self {
        Self {
            id,
            start,
            end: None,
            targets: Vec::new(),
            normal_packets_per_second: normal_rate.map(|rate| rate.round() as u64),
            peak_packets_per_second: 0,
            peak_bits_per_second: 0,
            packets: 0,
            refused: 0,
            signatures: Vec::new(),
            no_rule: None,
            timeline: Vec::new(),
        }
    }

    pub(super) fn count(&mut self, point: &Point) {
        self.packets += point.packets;
        self.refused += point.refused;
        // All but the last are as long as the first.
        let length = match &self.timeline[..] {
            [first, _, ..] => first.seconds,
            _ => 1.0,
        };
        match self.timeline.last_mut() {
            Some(last) if last.seconds + point.seconds / 2.0 < length => last.absorb(point),
            _ => self.timeline.push(*point),
        }
        if self.timeline.len() > MAX_POINTS {
            let merge = |pair: &[Point]| {
                let mut first = pair[0];
                pair[1..].iter().for_each(|second| first.absorb(second));
                first
            };
            self.timeline = self.timeline.chunks(2).map(merge).collect();
        }
    }

    pub(super) fn note_peak(&mut self, point: &Point) {
        let rate = |count: u64| (count as f64 / point.seconds) as u64;
        self.peak_packets_per_second = self.peak_packets_per_second.max(rate(point.packets));
        self.peak_bits_per_second = self.peak_bits_per_second.max(rate(8 * point.bytes));
    }

    pub(super) fn add_targets(&mut self, targets: &[IpNet]) {
        self.targets.extend(targets);
        self.targets = IpNet::aggregate(&self.targets);
        self.targets.truncate(MAX_TARGETS);
    }

    pub(super) fn add_signature(&mut self, signature: Signature) {
        if self.signatures.len() >= MAX_LISTED_SIGNATURES
            && let Some(oldest) = self.signatures.iter().position(|it| it.end.is_some())
        {
            self.signatures.remove(oldest);
        }
        self.signatures.push(signature);
        self.no_rule = None;
    }

    pub(super) fn signature(&mut self, name: &str) -> Option<&mut Signature> {
        self.signatures.iter_mut().find(|it| it.name == name)
    }
}
