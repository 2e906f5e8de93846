//! A policy's counters, in the store.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use limiter_common::bucket::Ticks;
use limiter_policy::http::HttpRule;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::lane::{Lanes, Queued};
use super::refusals::Refusals;
use super::wire::{Errand, Terms};
use super::{Store, Unavailable};
use crate::{Claim, Clock, Engine, Reading, Verdict};

/// Under `count_status` another box may give tokens back, which this one does not hear of.
const TRUST_UNDER_REFUNDS: Ticks = Ticks::from_nanos(1_000_000_000);

/// How the store stands with this box.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreReport {
    /// Why it is out of use, if it is.
    pub fault: Option<String>,
    /// Decisions that the store made.
    pub decided: u64,
    /// Refusals that needed no call.
    pub remembered: u64,
    /// Decisions that were left to `on_failure`.
    pub failed: u64,
}

pub(crate) struct SharedCounters {
    pub store: Arc<Store>,
    rules: Arc<[Terms]>,
    lanes: Lanes,
    memory: Arc<Memory>,
}

/// What outlasts a reload.
struct Memory {
    refusals: Refusals,
    decided: AtomicU64,
    remembered: AtomicU64,
    failed: AtomicU64,
}

impl SharedCounters {
    pub fn new(
        store: Arc<Store>,
        rules: &[HttpRule],
        clock: &Clock,
        earlier: Option<&Self>,
    ) -> Self {
        let rules: Arc<[Terms]> = rules.iter().map(|it| Terms::new(it, &store.link)).collect();
        let fresh = || {
            Arc::new(Memory {
                refusals: Refusals::new(),
                decided: AtomicU64::new(0),
                remembered: AtomicU64::new(0),
                failed: AtomicU64::new(0),
            })
        };
        let earlier = earlier.filter(|earlier| Arc::ptr_eq(&earlier.store, &store));
        Self {
            memory: earlier.map_or_else(fresh, |earlier| earlier.memory.clone()),
            lanes: Lanes::new(&store, rules.clone(), clock.clone()),
            store,
            rules,
        }
    }

    /// Whether the claims are known to be refused. If so, only those over their limit are left.
    pub fn recall(&self, claims: &mut Vec<Claim>, now: Ticks) -> bool {
        let mut is_refused = false;
        for claim in claims.iter_mut() {
            if let Some(reading) =
                self.memory
                    .refusals
                    .recall(self.rules[claim.rule].id, claim, now)
            {
                claim.reading = reading;
                claim.judge(false);
                is_refused |= claim.enforced;
            }
        }
        if is_refused {
            claims.retain(|claim| !claim.reading.fits());
            self.memory.remembered.fetch_add(1, Relaxed);
        }
        is_refused
    }

    fn send(&self, errand: Errand, claims: Vec<Claim>) -> oneshot::Receiver<(Vec<Claim>, u64)> {
        let (reply, replied) = oneshot::channel();
        if !claims.is_empty() && !self.store.link.is_down() {
            self.lanes.send(Queued {
                errand,
                claims,
                reply,
            });
        }
        replied
    }

    /// As [`Engine::charge`] does. `now` is the time here, and the result the time in the store.
    pub async fn charge(
        &self,
        engine: &Engine,
        claims: &mut Vec<Claim>,
        now: Ticks,
    ) -> Result<u64, Unavailable> {
        let Ok((read, charged_at)) = self.send(Errand::Charge, claims.clone()).await else {
            self.memory.failed.fetch_add(1, Relaxed);
            return Err(Unavailable);
        };
        self.memory.decided.fetch_add(1, Relaxed);
        *claims = read;
        let all_fit = claims.iter().all(|it| it.reading.fits());
        let enforced_fit = claims.iter().all(|it| it.reading.fits() || !it.enforced);
        for claim in claims {
            claim.judge(all_fit || (enforced_fit && claim.enforced));
            if !claim.reading.fits() && claim.reading.wait != Reading::NEVER {
                let longest = match engine.rules()[claim.rule].spec().count_status[..] {
                    [] => Reading::NEVER,
                    _ => TRUST_UNDER_REFUNDS,
                };
                self.memory
                    .refusals
                    .keep(self.rules[claim.rule].id, claim, now, longest);
            }
        }
        Ok(charged_at)
    }

    /// As [`Engine::refund`] does. Nothing waits for it.
    pub fn refund(&self, claim: &mut Claim, charged_at: u64) {
        if claim.verdict == Verdict::Admitted {
            drop(self.send(Errand::Refund { charged_at }, vec![*claim]));
            self.memory
                .refusals
                .forget(self.rules[claim.rule].id, claim.caller);
            claim.judge(false);
        }
    }

    /// The claims with their readings. None is charged.
    pub async fn read(&self, claims: Vec<Claim>) -> Option<Vec<Claim>> {
        Some(self.send(Errand::Read, claims).await.ok()?.0)
    }

    pub fn report(&self) -> StoreReport {
        StoreReport {
            fault: self.store.fault(),
            decided: self.memory.decided.load(Relaxed),
            remembered: self.memory.remembered.load(Relaxed),
            failed: self.memory.failed.load(Relaxed),
        }
    }
}
