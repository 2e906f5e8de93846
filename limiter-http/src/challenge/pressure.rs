//! How far a rule is over its limit, sampled once a second from the counts that it keeps anyway.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::Rule;

const SAMPLE_MS: u64 = 1000;
/// An overload is over after this long without a refusal.
const CALM_MS: u64 = 10_000;
const MAX_EXTRA_BITS: u32 = 4;

/// Times are in milliseconds since 1970.
#[derive(Default)]
pub(super) struct Pressure {
    sampled_at: AtomicU64,
    requests: AtomicU64,
    onset: AtomicU64,
    extra_bits: AtomicU8,
}

impl Pressure {
    /// When the present overload began, if there is one.
    pub fn onset(&self, now: u64) -> Option<u64> {
        (self.sampled_at.load(Relaxed).abs_diff(now) < CALM_MS).then(|| self.onset.load(Relaxed))
    }

    /// The bits to add to the difficulty: one for each fourfold overload.
    pub fn extra_bits(&self) -> u8 {
        self.extra_bits.load(Relaxed)
    }

    /// Notes a refusal.
    pub fn refused(&self, rule: &Rule, now: u64) {
        let last = self.sampled_at.load(Relaxed);
        let elapsed = last.abs_diff(now);
        if elapsed >= SAMPLE_MS
            && (self
                .sampled_at
                .compare_exchange(last, now, Relaxed, Relaxed))
            .is_ok()
        {
            let counts = rule.counts();
            let requests = counts.admitted + counts.refused;
            let arrived = requests.saturating_sub(self.requests.swap(requests, Relaxed));
            let rate = rule.spec().algorithm.rate().per_second().max(1.0);
            let overload = (arrived as f64 * 1000.0 / elapsed as f64 / rate) as u64;
            let mut bits = (overload.max(1).ilog2() / 2).min(MAX_EXTRA_BITS);
            if elapsed >= CALM_MS {
                self.onset.store(now, Relaxed);
                bits = 0;
            }
            self.extra_bits.store(bits as u8, Relaxed);
        }
    }
}
