//! Where a compiled policy is read from: the kernel's maps, or a simulator's memory.

use bytemuck::Zeroable;

use super::acl::Held;
use super::generation::{FIRST_OVERLAY, Generation, SLOTS};
use super::refusal_cache::RefusalCache;
use super::rule::{Rule, RuleSet};
use super::table::{Bucket, Set, full_at};
use super::tree::Trees;
use crate::address::{Address, Family};
use crate::gcra::Ticks;
use crate::hash::Keys;
use crate::packet::Packet;
use crate::word::Word;

/// Names the pinned maps of a policy, its counters and its samples. It changes with the shape or
/// meaning of anything in them. The [flow tables](crate::flows::Table) have versions of their own.
pub const LAYOUT_VERSION: u32 = 3;

/// What every packet reads. All zeros is valid, and refuses nothing.
#[derive(Zeroable)]
#[repr(C)]
pub struct Shared {
    pub keys: Keys,
    /// Always zero, which the verifier cannot know.
    pub zero: Word,
    /// The overlay of automatic rules holds until this time, in ticks. Zero if there is none.
    pub overlay_until: Word,
    /// Which of the two it is.
    pub overlay_slot: Word,
    pub generation: Generation,
    /// The kernel programs log what they cannot make sense of until this time, in ticks.
    pub log_until: Word,
    /// Names the saved state that `generation` carries out. Only userspace reads it.
    pub published: Word,
    /// Names the archive of live entries in each slot. Only userspace reads it.
    pub archives: [Word; SLOTS as usize],
    pub refusals: RefusalCache,
}

pub trait Maps: Trees {
    fn shared(&self) -> &Shared;
    fn rule_set(&self, slot: u32) -> Option<&RuleSet>;
    fn set(&self, table_slot: u32, index: u32) -> Option<&Set>;
    fn monotonic_nanos(&self) -> u64;

    /// A number that is free to read, and changes at least every 10 ms.
    fn scheduler_tick(&self) -> u64 {
        self.monotonic_nanos()
    }

    #[inline(always)]
    fn now(&self) -> Ticks {
        self.shared().keys.ticks(self.monotonic_nanos())
    }

    /// [`Held::find`]. In the kernel it is a global function.
    #[inline(always)]
    fn held(&self, slot: u32, family: Family, source: Address) -> Held {
        Held::find(self, slot, family, source)
    }

    #[inline(always)]
    fn bucket(&self, rule: &Rule, packet: &Packet) -> Bucket<'_> {
        let secret = &self.shared().keys.secret;
        let caller = || {
            let (family, caller) = packet.source.caller(packet.family);
            caller.masked(rule.key_masks[family as usize])
        };
        let key = match rule.flags & (Rule::BLOCKS | Rule::PER_TARGET) {
            0 => secret.address(caller()),
            Rule::PER_TARGET => {
                let mask = rule.destination_masks[packet.family as usize];
                let port = u32::from(packet.destination_port) & rule.port_mask;
                secret.pair(caller(), packet.destination.masked(mask), port.into())
            }
            _ => return None,
        };
        Some((self.set(rule.table_slot, key.below(rule.sets))?, key))
    }

    #[inline(always)]
    fn full_at(&self, rule: &Rule, packet: &Packet) -> Ticks {
        full_at(self.bucket(rule, packet))
    }

    /// The automatic rules, whether or not their time is up.
    #[inline(always)]
    fn overlay_rules(&self) -> Option<&RuleSet> {
        self.rule_set(FIRST_OVERLAY + (self.shared().overlay_slot.get() & 1) as u32)
    }
}
