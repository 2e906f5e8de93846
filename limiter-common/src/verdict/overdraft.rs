//! Who still gets through when a bucket that many share is empty.
//!
//! They pay like anyone, but may take the bucket past empty, so the rate stays a hard cap and a
//! spoofed flood cannot starve them. Whoever may go deeper goes first:
//!
//! | Packet                                        | Depth, in bursts                        |
//! |-----------------------------------------------|-----------------------------------------|
//! | To a port that has sessions                   | 1/8                                     |
//! | Shaped like a session's                       | 1/4                                     |
//! | From one of a crowd of new callers            | 3/8                                     |
//! | From a seen caller                            | 1/2 to 7/8: the less it sends, the more |
//! | From a verified one, within 3/4 of the rate   | 1                                       |

use super::context::{Datapath, PacketCtx};
use crate::flows::known::{self, Rank};
use crate::flows::sessions::{self, Resemblance};
use crate::gcra::{Ticks, add_debt};
use crate::hash::Hash;
use crate::packet::Frame;
use crate::rules::Rule;

/// A caller's level is how many times its rate would have to double to pass the rule's.
const TOP_LEVEL: u64 = 12;

#[inline(always)]
fn depth(rule: &Rule, rank: Rank, level: u64) -> Ticks {
    let parts = if rank == Rank::New { 12 } else { 16 + level };
    Ticks(rule.gcra.capacity().0 / 32 * parts)
}

/// How far past empty a caller of this rank may take the rule's bucket, if it sends little.
pub fn greatest_overdraft(rule: &Rule, rank: Option<Rank>) -> Ticks {
    match rank.filter(|_| rule.has(Rule::SHARED)) {
        None => Ticks(0),
        Some(Rank::Verified) => rule.gcra.capacity(),
        Some(rank) => depth(rule, rank, TOP_LEVEL),
    }
}

impl<D: Datapath, F: Frame + ?Sized> PacketCtx<'_, D, F> {
    #[inline(always)]
    fn caller(&self) -> Hash {
        known::key(self.datapath, self.packet().family, self.packet().source)
    }

    /// False for nearly all of a spoofed flood, and cheap.
    #[inline(always)]
    pub(super) fn may_overdraw(&self) -> bool {
        known::may_be_known(self.datapath, self.caller())
            || sessions::resemblance(self.datapath, self.frame, self.packet()) != Resemblance::None
    }

    /// Whether the packet may take the bucket `lacking` past empty.
    #[inline(always)]
    pub(super) fn overdraws(&self, rule: &Rule, lacking: Ticks) -> bool {
        let (caller, capacity) = (self.caller(), rule.gcra.capacity());
        let Some(rank) = known::rank(self.datapath, caller, self.coarse_now()) else {
            return match sessions::resemblance(self.datapath, self.frame, self.packet()) {
                Resemblance::None => false,
                Resemblance::Weak => lacking.0 <= capacity.0 / 8,
                Resemblance::Strong => lacking.0 <= capacity.0 / 4,
            };
        };
        let level = self.level(rule, caller);
        lacking <= depth(rule, rank, level)
            || (rank == Rank::Verified && lacking <= capacity && self.has_priority(rule, level))
    }

    /// Verified callers cannot take everything: the rest of the rate goes to the lightest of all.
    #[inline(always)]
    fn has_priority(&self, rule: &Rule, level: u64) -> bool {
        let (now, price) = (self.scratch.now, self.price(rule).0);
        let bucket = self.datapath.bucket(rule, self.packet());
        let key = bucket.map_or(Hash(0), |it| it.1).with(rule.table_slot);
        let debt = key.pick(&self.datapath.recent().verified_debts);
        let capacity = rule.gcra.capacity().0;
        let mut owed = Ticks(debt.get()).after(now).0;
        // It was the debt of another, slower rule.
        if owed / 4 > capacity {
            debt.set(0);
            owed = 0;
        }
        let has_priority = owed < capacity / 4 / TOP_LEVEL * level;
        if has_priority {
            add_debt::<D>(debt, now, Ticks(price + price / 3));
        }
        has_priority
    }

    /// Counts the packet, admitted or not, into a moving average of the gaps between the caller's
    /// packets, in sixteenths of their price.
    ///
    /// ```text
    ///  63         24 23   16 15      0
    /// | last, 64 ns | tag   | average |
    /// ```
    #[inline(always)]
    fn level(&self, rule: &Rule, caller: Hash) -> u64 {
        /// A 256th of the rule's rate.
        const AT_FIRST: u64 = 256 << 4;
        const STEP_BITS: u32 = 12;

        let key = caller.with(rule.table_slot);
        let word = key.pick(&self.datapath.recent().caller_rates);
        let (before, tag) = (word.get(), key.0 >> 24 & 0xff);
        let now = self.scratch.now.0 >> STEP_BITS << 24;
        let mut average = AT_FIRST;
        if before != 0 && before >> 16 & 0xff == tag {
            // Another CPU's clock may be a little ahead.
            let steps = (now.wrapping_sub(before & !0xff_ffff) as i64).max(0) as u64 >> 24;
            let gap = (steps << (STEP_BITS + 4)) / self.price(rule).0.max(1);
            average = ((before & 0xffff) * 7 + gap.min(0xffff)) / 8;
        }
        word.set(now | tag << 16 | average);
        (u16::BITS - (average as u16 >> 4).leading_zeros()).into()
    }
}
