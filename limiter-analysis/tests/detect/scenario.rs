//! Runs customers and a flood through the packet tier, with automatic mitigation.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use limiter_analysis::detect::Attack;
use limiter_analysis::history::Time;
use limiter_analysis::replay::AutoMitigation;
use limiter_common::compile::Simulator;
use limiter_policy::compile::compile;
use limiter_policy::{Lists, Policy};

use crate::customers::Customers;
use crate::wire::{HOST, HOST_V6, Packet};

const TICK: f64 = 0.01;

pub struct Scenario {
    /// Customers' actions a second, each of which has one packet that a rule could count.
    pub calm_rate: f64,
    pub customers: fn() -> Customers,
    pub floor: u64,
    /// The host's UDP ports at each time.
    pub listeners: fn(f64) -> &'static [u16],
    pub seconds: f64,
    /// When packets count towards the result. Customers' do from the start.
    pub judged: Range<f64>,
}

#[derive(Debug, Default)]
pub struct Count {
    pub sent: u64,
    pub dropped: u64,
    /// Refused with a SYN cookie.
    pub challenged: u64,
}

impl Count {
    pub fn refused(&self) -> f64 {
        (self.dropped + self.challenged) as f64 / self.sent as f64
    }
}

pub struct Outcome {
    pub flood: Count,
    /// From the start of the surge.
    pub customers: Count,
    pub attacks: Vec<Attack>,
    /// Some of the frames, and whether each was refused, from the judged time.
    pub frames: Vec<(Vec<u8>, bool)>,
}

impl Outcome {
    pub fn summary(&self) -> String {
        let signatures = self.attacks.iter().flat_map(|it| &it.signatures);
        format!(
            "{:.2}% of the flood refused; customers {:?}; {:?} {:#?}",
            100.0 * self.flood.refused(),
            self.customers,
            Vec::from_iter(self.attacks.iter().map(|it| it.no_rule)),
            Vec::from_iter(signatures.map(|it| &it.words)),
        )
    }
}

impl Scenario {
    /// Eight calm seconds, and then the surge, which is judged from half a second in.
    pub const SUDDEN: Self = Self {
        calm_rate: 1000.0,
        customers: || Customers::new(2),
        floor: 10_000,
        listeners: |_| &[],
        seconds: 9.5,
        judged: 8.5..9.5,
    };

    /// `level` gives the surge's rate at each time, as a multiple of the calm rate.
    pub fn run(
        &self,
        level: impl Fn(f64) -> f64,
        mut surge: impl FnMut(f64, &mut Rng) -> Vec<Packet>,
    ) -> Outcome {
        let mut simulator = Simulator::new(compile(&Policy::default(), &Lists::default()).unwrap());
        let mut auto = AutoMitigation::new(self.floor);
        let (mut random, mut customers) = (Rng::with_seed(1), (self.customers)());
        let (mut flood, mut calm, mut frames) = (Count::default(), Count::default(), Vec::new());
        let (mut due, mut has_begun) = ([0.0; 2], false);
        for tick in 0..(self.seconds / TICK) as u64 {
            let start = tick as f64 * TICK;
            auto.set_listeners((self.listeners)(start).iter().copied());
            due[0] += self.calm_rate * TICK;
            due[1] += self.calm_rate * TICK * level(start);
            has_begun |= level(start) > 0.0;
            let mut actions = Vec::new();
            while due[0] >= 1.0 {
                due[0] -= 1.0;
                actions.push((false, customers.act()));
            }
            while due[1] >= 1.0 {
                due[1] -= 1.0;
                actions.push((true, surge(start, &mut random)));
            }
            random.shuffle(&mut actions);
            for (index, (is_surge, packets)) in actions.iter().enumerate() {
                let seconds = start + TICK * index as f64 / actions.len() as f64;
                let now = Duration::from_secs_f64(1.0 + seconds);
                let nanos = now.as_nanos() as u64;
                auto.advance(
                    &mut simulator,
                    Time {
                        utc: nanos,
                        monotonic: nanos,
                    },
                )
                .unwrap();
                for packet in packets {
                    let frame = packet.frame();
                    if [HOST, HOST_V6].contains(&packet.from) {
                        simulator.egress(&frame, now);
                        continue;
                    }
                    let verdict = simulator.ingress(&frame, now).unwrap();
                    let is_judged = self.judged.contains(&seconds);
                    // Open connections are never at risk, and would flatter the result.
                    if (is_judged || has_begun && !is_surge) && !verdict.is_established() {
                        let count = if *is_surge { &mut flood } else { &mut calm };
                        count.sent += 1;
                        count.challenged += u64::from(verdict.is_answered());
                        count.dropped += u64::from(!verdict.passes() && !verdict.is_answered());
                        if is_judged && frames.len() < 3000 {
                            frames.push((frame, !verdict.passes()));
                        }
                    }
                    if !verdict.passes() && packet.protocol == 6 {
                        break;
                    }
                }
            }
        }
        Outcome {
            flood,
            customers: calm,
            attacks: auto.finish(),
            frames,
        }
    }
}
