//! The refusals that the store gave lately. Other hosts can only add to a caller's debt, so until a
//! refusal's wait is over, or anyone is reset, the same request needs no call.

use std::hash::BuildHasher;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::RandomState;
use limiter_common::gcra::Ticks;

use crate::{Caller, Claim, Reading, locked};

const SLOTS: usize = 16_384;
/// A caller that mixes more costs than this asks the store more often.
const COSTS: u64 = 4;

/// It is of a fixed size, and a newcomer takes the slot of whoever was there.
pub(crate) struct RefusalCache {
    slots: Box<[Mutex<Option<Refusal>>]>,
    hasher: RandomState,
    /// When the last of them ends. After that no request needs to fetch a slot.
    until: AtomicU64,
}

/// What a host knows as a request arrives.
#[derive(Clone, Copy)]
pub(crate) struct Asked {
    pub at: Ticks,
    pub reset_stamp: u64,
}

#[derive(Clone, Copy)]
struct Refusal {
    subject: (u64, Caller, u64, u32),
    reading: Reading,
    reset_stamp: u64,
    at: Ticks,
    lasts: Ticks,
}

impl RefusalCache {
    pub fn new() -> Self {
        Self {
            slots: (0..SLOTS).map(|_| Mutex::new(None)).collect(),
            hasher: RandomState::default(),
            until: AtomicU64::new(0),
        }
    }

    fn slot(&self, rule: u64, caller: Caller, way: u64) -> &Mutex<Option<Refusal>> {
        &self.slots[self.hasher.hash_one((rule, caller, way)) as usize % SLOTS]
    }

    fn way(&self, claim: &Claim) -> u64 {
        self.hasher.hash_one((claim.cost.0, claim.overdraft)) % COSTS
    }

    /// Keeps a refused claim's reading, for no more than `longest`.
    pub fn insert(&self, rule: u64, claim: &Claim, asked: Asked, longest: Ticks) {
        let Asked { at, reset_stamp } = asked;
        let lasts = claim.reading.wait.min(longest);
        self.until.fetch_max(at.0.saturating_add(lasts.0), Relaxed);
        *locked(self.slot(rule, claim.caller, self.way(claim))) = Some(Refusal {
            subject: (rule, claim.caller, claim.cost.0, claim.overdraft),
            reading: claim.reading,
            reset_stamp,
            at,
            lasts,
        });
    }

    /// The reading that the store would give now, if it is known to be a refusal.
    pub fn get(&self, rule: u64, claim: &Claim, now: Asked) -> Option<Reading> {
        if now.at.0 >= self.until.load(Relaxed) {
            return None;
        }
        let kept = (*locked(self.slot(rule, claim.caller, self.way(claim))))?;
        let (age, reading) = (now.at.after(kept.at), kept.reading);
        let holds = kept.subject == (rule, claim.caller, claim.cost.0, claim.overdraft)
            && age < kept.lasts
            && kept.reset_stamp == now.reset_stamp;
        let is_bucket = reading.renews_in == Ticks(0);
        holds.then(|| Reading {
            wait: reading.wait.after(age),
            used: reading
                .used
                .saturating_sub(if is_bucket { age.0 } else { 0 }),
            renews_in: reading.renews_in.after(age),
        })
    }

    pub fn remove(&self, rule: u64, caller: Caller) {
        for way in 0..COSTS {
            *locked(self.slot(rule, caller, way)) = None;
        }
    }
}
