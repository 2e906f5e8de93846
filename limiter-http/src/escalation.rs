//! Finds the callers who keep ignoring refusals, and refuses those who have been banned for it.
//! Nothing here bans anyone: [`Limiter::take_offences`] reports them to whoever may.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};
use ipnet::IpNet;
use limiter_common::rate::Cost;
use limiter_policy::Prefix;
use limiter_policy::http::{Algorithm, HttpRule};
use serde::{Deserialize, Serialize};

use crate::{
    Caller, Claim, Counters, Decision, Engine, Format, Limiter, Moment, Notice, RequestView,
    Verdict, locked,
};

/// The most offences that wait to be taken. One that finds no room is reported at its next refusal.
pub const MAX_OFFENCES: usize = 4096;
/// A rule keeps the time of each refusal, so its table is sized by those: at most 64 MB.
const REFUSALS_KEPT: u64 = 4_000_000;
const MOST_SUSPECTS: u64 = 100_000;

/// An address has had as many refusals from a rule as its `escalate` allows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offence {
    pub address: IpAddr,
    pub rule: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ban {
    pub prefix: IpNet,
    pub rule: String,
    /// The end that callers are told of. It holds until it is left out of the overrides.
    pub until_utc_nanos: u64,
}

/// One rule's recent refusals, by address.
pub(crate) struct Refusals {
    counters: Counters,
    prefix: Prefix,
    after: u64,
}

impl Refusals {
    /// `None` for a rule without `escalate`.
    pub fn of(rule: &HttpRule) -> io::Result<Option<Arc<Self>>> {
        let Some(escalation) = &rule.escalate else {
            return Ok(None);
        };
        let after = escalation.threshold.amount();
        let room = (REFUSALS_KEPT / (after + 2)).min(MOST_SUSPECTS) as u32;
        Ok(Some(Arc::new(Self {
            counters: Counters::new(Algorithm::SlidingLog(escalation.threshold), room)?,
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
    /// Counts a refused claim against the client, and gives the caller if that has earned a ban.
    #[inline]
    pub fn offender(
        &self,
        claim: &Claim,
        request: &impl RequestView,
        at: Moment,
    ) -> Option<Caller> {
        if claim.verdict != Verdict::Refused {
            return None;
        }
        let refusals = self.rules()[claim.rule].refusals.as_ref()?;
        let is_direct = self.trust().is_direct(request);
        is_direct.then(|| refusals.add(request.client(), at))?
    }

    /// Clears every rule's count of refusals for these addresses.
    pub fn forget_refusals(&self, addresses: impl Iterator<Item = IpAddr> + Clone) {
        for refusals in self.rules().iter().filter_map(|it| it.refusals.as_ref()) {
            for address in addresses.clone() {
                let caller = Caller::of_address(address, refusals.prefix);
                refusals.counters.forget(caller);
            }
        }
    }
}

/// The offences that have not been taken yet.
#[derive(Default)]
pub(crate) struct Docket(Mutex<HashMap<Caller, Offence>>);

impl Docket {
    /// Counts a decision's refusals against the client.
    #[inline]
    pub fn note(
        &self,
        engine: &Engine,
        request: &impl RequestView,
        decision: &Decision,
        at: Moment,
    ) {
        for claim in &decision.claims {
            if let Some(caller) = engine.offender(claim, request, at) {
                let rule = &engine.rules()[claim.rule].spec().name;
                self.file(caller, request.client(), rule);
            }
        }
    }

    fn file(&self, caller: Caller, address: IpAddr, rule: &str) {
        let mut offences = locked(&self.0);
        if offences.len() < MAX_OFFENCES {
            offences.entry(caller).or_insert_with(|| Offence {
                address: address.to_canonical(),
                rule: rule.to_owned(),
            });
        }
    }
}

impl Limiter {
    /// Who has earned a ban since the last call. To ban them, see [`Overrides`](crate::Overrides).
    pub fn take_offences(&self) -> Vec<Offence> {
        let mut offences = locked(&self.0.docket.0);
        offences.drain().map(|(_, offence)| offence).collect()
    }
}

/// The bans in force, ready to be looked up. A clone shares them.
#[derive(Clone, Debug, Default)]
pub struct Bans {
    by_prefix: Arc<HashMap<IpNet, Ban>>,
    /// The few lengths that those prefixes have.
    lengths: BTreeSet<u8>,
    /// By the name of the rule, which may be another box's.
    notices: Arc<HashMap<String, Notice>>,
}

impl FromIterator<Ban> for Bans {
    fn from_iter<I: IntoIterator<Item = Ban>>(bans: I) -> Self {
        let by_prefix = HashMap::from_iter(bans.into_iter().map(|it| (it.prefix.trunc(), it)));
        let rules = BTreeSet::from_iter(by_prefix.values().map(|it| &it.rule));
        Self {
            notices: Arc::new(
                rules
                    .into_iter()
                    .map(|it| (it.clone(), notice(it)))
                    .collect(),
            ),
            lengths: by_prefix.keys().map(IpNet::prefix_len).collect(),
            by_prefix: Arc::new(by_prefix),
        }
    }
}

impl Bans {
    pub(crate) fn is_empty(&self) -> bool {
        self.by_prefix.is_empty()
    }

    /// Of those that cover `address`, the last to end.
    pub(crate) fn on(&self, address: IpAddr) -> Option<&Ban> {
        let around = |&length| IpNet::new(address.to_canonical(), length).ok();
        let prefixes = self.lengths.iter().filter_map(around);
        let bans = prefixes.filter_map(|prefix| self.by_prefix.get(&prefix.trunc()));
        bans.max_by_key(|ban| ban.until_utc_nanos)
    }

    /// A ban settles the refusals that earned it, so that its end is a fresh start.
    pub(crate) fn settle(&self, engine: &Engine, docket: &Docket) {
        locked(&docket.0).retain(|_, it| self.on(it.address).is_none());
        engine.forget_refusals(self.by_prefix.keys().map(IpNet::addr));
    }

    /// For a request that XDP let by: on a connection older than the ban, or on another port.
    pub(crate) fn refusal(
        &self,
        client: IpAddr,
        format: Format,
        at: Moment,
    ) -> Option<Response<Bytes>> {
        let ban = self.on(client)?;
        let wait = Duration::from_nanos(ban.until_utc_nanos.saturating_sub(at.utc_nanos));
        Some(self.notices[&ban.rule].response(format, Some(wait)))
    }
}

fn notice(rule: &str) -> Notice {
    let sentence =
        format!("Your address is banned for now, since it kept sending past the \"{rule}\" limit.");
    Notice::new(StatusCode::TOO_MANY_REQUESTS, sentence)
}
