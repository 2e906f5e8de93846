//! The backend that counts in Redis, and follows `on_failure` while that is unavailable.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use limiter_common::gcra::Ticks;
use limiter_policy::Lists;
use limiter_policy::http::{self, Algorithm, OnFailure};
use limiter_policy::text::MONTH;

use super::memory::{self, Memory};
use super::{Backend, ChargeTime, Place, Receipt, Reply, StoreReport};
use crate::store::{
    Asked, Backlog, Batchers, Expiry, Fit, RefusalCache, Store, StoreOp, StoreSettings, StoredRule,
    Unavailable,
};
use crate::{Caller, Claim, Cost, LoadError, Moment, Reading, Rule, Verdict};

/// Under `count_status` or `cost_header` another host may refund tokens, which this one does not hear
/// of. On a Cluster it may under any rule.
const CACHE_UNDER_REFUNDS: Ticks = Ticks::from_nanos(1_000_000_000);

pub(crate) struct Redis {
    shared: Arc<Shared>,
    stored: Arc<[StoredRule]>,
    batchers: Arc<Batchers>,
    local: Memory,
    /// `None` under `on_failure = "refuse"`.
    fallback: Option<Memory>,
}

/// What outlasts a reload.
struct Shared {
    store: Store,
    refusals: RefusalCache,
    backlog: Arc<Backlog>,
    decided: AtomicU64,
    cached: AtomicU64,
    failed: AtomicU64,
}

impl Redis {
    pub fn new(
        spec: &http::Store,
        lists: &Lists,
        local: Memory,
        last: Option<&Self>,
    ) -> Result<Self, LoadError> {
        let settings = StoreSettings::new(spec, lists);
        let shared = match last.filter(|last| *last.shared.store.settings() == settings) {
            Some(last) => last.shared.clone(),
            None => {
                let store = Store::open_with_counters(settings).map_err(LoadError::Store)?;
                Arc::new(Shared {
                    backlog: Backlog::start(&store, last.map(|it| &*it.shared.backlog)),
                    store,
                    refusals: RefusalCache::new(),
                    decided: AtomicU64::new(0),
                    cached: AtomicU64::new(0),
                    failed: AtomicU64::new(0),
                })
            }
        };
        let specs = || local.rules.iter().map(Rule::spec);
        let fallback = match spec.on_failure {
            OnFailure::Local => Some(local.clone()),
            OnFailure::Divide { boxes } => {
                let shares = Vec::from_iter(specs().map(|rule| rule.divided(boxes)));
                let last = last.and_then(|last| last.fallback.as_ref());
                Some(Memory {
                    rules: Rule::compile(
                        &shares,
                        lists,
                        last.map_or(&[], |it| &it.rules),
                        local.clock.now(),
                    )?,
                    clock: local.clock.clone(),
                })
            }
            OnFailure::Refuse => None,
        };
        let stored = specs().map(StoredRule::new);
        let stored: Arc<[_]> = stored.collect();
        if last.is_none_or(|last| !Arc::ptr_eq(&last.shared, &shared)) {
            shared.store.register(stored.clone(), local.clock.clone());
        }
        let batchers = Arc::new(Batchers::new(
            &shared.store,
            stored.clone(),
            local.clock.clone(),
        ));
        shared.backlog.follow(&batchers);
        Ok(Self {
            batchers,
            shared,
            stored,
            local,
            fallback,
        })
    }

    fn asked(&self, at: Moment) -> Asked {
        Asked {
            at: at.ticks,
            reset_stamp: self.shared.store.client.reset_stamp(),
        }
    }

    fn cache_refusals(&self, claims: &[Claim], asked: Asked) {
        let over = claims.iter().filter(|it| !it.reading.fits());
        let Some(breadth) = over.clone().map(|it| self.stored[it.rule].breadth).max() else {
            return;
        };
        let is_cluster = self.shared.store.client.is_cluster();
        for claim in over.filter(|it| it.reading.wait != Reading::NEVER) {
            let rule = &self.stored[claim.rule];
            // Its tokens may be held by requests like this one, which are about to be refunded.
            if is_cluster && rule.breadth < breadth {
                continue;
            }
            let longest = match is_cluster || self.local.rules[claim.rule].spec().is_settled() {
                false => Reading::NEVER,
                true => CACHE_UNDER_REFUNDS,
            };
            self.shared.refusals.insert(rule.id, claim, asked, longest);
        }
    }

    /// Whether the rule is a quota, whose charges must reach the store even after an outage.
    fn is_kept(&self, claim: &Claim) -> bool {
        let rule = self.local.rules[claim.rule].spec();
        rule.cost_header.is_some() || rule.algorithm.rate().period() >= MONTH
    }

    fn send_or_keep(&self, op: StoreOp, claim: Claim) {
        let expiry = || {
            let (rule, now) = (&self.local.rules[claim.rule], self.local.clock.now());
            if let Algorithm::Bucket(limit) = rule.spec().algorithm {
                return Expiry::Refill {
                    since: now.ticks,
                    price: limit.gcra.event_price().0,
                };
            }
            let unused = rule.counters().read(Caller::of_customer(""), Cost(0), now);
            Expiry::At(Ticks(now.ticks.0 + unused.renews_in.0))
        };
        if claim.cost.0 > 0 {
            self.shared.backlog.send(&self.batchers, op, claim, expiry);
        }
    }

