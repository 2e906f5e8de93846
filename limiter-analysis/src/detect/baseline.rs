//! What normal traffic looks like, and how much of it there is.

use serde::{Deserialize, Serialize};

use super::record::{Record, distinct};

const CAPACITY: usize = 16_384;
/// So that no one second fills it.
const MOST_A_SECOND: f64 = 2048.0;
/// The time constant with which it forgets, in seconds.
const MEMORY: f64 = 7200.0;
/// How far back a slow ramp is looked for, in seconds.
const LONGEST_RAMP: f64 = 3600.0;
/// A caller of its first seconds may have come long before, though it has no rank until the second
/// of these ages.
const FIRST_SECONDS: [f64; 2] = [2.5, 10.0];

/// A reservoir of samples from calm times. It serializes to under a megabyte with postcard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    /// Each with the `age` at which it was learned.
    records: Vec<(f32, Record)>,
    age: f64,
    /// The part of `age` in which traffic was at its usual level.
    usual_seconds: f64,
    rate: f64,
    established_rate: f64,
    /// The fraction of a record that is due to be learned.
    due: f64,
}

/// About a second of traffic.
#[derive(Default)]
pub(super) struct Period {
    pub records: Vec<Record>,
    pub seconds: f64,
    pub packets: f64,
    pub established: f64,
}

impl Baseline {
    /// Whether it has seen any calm time at all.
    pub fn is_ready(&self) -> bool {
        self.age > 0.0
    }

    /// The usual packets a second, of the traffic that automatic rules can count.
    pub fn rate(&self) -> f64 {
        self.rate
    }

    /// How many seconds it has learned from.
    pub fn seconds(&self) -> f64 {
        self.age
    }

    pub(super) fn established_rate(&self) -> f64 {
        self.established_rate
    }

    /// Whether `rate` is more than chance would add to the usual.
    pub(super) fn is_raised(&self, rate: f64) -> bool {
        self.is_ready() && rate > 1.3 * self.rate + 4.0 * self.rate.sqrt() + 10.0
    }

    /// Whether traffic at `rate` suggests that it began in a flood, and took that for normal.
    pub(super) fn may_hold_a_flood(&self, rate: f64, floor: f64) -> bool {
        self.age < MEMORY && self.rate > floor && rate < floor.min(self.rate / super::SURGE)
    }

    /// The records without those of the latest `share` of its life, which a ramp may have taught it.
    pub(super) fn without_latest(&self, share: f64) -> Vec<&Record> {
        let until = (self.age - share * self.age.min(LONGEST_RAMP)) as f32;
        let older = self.records.iter().filter(|(age, _)| *age <= until);
        older.map(|(_, record)| record).collect()
    }

    /// A young baseline is the mean of what it has seen. Raised traffic always moves it slowly.
    pub(super) fn learn(&mut self, mut period: Period, random: &mut fastrand::Rng) {
        let rate = period.packets / period.seconds;
        let is_raised = self.is_raised(rate);
        self.age += period.seconds;
        let (memory, rate) = if is_raised {
            (MEMORY, rate.min(8.0 * self.rate + 1000.0))
        } else {
            self.usual_seconds += period.seconds;
            (self.usual_seconds.min(MEMORY), rate)
        };
        let share = (period.seconds / memory).min(1.0);
        self.rate += share * (rate - self.rate);
        self.established_rate +=
            share * (period.established / period.seconds - self.established_rate);

        self.due += match self.records.len() < CAPACITY && !is_raised {
            true => MOST_A_SECOND,
            false => share * CAPACITY as f64,
        };
        let [first, ranked] = FIRST_SECONDS;
        let young = self.records.iter().take_while(|_| self.age < ranked);
        let early = young.filter(|(age, _)| f64::from(*age) <= first);
        let early = distinct(early.map(|(_, record)| record.caller));
        for _ in 0..(self.due as usize).min(period.records.len()) {
            let mut record = (period.records).swap_remove(random.usize(..period.records.len()));
            record.is_newcomer &= self.age > first && early.binary_search(&record.caller).is_err();
            let entry = (self.age as f32, record);
            match self.records.len() < CAPACITY {
                true => self.records.push(entry),
                false => self.records[random.usize(..CAPACITY)] = entry,
            }
        }
        self.due = self.due.fract();
    }
}
