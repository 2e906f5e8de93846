//! One CPU's clock, which a flood reads only once in a while.
//!
//! The fine clock costs about as much as all the rest of a refusal, and the coarse one is too
//! coarse: it would cut `100000/s, burst 100` to a quarter. So a CPU that takes in more than half
//! a million packets a second lets a run of them share one fine reading, as if they had arrived
//! together. The run ends at the next scheduler tick at the latest, in case the flood has stopped.

use bytemuck::{Pod, Zeroable};

use crate::gcra::Ticks;
use crate::rules::{Maps, Rule};

/// How many packets share a reading.
const RUN: u64 = 16;
/// They do so only if the last run took less than this.
const FLOOD_RUN: Ticks = Ticks::from_nanos(32_000);
/// Linux ticks at least 100 times a second.
const LONGEST_TICK: Ticks = Ticks::from_nanos(10_000_000);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FloodClock {
    run_began: Ticks,
    /// The packets that this run still has room for.
    left: u64,
    /// The scheduler tick during which `run_began` may be shared, plus one; or zero.
    shared_in: u64,
}

impl FloodClock {
    /// Whether a caller who keeps to the rate is admitted even if a whole run is its own.
    /// `price` is the most that one packet costs in a bucket of `capacity`.
    pub fn suits(capacity: Ticks, price: Ticks) -> bool {
        capacity.after(price).0 >= price.0.saturating_mul(RUN).min(LONGEST_TICK.0)
    }

    /// `may_share` says whether this clock [suits](Self::suits) every rule.
    #[inline(always)]
    pub fn now(&mut self, maps: &impl Maps, may_share: bool) -> Ticks {
        let tick = maps.scheduler_tick().wrapping_add(1);
        let left = self.left;
        self.left = left.wrapping_sub(1);
        if left != 0 && self.shared_in == tick {
            return self.run_began;
        }
        let now = maps.now();
        if left == 0 {
            let is_flooded = now.0.wrapping_sub(self.run_began.0) < FLOOD_RUN.0;
            *self = Self {
                run_began: now,
                left: RUN - 1,
                shared_in: if is_flooded && may_share { tick } else { 0 },
            };
        }
        now
    }
}

/// The last bucket for all sources that a CPU found empty. Time stands still during a run, so it
/// is still empty for the rest of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct EmptyTotal {
    /// Plus one.
    table_slot: u64,
    at: Ticks,
}

impl EmptyTotal {
    #[inline(always)]
    pub fn new(rule: &Rule, at: Ticks) -> Self {
        let table_slot = u64::from(rule.table_slot) + 1;
        Self { table_slot, at }
    }
}
