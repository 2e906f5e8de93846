//! Which hash slot of a Cluster holds a caller's counters.
//!
//! One script call reaches one slot, so callers share a few slots and a batch stays a few calls.
//! Stored keys depend on all of this file: a change needs a migration.

use foldhash::HashMap;
use redis::cluster_routing::Slot;

use crate::Caller;

/// It divides evenly among 2, 3, 4 or 6 masters. More would cut a batch into more, smaller calls.
const SHARDS: u16 = 12;
/// Keeps each shard clear of the edge of a master's range, which tools round in different ways.
const FIRST_SLOT: u16 = 100;
const SLOTS: u16 = 16_384;

/// Keys that one script can reach together.
#[derive(Clone)]
pub(super) struct Shard {
    /// A hash tag and a colon.
    pub prefix: String,
    /// How many shards the namespace's debts are divided among.
    pub among: u16,
}

impl Shard {
    /// Holds all of a single server's keys, and all but the counters of a Cluster's.
    pub fn home(namespace: &str) -> Self {
        Self {
            prefix: format!("{{{namespace}}}:"),
            among: 1,
        }
    }

    /// A Cluster's shards. Their slots are evenly spaced, since masters are given ranges of slots.
    pub fn spread(namespace: &str) -> Vec<Self> {
        let spacing = SLOTS / SHARDS;
        let slot = |index| Slot::new(FIRST_SLOT + index * spacing).expect("it is below SLOTS");
        let mut missing = HashMap::from_iter((0..SHARDS).map(|index| (slot(index), index)));
        let mut found = Vec::new();
        for prefix in (0_u32..).map(|number| format!("{{{namespace}:{number}}}:")) {
            if let Some(index) = missing.remove(&Slot::for_key(&prefix)) {
                found.push((index, prefix));
            }
            if missing.is_empty() {
                break;
            }
        }
        found.sort_unstable();
        let among = SHARDS;
        Vec::from_iter(found.into_iter().map(|(_, prefix)| Self { prefix, among }))
    }

    pub fn key(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }
}

/// A position among [`Shard::spread`]. It is the same under every rule, so rules that count the
/// same caller are decided in one step.
pub(super) fn shard_of(caller: Caller) -> usize {
    shard_of_bits(caller.bits())
}

/// Fibonacci hashing, which spreads neighbouring addresses more evenly than chance would.
pub(super) fn shard_of_bits(caller: u128) -> usize {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let hash = (caller as u64 ^ (caller >> 64) as u64).wrapping_mul(GOLDEN_RATIO);
    (((hash >> 32) * u64::from(SHARDS)) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_keys_stay_where_they_are() {
        let shards = Shard::spread("limiter");
        let prefix = |caller| &shards[shard_of_bits(caller)].prefix;
        assert_eq!(
            [0, 0xc000_0201, 1 << 100].map(prefix),
            ["{limiter:79291}:", "{limiter:17958}:", "{limiter:7158}:"]
        );
    }
}
