//! The sources that are out of tokens, and until when. All CPUs share it.
//!
//! A bucket only gets emptier until then, so a hit is always of a source that is over its limit.

use bytemuck::Zeroable;

use crate::address::Address;
use crate::gcra::Ticks;
use crate::hash::Hash;
use crate::rule_mask::Refuser;
use crate::word::Word;

/// No entry holds its place for longer.
const LONGEST: Ticks = Ticks::from_nanos(100_000_000);

/// ```text
///  63                   16 15      8 7          0
/// | until, about 1 µs each | refuser | table slot |
/// ```
#[derive(Clone, Copy)]
pub struct CachedRefusal(u64);

impl CachedRefusal {
    #[inline(always)]
    pub fn new(now: Ticks, lacking: Ticks, refuser: Refuser, table_slot: u8) -> Self {
        let until = now.0 + lacking.min(LONGEST).0;
        Self(until & !0xffff | u64::from(refuser.0) << 8 | u64::from(table_slot))
    }

    #[inline(always)]
    pub fn holds_at(self, now: Ticks) -> bool {
        self.0 > now.0 | 0xffff
    }

    #[inline(always)]
    pub fn refuser(self) -> Refuser {
        Refuser((self.0 >> 8) as u8)
    }

    #[inline(always)]
    pub fn table_slot(self) -> u8 {
        self.0 as u8
    }
}

#[derive(Zeroable)]
#[repr(C)]
struct Entry {
    /// The tag XOR the refusal, so that halves which two CPUs wrote match no key.
    check: Word,
    refusal: Word,
}

#[derive(Zeroable)]
#[repr(C, align(32))]
pub struct RefusalCache([[Entry; 2]; 1 << 15]);

/// The hash alone would let someone aim at an allowed IPv6 address: flipping the top bit of both
/// halves leaves it the same.
#[inline(always)]
fn tag(key: Hash, source: Address) -> u64 {
    key.0 ^ source.high
}

impl RefusalCache {
    #[inline(always)]
    pub fn get(&self, key: Hash, source: Address) -> Option<CachedRefusal> {
        key.pick(&self.0).iter().find_map(|entry| {
            let refusal = entry.refusal.get();
            (entry.check.get() ^ refusal == tag(key, source)).then_some(CachedRefusal(refusal))
        })
    }

    /// Replaces no entry that still holds, so that more sources than fit cause few writes.
    #[inline(always)]
    pub fn insert(&self, key: Hash, source: Address, refusal: CachedRefusal, now: Ticks) {
        let has_ended = |entry: &&Entry| !CachedRefusal(entry.refusal.get()).holds_at(now);
        if let Some(entry) = key.pick(&self.0).iter().find(has_ended) {
            entry.refusal.set(refusal.0);
            entry.check.set(tag(key, source) ^ refusal.0);
        }
    }
}
