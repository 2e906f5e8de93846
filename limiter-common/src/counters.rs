//! What one CPU has counted. Userspace adds the CPUs up.

use bytemuck::{Pod, Zeroable};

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

/// Packets whose verdict no rule gave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PacketCounts {
    pub allowed: u64,
    pub denied: u64,
    pub would_deny: u64,
    pub replies: u64,
    pub housekeeping: u64,
    /// Past its own budget, and then refused like any other packet.
    pub housekeeping_refused: u64,
    /// Later fragments of a datagram whose first was refused.
    pub fragments_refused: u64,
    pub unmatched: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub sampler: Sampler,
    pub packets: PacketCounts,
    /// By table slot.
    pub rules: [RuleCounts; TABLE_SLOTS],
}

impl Counters {
    #[inline(always)]
    pub fn of(&mut self, rule: &Rule) -> &mut RuleCounts {
        &mut self.rules[rule.table_slot as usize % TABLE_SLOTS]
    }
}
