//! The numbers that a user chooses for a limit.

use core::num::NonZeroU64;
use core::time::Duration;

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// Packets or requests.
    Events,
    Bytes,
}

/// `amount` units every `period`, kept as a fraction so that no remainder is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    amount: NonZeroU64,
    period_ns: NonZeroU64,
    unit: Unit,
}

impl Rate {
    /// `None` if either number is zero, or the period is longer than 584 years.
    pub fn new(amount: u64, unit: Unit, period: Duration) -> Option<Self> {
        Some(Self {
            amount: NonZeroU64::new(amount)?,
            period_ns: NonZeroU64::new(period.as_nanos().try_into().ok()?)?,
            unit,
        })
    }

    pub fn amount(self) -> u64 {
        self.amount.get()
    }

    pub fn period(self) -> Duration {
        Duration::from_nanos(self.period_ns.get())
    }

    pub fn unit(self) -> Unit {
        self.unit
    }

    pub fn per_second(self) -> f64 {
        self.amount() as f64 / self.period().as_secs_f64()
    }
}

/// How many units a full bucket admits at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Burst(NonZeroU64);

impl Burst {
    /// `None` for zero.
    pub fn new(units: u64) -> Option<Self> {
        NonZeroU64::new(units).map(Self)
    }

    pub fn get(self) -> u64 {
        self.0.get()
    }
}

/// How many units one packet or request takes from a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cost(pub u64);

impl Cost {
    pub const ONE: Self = Self(1);
}
