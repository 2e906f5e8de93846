//! A bucket under `max_wait`: it admits a request whose tokens will exist soon enough.

use limiter_common::bucket::{Pace, Ticks};
use limiter_common::rate::Cost;

use super::algorithm::{Counting, Reading};
use super::table::Slot;
use crate::Moment;

pub(super) struct Queue {
    pub pace: Pace,
    pub credit: Ticks,
}

impl Counting for Queue {
    fn read(&self, held: Option<Slot>, now: Moment, cost: Cost) -> Reading {
        let mut reading = self.pace.read(held, now, cost);
        if reading.wait != Reading::NEVER {
            reading.wait = reading.wait.after(self.credit);
        }
        reading
    }

    fn charge(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        self.pace.charge(slot, fresh, now, cost);
    }

    fn refund(&self, slot: Slot, charged_at: Moment, now: Moment, cost: Cost) {
        self.pace.refund(slot, charged_at, now, cost);
    }

    fn unit(&self) -> u64 {
        self.pace.unit()
    }
}
