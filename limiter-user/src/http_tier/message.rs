//! What the daemon and its HTTP process say to each other. They are always the same build.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use limiter_http::Counts;
use limiter_http::internal::{
    AdmissionReport, Ban, Caller, Offence, Pressure, RoomCommand, RoomReport, Sample,
};
use limiter_policy::{AddressSet, Mode};
use limiter_proxy::ServerCounts;
use serde::{Deserialize, Serialize};

use crate::observations::arrivals::Arrival;

/// Each command gets one [`Answer`]. Closing the channel tells the process to drain and end.
#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    /// Comes with the listening sockets: one for each of the policy's listeners.
    /// A failure changes nothing.
    Load {
        policy: String,
        lists: Vec<u8>,
        live: Live,
        /// The rooms as an earlier process left them; empty unless this one is new.
        rooms: Vec<u8>,
    },
    /// Comes with the handover socket and then the listening sockets, or with none.
    HoldSockets,
    /// Comes with the usage files, before a new process's first `Load`.
    KeepUsage,
    SetLive(Live),
    Ask(Query),
    Room(String, RoomCommand),
    SaveRooms,
}

/// The live entries that have not expired, and the panic switch.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Live {
    pub allow: AddressSet,
    pub deny: AddressSet,
    pub bans: Vec<Ban>,
    pub observe: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Query {
    Counters,
    /// The decisions sampled since this was last asked: at most about a thousand, with weights.
    Samples,
    /// What advice needs of the requests since this was last asked.
    Arrivals,
    Explain(IpAddr),
    ExplainNamed(TypedCaller),
    /// Is answered with the caller's state before.
    Reset {
        caller: TypedCaller,
        rule: Option<String>,
    },
    /// The next page, of the customers whose names sort `after` this.
    Usage {
        rule: Option<String>,
        after: String,
    },
    /// Who has earned a ban since this was last asked.
    Offences,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Done,
    Failed(String),
    Counters(Counters),
    Room(RoomReport),
    SavedRooms(Vec<u8>),
    /// Each with its customer's name.
    Samples(Vec<(Sample, Option<String>)>),
    Arrivals(Vec<Arrival>),
    Offences(Vec<Offence>),
    /// The rules whose `from` and `except` leave the address to them.
    Explanation(Vec<BucketState>),
    Caller(CallerState),
    Usage(Vec<CustomerUsage>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Counters {
    pub rules: Vec<RuleCounters>,
    /// What `allow` admitted, and what `deny` refused or would have.
    pub listed: Counts,
    pub server: ServerCounts,
    /// What is wrong with the gateways that ask `[decide]`.
    pub faults: Vec<String>,
    pub gates: AdmissionReport,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RuleCounters {
    pub name: String,
    /// With the panic switch taken into account.
    pub mode: Mode,
    pub counts: Counts,
    pub callers: u32,
    pub table: Pressure,
}

/// A caller as an operator gave it. It may be a secret, so it is never printed.
#[derive(Clone, Serialize, Deserialize)]
pub struct TypedCaller {
    pub text: String,
    /// Whether it was given as a key, and so is not a mistyped name.
    pub is_key: bool,
}

/// Where a caller stands with one rule.
#[derive(Debug, Serialize, Deserialize)]
pub struct BucketState {
    pub name: String,
    pub mode: Mode,
    pub caller: Caller,
    pub used: u64,
    pub remaining: u64,
    pub at_once: u64,
    /// How long until one more request would be admitted; zero if it would be now.
    pub wait: Duration,
    pub in_flight: Option<Concurrency>,
    /// The paths that cost more than `remaining`.
    pub too_few_for: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Concurrency {
    pub requests: u32,
    pub limit: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CallerState {
    pub customer: Option<String>,
    pub rules: Vec<BucketState>,
    /// The rules under which a reset left the customer's combinations.
    pub not_reset: Vec<String>,
}

impl CallerState {
    /// Whose bucket it is. A key shows as a short digest.
    pub fn name_of(&self, rule: &BucketState) -> String {
        caller_in_words(rule.caller, self.customer.as_deref())
    }
}

pub(crate) fn caller_in_words(caller: Caller, customer: Option<&str>) -> String {
    match customer.filter(|_| caller.is_customer()) {
        Some(name) => format!("customer {name}"),
        None => caller.to_string(),
    }
}

/// What one customer has used of one rule.
#[derive(Debug, Serialize, Deserialize)]
pub struct CustomerUsage {
    pub customer: String,
    pub rule: String,
    pub rate: String,
    pub used: u64,
    pub limit: u64,
    pub remaining: u64,
    /// Only a fixed window has one.
    pub window_ends: Option<Timestamp>,
}
