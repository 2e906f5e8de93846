//! Saves what callers have used of each rule, so that a restart gives nobody a fresh allowance.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use crate::counters::Usage;
use crate::{Limiter, Rule};

/// Postcard writes the variant's number first, which makes it the format's version.
#[derive(Serialize, Deserialize)]
enum Saved {
    /// By each rule's name and `per`.
    V1(BTreeMap<(String, String), Usage>),
}

/// The bytes given to [`Limiter::restore_usage`] are not what [`Limiter::save_usage`] wrote.
#[derive(Debug, thiserror::Error)]
#[error("the saved usage is damaged, or comes from a later version")]
pub struct UsageError(#[from] postcard::Error);

/// Whether usage has changed with no admission: by a settled cost, or a reset.
#[derive(Default)]
pub(crate) struct Corrections(AtomicBool);

impl Corrections {
    /// Writes only the first time, so that the threads share the cache line.
    pub fn note(&self) {
        if !self.0.load(Ordering::Relaxed) {
            self.0.store(true, Ordering::Release);
        }
    }
}

impl Limiter {
    /// Whether a cost was settled or a caller reset since the last call.
    #[doc(hidden)]
    pub fn take_corrected(&self) -> bool {
        (self.pipeline().shared.corrections.0).swap(false, Ordering::Acquire)
    }

    /// What callers have used of the counters in memory, for [`Limiter::restore_usage`]. It reads
    /// every table in use, so call it where blocking is allowed. Requests go on meanwhile.
    pub fn save_usage(&self) -> Vec<u8> {
        let export = |rule: &Rule| {
            let usage = rule.counters().export(self.clock().now())?;
            Some((rule.spec().identity(), usage))
        };
        let saved = Saved::V1(self.engine().rules.iter().filter_map(export).collect());
        postcard::to_allocvec(&saved).expect("a vector has room")
    }

    /// Takes up saved usage for each rule that still has its name and `per`, whatever else has
    /// changed. Call it before the first request.
    pub fn restore_usage(&self, saved: &[u8]) -> Result<(), UsageError> {
        let Saved::V1(saved) = postcard::from_bytes(saved)?;
        for rule in self.engine().rules.iter() {
            if let Some(usage) = saved.get(&rule.spec().identity()) {
                rule.counters().import(usage, self.clock().now())?;
            }
        }
        Ok(())
    }
}
