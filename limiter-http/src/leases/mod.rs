//! `concurrent`: a request in flight holds a lease from each rule that limits their number.
//!
//! Leases are taken before the rates are charged. A lease that is then given back can delay another
//! request by a second, whereas a token that is given back could have refused one for a day.

#[cfg(feature = "redis")]
mod sync;
mod table;

use std::fmt;
use std::sync::Arc;

use limiter_common::gcra::Ticks;
use limiter_policy::Policy;
use limiter_policy::http::{HttpRule, OnFailure};
use siphasher::sip::SipHasher13;
use table::{Key, Table};

use crate::backend::Receipt;
use crate::challenge::{self, Challenges};
use crate::engine::longest_refusal;
use crate::store::Store;
use crate::{Claim, Deployment, Pipeline, Reading, RequestView, Unavailable};

/// Nothing says when a request will end, so a refused caller is told to try again after this.
const RETRY_AFTER: Ticks = Ticks::from_nanos(1_000_000_000);

/// Counts a request against `concurrent` until its last clone is dropped.
///
/// The layer puts one in the extensions of a request that asks for an upgrade, as to a WebSocket.
/// Keep it for as long as the upgraded connection is open.
#[derive(Clone)]
pub struct InFlight {
    _leases: Arc<Vec<Lease>>,
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").finish_non_exhaustive()
    }
}

/// A policy's `concurrent` limits.
pub(crate) struct Leases {
    /// By the rule's position.
    limits: Box<[Option<Limit>]>,
    holder: Arc<Holder>,
}

#[derive(Clone, Copy)]
struct Limit {
    /// A digest of the rule's name and `per`.
    rule: u64,
    most: u32,
    /// What this host allows by itself; `None` under `on_failure = "refuse"`.
    alone: Option<u32>,
}

/// This host's leases, which outlast a reload.
struct Holder {
    table: Arc<Table>,
    #[cfg(feature = "redis")]
    sync: Option<sync::LeaseSync>,
}

struct Lease {
    holder: Arc<Holder>,
    key: Key,
}

/// The answer to a request for a lease.
struct Grant {
    lease: Option<Lease>,
    /// How many other requests of the caller were in flight.
    others: u32,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.holder.table.release(self.key);
        #[cfg(feature = "redis")]
        if let Some(sync) = &self.holder.sync {
            sync.released(self.key);
        }
    }
}

impl Holder {
    /// Grants a lease if there are fewer than `most`, counting those on other hosts.
    fn grant(self: &Arc<Self>, key: Key, most: u32, elsewhere: u32) -> Grant {
        let (is_taken, here) = self.table.take(key, most.saturating_sub(elsewhere));
        Grant {
            lease: is_taken.then(|| Lease {
                holder: self.clone(),
                key,
            }),
            others: here.saturating_add(elsewhere),
        }
    }
}

impl Limit {
    fn of(rule: &HttpRule, policy: &Policy) -> Option<Self> {
        let most = rule.concurrent?;
        let (name, per) = rule.identity();
        Some(Self {
            rule: SipHasher13::new().hash(format!("{name} {per}").as_bytes()),
            most,
            alone: match policy.store.as_ref().map(|store| store.on_failure) {
                None | Some(OnFailure::Local) => Some(most),
                Some(OnFailure::Divide { boxes }) => Some(most.div_ceil(boxes)),
                Some(OnFailure::Refuse) => None,
            },
        })
    }

    fn key(&self, claim: &Claim) -> Key {
        Key {
            rule: self.rule,
            caller: claim.caller,
        }
    }
}

/// `claim`, with a reading of the caller's `others` in flight in place of its rate's.
fn with_count(claim: &Claim, others: u32, fits: bool) -> Claim {
    let mut claim = Claim {
        reads_in_flight: true,
        reading: Reading {
            wait: if fits { Ticks(0) } else { RETRY_AFTER },
            used: others.into(),
            renews_in: RETRY_AFTER,
        },
        ..*claim
    };
    claim.set_verdict(false);
    claim
}

impl Leases {
    /// `None` if no rule has `concurrent`. The requests in flight under the `last` policy still count.
    pub fn new(policy: &Policy, store: Option<&Store>, last: Option<&Self>) -> Option<Self> {
        let limits = Box::from_iter(policy.http.iter().map(|rule| Limit::of(rule, policy)));
        limits.iter().flatten().next()?;
        let last = last.map(|last| &last.holder);
        let table = last.map(|last| last.table.clone()).unwrap_or_default();
        let holder = Arc::new(Holder {
            #[cfg(feature = "redis")]
            sync: store.map(|store| {
                let last = last.and_then(|last| last.sync.as_ref());
                sync::LeaseSync::new(store, &table, last)
            }),
            table,
        });
        Some(Self { limits, holder })
    }

