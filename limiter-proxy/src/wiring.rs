//! Detects a gateway that describes its requests wrongly, so that `limiter status` can say so.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use limiter_http::{Clock, Engine};

/// How long a mistake is reported after it was last seen.
const REPORTED_SECONDS: u64 = 60;

#[derive(Clone, Copy)]
pub enum Mistake {
    NoUri,
    NoMethod,
    Untrusted,
}

impl Mistake {
    const ALL: [Self; 3] = [Self::NoUri, Self::NoMethod, Self::Untrusted];

    /// `None` if the mistake makes no difference to these rules.
    fn describe(self, engine: &Engine) -> Option<&'static str> {
        let has_methods = engine
            .rules()
            .iter()
            .any(|it| it.spec().matching.has_methods());
        match self {
            Self::NoUri => Some(
                "a gateway asks [decide] without X-Forwarded-Uri, and gets 500; make it send the request's path and query in that header",
            ),
            Self::NoMethod => has_methods.then_some(
                "a gateway asks [decide] without X-Forwarded-Method, so rules with `methods` may miss its requests; make it send that header",
            ),
            Self::Untrusted => Some(
                "a gateway that is not in `trusted_proxies` asks [decide], so all its callers count as one; add its address",
            ),
        }
    }
}

/// Until when each mistake is reported, in Unix time.
#[derive(Default)]
pub struct Wiring([AtomicU64; Mistake::ALL.len()]);

impl Wiring {
    #[cold]
    pub fn note(&self, mistake: Mistake, clock: &Clock) {
        let (until, new) = (&self.0[mistake as usize], seconds(clock) + REPORTED_SECONDS);
        // Written once a second, so that the threads share the cache line.
        if until.load(Relaxed) != new {
            until.store(new, Relaxed);
        }
    }

    pub fn faults(&self, engine: &Engine, clock: &Clock) -> Vec<String> {
        let is_recent = |it: &Mistake| self.0[*it as usize].load(Relaxed) > seconds(clock);
        let recent = Mistake::ALL.into_iter().filter(is_recent);
        recent
            .filter_map(|it| it.describe(engine))
            .map(String::from)
            .collect()
    }
}

fn seconds(clock: &Clock) -> u64 {
    clock.now().utc_nanos / 1_000_000_000
}
