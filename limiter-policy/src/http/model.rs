//! The HTTP sections of a policy that has passed validation.

use std::path::PathBuf;

use limiter_common::rate::{Cost, Rate};

use super::{Key, KeyLists, KeyOptions, KeySource, Queue, ValueMatch};
use crate::{Addresses, Limit, Mode, Per, Prefix};

const DEFAULT_CALLERS: u32 = 250_000;
/// A sliding log keeps a time for each request, so its usual table is sized by those.
const DEFAULT_LOG_ENTRIES: u64 = 10_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpRule {
    pub name: String,
    /// The rule's own mode, or else the policy's.
    pub mode: Mode,
    pub matching: Matching,
    /// What tells callers apart. `per` then says how addresses are grouped, where they count.
    pub key: Option<Key>,
    pub key_options: KeyOptions,
    pub per: Per,
    /// How many callers the rule's table has room for; `None` takes the default.
    pub callers: Option<u32>,
    /// `rate = "0/s"`: no request fits. `algorithm` then has the least limit, and counts nothing.
    pub blocks: bool,
    /// False if `concurrent` is the only limit. `algorithm` then has that amount, and counts nothing.
    pub has_rate: bool,
    pub algorithm: Algorithm,
    /// The most requests that each caller may have in flight.
    pub concurrent: Option<u32>,
    /// The response header or trailer that gives a request's real cost, in lower case.
    pub cost_header: Option<String>,
    /// Path patterns in normal form, the most specific first. Any other path costs one.
    pub costs: Vec<(String, Cost)>,
    /// If not empty, a response with any other status is refunded.
    pub count_status: Vec<u16>,
    pub queue: Option<Queue>,
    pub wording: Wording,
    pub challenge: Option<super::Challenge>,
    pub escalate: Option<super::Escalation>,
}

impl HttpRule {
    /// How many callers the rule's table has room for.
    pub fn room_for_callers(&self) -> u32 {
        if self.fixed_cost().is_some() || (self.key.is_none() && self.per == Per::Total) {
            return 1;
        }
        self.callers.unwrap_or(match self.algorithm {
            Algorithm::SlidingLog(rate) => {
                (DEFAULT_LOG_ENTRIES / rate.amount()).min(DEFAULT_CALLERS.into()) as u32
            }
            _ => DEFAULT_CALLERS,
        })
    }

    /// Its name and `per`. What callers have used carries over between rules that agree in these.
    pub fn identity(&self) -> (String, String) {
        (self.name.clone(), self.counted_per())
    }

    /// Its `per`.
    pub fn counted_per(&self) -> String {
        let by_address = match self.per {
            Per::Address(_) => "address",
            Per::Subnet(_) => "subnet",
            Per::Total => "total",
        };
        let Some(key) = &self.key else {
            return by_address.to_owned();
        };
        // Stored counters are named after this, so a single source must keep its spelling.
        let mut parts = Vec::from_iter(key.sources.iter().map(ToString::to_string));
        parts.extend(key.with_address.then(|| by_address.to_owned()));
        parts.join(" + ")
    }

    /// How many leading bits of an address make its key; `None` if all share one bucket.
    pub fn prefix(&self) -> Option<Prefix> {
        match self.per {
            Per::Address(prefix) | Per::Subnet(prefix) => Some(prefix),
            Per::Total => None,
        }
    }
}

/// Which requests a rule counts. An empty list narrows nothing. Patterns are in normal form.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Matching {
    pub hosts: Vec<String>,
    /// In upper case.
    pub methods: Vec<String>,
    pub except_methods: Vec<String>,
    pub paths: Vec<String>,
    pub except_paths: Vec<String>,
    pub user_agents: Vec<String>,
    /// From `query` and `headers`. A request must match all of them.
    pub values: Vec<ValueMatch>,
    /// Any one of these takes a request out.
    pub except_values: Vec<ValueMatch>,
    pub from: Option<Addresses>,
    pub except: Addresses,
    /// A request must carry one of these keys.
    pub keys: Vec<KeyLists>,
    pub except_keys: Vec<KeyLists>,
}

impl Matching {
    /// The sources of `keys`, then those of `except_keys`.
    pub fn key_sources(&self) -> impl Iterator<Item = &KeySource> {
        let entries = self.keys.iter().chain(&self.except_keys);
        entries.map(|entry| &entry.source)
    }

    /// The parameters and headers whose values it matches.
    pub fn value_sources(&self) -> impl Iterator<Item = &KeySource> {
        let entries = self.values.iter().chain(&self.except_values);
        entries.map(|entry| &entry.source)
    }

    pub fn has_methods(&self) -> bool {
        !(self.methods.is_empty() && self.except_methods.is_empty())
    }

    /// Whether the lack of a key or a header can make a request match.
    pub fn depends_on_credentials(&self) -> bool {
        let is_header = |source: &KeySource| matches!(source, KeySource::Header(_));
        !self.except_keys.is_empty() || self.value_sources().any(is_header)
    }
}

/// How a rule counts. A window is the rate's period, and admits the rate's amount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    Bucket(Limit),
    FixedWindow(Rate),
    SlidingWindow(Rate),
    SlidingLog(Rate),
}

impl Algorithm {
    pub fn rate(&self) -> Rate {
        match *self {
            Self::Bucket(limit) => limit.rate,
            Self::FixedWindow(rate) | Self::SlidingWindow(rate) | Self::SlidingLog(rate) => rate,
        }
    }

    /// The most that a rested caller may spend at once.
    pub fn at_once(&self) -> u64 {
        match self {
            Self::Bucket(limit) => limit.burst.get(),
            window => window.rate().amount(),
        }
    }
}

/// How a rule tells callers of its limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wording {
    pub status: u16,
    /// Replaces the sentence that names the limit.
    pub message: Option<String>,
    /// A file that replaces the page for browsers. A relative path starts at the policy's folder.
    pub page: Option<PathBuf>,
    pub quota_headers: QuotaHeaders,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QuotaHeaders {
    #[default]
    Ietf,
    XRateLimit,
    Off,
}

/// Where a trusted proxy names the client.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ClientAddress {
    #[default]
    XForwardedFor,
    Forwarded,
    ProxyProtocol,
    /// Another header of addresses, named in lower case.
    Header(String),
}
