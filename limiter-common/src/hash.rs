//! Keyed hashes, so that nobody outside can aim at one set of a table.

use bytemuck::{Pod, Zeroable};

use crate::address::Address;
use crate::gcra::Ticks;
use crate::word::Word;

/// A hash whose high bits choose a place in a table, and whose low bits tell keys apart there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Hash(pub u64);

impl Hash {
    #[inline(always)]
    pub const fn of(value: u64) -> Self {
        Self((value ^ value >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    /// A place among `N`, which is a power of two.
    #[inline(always)]
    pub fn pick<T, const N: usize>(self, places: &[T; N]) -> &T {
        &places[(self.0 >> (64 - N.ilog2())) as usize]
    }

    #[inline(always)]
    pub const fn below(self, count: u32) -> u32 {
        (((self.0 >> 32) * count as u64) >> 32) as u32
    }

    /// Another key in the same place, so that reaching both costs one cache miss.
    #[inline(always)]
    pub const fn beside(self, detail: u32) -> Self {
        Self(self.0 ^ detail as u64)
    }

    /// The hash of the same key with `detail` added to it.
    #[inline(always)]
    pub const fn with(self, detail: u32) -> Self {
        Self::of(self.beside(detail).0)
    }
}

/// What gives the times and hashes in every table their meaning. It outlasts upgrades.
#[derive(Zeroable)]
#[repr(C)]
pub struct Keys {
    /// The monotonic clock's nanoseconds when this was made.
    pub epoch: Word,
    pub secret: Secret,
    /// Callers see SYN cookies, so those have a key of their own.
    pub cookie: [Word; 2],
}

impl Keys {
    #[inline(always)]
    pub fn ticks(&self, monotonic_nanos: u64) -> Ticks {
        Ticks::from_nanos(monotonic_nanos.wrapping_sub(self.epoch.get()))
    }

    pub fn get(&self) -> [u64; 8] {
        let [a, b, c, d, e] = &self.secret.0;
        [&self.epoch, a, b, c, d, e, &self.cookie[0], &self.cookie[1]].map(Word::get)
    }

    /// Takes the epoch, then seven random words.
    pub fn set(&self, [epoch, secret @ .., first, second]: [u64; 8]) {
        self.epoch.set(epoch);
        for (word, random) in self.secret.0.iter().zip(secret) {
            word.set(random | 1);
        }
        self.cookie[0].set(first);
        self.cookie[1].set(second);
    }
}

/// One random odd multiplier for each word of a key. The products do not wait for one another.
#[derive(Zeroable)]
#[repr(C)]
pub struct Secret([Word; 5]);

impl Secret {
    #[inline(always)]
    pub fn address(&self, address: Address) -> Hash {
        Hash::of(self.weigh(0, address))
    }

    /// Hashes two addresses and what else names a flow between them.
    #[inline(always)]
    pub fn pair(&self, remote: Address, local: Address, detail: u64) -> Hash {
        let addresses = self.weigh(0, remote).wrapping_add(self.weigh(2, local));
        Hash::of(addresses.wrapping_add(detail.wrapping_mul(self.0[4].get())))
    }

    #[inline(always)]
    fn weigh(&self, first: usize, address: Address) -> u64 {
        let high = address.high.wrapping_mul(self.0[first].get());
        high.wrapping_add(address.low.wrapping_mul(self.0[first + 1].get()))
    }
}
