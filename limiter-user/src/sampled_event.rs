//! A sampled decision of either tier, as `top` and the refusal log see it.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use limiter_common::verdict::Reason;
use limiter_http::internal::{Listing, Sample};
use limiter_policy::Tier;
use serde::{Deserialize, Serialize};

use crate::http_tier::message::caller_in_words;
use crate::kernel::PacketSample;

/// How far back `top` looks for its sources, and so how long the daemon keeps HTTP's samples.
pub const WINDOW: Duration = Duration::from_secs(5);
/// Shown in place of a rule's name. No rule can be called these.
pub const DENIED: &str = "(denied)";
pub const FRAGMENTS: &str = "(fragments)";
pub const TURNED_AWAY: &str = "(turned-away)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Admitted,
    Refused,
    WouldRefuse,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SampledEvent {
    pub time: Timestamp,
    pub tier: Tier,
    pub verdict: Verdict,
    /// What refused it, or would have.
    pub rule: Option<String>,
    pub source: IpAddr,
    /// How many decisions this one stands for.
    pub count: u64,
    #[serde(flatten)]
    pub subject: Subject,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Subject {
    Packet {
        traffic: String,
        source_port: u16,
        port: u16,
        bytes: u32,
        destination: IpAddr,
        protocol: u8,
        ttl: u8,
    },
    /// The method and path are the caller's own text.
    Request {
        method: String,
        path: String,
        caller: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        customer: Option<String>,
        /// Why its key, JWT or body could not be used.
        #[serde(skip_serializing_if = "Option::is_none")]
        cause: Option<String>,
    },
}

impl SampledEvent {
    pub fn customer(&self) -> Option<&str> {
        match &self.subject {
            Subject::Request { customer, .. } => customer.as_deref(),
            Subject::Packet { .. } => None,
        }
    }

    pub fn is_recent(&self, now: Timestamp) -> bool {
        now.duration_since(self.time).unsigned_abs() <= WINDOW
    }
}

impl From<Reason> for Verdict {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::WouldRefuse | Reason::WouldDeny => Self::WouldRefuse,
            reason if reason.passes() => Self::Admitted,
            _ => Self::Refused,
        }
    }
}

impl From<PacketSample> for SampledEvent {
    fn from(sample: PacketSample) -> Self {
        Self {
            time: sample.at,
            tier: Tier::Packet,
            verdict: sample.reason.into(),
            rule: match sample.reason {
                Reason::Denied | Reason::WouldDeny => Some(DENIED.to_owned()),
                Reason::FragmentRefused => Some(FRAGMENTS.to_owned()),
                Reason::Intercepted => Some(TURNED_AWAY.to_owned()),
                _ => sample.rule,
            },
            source: sample.source,
            count: sample.weight,
            subject: Subject::Packet {
                traffic: sample.traffic.name().to_owned(),
                source_port: sample.raw.source_port,
                port: sample.raw.destination_port,
                bytes: sample.raw.bytes,
                destination: sample.raw.destination.into(),
                protocol: sample.raw.protocol,
                ttl: sample.raw.ttl,
            },
        }
    }
}

impl From<(Sample, Option<String>)> for SampledEvent {
    fn from((sample, customer): (Sample, Option<String>)) -> Self {
        use limiter_http::internal::Verdict::{Refused, WouldRefuse};
        let caller = sample
            .rule
            .as_ref()
            .map(|rule| caller_in_words(rule.caller, customer.as_deref()));
        let (verdict, rule) = match (sample.listing, sample.rule) {
            (Listing::Denied | Listing::Banned, _) => (Verdict::Refused, Some(DENIED.to_owned())),
            (_, Some(rule)) if rule.verdict == Refused => (Verdict::Refused, Some(rule.name)),
            (Listing::WouldDeny, _) => (Verdict::WouldRefuse, Some(DENIED.to_owned())),
            (_, Some(rule)) if rule.verdict == WouldRefuse => {
                (Verdict::WouldRefuse, Some(rule.name))
            }
            _ => (Verdict::Admitted, None),
        };
        Self {
            time: Timestamp::from_nanosecond(sample.utc_nanos.into()).unwrap_or_default(),
            tier: Tier::Http,
            verdict,
            rule,
            source: sample.client,
            count: sample.weight,
            subject: Subject::Request {
                method: sample.method,
                path: sample.path,
                caller,
                customer,
                cause: sample.cause,
            },
        }
    }
}
