//! Token bucket arithmetic. A bucket is one word: the time at which it is full again (GCRA).

use core::fmt;
use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::rate::{Burst, Cost, Rate, Unit};
use crate::word::{Atomics, Word};

const TICKS_PER_NS: u64 = 64;
/// 417 days. Leaves a 64-bit clock room for eight years and a doubled (overdrawn) debt.
const MAX_CAPACITY: u128 = 1 << 61;
const MAX_EVENTS_PER_SECOND: u128 = 100_000_000;
/// One terabit.
const MAX_BYTES_PER_SECOND: u128 = 125_000_000_000;
/// Binary places kept in the price of a byte.
const BYTE_PRECISION: u32 = 16;

/// A span of time, or a time since its owner's epoch, in 1/64 ns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ticks(pub u64);

impl Ticks {
    #[inline(always)]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos.wrapping_mul(TICKS_PER_NS))
    }

    /// Rounds up, so that a caller who waits this long is never early.
    pub const fn to_duration(self) -> Duration {
        Duration::from_nanos(self.0.div_ceil(TICKS_PER_NS))
    }

    /// How far this time lies after `now`; zero if it is past.
    #[inline(always)]
    pub const fn after(self, now: Self) -> Self {
        Self(self.0.saturating_sub(now.0))
    }
}

/// What a bucket that is full at `full_at` would owe if it paid `price`.
#[inline(always)]
pub const fn debt_with(full_at: Ticks, now: Ticks, price: Ticks) -> Ticks {
    Ticks(full_at.after(now).0 + price.0)
}

/// How long until a bucket of `capacity`, which is full at `full_at`, can pay `price`: zero if it can now.
#[inline(always)]
pub const fn shortfall(full_at: Ticks, now: Ticks, price: Ticks, capacity: Ticks) -> Ticks {
    debt_with(full_at, now, price).after(capacity)
}

/// Charges without a retry loop. Racing CPUs can each be admitted on the last token, but every
/// charge lands, so the excess is repaid as debt and the rate holds.
#[inline(always)]
pub fn add_debt<A: Atomics>(full_at: &Word, now: Ticks, price: Ticks) {
    let seen = full_at.get();
    if seen >= now.0 || A::compare_swap(full_at, seen, now.0 + price.0) != seen {
        A::fetch_add(full_at, price.0);
    }
}

/// Takes a token from a bucket that earns `rate` a second and holds `burst`, if it has one.
#[inline(always)]
pub fn take_token<A: Atomics>(full_at: &Word, now: Ticks, rate: u64, burst: u64) -> bool {
    let price = Ticks(Ticks::from_nanos(1_000_000_000).0 / rate);
    let has_token = shortfall(Ticks(full_at.get()), now, price, Ticks(price.0 * burst)).0 == 0;
    if has_token {
        add_debt::<A>(full_at, now, price);
    }
    has_token
}

/// Why a rate and burst cannot be counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GcraError {
    TooFast(Unit),
    TooSlowToFill,
}

impl fmt::Display for GcraError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooFast(Unit::Events) => "the highest rate is 100000000/s",
            Self::TooFast(Unit::Bytes) => "the highest rate is 1000Gbit/s",
            Self::TooSlowToFill => "at this rate, this burst takes more than 417 days to refill",
        })
    }
}

impl core::error::Error for GcraError {}

/// Why a bucket did not admit a cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NotYet {
        wait: Ticks,
    },
    /// The cost is more than the burst.
    NeverFits,
}

/// A rate and a burst, in the form that deciding needs: no division is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Gcra {
    /// Ticks for one unit, times 2^`shift`.
    scaled_price: u64,
    shift: u64,
    burst: u64,
    capacity: Ticks,
}

impl Gcra {
    /// A bucket that never has a token.
    pub const NEVER: Self = Self {
        scaled_price: 1,
        shift: 0,
        burst: 0,
        capacity: Ticks(0),
    };

    pub fn new(rate: Rate, burst: Burst) -> Result<Self, GcraError> {
        let amount = u128::from(rate.amount());
        let period_ns = rate.period().as_nanos();
        // Events are priced in whole ticks, which makes their burst exact.
        let (most_per_second, precision) = match rate.unit() {
            Unit::Events => (MAX_EVENTS_PER_SECOND, 0),
            Unit::Bytes => (MAX_BYTES_PER_SECOND, BYTE_PRECISION),
        };
        if amount * 1_000_000_000 > most_per_second * period_ns {
            return Err(GcraError::TooFast(rate.unit()));
        }
        (0..=precision)
            .rev()
            .find_map(|shift| {
                let period = (period_ns * u128::from(TICKS_PER_NS)) << shift;
                // Rounding down keeps a caller at exactly the rate from ever being refused. Under
                // 1000 ticks it would err by more than 0.1%, so there the nearest wins.
                let price = match period / amount {
                    ..1000 => (period + amount / 2) / amount,
                    price => price,
                };
                let scaled_capacity = price.checked_mul(burst.get().into())?;
                (scaled_capacity <= MAX_CAPACITY).then_some(Self {
                    scaled_price: price as u64,
                    shift: shift.into(),
                    burst: burst.get(),
                    capacity: Ticks((scaled_capacity >> shift) as u64),
                })
            })
            .ok_or(GcraError::TooSlowToFill)
    }

    /// The most debt a bucket may hold: the time an empty one takes to fill.
    #[inline(always)]
    pub const fn capacity(&self) -> Ticks {
        self.capacity
    }

    /// The debt that `cost` adds. A cost above the burst is priced above any overdraft too.
    #[inline(always)]
    pub const fn price(&self, cost: Cost) -> Ticks {
        if cost.0 > self.burst {
            return Ticks(2 * self.capacity.0 + 1);
        }
        Ticks((cost.0 * self.scaled_price) >> self.shift)
    }

    /// The price of [`Cost::ONE`] at a rate of events, without the arithmetic.
    #[inline(always)]
    pub const fn event_price(&self) -> Ticks {
        Ticks(self.scaled_price)
    }

    /// Decides on `cost` for a bucket that is full at `full_at`, and gives the new `full_at`.
    #[inline(always)]
    pub const fn admit(&self, full_at: Ticks, now: Ticks, cost: Cost) -> Result<Ticks, Refusal> {
        if cost.0 > self.burst {
            return Err(Refusal::NeverFits);
        }
        let price = self.price(cost);
        match shortfall(full_at, now, price, self.capacity) {
            Ticks(0) => Ok(Ticks(now.0 + full_at.after(now).0 + price.0)),
            wait => Err(Refusal::NotYet { wait }),
        }
    }

    /// The whole units that a bucket which is full at `full_at` would admit now.
    pub const fn tokens(&self, full_at: Ticks, now: Ticks) -> u64 {
        let owed = (full_at.after(now).0 as u128) << self.shift;
        self.burst
            .saturating_sub(owed.div_ceil(self.scaled_price as u128) as u64)
    }
}
