//! The latest samples, in steps of about a tenth of a second.

use std::collections::VecDeque;

use jiff::Timestamp;
use limiter_common::packet::Fragment;
use limiter_common::traffic::Traffic;
use limiter_common::verdict::Reason;
use limiter_common::verdict::samples::Sample;

use super::attack::Point;
use super::record::Observed;

/// Bounds the work, however many CPUs take samples.
const MAX_SAMPLES_A_STEP: usize = 1024;
const MAX_STEPS: usize = 10;
/// A search takes the fewest steps in this range that hold enough samples.
const SEARCHED_STEPS: [usize; 2] = [2, 4];
const ENOUGH_SAMPLES: usize = 1000;

/// Samples, thinned evenly to a bound.
#[derive(Default)]
pub struct Thinned {
    pub samples: Vec<Observed>,
    halvings: u32,
}

impl Thinned {
    fn add(&mut self, sample: &Sample, random: &mut fastrand::Rng) {
        if random.u64(..).trailing_zeros() < self.halvings {
            return;
        }
        let mut sample = Observed::from(sample);
        sample.weight *= f64::from(self.halvings).exp2();
        self.samples.push(sample);
        if self.samples.len() > MAX_SAMPLES_A_STEP {
            self.halvings += 1;
            self.samples.retain(|_| random.bool());
            self.samples.iter_mut().for_each(|it| it.weight *= 2.0);
        }
    }
}

pub struct Step {
    pub totals: Point,
    /// What automatic rules can count.
    pub counted: Thinned,
    /// Packets of open TCP connections.
    pub established: Thinned,
}

impl Step {
    pub fn new(at: Timestamp) -> Self {
        Self {
            totals: Point {
                at,
                seconds: 0.0,
                packets: 0,
                bytes: 0,
                refused: 0,
            },
            counted: Thinned::default(),
            established: Thinned::default(),
        }
    }

    pub fn add(&mut self, sample: &Sample, random: &mut fastrand::Rng) {
        use Reason::*;
        let Some(&reason) = Reason::ALL.get(usize::from(sample.reason)) else {
            return;
        };
        if sample.traffic == Traffic::Tcp as u8 {
            return self.established.add(sample, random);
        }
        if sample.traffic == Traffic::Session as u8
            || (sample.is_exempt != 0 && sample.fragment == Fragment::Later as u8)
            || matches!(reason, Allowed | Reply | Control | Denied | Intercepted)
        {
            return;
        }
        let weight = u64::from(sample.weight);
        self.totals.packets += weight;
        self.totals.bytes += weight * u64::from(sample.bytes);
        self.totals.refused += weight * u64::from(!reason.passes());
        self.counted.add(sample, random);
    }

    pub fn rate(&self) -> f64 {
        self.totals.packets as f64 / self.totals.seconds
    }
}

/// The newest first.
#[derive(Default)]
pub struct Window(VecDeque<Step>);

impl Window {
    /// Gives back the step that has become too old.
    pub fn push(&mut self, step: Step) -> Option<Step> {
        self.0.push_front(step);
        (self.0.len() > MAX_STEPS).then(|| self.0.pop_back())?
    }

    pub fn latest(&self, steps: usize) -> impl DoubleEndedIterator<Item = &Step> {
        self.0.iter().take(steps)
    }

    pub fn searched(&self) -> Vec<&Step> {
        let [least, most] = SEARCHED_STEPS;
        let samples = |steps| {
            self.latest(steps)
                .map(|it| it.counted.samples.len())
                .sum::<usize>()
        };
        let enough = (least..most).find(|steps| samples(*steps) >= ENOUGH_SAMPLES);
        self.latest(enough.unwrap_or(most)).collect()
    }

    /// Of about the last second.
    pub fn totals(&self) -> Option<Point> {
        let points = self.0.iter().rev().map(|step| step.totals);
        points.reduce(|mut sum, point| {
            sum.absorb(&point);
            sum
        })
    }
}