    /// Follows `on_failure`.
    fn fall_back(&self, claims: &mut [Claim]) -> Result<Receipt<'_>, Unavailable> {
        self.shared.failed.fetch_add(1, Relaxed);
        let receipt = (self.fallback.as_ref().ok_or(Unavailable)?).run(memory::charge, claims);
        for claim in claims
            .iter()
            .filter(|it| it.verdict == Verdict::Admitted && self.is_kept(it))
        {
            self.send_or_keep(StoreOp::Debit, *claim);
        }
        Ok(receipt)
    }

    async fn call(&self, claims: &mut Vec<Claim>, at: Moment) -> Result<Receipt<'_>, Unavailable> {
        if self.shared.store.client.is_down() {
            return self.fall_back(claims);
        }
        let asked = self.asked(at);
        let Ok((read, time)) = self.batchers.send(StoreOp::Charge, claims.clone()).await else {
            return self.fall_back(claims);
        };
        self.shared.decided.fetch_add(1, Relaxed);
        *claims = read;
        let fit = Fit::of(&*claims);
        (claims.iter_mut()).for_each(|claim| claim.set_verdict(fit.charges(claim)));
        self.cache_refusals(claims, asked);
        Ok(Receipt {
            place: Place::Store(time),
            ..Receipt::local(&self.local.rules, at)
        })
    }
}

impl Backend for Redis {
    fn charge<'b: 'c, 'c>(
        &'b self,
        claims: &'c mut Vec<Claim>,
    ) -> Reply<'c, Result<Receipt<'b>, Unavailable>> {
        let receipt = self.peek(claims);
        if claims.is_empty() || claims.iter().any(|it| it.verdict == Verdict::Refused) {
            return Reply::Ready(Ok(receipt));
        }
        Reply::Pending(Box::pin(self.call(claims, receipt.at)))
    }

    /// After a block or a cached refusal, only the claims that are over their limit are left.
    fn peek(&self, claims: &mut Vec<Claim>) -> Receipt<'_> {
        let (at, mut is_refused) = (self.local.clock.now(), false);
        for claim in claims.iter_mut() {
            let rule = self.stored[claim.rule].id;
            let blocked = (self.local.rules[claim.rule].spec().blocks || claim.fault.is_some())
                .then_some(Reading {
                    wait: Reading::NEVER,
                    ..Reading::default()
                });
            if let Some(reading) =
                blocked.or_else(|| self.shared.refusals.get(rule, claim, self.asked(at)))
            {
                claim.reading = reading;
                claim.set_verdict(false);
                is_refused |= claim.enforced;
            }
        }
        if is_refused {
            claims.retain(|claim| !claim.reading.fits());
            self.shared.cached.fetch_add(1, Relaxed);
        }
        Receipt::local(&self.local.rules, at)
    }

    fn read<'c>(&'c self, claims: &'c mut Vec<Claim>) -> Reply<'c, Result<(), Unavailable>> {
        Reply::Pending(Box::pin(async move {
            let Ok((read, _)) = self.batchers.send(StoreOp::Read, claims.clone()).await else {
                self.local.peek(claims);
                return Err(Unavailable);
            };
            *claims = read;
            Ok(())
        }))
    }

    /// Nothing waits for the store's answer.
    fn refund(&self, claim: &mut Claim, receipt: &Receipt) {
        if claim.verdict != Verdict::Admitted {
            return;
        }
        match (receipt.place, self.is_kept(claim)) {
            (Place::Store(charged_at), false) if !self.shared.store.client.is_down() => {
                drop((self.batchers).send(StoreOp::Refund { charged_at }, vec![*claim]));
                (self.shared.refusals).remove(self.stored[claim.rule].id, claim.caller);
            }
            (Place::Local, false) => self
                .fallback
                .iter()
                .for_each(|it| it.refund(claim, receipt)),
            _ => self.adjust(claim, -(claim.cost.0 as i64), receipt.time()),
        }
        claim.set_verdict(false);
    }

    /// A further charge also goes where new requests are counted, and a refund to whoever charged.
    fn adjust(&self, claim: &Claim, by: i64, charged: ChargeTime) {
        let is_local = match by {
            ..0 => !matches!(charged.place, Place::Store(_)),
            _ => self.shared.store.client.is_down(),
        };
        if let Some(fallback) = self.fallback.as_ref().filter(|_| is_local) {
            fallback.adjust(claim, by, charged);
        }
        let mut claim = Claim {
            cost: Cost(by.unsigned_abs()),
            ..*claim
        };
        let op = match charged.place {
            _ if by > 0 => StoreOp::Debit,
            Place::Store(charged_at) => StoreOp::Refund { charged_at },
            Place::Local => {
                claim.cost = self.shared.backlog.cancel(&self.batchers, &claim);
                let charged_at = charged.at.utc_nanos / 1000;
                StoreOp::Refund { charged_at }
            }
        };
        self.send_or_keep(op, claim);
        (self.shared.refusals).remove(self.stored[claim.rule].id, claim.caller);
    }

    fn reset<'c>(&'c self, claims: &'c [Claim]) -> Reply<'c, Result<(), Unavailable>> {
        Reply::Pending(Box::pin(async move {
            if let Some(fallback) = &self.fallback {
                fallback.reset(claims).get().await?;
            }
            let counters =
                Vec::from_iter(claims.iter().map(|it| (&self.stored[it.rule], it.caller)));
            self.shared
                .store
                .client
                .reset(&counters, &self.local.clock)
                .await
        }))
    }

    fn store(&self) -> Option<&Store> {
        Some(&self.shared.store)
    }

    fn flush(&self) -> Reply<'_, ()> {
        Reply::Pending(Box::pin(self.shared.backlog.flush()))
    }

    fn store_report(&self) -> Option<StoreReport> {
        Some(StoreReport {
            fault: self.shared.store.fault(),
            decided: self.shared.decided.load(Relaxed),
            remembered: self.shared.cached.load(Relaxed),
            failed: self.shared.failed.load(Relaxed),
        })
    }

    fn redis(&self) -> Option<&Redis> {
        Some(self)
    }
}
