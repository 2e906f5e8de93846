//! Counts of verdicts, striped so that threads do not write to one cache line.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use serde::{Deserialize, Serialize};

use super::Verdict;

const STRIPES: usize = 16;
const UNASSIGNED: usize = usize::MAX;

/// Which stripes a live thread owns, in every tally.
static IS_OWNED: [AtomicBool; STRIPES] = [const { AtomicBool::new(false) }; STRIPES];

thread_local! {
    /// A thread with a number below [`STRIPES`] owns that stripe.
    static THREAD: Cell<usize> = const { Cell::new(UNASSIGNED) };
    static OWNERSHIP: Ownership = const { Ownership };
}

/// How many requests got each verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// Within the limit, and charged.
    pub admitted: u64,
    /// Over the limit.
    pub refused: u64,
    /// Over the limit in observe mode, and let through.
    pub would_refuse: u64,
}

#[derive(Default)]
#[repr(align(64))]
struct Stripe {
    /// Written by one thread, which saves it a locked instruction on every request.
    owned: [AtomicU64; 4],
    shared: [AtomicU64; 4],
}

#[derive(Default)]
pub(super) struct Tally([Stripe; STRIPES]);

impl Tally {
    #[inline]
    pub fn add(&self, verdict: Verdict) {
        match self.0.get(THREAD.get()) {
            Some(stripe) => {
                let count = &stripe.owned[verdict as usize];
                count.store(count.load(Relaxed) + 1, Relaxed);
            }
            None => self.add_shared(verdict),
        }
    }

    #[inline(never)]
    fn add_shared(&self, verdict: Verdict) {
        if THREAD.get() == UNASSIGNED {
            THREAD.set(Ownership::take());
        }
        self.0[THREAD.get() % STRIPES].shared[verdict as usize].fetch_add(1, Relaxed);
    }

    pub fn counts(&self) -> Counts {
        let sum = |verdict: Verdict| {
            let halves = self.0.iter().flat_map(|it| [&it.owned, &it.shared]);
            halves.map(|it| it[verdict as usize].load(Relaxed)).sum()
        };
        Counts {
            admitted: sum(Verdict::Admitted),
            refused: sum(Verdict::Refused),
            would_refuse: sum(Verdict::WouldRefuse),
        }
    }
}

/// Frees its thread's stripe when the thread ends.
struct Ownership;

impl Ownership {
    /// The number of a free stripe, or else a higher one.
    fn take() -> usize {
        static NEXT_SHARING: AtomicUsize = AtomicUsize::new(STRIPES);
        let free = |_: &Self| IS_OWNED.iter().position(|it| !it.swap(true, Acquire));
        let owned = OWNERSHIP.try_with(free).ok().flatten();
        owned.unwrap_or_else(|| NEXT_SHARING.fetch_add(1, Relaxed))
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        if let Some(is_owned) = IS_OWNED.get(THREAD.replace(STRIPES)) {
            is_owned.store(false, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn no_count_is_lost_with_more_threads_than_stripes() {
        let (tally, all_begun) = (Tally::default(), Barrier::new(40));
        let work = || {
            tally.add(Verdict::Admitted);
            all_begun.wait();
            (0..10_000).for_each(|_| tally.add(Verdict::Refused));
        };
        for _ in 0..3 {
            thread::scope(|scope| (0..40).for_each(|_| _ = scope.spawn(work)));
        }
        let counts = tally.counts();
        assert_eq!((counts.admitted, counts.refused), (120, 1_200_000));
    }
}
