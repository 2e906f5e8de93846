//! `cost_header`: corrects what a request was charged on arrival, once its real cost is known.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use http::header::TRAILER;
use http::{HeaderMap, HeaderValue};
use limiter_policy::Policy;
use limiter_policy::http::MAX_SETTLED_COST;

use crate::backend::ChargeTime;
use crate::{Claim, Cost, Limiter, Permit, Rule, Verdict, lines, locked};

/// Lets an application name a request's real cost, in place of sending it in a `cost_header`.
///
/// The layer puts one in the extensions of each request that a rule with `cost_header` has charged.
/// It may outlive the response.
#[derive(Clone)]
pub struct Settlement(Arc<Charges>);

struct Charges {
    limiter: Limiter,
    /// What the claims refer to.
    rules: Arc<[Rule]>,
    time: ChargeTime,
    charges: Mutex<Vec<Charge>>,
}

struct Charge {
    claim: Claim,
    /// The claim's cost, after the corrections so far.
    settled: u64,
}

impl Settlement {
    /// Makes `cost` the request's whole cost under each of those rules, even if that puts the caller
    /// in debt. A later call replaces it, so a stream can report its running total.
    pub fn settle(&self, cost: u64) {
        for charge in &mut *locked(&self.0.charges) {
            self.correct(charge, cost);
        }
    }

    /// Settles each rule whose `cost_header` is among these headers or trailers.
    #[doc(hidden)]
    pub fn settle_from(&self, headers: &HeaderMap) {
        for charge in &mut *locked(&self.0.charges) {
            let name = self.header_of(charge);
            match headers.get_all(name).iter().next_back().map(parse_cost) {
                Some(Some(cost)) => self.correct(charge, cost),
                Some(None) => self.warn_of_bad_cost(name),
                None => {}
            }
        }
    }

    /// Whether a response with these headers says that a cost will follow its body.
    #[doc(hidden)]
    pub fn is_announced_in(&self, headers: &HeaderMap) -> bool {
        locked(&self.0.charges).iter().any(|charge| {
            let name = self.header_of(charge).as_bytes();
            announced(headers).any(|it| it.eq_ignore_ascii_case(name))
        })
    }

    /// `None` if no rule with a `cost_header` has charged the request.
    pub(crate) fn of(permit: &Permit, limiter: &Limiter) -> Option<Self> {
        let is_settled = |claim: &&Claim| {
            claim.verdict == Verdict::Admitted
                && permit.rules[claim.rule].spec().cost_header.is_some()
        };
        let charge = |&claim: &Claim| Charge {
            claim,
            settled: claim.cost.0,
        };
        let charges = Vec::from_iter(permit.decision.claims.iter().filter(is_settled).map(charge));
        (!charges.is_empty()).then(|| {
            Self(Arc::new(Charges {
                limiter: limiter.clone(),
                rules: permit.pipeline.engine.rules.clone(),
                time: permit.receipt.time(),
                charges: Mutex::new(charges),
            }))
        })
    }

    /// Settles from a response's head, and gives the request's `claims` their new costs. A claim that
    /// `count_status` has refunded costs nothing, whatever the application says.
    pub(crate) fn settle_head(&self, headers: &HeaderMap, claims: &mut [Claim]) {
        let is_same = |a: &Claim, b: &Claim| (a.rule, a.caller) == (b.rule, b.caller);
        locked(&self.0.charges).retain_mut(|charge| {
            let mut own = claims.iter().filter(|claim| is_same(claim, &charge.claim));
            let is_charged = own.any(|claim| claim.verdict == Verdict::Admitted);
            if !is_charged {
                self.correct(charge, charge.claim.cost.0);
            }
            is_charged
        });
        self.settle_from(headers);
        for charge in &*locked(&self.0.charges) {
            for claim in claims.iter_mut().filter(|it| is_same(it, &charge.claim)) {
                claim.cost = Cost(charge.settled);
            }
        }
    }

    fn header_of(&self, charge: &Charge) -> &str {
        let rule = self.0.rules[charge.claim.rule].spec();
        rule.cost_header.as_deref().unwrap_or_default()
    }

    /// A long response may outlast its policy, so this goes to the rule that is in force now.
    fn correct(&self, charge: &mut Charge, cost: u64) {
        let cost = cost.min(MAX_SETTLED_COST);
        let by = cost as i64 - std::mem::replace(&mut charge.settled, cost) as i64;
        let (pipeline, old) = (self.0.limiter.pipeline(), &self.0.rules);
        let rule = match Arc::ptr_eq(&pipeline.engine.rules, old) {
            true => Some(charge.claim.rule),
            false => {
                let identity = old[charge.claim.rule].spec().identity();
                (pipeline.engine.rules().iter()).position(|it| it.spec().identity() == identity)
            }
        };
        if let (Some(rule), true) = (rule, by != 0) {
            let claim = Claim {
                rule,
                ..charge.claim
            };
            pipeline.backend.adjust(&claim, by, self.0.time);
            pipeline.shared.corrections.note();
        }
    }

    #[cold]
    fn warn_of_bad_cost(&self, name: &str) {
        static LOGGED_IN: AtomicU64 = AtomicU64::new(0);
        let minute = self.0.limiter.clock().now().utc_nanos / 60_000_000_000;
        if LOGGED_IN.swap(minute, Relaxed) != minute {
            tracing::warn!(
                "a response's {name} is not a number of zero or more, so its request keeps the cost that it had"
            );
        }
    }
}

impl fmt::Debug for Settlement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settlement").finish_non_exhaustive()
    }
}

/// A fraction is rounded up.
fn parse_cost(value: &HeaderValue) -> Option<u64> {
    let cost: f64 = value.to_str().ok()?.trim().parse().ok()?;
    (cost.is_finite() && cost >= 0.0).then(|| cost.ceil() as u64)
}

/// The names in a response's `Trailer` header.
fn announced(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let names = lines(headers, &TRAILER).flat_map(|line| line.split(|&byte| byte == b','));
    names.map(<[u8]>::trim_ascii)
}

/// The names of all of a policy's cost headers. No client gets one, whether or not a rule matched.
#[derive(Debug)]
pub(crate) struct CostHeaders(Vec<String>);

impl CostHeaders {
    pub fn of(policy: &Policy) -> Option<Arc<Self>> {
        let names = policy.http.iter().filter_map(|it| it.cost_header.clone());
        let mut names = Vec::from_iter(names);
        names.sort_unstable();
        names.dedup();
        (!names.is_empty()).then(|| Arc::new(Self(names)))
    }

    /// Takes them out of a response's headers or trailers, and out of its `Trailer` header.
    pub fn remove_from(&self, headers: &mut HeaderMap) {
        for name in &self.0 {
            headers.remove(name);
        }
        let is_cost =
            |name: &[u8]| (self.0.iter()).any(|it| name.eq_ignore_ascii_case(it.as_bytes()));
        if announced(headers).any(is_cost) {
            let others = Vec::from_iter(announced(headers).filter(|name| !is_cost(name)));
            match HeaderValue::from_bytes(&others.join(&b", "[..])) {
                Ok(others) if !others.is_empty() => headers.insert(TRAILER, others),
                _ => headers.remove(TRAILER),
            };
        }
    }
}
