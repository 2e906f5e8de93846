//! A rule's buckets: an array of sets, each one cache line. No lock, allocation or sweeper.

use bytemuck::Zeroable;

use crate::gcra::{Ticks, add_debt};
use crate::hash::Hash;
use crate::word::{Atomics, Word};

pub const WAYS: usize = 4;

#[derive(Zeroable)]
#[repr(C)]
pub struct Set {
    tags: [Word; WAYS],
    full_at: [Word; WAYS],
}

/// Whether a charge found room without forgetting anyone's debt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Enough,
    Crowded,
}

/// The set that holds a packet's bucket, and its key there. A block rule has none.
pub type Bucket<'a> = Option<(&'a Set, Hash)>;

/// When a bucket is full again. One that is not in its set is full. Writes nothing, so a refused
/// flood shares no dirty line between CPUs.
#[inline(always)]
pub fn full_at(bucket: Bucket<'_>) -> Ticks {
    if let Some((set, key)) = bucket {
        for way in 0..WAYS {
            if set.tags[way].get() == key.0 {
                return Ticks(set.full_at[way].get());
            }
        }
    }
    Ticks(0)
}

impl Set {
    #[inline(always)]
    pub fn charge<A: Atomics>(&self, key: Hash, now: Ticks, price: Ticks) -> Room {
        for way in 0..WAYS {
            if self.tags[way].get() == key.0 {
                add_debt::<A>(&self.full_at[way], now, price);
                return Room::Enough;
            }
        }
        // Stopping at the first free slot makes the branches predictable.
        let (mut way, mut earliest) = (0, u64::MAX);
        for candidate in 0..WAYS {
            let full_at = self.full_at[candidate].get();
            if full_at < earliest {
                (way, earliest) = (candidate, full_at);
            }
            if full_at <= now.0 {
                break;
            }
        }

        // A full bucket holds no information, so its slot is free. Otherwise the newcomer takes
        // the least indebted slot with probability 1/(1 + that debt in tokens), which keeps a
        // flood of strangers from washing out an abuser's debt.
        let debt = Ticks(earliest).after(now).0;
        if debt > 0 {
            let dice = Hash::of(key.0 ^ now.0).0.rotate_left(32);
            if dice.checked_rem(debt.wrapping_add(price.0)) >= Some(price.0) {
                return Room::Crowded;
            }
        }
        // One swap on the time claims the slot. Of two CPUs that bring the same newcomer at the
        // same moment, one may go uncharged.
        let (tag, full_at) = (&self.tags[way % WAYS], &self.full_at[way % WAYS]);
        if A::compare_swap(full_at, earliest, now.0 + price.0) == earliest {
            tag.set(key.0);
        } else if tag.get() == key.0 {
            A::fetch_add(full_at, price.0);
        }
        if debt > 0 {
            Room::Crowded
        } else {
            Room::Enough
        }
    }
}
