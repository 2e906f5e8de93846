//! A bounded, even sample of decisions, for live views and the log of refusals.

use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use limiter_policy::http::normal;
use serde::{Deserialize, Serialize};

use crate::{Caller, Decision, Engine, Listing, Moment, RequestView, Verdict, locked};

const MOST_SAMPLES: usize = 1024;
const LONGEST_TEXT: usize = 200;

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

/// Keeps one request in 2^`halvings`. When it is full it drops half at random and halves again, so
/// its cost falls as traffic rises, and falls to nothing if nobody takes the samples.
#[derive(Default)]
pub(crate) struct Sampler {
    halvings: AtomicU32,
    samples: Mutex<Vec<Sample>>,
}

impl Sampler {
    #[inline]
    pub fn offer(
        &self,
        engine: &Engine,
        request: &impl RequestView,
        decision: &Decision,
        at: Moment,
    ) {
        let luck = fastrand::u64(..).trailing_zeros();
        if luck >= self.halvings.load(Relaxed) {
            self.keep(luck, describe(engine, request, decision, at));
        }
    }

    fn keep(&self, luck: u32, sample: Sample) {
        let mut samples = locked(&self.samples);
        if luck >= self.halvings.load(Relaxed) {
            samples.push(sample);
        }
        if samples.len() >= MOST_SAMPLES {
            samples.retain(|_| fastrand::bool());
            self.halvings.fetch_add(1, Relaxed);
        }
    }

    pub fn take(&self) -> Vec<Sample> {
        let mut kept = locked(&self.samples);
        let mut samples = std::mem::take(&mut *kept);
        let halvings = self.halvings.load(Relaxed);
        // The next spell will probably be like this one, so start where it would just fit.
        let spare = (MOST_SAMPLES / samples.len().max(1)).ilog2();
        self.halvings.store(halvings.saturating_sub(spare), Relaxed);
        samples
            .iter_mut()
            .for_each(|sample| sample.weight = 1 << halvings);
        samples
    }
}

#[cold]
fn describe(
    engine: &Engine,
    request: &impl RequestView,
    decision: &Decision,
    at: Moment,
) -> Sample {
    let text =
        |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST_TEXT)]).into();
    let over = || decision.claims.iter().find(|claim| !claim.reading.fits());
    let claim = decision
        .refusing()
        .or_else(over)
        .or(decision.claims.first());
    Sample {
        weight: 1,
        utc_nanos: at.utc_nanos,
        client: request.client().to_canonical(),
        listing: decision.listing,
        rule: claim.map(|claim| SampledRule {
            name: engine.rules()[claim.rule].spec().name.clone(),
            caller: claim.caller,
            verdict: claim.verdict,
        }),
        method: text(request.method()),
        path: text(&normal::path(request.target())),
    }
}
