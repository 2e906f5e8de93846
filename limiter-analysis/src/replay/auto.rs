//! Automatic mitigation on a simulated packet tier, as the daemon carries it out.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use limiter_common::compile::Simulator;
use limiter_policy::compile::compile;
use limiter_policy::{Lists, Policy};

use crate::detect::{Attack, Baseline, Detector, Event, STEP};
use crate::history::{Time, timestamp};

/// The daemon renews its rules, and here it never stops.
const LEASE: Duration = Duration::from_secs(3600);

pub struct AutoMitigation {
    detector: Detector,
    next_step: Duration,
    next_sample: u64,
    rules: String,
    attacks: Vec<Attack>,
}

impl AutoMitigation {
    /// It starts with no baseline, and learns one from the traffic.
    pub fn new(floor: u64) -> Self {
        Self {
            detector: Detector::new(floor as f64, Baseline::default(), 1),
            next_step: Duration::ZERO,
            next_sample: 0,
            rules: String::new(),
            attacks: Vec::new(),
        }
    }

    /// The UDP ports on which the host listens.
    pub fn set_listeners(&mut self, ports: impl IntoIterator<Item = u16>) {
        self.detector.set_open_ports(ports);
    }

    /// Call it before each arriving packet.
    pub fn advance(&mut self, simulator: &mut Simulator, time: Time) -> Result<()> {
        let now = Duration::from_nanos(time.monotonic);
        if now < self.next_step {
            return Ok(());
        }
        self.next_step = now + STEP;
        let ring = simulator.samples();
        for sample in (self.next_sample..ring.written()).filter_map(|number| ring.get(number)) {
            self.detector.observe(&sample);
        }
        self.next_sample = ring.written();
        if let Some(Event::Ended(attack)) = self.detector.advance(now, timestamp(time.utc)) {
            self.attacks.push(attack);
        }
        let rules = self.detector.rules();
        if rules != self.rules {
            let overlay = (!rules.is_empty()).then(|| -> Result<_> {
                let policy = Policy::parse(&rules, Path::new("the automatic rules"))?;
                Ok(compile(&policy, &Lists::default())?)
            });
            simulator.set_overlay(overlay.transpose()?, now);
            self.rules = rules;
        }
        simulator.renew_overlay(now + LEASE);
        Ok(())
    }

    /// An attack that is still under way ends where it was last seen.
    pub fn finish(mut self) -> Vec<Attack> {
        self.attacks.extend(self.detector.finish());
        self.attacks
    }
}
