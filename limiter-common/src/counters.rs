//! What one CPU keeps for itself: chiefly counts, which userspace adds up.

use bytemuck::{Pod, Zeroable};

use crate::decision::Reason;
use crate::flood_clock::{FloodClock, LastRefusal};
use crate::memory::BusiestPort;
use crate::reply::Reply;
use crate::rules::{Rule, TABLE_SLOTS};
use crate::samples::Sampler;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RuleCounts {
    pub admitted: u64,
    pub refused: u64,
    pub would_refuse: u64,
    /// Charges that found no free slot in the rule's table.
    pub crowded: u64,
}

/// Packets by the [`Reason`] for their verdict, in that type's order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PacketCounts {
    pub unmatched: u64,
    pub admitted: u64,
    pub allowed: u64,
    pub replies: u64,
    pub housekeeping: u64,
    pub would_refuse: u64,
    pub would_deny: u64,
    pub refused: u64,
    pub denied: u64,
    pub fragments_refused: u64,
    pub turned_away: u64,
    /// Those of the refused and denied that were housekeeping past its own budget.
    pub housekeeping_refused: u64,
}

impl PacketCounts {
    #[inline(always)]
    pub fn of(&mut self, reason: Reason) -> &mut u64 {
        let counts: &mut [u64; Reason::ALL.len() + 1] = bytemuck::must_cast_mut(self);
        &mut counts[reason as usize]
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub clock: FloodClock,
    pub last_refusal: LastRefusal,
    pub sampler: Sampler,
    pub busiest_port: BusiestPort,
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
