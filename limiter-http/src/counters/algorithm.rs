//! The interface of a rate-limiting algorithm, and the token bucket.

use std::time::Duration;

use limiter_common::gcra::{Gcra, Refusal, Ticks};
use limiter_common::rate::Cost;
use serde::{Deserialize, Serialize};

use super::table::Slot;
use crate::Moment;

/// The longest that a bucket can take to pay off its debt.
const MAX_DEBT: Ticks = Ticks::from_nanos(730 * 86_400 * 1_000_000_000);

/// A caller's usage of one rule, before the request that asked is charged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// How long until the request would fit: zero if it does, [`Reading::NEVER`] if it cannot.
    pub wait: Ticks,
    /// A bucket's debt in ticks, or the units that a window holds.
    pub used: u64,
    /// How long until a window gives some of them back. A bucket leaves it zero.
    pub renews_in: Ticks,
}

impl Reading {
    pub const NEVER: Ticks = Ticks(u64::MAX);

    /// What is free fits even a caller who is over a limit that has been lowered.
    #[inline]
    pub(super) fn for_cost(mut self, cost: Cost) -> Self {
        if cost.0 == 0 {
            self.wait = Ticks(0);
        }
        self
    }

    #[inline]
    pub fn fits(&self) -> bool {
        self.wait.0 == 0
    }
}

/// What a caller has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub remaining: u64,
    /// How long until there is more.
    pub renews_in: Duration,
}

/// Part of what a caller has used, in terms that every algorithm shares.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Charge {
    pub age_ns: u64,
    /// In 1/[`Charge::ONE`] of a request, since a bucket refills smoothly.
    pub amount: u64,
}

impl Charge {
    pub const ONE: u64 = 1 << 20;

    pub fn new(age_ns: u64, requests: u64) -> Self {
        let amount = requests * Self::ONE;
        Self { age_ns, amount }
    }

    pub fn whole(&self) -> u64 {
        self.amount.div_ceil(Self::ONE)
    }
}

/// `held` is the caller's slot, or `None` if it has none that holds information.
pub(super) trait Counting {
    fn read(&self, held: Option<Slot>, now: Moment, cost: Cost) -> Reading;

    /// Charges a cost that fits. A `fresh` slot's contents are stale, or another caller's.
    fn charge(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost);

    /// Charges a cost whether or not it fits.
    fn debit(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost);

    fn refund(&self, slot: Slot, charged_at: Moment, now: Moment, cost: Cost);

    /// Adds the charges that a slot in use stands for, from the oldest.
    fn export(&self, slot: Slot, now: Moment, charges: &mut Vec<Charge>);

    /// Makes the slot what these charges would have, had they all been admitted. A bucket keeps up
    /// to `overdraft` tokens of debt, and gives the amount that it has no room for.
    fn import(&self, slot: Slot, charges: &[Charge], overdraft: u32, now: Moment) -> u64;

    /// One request, in the units of [`Reading::used`].
    fn unit(&self) -> u64 {
        1
    }
}

impl Counting for Gcra {
    #[inline]
    fn read(&self, held: Option<Slot>, now: Moment, cost: Cost) -> Reading {
        let full_at = held.map(Slot::clear_at).unwrap_or_default();
        Reading {
            wait: match self.admit(full_at, now.ticks, cost) {
                Ok(_) => Ticks(0),
                Err(Refusal::NotYet { wait }) => wait,
                Err(Refusal::NeverFits) => Reading::NEVER,
            },
            used: full_at.after(now.ticks).0,
            renews_in: Ticks(0),
        }
    }

    #[inline]
    fn charge(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        let full_at = if fresh { now.ticks } else { slot.clear_at() };
        slot.set_clear_at(Ticks(full_at.0 + self.price(cost).0));
    }

    fn debit(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        let full_at = if fresh { now.ticks } else { slot.clear_at() };
        let debt = full_at.after(now.ticks).0;
        let owed = debt.saturating_add(self.unit().saturating_mul(cost.0));
        let most = max_debt(self.capacity(), self.unit(), u32::MAX);
        slot.set_clear_at(Ticks(now.ticks.0.saturating_add(owed.min(most.0))));
    }

    fn refund(&self, slot: Slot, _: Moment, _: Moment, cost: Cost) {
        let price = Ticks(self.unit().saturating_mul(cost.0));
        slot.set_clear_at(slot.clear_at().after(price));
    }

    fn export(&self, slot: Slot, now: Moment, charges: &mut Vec<Charge>) {
        let debt = u128::from(slot.clear_at().after(now.ticks).0);
        let amount = debt * u128::from(Charge::ONE) / u128::from(self.unit());
        let amount = amount.try_into().unwrap_or(u64::MAX);
        charges.push(Charge { age_ns: 0, amount });
    }

    fn import(&self, slot: Slot, charges: &[Charge], overdraft: u32, now: Moment) -> u64 {
        let most = max_debt(self.capacity(), self.unit(), overdraft);
        import_debt(slot, charges, now, self.unit(), most)
    }

    fn unit(&self) -> u64 {
        self.price(Cost::ONE).0
    }
}

/// After a limit is lowered a bucket is empty at worst, unless its rule allows an `overdraft`.
pub(super) fn max_debt(capacity: Ticks, price: u64, overdraft: u32) -> Ticks {
    let overdraft = price.saturating_mul(overdraft.into());
    Ticks(capacity.0.saturating_add(overdraft)).min(MAX_DEBT)
}

pub(super) fn import_debt(
    slot: Slot,
    charges: &[Charge],
    now: Moment,
    price: u64,
    max: Ticks,
) -> u64 {
    let ticks = |nanos: u64| u128::from(nanos) * u128::from(Ticks::from_nanos(1).0);
    let (mut debt, mut whole, mut age_ns) = (0_u128, 0_u128, 0_u64);
    for charge in charges {
        let refilled = ticks(age_ns.saturating_sub(charge.age_ns));
        let added = u128::from(charge.amount) * u128::from(price) / u128::from(Charge::ONE);
        whole = whole.saturating_sub(refilled) + added;
        debt = (debt.saturating_sub(refilled) + added).min(max.0.into());
        age_ns = charge.age_ns;
    }
    slot.set_clear_at(Ticks(
        now.ticks.0 + debt.saturating_sub(ticks(age_ns)) as u64,
    ));
    let excess = (whole - debt) * u128::from(Charge::ONE) / u128::from(price);
    excess.try_into().unwrap_or(u64::MAX)
}