    /// Whether this host alone has all of a caller's leases. Then only the refused claim is left.
    pub fn peek(&self, claims: &mut Vec<Claim>) -> bool {
        let mut enforced = claims.iter().filter(|claim| claim.enforced);
        let refused = enforced.find_map(|claim| {
            let limit = self.limits[claim.rule]?;
            let held = self.holder.table.count(limit.key(claim));
            (held >= limit.most).then(|| with_count(claim, held, false))
        });
        if let Some(refused) = refused {
            claims.clear();
            claims.push(refused);
        }
        refused.is_some()
    }

    /// Waits until the store has heard of every release so far.
    pub async fn flush(&self) {
        #[cfg(feature = "redis")]
        if let Some(sync) = &self.holder.sync {
            sync.flush().await;
        }
    }

    /// On all hosts, or on this one while the store is unavailable.
    pub async fn count(&self, claim: &Claim) -> Option<u32> {
        let key = self.limits[claim.rule]?.key(claim);
        #[cfg(feature = "redis")]
        if let Some(sync) = &self.holder.sync
            && let Ok(count) = sync.count(key).await
        {
            return Some(count);
        }
        Some(self.holder.table.count(key))
    }

    async fn acquire(&self, limit: Limit, key: Key) -> Result<Grant, Unavailable> {
        #[cfg(feature = "redis")]
        if let Some(sync) = &self.holder.sync
            && let Ok(grant) = sync.acquire(&self.holder, key, limit.most).await
        {
            return Ok(grant);
        }
        Ok(self.holder.grant(key, limit.alone.ok_or(Unavailable)?, 0))
    }

    /// Takes the claims' leases, and then charges their rates. If a lease is refused, only its claim
    /// is left, and nothing has been charged.
    pub async fn charge<'p>(
        &self,
        pipeline: &'p Pipeline,
        claims: &mut Vec<Claim>,
        request: &impl RequestView,
        (challenges, outcome): (Option<&Challenges>, &mut challenge::Outcome),
        in_flight: &mut Option<InFlight>,
    ) -> Result<Receipt<'p>, Unavailable> {
        let (backend, clock) = (&*pipeline.backend, &pipeline.shared.clock);
        let rules = &*pipeline.engine.rules;
        let now = || Receipt::local(rules, clock.now());
        // So that a flood which is over a rate takes no lease, even for a moment.
        if challenges.is_none_or(|it| it.is_anonymous(request, claims, clock)) {
            let receipt = backend.peek(claims);
            if longest_refusal(claims).is_some() {
                return Ok(receipt);
            }
        }
        if self.peek(claims) {
            return Ok(now());
        }
        // `counted` are the claims that the backend does not see.
        let (mut leases, mut counted) = (Vec::new(), Vec::new());
        for claim in std::mem::take(claims) {
            let Some(limit) = self.limits[claim.rule] else {
                claims.push(claim);
                continue;
            };
            let Grant { lease, others } = match self.acquire(limit, limit.key(&claim)).await {
                Ok(grant) => grant,
                Err(_) if !claim.enforced => continue,
                Err(error) => {
                    claims.push(claim);
                    return Err(error);
                }
            };
            match &lease {
                None if claim.enforced => {
                    *claims = vec![with_count(&claim, others, false)];
                    return Ok(now());
                }
                Some(_) if rules[claim.rule].spec().has_rate => claims.push(claim),
                _ => counted.push(with_count(&claim, others, lease.is_some())),
            }
            leases.extend(lease.map(|lease| (lease, claim.enforced)));
        }
        let receipt = match challenges {
            None => backend.charge(claims).get().await?,
            Some(challenges) => {
                let (backend, request) = ((backend, clock.now()), (request, Deployment::Inline));
                challenges.charge(backend, claims, request, outcome).await?
            }
        };
        if longest_refusal(claims).is_none() {
            // An observed rule counts what it would if it were enforced.
            let all_fit = claims.iter().chain(&counted).all(|it| it.reading.fits());
            for claim in &mut counted {
                claim.set_verdict(all_fit || claim.enforced);
            }
            claims.append(&mut counted);
            claims.sort_by_key(|claim| claim.rule);
            leases.retain(|(_, enforced)| all_fit || *enforced);
            *in_flight = Some(InFlight {
                _leases: Arc::new(leases.into_iter().map(|(lease, _)| lease).collect()),
            });
        }
        Ok(receipt)
    }
}
