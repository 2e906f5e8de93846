//! Bounded, uniform samples of requests: for live views, the log of refusals, and advice.

use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use http::header::USER_AGENT;
use limiter_policy::http::normal;
use serde::{Deserialize, Serialize};

use crate::{Caller, Decision, Engine, Listing, Moment, RequestView, Rule, Verdict, locked};

const MAX_TEXT: usize = 200;

/// One decision. The texts are the caller's own, cut short: escape them before showing them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// How many requests this one stands for.
    pub weight: u64,
    pub utc_nanos: u64,
    pub client: IpAddr,
    pub listing: Listing,
    /// The rule that refused or would have, or else the first that admitted.
    pub rule: Option<SampledRule>,
    /// Whom any of its rules counted it for, if a key list names them.
    pub customer: Option<Caller>,
    /// Why the rule that refused could not count the request by its key.
    pub cause: Option<String>,
    pub method: String,
    /// In normal form, so without the query, which may hold a key.
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SampledRule {
    pub name: String,
    pub caller: Caller,
    pub verdict: Verdict,
}

impl Sample {
    #[cold]
    pub(crate) fn new(
        engine: &Engine,
        rules: &[Rule],
        request: &impl RequestView,
        decision: &Decision,
        at: Moment,
    ) -> Self {
        let text = |it: &[u8]| String::from_utf8_lossy(&it[..it.len().min(MAX_TEXT)]).into();
        let over = || decision.claims.iter().find(|claim| !claim.reading.fits());
        let refusing = decision.refusing().or_else(over);
        let cause = refusing.and_then(|it| engine.key_failure(&rules[it.rule], it, request));
        let claim = refusing.or(decision.claims.first());
        Self {
            weight: 1,
            utc_nanos: at.utc_nanos,
            client: request.client().to_canonical(),
            listing: decision.listing,
            rule: claim.map(|claim| SampledRule {
                name: rules[claim.rule].name().to_owned(),
                caller: claim.caller,
                verdict: claim.verdict,
            }),
            customer: (decision.claims.iter().map(|claim| claim.caller)).find(Caller::is_customer),
            cause: cause.map(String::from),
            method: text(request.method()),
            path: text(&normal::path(request.target())),
        }
    }
}

/// Sees the requests that rules could count. It is called on their own path, so it must not wait.
pub trait Observer: Send + Sync {
    fn observe<'a>(&self, request: &dyn Fn() -> Observed<'a>);
}

#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub at: Moment,
    /// After any trusted proxies.
    pub client: IpAddr,
    pub target: &'a [u8],
    pub user_agent: &'a [u8],
}

impl<'a> Observed<'a> {
    pub(crate) fn new(request: &'a impl RequestView, at: Moment) -> Self {
        static NAME: http::HeaderName = USER_AGENT;
        Self {
            at,
            client: request.client(),
            target: request.target(),
            user_agent: request.header(&NAME).next().unwrap_or_default(),
        }
    }
}

/// Keeps one item in 2^`halvings`. When it holds `MAX` it drops half at random and halves again, so
/// its cost falls as traffic rises, and falls to nothing if nobody takes the samples.
pub struct Sampler<T, const MAX: usize> {
    halvings: AtomicU32,
    samples: Mutex<Vec<T>>,
}

impl<T, const MAX: usize> Default for Sampler<T, MAX> {
    fn default() -> Self {
        Self {
            halvings: AtomicU32::new(0),
            samples: Mutex::default(),
        }
    }
}

impl<T, const MAX: usize> Sampler<T, MAX> {
    /// Calls `describe` only for an item that is sampled.
    #[inline]
    pub fn offer(&self, describe: impl FnOnce() -> T) {
        let draw = fastrand::u64(..).trailing_zeros();
        if draw >= self.halvings.load(Relaxed) {
            self.keep(draw, describe());
        }
    }

    fn keep(&self, draw: u32, sample: T) {
        let mut samples = locked(&self.samples);
        if draw >= self.halvings.load(Relaxed) {
            samples.push(sample);
        }
        if samples.len() >= MAX {
            samples.retain(|_| fastrand::bool());
            self.halvings.fetch_add(1, Relaxed);
        }
    }

    /// The samples since the last call, and how many items each stands for.
    pub fn take(&self) -> (Vec<T>, u64) {
        let mut samples = locked(&self.samples);
        let halvings = self.halvings.load(Relaxed);
        // The next period will probably be like this one, so start where it would just fit.
        let spare = (MAX / samples.len().max(1)).ilog2();
        self.halvings.store(halvings.saturating_sub(spare), Relaxed);
        (std::mem::take(&mut samples), 1 << halvings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_thinned_and_its_weights_add_up() {
        const FLOOD: u64 = 1_000_000;
        fastrand::seed(1);
        let sampler = Sampler::<(), 8192>::default();
        (0..FLOOD).for_each(|_| sampler.offer(|| ()));
        let (kept, weight) = sampler.take();
        assert!(kept.len() < 8192);
        assert!((kept.len() as u64 * weight).abs_diff(FLOOD) < FLOOD / 20);
        sampler.take();
        sampler.offer(|| ());
        assert_eq!(sampler.take(), (vec![()], 1));
    }
}
