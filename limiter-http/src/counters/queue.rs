//! A bucket under `max_wait`: it admits a request whose tokens will exist soon enough.

use limiter_common::gcra::{Gcra, Ticks};
use limiter_common::rate::Cost;

use super::algorithm::{Charge, Counting, Reading, import_debt, max_debt};
use super::table::Slot;
use crate::Moment;

pub(super) struct Queue {
    pub gcra: Gcra,
    pub credit: Ticks,
}

impl Counting for Queue {
    fn read(&self, held: Option<Slot>, now: Moment, cost: Cost) -> Reading {
        let mut reading = self.gcra.read(held, now, cost);
        if reading.wait != Reading::NEVER {
            reading.wait = reading.wait.after(self.credit);
        }
        reading
    }

    fn charge(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        self.gcra.charge(slot, fresh, now, cost);
    }

    fn debit(&self, slot: Slot, fresh: bool, now: Moment, cost: Cost) {
        self.gcra.debit(slot, fresh, now, cost);
    }

    fn refund(&self, slot: Slot, charged_at: Moment, now: Moment, cost: Cost) {
        self.gcra.refund(slot, charged_at, now, cost);
    }

    fn export(&self, slot: Slot, now: Moment, charges: &mut Vec<Charge>) {
        self.gcra.export(slot, now, charges);
    }

    fn import(&self, slot: Slot, charges: &[Charge], overdraft: u32, now: Moment) -> u64 {
        let capacity = Ticks(self.gcra.capacity().0 + self.credit.0);
        let most = max_debt(capacity, self.unit(), overdraft);
        import_debt(slot, charges, now, self.unit(), most)
    }

    fn unit(&self) -> u64 {
        self.gcra.unit()
    }
}
