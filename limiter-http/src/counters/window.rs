//! The fixed window, and the sliding estimate that also weighs the window before it.

use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use jiff::civil::date;
use jiff::tz::Offset;
use limiter_common::gcra::Ticks;
use limiter_common::rate::{Cost, Rate};
use limiter_policy::text::MONTH;

use super::algorithm::{Charge, Counting, Reading};
use super::table::Slot;
use crate::Moment;

/// Twice the highest limit, and small enough for half a word.
const MAX_COUNT: u64 = i32::MAX as u64;

pub(super) struct Window {
    limit: u64,
    periods: Periods,
    sliding: bool,
}

/// Divides time into windows, numbered from 1970. Times are in nanoseconds since then.
#[derive(Clone, Copy)]
enum Periods {
    Every(u64),
    CalendarMonths,
}

impl Periods {
    #[inline]
    fn number_at(self, time: u64) -> u64 {
        match self {
            Self::Every(length) => time / length,
            Self::CalendarMonths => {
                let time = Timestamp::from_second((time / 1_000_000_000) as i64);
                let day = Offset::UTC.to_datetime(time.expect("it is before the year 2555"));
                (day.year() as u64 - 1970) * 12 + day.month() as u64 - 1
            }
        }
    }

    #[inline]
    fn start(self, number: u64) -> u64 {
        match self {
            Self::Every(length) => number * length,
            Self::CalendarMonths => {
                let first = date((1970 + number / 12) as i16, (1 + number % 12) as i8, 1);
                first.duration_since(date(1970, 1, 1)).as_nanos() as u64
            }
        }
    }

    #[inline]
    fn length(self, number: u64) -> u64 {
        match self {
            Self::Every(length) => length,
            Self::CalendarMonths => self.start(number + 1) - self.start(number),
        }
    }
}

/// A slot's two words: the window's number, and its count below the count before it.
struct Counts {
    number: u64,
    current: u64,
    previous: u64,
}

impl Counts {
    fn load(slot: Slot) -> Self {
        let counts = slot.extra()[1].load(Relaxed);
        Self {
            number: slot.extra()[0].load(Relaxed),
            current: counts & u64::from(u32::MAX),
            previous: counts >> 32,
        }
    }

    fn store(&self, slot: Slot) {
        slot.extra()[0].store(self.number, Relaxed);
        slot.extra()[1].store(self.previous << 32 | self.current, Relaxed);
    }
}

impl Window {
    pub const WORDS: usize = 2;

    pub fn new(rate: Rate, sliding: bool) -> Self {
        Self {
            limit: rate.amount(),
            periods: match rate.period() {
                MONTH => Periods::CalendarMonths,
                length => Periods::Every(length.as_nanos() as u64),
            },
            sliding,
        }
    }

    /// The counts as they stand now, and the nanoseconds until their window ends.
    fn counts(&self, held: Option<Slot>, now: Moment) -> (Counts, u64) {
        let number = self.periods.number_at(now.utc_nanos);
        let after = |previous| Counts {
            number,
            current: 0,
            previous,
        };
        let counts = match held.map(Counts::load) {
            // A request that was overtaken at the boundary joins the newer window.
            Some(kept) if kept.number == number || kept.number == number + 1 => kept,
            Some(kept) if self.sliding && kept.number + 1 == number => after(kept.current),
            _ => after(0),
        };
        let left = self.periods.start(counts.number + 1) - now.utc_nanos;
        (counts, left)
    }
}

/// How much of a window's `length` may be left when `count` from the one before weighs only `room`.
fn left_when_faded(length: u64, count: u64, room: u64) -> u64 {
    (u128::from(room) * u128::from(length) / u128::from(count)) as u64
}

impl Counting for Window {
    fn read(&self, held: Option<Slot>, now: Moment, Cost(cost): Cost) -> Reading {
        let (counts, left) = self.counts(held, now);
        let length = || self.periods.length(counts.number);
        let mut used = counts.current;
        if counts.previous > 0 {
            let length = length();
            let weighed = u128::from(counts.previous) * u128::from(left.min(length));
            used += weighed.div_ceil(length.into()) as u64;
        }
        let wait = match self.limit.checked_sub(cost) {
            None => Reading::NEVER,
            Some(room) => Ticks::from_nanos(if used <= room {
                0
            } else if !self.sliding {
                left
            } else if counts.current <= room {
                left - left_when_faded(length(), counts.previous, room - counts.current)
            } else {
                let next = self.periods.length(counts.number + 1);
                left + next - left_when_faded(next, counts.current, room)
            }),
        };
        Reading {
            wait,
            used,
            renews_in: Ticks::from_nanos(left),
        }
    }

    fn charge(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        let (mut counts, left) = self.counts((!fresh).then_some(slot), now);
        counts.current = counts.current.saturating_add(cost.0).min(MAX_COUNT);
        counts.store(slot);
        let matters_for = match self.sliding {
            true => left + self.periods.length(counts.number + 1),
            false => left,
        };
        slot.set_clear_at(Ticks(now.ticks.0 + Ticks::from_nanos(matters_for).0));
    }

    fn debit(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        self.charge(slot, fresh, now, cost);
    }

    fn export(&self, slot: Slot, now: Moment, charges: &mut Vec<Charge>) {
        let (counts, left) = self.counts(Some(slot), now);
        let since_previous = self.periods.length(counts.number).saturating_sub(left) + 1;
        let both = [(since_previous, counts.previous), (0, counts.current)];
        let held = both.into_iter().filter(|(_, count)| *count > 0);
        charges.extend(held.map(|(age, count)| Charge::new(age, count)));
    }

    fn import(&self, slot: Slot, charges: &[Charge], _: u32, now: Moment) -> u64 {
        let (mut counts, _) = self.counts(None, now);
        for charge in charges {
            let number = (self.periods).number_at(now.utc_nanos.saturating_sub(charge.age_ns));
            let count = match counts.number - number {
                0 => &mut counts.current,
                1 if self.sliding => &mut counts.previous,
                _ => continue,
            };
            *count = (*count + charge.whole()).min(MAX_COUNT);
        }
        counts.store(slot);
        match counts.current + counts.previous {
            0 => slot.set_clear_at(Ticks(0)),
            _ => self.charge(slot, false, now, Cost(0)),
        }
        0
    }

    fn refund(&self, slot: Slot, charged_at: Moment, _: Moment, cost: Cost) {
        let mut counts = Counts::load(slot);
        let charged_in = self.periods.number_at(charged_at.utc_nanos);
        match counts.number.checked_sub(charged_in) {
            Some(0) => counts.current = counts.current.saturating_sub(cost.0),
            Some(1) => counts.previous = counts.previous.saturating_sub(cost.0),
            _ => {}
        }
        counts.store(slot);
    }
}
