//! How many leases each caller holds on this host. A caller with none takes no memory.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::sync::{Mutex, MutexGuard};

use foldhash::HashMap;
use foldhash::fast::RandomState;

use crate::{Caller, locked};

const SHARDS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub rule: u64,
    pub caller: Caller,
}

pub(super) struct Table {
    /// Tells this host's leases from the others' in the store.
    pub id: u64,
    shards: [Mutex<HashMap<Key, u32>>; SHARDS],
    hasher: RandomState,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            id: getrandom::u64().expect("each rule's counters have been seeded from it"),
            shards: Default::default(),
            hasher: RandomState::default(),
        }
    }
}

impl Table {
    fn shard(&self, key: Key) -> MutexGuard<'_, HashMap<Key, u32>> {
        locked(&self.shards[self.hasher.hash_one(key) as usize % SHARDS])
    }

    pub fn count(&self, key: Key) -> u32 {
        self.shard(key).get(&key).copied().unwrap_or(0)
    }

    /// Adds one if there are fewer than `most`. Says whether it did, and how many there were.
    pub fn take(&self, key: Key, most: u32) -> (bool, u32) {
        let mut shard = self.shard(key);
        let held = shard.get(&key).copied().unwrap_or(0);
        if held < most {
            shard.insert(key, held + 1);
        }
        (held < most, held)
    }

    pub fn release(&self, key: Key) {
        if let Entry::Occupied(mut held) = self.shard(key).entry(key) {
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }

    pub fn keys(&self) -> Vec<Key> {
        let of = |shard: &Mutex<HashMap<Key, u32>>| Vec::from_iter(locked(shard).keys().copied());
        self.shards.iter().flat_map(of).collect()
    }
}
