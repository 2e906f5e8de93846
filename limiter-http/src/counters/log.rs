//! The exact sliding log: a ring with the time at which each admitted unit leaves the window.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use limiter_common::gcra::Ticks;
use limiter_common::rate::{Cost, Rate};

use super::algorithm::{Charge, Counting, Reading};
use super::table::Slot;
use crate::Moment;

pub(super) struct Log {
    limit: u64,
    length: Ticks,
}

/// Entries `first..end`, in order of time. Positions only grow, and wrap around `entries`.
struct Ring<'a> {
    first: &'a AtomicU64,
    end: &'a AtomicU64,
    entries: &'a [AtomicU64],
}

impl<'a> Ring<'a> {
    fn of(slot: Slot<'a>) -> Self {
        let words = slot.extra();
        Self {
            first: &words[0],
            end: &words[1],
            entries: &words[2..],
        }
    }

    fn entry(&self, position: u64) -> &AtomicU64 {
        &self.entries[(position % self.entries.len() as u64) as usize]
    }

    /// The positions of the entries that leave after `time`.
    fn leaving_after(&self, time: Ticks) -> std::ops::Range<u64> {
        let end = self.end.load(Relaxed);
        let (mut low, mut high) = (self.first.load(Relaxed).min(end), end);
        while low < high {
            let middle = low.midpoint(high);
            if self.entry(middle).load(Relaxed) > time.0 {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        low..end
    }
}

impl Log {
    pub fn new(rate: Rate) -> Self {
        Self {
            limit: rate.amount(),
            length: Ticks::from_nanos(rate.period().as_nanos() as u64),
        }
    }

    pub fn words(&self) -> usize {
        2 + self.limit as usize
    }
}

impl Counting for Log {
    fn read(&self, held: Option<Slot>, now: Moment, Cost(cost): Cost) -> Reading {
        let mut reading = Reading {
            renews_in: self.length,
            ..Reading::default()
        };
        if let Some(ring) = held.map(Ring::of) {
            let live = ring.leaving_after(now.ticks);
            let leaves_in =
                |nth| Ticks(ring.entry(live.start + nth).load(Relaxed)).after(now.ticks);
            reading.used = live.end - live.start;
            if !live.is_empty() {
                reading.renews_in = leaves_in(0);
            }
            if cost <= self.limit && reading.used + cost > self.limit {
                reading.wait = leaves_in(reading.used + cost - self.limit - 1);
            }
        }
        if cost > self.limit {
            reading.wait = Reading::NEVER;
        }
        reading
    }

    fn charge(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        let ring = Ring::of(slot);
        let mut leaves = Ticks(now.ticks.0 + self.length.0);
        let mut live = 0..0;
        if !fresh {
            live = ring.leaving_after(now.ticks);
            // A request that was overtaken takes the newer time, which keeps the ring in order.
            leaves = leaves.max(slot.clear_at());
        }
        for position in live.end..live.end + cost.0 {
            ring.entry(position).store(leaves.0, Relaxed);
        }
        let end = live.end + cost.0;
        (ring.first).store(live.start.max(end.saturating_sub(self.limit)), Relaxed);
        ring.end.store(end, Relaxed);
        slot.set_clear_at(leaves);
    }

    /// The newest `limit` entries alone decide every wait, so the older ones are written over.
    fn debit(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        self.charge(slot, fresh, now, Cost(cost.0.min(self.limit)));
    }

    fn export(&self, slot: Slot, now: Moment, charges: &mut Vec<Charge>) {
        let ring = Ring::of(slot);
        // A torn reading may name more entries than there are.
        for position in ring.leaving_after(now.ticks).take(self.limit as usize) {
            let leaves_in = Ticks(ring.entry(position).load(Relaxed)).after(now.ticks);
            let age = self.length.after(leaves_in).to_duration();
            charges.push(Charge::new(age.as_nanos() as u64, 1));
        }
    }

    fn import(&self, slot: Slot, charges: &[Charge], _: u32, now: Moment) -> u64 {
        let (ring, mut end, mut leaves) = (Ring::of(slot), 0, Ticks(0));
        let length_ns = self.length.to_duration().as_nanos() as u64;
        for charge in charges.iter().filter(|it| it.age_ns < length_ns) {
            let leaves_in = Ticks::from_nanos(length_ns - charge.age_ns);
            leaves = leaves.max(Ticks(now.ticks.0 + leaves_in.0));
            for _ in 0..charge.whole().min(self.limit) {
                ring.entry(end).store(leaves.0, Relaxed);
                end += 1;
            }
        }
        ring.first.store(end.saturating_sub(self.limit), Relaxed);
        ring.end.store(end, Relaxed);
        slot.set_clear_at(leaves);
        0
    }

    fn refund(&self, slot: Slot, charged_at: Moment, now: Moment, cost: Cost) {
        let ring = Ring::of(slot);
        let leaves = charged_at.ticks.0 + self.length.0;
        if leaves <= now.ticks.0 {
            return;
        }
        let since = ring.leaving_after(Ticks(leaves - 1));
        let end = since.end.saturating_sub(cost.0).max(since.start);
        for position in since.start..end {
            let later = ring.entry(position + cost.0).load(Relaxed);
            ring.entry(position).store(later, Relaxed);
        }
        ring.end.store(end, Relaxed);
    }
}
