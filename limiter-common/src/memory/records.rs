//! A bounded table of small facts that expire.

use bytemuck::Zeroable;

use crate::bucket::Ticks;
use crate::hash::Hash;
use crate::word::Word;

/// A time in steps of 2^30 ns, which is 1.07 s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seconds(pub u32);

impl Seconds {
    #[inline(always)]
    pub const fn at(now: Ticks) -> Self {
        Self((now.0 >> 36) as u32)
    }

    #[inline(always)]
    pub const fn plus(self, seconds: u32) -> Self {
        Self(self.0 + seconds)
    }
}

/// One word, so that no CPU ever reads half of one.
///
/// ```text
///  63     32 31     4 3    0
/// | tag     | expires | state |
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Record(pub u64);

impl Record {
    #[inline(always)]
    pub const fn new(key: Hash, state: u32, expires: Seconds) -> Self {
        Self(key.0 << 32 | (expires.0 << 4 | state) as u64)
    }

    #[inline(always)]
    pub const fn state(self) -> u32 {
        self.0 as u32 & 0xf
    }

    #[inline(always)]
    pub const fn expires(self) -> Seconds {
        Seconds(self.0 as u32 >> 4)
    }

    #[inline(always)]
    const fn is_of(self, key: Hash) -> bool {
        (self.0 >> 32) as u32 == key.0 as u32
    }

    #[inline(always)]
    pub const fn holds(self, key: Hash, now: Seconds) -> bool {
        self.is_of(key) && self.expires().0 > now.0
    }
}

/// `SETS` sets of four records. A full set loses the record that would have expired first.
#[derive(Zeroable)]
#[repr(C)]
pub struct Records<const SETS: usize>([[Word; 4]; SETS]);

impl<const SETS: usize> Records<SETS> {
    #[inline(always)]
    pub fn get(&self, key: Hash, now: Seconds) -> Option<Record> {
        for word in key.pick(&self.0) {
            let record = Record(word.get());
            if record.holds(key, now) {
                return Some(record);
            }
        }
        None
    }

    /// Writes only what is new, so a busy flow dirties its line once a second.
    #[inline(always)]
    pub fn put(&self, key: Hash, state: u32, expires: Seconds) {
        let new = Record::new(key, state, expires);
        let set = key.pick(&self.0);
        let (mut victim, mut earliest) = (&set[0], Seconds(u32::MAX));
        for word in set {
            let record = Record(word.get());
            if record.is_of(key) {
                if record.0 != new.0 {
                    word.set(new.0);
                }
                return;
            }
            if record.expires() < earliest {
                (victim, earliest) = (word, record.expires());
            }
        }
        victim.set(new.0);
    }
}
