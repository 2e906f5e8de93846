//! Finds the callers who keep ignoring refusals. Nothing here bans anyone: offences wait for the
//! daemon or a replay to take them.

mod bans;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

pub use bans::{Ban, BanRules, Bans, LastBan, MAX_BANS};
use limiter_common::rate::Cost;
use limiter_policy::Prefix;
use limiter_policy::http::{Algorithm, HttpRule};
use serde::{Deserialize, Serialize};

use crate::caller::counted_address;
use crate::{
    Caller, Counters, Decision, Engine, KeyFault, Moment, RequestView, Rule, Trust, Verdict, locked,
};

/// The most offences that wait to be taken. One that finds no room is reported at its next refusal.
pub const MAX_OFFENCES: usize = 4096;
/// A rule keeps the time of each refusal, so its table is sized by those: at most 64 MB.
const MAX_REFUSALS: u64 = 4_000_000;
const MAX_ADDRESSES: u64 = 100_000;

/// An address has had as many refusals from a rule as its `escalate` allows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offence {
    pub address: IpAddr,
    pub rule: String,
}

/// One rule's recent refusals, by address.
pub(crate) struct RefusalLog {
    counters: Counters,
    prefix: Prefix,
    after: u64,
}

impl RefusalLog {
    /// `None` for a rule without `escalate`.
    pub fn of(rule: &HttpRule) -> io::Result<Option<Arc<Self>>> {
        let Some(escalation) = &rule.escalate else {
            return Ok(None);
        };
        let after = escalation.threshold.amount();
        let addresses = (MAX_REFUSALS / (after + 2)).min(MAX_ADDRESSES) as u32;
        Ok(Some(Arc::new(Self {
            counters: Counters::new(Algorithm::SlidingLog(escalation.threshold), addresses)?,
            prefix: rule.ban_prefix(),
            after,
        })))
    }

    /// Counts one more, and gives the caller if that has had enough for a ban.
    fn add(&self, address: IpAddr, at: Moment) -> Option<Caller> {
        let caller = Caller::of_address(address, self.prefix);
        let earlier = self.counters.charge(caller, Cost::ONE, at).used;
        (earlier + 1 >= self.after).then_some(caller)
    }
}

impl Engine {
    /// Clears every rule's count of refusals for this address.
    pub(crate) fn forget_refusals(&self, address: IpAddr) {
        for log in self.rules().iter().filter_map(|it| it.refusals.as_ref()) {
            log.counters.forget(Caller::of_address(address, log.prefix));
        }
    }
}

/// The offences that have not been taken yet.
#[derive(Default)]
pub(crate) struct PendingOffences(Mutex<HashMap<Caller, Offence>>);

impl PendingOffences {
    /// Counts a decision's refusals against the client.
    #[inline]
    pub fn record(
        &self,
        trust: &Trust,
        rules: &[Rule],
        request: &impl RequestView,
        decision: &Decision,
        at: Moment,
    ) {
        for claim in decision.by_rule() {
            let rule = &rules[claim.rule];
            if claim.verdict == Verdict::Refused
                // These are limiter's own failures.
                && !matches!(claim.fault, Some(KeyFault::NoMemory | KeyFault::Unread))
                && let Some(log) = &rule.refusals
                && trust.is_direct(request)
                && let Some(caller) = log.add(request.client(), at)
                && let mut offences = locked(&self.0)
                && offences.len() < MAX_OFFENCES
            {
                offences.entry(caller).or_insert_with(|| Offence {
                    address: counted_address(request.client()),
                    rule: rule.name().to_owned(),
                });
            }
        }
    }

    pub fn take(&self) -> Vec<Offence> {
        locked(&self.0).drain().map(|(_, it)| it).collect()
    }

    /// A ban settles the refusals that earned it, so that its end is a fresh start.
    pub fn settle(&self, bans: &Bans, engine: &Engine) {
        locked(&self.0).retain(|_, it| bans.on(it.address).is_none());
        (bans.prefixes()).for_each(|prefix| engine.forget_refusals(prefix.addr()));
    }
}
