//! A bounded table of callers: sets of five slots, each set one cache line.
//!
//! A set is guarded by a sequence lock. Refusing only reads, so a flood shares no dirty line
//! between cores; admitting takes the lock with the one swap that also proves its reading fresh.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use bytemuck::Zeroable;
use limiter_common::gcra::Ticks;

use super::pages::Pages;

pub(super) const WAYS: usize = 5;
/// With its stated number of callers a table is half full, and few sets overflow.
const SLOTS_PER_CALLER: usize = 2;
const SPINS_BEFORE_YIELDING: u32 = 100;

#[derive(Zeroable)]
#[repr(C, align(64))]
struct Set {
    /// Odd while a writer holds the set.
    version: AtomicU32,
    tags: [AtomicU32; WAYS],
    clear_at: [AtomicU64; WAYS],
}

pub(super) struct Table {
    sets: Pages<Set>,
    /// What an algorithm keeps for each slot beyond its one time.
    extra: Pages<AtomicU64>,
    extra_words: usize,
}

/// One caller's state. A reader may see it torn, and then reads again.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    clear_at: &'a AtomicU64,
    table: &'a Table,
    index: usize,
}

impl<'a> Slot<'a> {
    /// From this time on the slot holds no information, and is free for another caller.
    #[inline]
    pub fn clear_at(self) -> Ticks {
        Ticks(self.clear_at.load(Relaxed))
    }

    #[inline]
    pub fn set_clear_at(self, time: Ticks) {
        self.clear_at.store(time.0, Relaxed);
    }

    pub fn extra(self) -> &'a [AtomicU64] {
        &self.table.extra[self.index * self.table.extra_words..][..self.table.extra_words]
    }
}

impl Table {
    pub fn new(callers: u32, extra_words: usize) -> io::Result<Self> {
        let sets = Self::sets_for(callers);
        let extra = Pages::new(sets * WAYS * extra_words)?;
        Ok(Self {
            sets: Pages::new(sets)?.prefer_huge_pages(),
            // Logs are so long that a few scattered callers would make all of them resident.
            extra: match extra_words {
                ..=8 => extra.prefer_huge_pages(),
                _ => extra,
            },
            extra_words,
        })
    }

    fn sets_for(callers: u32) -> usize {
        (callers as usize * SLOTS_PER_CALLER).div_ceil(WAYS)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.sets) + size_of_val(&*self.extra)
    }

    pub fn slots(&self) -> usize {
        self.sets.len() * WAYS
    }

    pub fn sets(&self) -> usize {
        self.sets.len()
    }

    pub fn is_in_use(&self, set: usize, now: Ticks) -> bool {
        (self.sets[set].clear_at.iter()).any(|time| time.load(Relaxed) > now.0)
    }

    /// An estimate from the first sets, which the hash fills like any others.
    pub fn slots_in_use(&self, now: Ticks) -> usize {
        let sample = &self.sets[..self.sets.len().min(1024)];
        let times = sample.iter().flat_map(|set| &set.clear_at);
        let in_use = times.filter(|time| time.load(Relaxed) > now.0).count();
        in_use * self.sets.len() / sample.len()
    }

    /// Starts to read the set of the caller with this hash.
    #[inline]
    pub fn read_set(&self, hash: u64) -> SetRead<'_> {
        let index = (((hash >> 32) * self.sets.len() as u64) >> 32) as usize;
        self.read_at(index, hash as u32)
    }

    #[inline]
    pub fn read_at(&self, index: usize, tag: u32) -> SetRead<'_> {
        let set = &self.sets[index];
        let mut version = set.version.load(Acquire);
        if version % 2 == 1 {
            version = wait_for_writer(set);
        }
        SetRead {
            table: self,
            set,
            index,
            version,
            tag,
        }
    }
}

#[cold]
fn wait_for_writer(set: &Set) -> u32 {
    let mut spins = 0;
    loop {
        if spins < SPINS_BEFORE_YIELDING {
            spins += 1;
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
        let version = set.version.load(Acquire);
        if version.is_multiple_of(2) {
            return version;
        }
    }
}

/// A look at one set. What it saw counts only if [`SetRead::is_valid`] or [`SetRead::write`] says so.
pub(super) struct SetRead<'a> {
    table: &'a Table,
    set: &'a Set,
    index: usize,
    version: u32,
    tag: u32,
}

impl<'a> SetRead<'a> {
    /// The way that holds this caller. Which one it is cannot be predicted, so nothing branches.
    #[inline]
    pub fn own_way(&self) -> Option<usize> {
        let matches = (0..WAYS).fold(0_u32, |bits, way| {
            bits | u32::from(self.set.tags[way].load(Relaxed) == self.tag) << way
        });
        let way = matches.trailing_zeros() as usize;
        (way < WAYS).then_some(way)
    }

    pub fn tag(&self, way: usize) -> u32 {
        self.set.tags[way].load(Relaxed)
    }

    #[inline]
    pub fn slot(&self, way: usize) -> Slot<'a> {
        Slot {
            clear_at: &self.set.clear_at[way],
            table: self.table,
            index: self.index * WAYS + way,
        }
    }

    /// Whether nobody wrote to the set since the read began.
    #[inline]
    pub fn is_valid(&self) -> bool {
        fence(Acquire);
        self.set.version.load(Relaxed) == self.version
    }

    /// Gives `way` to this caller and lets `change` write to it, unless somebody else wrote first.
    #[inline]
    pub fn write(&self, way: usize, change: impl FnOnce(Slot<'a>)) -> bool {
        let (version, seen) = (&self.set.version, self.version);
        let locked = version.compare_exchange(seen, seen + 1, Acquire, Relaxed);
        if locked.is_ok() {
            fence(Release);
            self.set.tags[way].store(self.tag, Relaxed);
            change(self.slot(way));
            version.store(seen.wrapping_add(2), Release);
        }
        locked.is_ok()
    }
}
