//! What one CPU keeps for itself: chiefly counts, which userspace adds up.

use bytemuck::{Pod, Zeroable};

use super::flood_clock::{EmptyTotal, FloodClock};
use super::outcome::Verdict;
use super::samples::Sampler;
use crate::flows::Tracker;
use crate::hash::Hash;
use crate::packet::Reply;
use crate::rule_mask::RuleMask;
use crate::rules::fields::LastDestination;
use crate::rules::{Rule, RuleCounts, TABLE_SLOTS};

/// Packets by the [`Reason`](super::Reason) for their verdict, in that type's order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PacketCounts {
    pub unmatched: u64,
    pub admitted: u64,
    pub allowed: u64,
    pub replies: u64,
    pub control: u64,
    pub would_refuse: u64,
    pub would_deny: u64,
    pub refused: u64,
    pub denied: u64,
    pub fragments_refused: u64,
    pub intercepted: u64,
    /// Those of the refused and denied that were control traffic past its own budget.
    pub control_refused: u64,
    /// To a power of two, so that an index needs only a mask.
    pub unused: [u64; 4],
}

impl PacketCounts {
    #[inline(always)]
    pub fn of(&mut self, verdict: Verdict) -> &mut u64 {
        let counts: &mut [u64; 16] = bytemuck::must_cast_mut(self);
        &mut counts[usize::from(verdict.reason_index()) % counts.len()]
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub clock: FloodClock,
    /// How many more packets are looked up in the cache of refusals.
    pub lookups_left: u64,
    /// Where a plain drop of the latest packet is cached, if anywhere.
    pub refusal_key: Hash,
    /// A global function gives only one register, so the verdict's other comes back here.
    pub returned: RuleMask,
    pub empty_total: EmptyTotal,
    /// For the policy, and for the overlay.
    pub last_destination: [LastDestination; 2],
    pub sampler: Sampler,
    pub tracker: Tracker,
    pub packets: PacketCounts,
    /// By table slot.
    pub rules: [RuleCounts; TABLE_SLOTS],
    /// The answer to the latest packet, if its verdict says that it has one.
    pub reply: Reply,
}

impl Counters {
    #[inline(always)]
    pub fn of(&mut self, rule: &Rule) -> &mut RuleCounts {
        &mut self.rules[rule.table_slot as usize % TABLE_SLOTS]
    }
}
