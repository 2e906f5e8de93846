//! Finds floods in sampled packets, and the rules that refuse them but not customers.
//!
//! A [`Detector`] is a pure function of samples and time. Give it each new sample with
//! [`Detector::observe`], and call [`Detector::advance`] every [`STEP`]. After an [`Event`], put
//! [`Detector::rules`] in force.

mod attack;
mod baseline;
mod evidence;
mod induce;
mod matcher;
mod mitigation;
mod record;
mod render;
mod search;
mod services;
mod window;

use std::time::Duration;

pub use attack::{Attack, Event, NoRule, Point, Signature};
pub use baseline::Baseline;
use baseline::Period;
pub use evidence::amplifier;
use evidence::{Anomaly, is_mostly_junk};
use jiff::Timestamp;
use limiter_common::traffic::Traffic;
use limiter_common::verdict::samples::Sample;
use mitigation::{Mitigation, handshake_rate};
use record::{Observed, packets};
use services::Services;
use window::{Step, Window};

/// How often a detector decides. Longer steps work, and react later.
pub const STEP: Duration = Duration::from_millis(100);
/// How many rules are in force at most.
pub const MAX_SIGNATURES: usize = 16;
/// An attack is this many times the baseline's rate, for this many steps in a row.
const SURGE: f64 = 4.0;
const SURGE_STEPS: usize = 2;
/// Traffic that was raised for this many seconds before an attack may have been its ramp.
const RAMP_SECONDS: f64 = 3.0;
/// A surge that lasts this long with no rule is slowly learned as the new normal.
const NEW_NORMAL_AFTER: Duration = Duration::from_secs(1800);

/// Longer than the window, so that it covers the steps on both sides of a small flood.
const JUNK_MARGIN: Duration = Duration::from_secs(2);
/// A young baseline is replaced once traffic has been far below it for this many seconds.
const LULL_SECONDS: f64 = 5.0;

pub struct Detector {
    floor: f64,
    baseline: Baseline,
    /// What has been learned since traffic fell far below a young baseline.
    lull: Baseline,
    services: Services,
    next_id: u64,
    random: fastrand::Rng,
    /// The step that is being filled, and when it began.
    open: Option<(Duration, Step)>,
    window: Window,
    surging_steps: usize,
    /// Filled from the steps that leave the window, so an attack's first moments are not learned.
    period: Period,
    raised_seconds: f64,
    /// No sample is learned before this time.
    junk_until: Duration,
    mitigation: Option<Mitigation>,
}

impl Detector {
    /// Nothing under `floor` packets a second is an attack. Attacks are numbered from `first_id`.
    pub fn new(floor: f64, baseline: Baseline, first_id: u64) -> Self {
        Self {
            floor,
            baseline,
            lull: Baseline::default(),
            services: Services::default(),
            next_id: first_id,
            random: fastrand::Rng::with_seed(0),
            open: None,
            window: Window::default(),
            surging_steps: 0,
            period: Period::default(),
            raised_seconds: 0.0,
            junk_until: Duration::ZERO,
            mitigation: None,
        }
    }

    pub fn set_floor(&mut self, floor: f64) {
        self.floor = floor;
    }

    /// The UDP ports on which the host listens or answers.
    pub fn set_open_ports(&mut self, ports: impl IntoIterator<Item = u16>) {
        self.services.open_ports = ports.into_iter().collect();
    }

    /// Whether the next step may make a rule, or has some to check.
    pub fn needs_open_ports(&self) -> bool {
        self.surging_steps + 1 >= SURGE_STEPS || self.mitigation.is_some()
    }

    pub fn baseline(&self) -> &Baseline {
        &self.baseline
    }

    /// The attack under way.
    pub fn attack(&self) -> Option<&Attack> {
        self.mitigation.as_ref().map(|it| &it.attack)
    }

    /// The rules that should be in force, as a policy's text. Empty if there are none.
    pub fn rules(&self) -> String {
        let all = self.attack().into_iter().flat_map(|it| &it.signatures);
        let mut in_force = Vec::from_iter(all.filter(|it| it.end.is_none()));
        // What can be dropped needs no answer.
        in_force.sort_by_key(|it| it.syn_cookies);
        Vec::from_iter(in_force.iter().map(|it| it.rule.as_str())).join("\n")
    }

    /// Takes a sample from since the last [`Self::advance`]. Those before the first are ignored.
    pub fn observe(&mut self, sample: &Sample) {
        if let Some((_, step)) = &mut self.open {
            step.add(sample, &mut self.random);
            self.services.observe(sample);
        }
    }

    /// Decides, if about a [`STEP`] has passed. `now` is on any monotonic clock; `utc` is only recorded.
    pub fn advance(&mut self, now: Duration, utc: Timestamp) -> Option<Event> {
        let (began, _) = self.open.get_or_insert_with(|| (now, Step::new(utc)));
        let elapsed = now.saturating_sub(*began);
        // A timer that fires a little early must not double the step.
        if elapsed < STEP * 9 / 10 {
            return None;
        }
        let (_, mut step) = self.open.replace((now, Step::new(utc)))?;
        step.totals.seconds = elapsed.as_secs_f64();
        self.services.end_step();
        self.surging_steps = if self.is_surge(&step) {
            self.surging_steps + 1
        } else {
            0
        };
        if self.is_small_flood(&step) {
            self.junk_until = now + JUNK_MARGIN;
        }
        let mut has_changed = false;
        if let Some(mitigation) = &mut self.mitigation {
            mitigation.attack.count(&step.totals);
            has_changed = mitigation.follow(&step, &self.services, now, utc);
        }
        if let Some(old) = self.window.push(step) {
            self.learn(old, now);
        }

        let is_surging = self.surging_steps >= SURGE_STEPS;
        let has_started = is_surging && self.mitigation.is_none();
        if has_started {
            self.start(now);
        }
        let mitigation = self.mitigation.as_mut()?;
        if is_surging {
            mitigation.last_flooded = (now, utc);
            mitigation.attack.note_peak(&self.window.totals()?);
            has_changed |= mitigation.search(
                &self.window.searched(),
                &self.baseline,
                &self.services,
                self.floor,
                now,
                utc,
            );
        }
        if mitigation.is_over(now) {
            return self.finish().map(Event::Ended);
        }
        let event = if has_started {
            Event::Started
        } else {
            Event::Changed
        };
        (has_started || has_changed).then(|| event(mitigation.attack.clone()))
    }

    /// Ends the attack under way, as of the last moment at which it was seen.
    pub fn finish(&mut self) -> Option<Attack> {
        let Mitigation {
            mut attack,
            last_flooded: (_, end),
            ..
        } = self.mitigation.take()?;
        attack.end = Some(end);
        for signature in &mut attack.signatures {
            signature.end.get_or_insert(end);
        }
        Some(attack)
    }

    fn start(&mut self, now: Duration) {
        let mut steps = self
            .window
            .latest(SURGE_STEPS)
            .rev()
            .map(|step| step.totals);
        let Some(mut first) = steps.next() else {
            return;
        };
        steps.for_each(|later| first.absorb(&later));
        let normal_rate = self.baseline.is_ready().then(|| self.baseline.rate());
        let mut attack = Attack::new(self.next_id, first.at, normal_rate);
        attack.count(&first);
        attack.note_peak(&first);
        self.next_id += 1;
        self.mitigation = Some(Mitigation::new(
            attack,
            now,
            self.raised_seconds >= RAMP_SECONDS,
        ));
    }

    fn is_surge(&self, step: &Step) -> bool {
        if self.baseline.is_ready() || step.rate() <= self.floor {
            return step.rate() > self.floor.max(SURGE * self.baseline.rate());
        }
        // This may be a busy host's normal day, so only what is wrong in itself counts.
        let (anomalous, plain): (Vec<&Observed>, Vec<_>) =
            (step.counted.samples.iter()).partition(|it| Anomaly::of(&it.record).is_some());
        let syns = plain
            .into_iter()
            .filter(|it| it.record.kind.traffic() == Traffic::TcpSyn);
        let unfinished =
            packets(syns) / step.totals.seconds - handshake_rate(&[step], &self.baseline);
        packets(anomalous) / step.totals.seconds + unfinished.max(0.0)
            > self.floor.min(step.rate()) * 0.8
    }

    /// A flood under the floor is no attack. Learning it would make a larger one look normal.
    fn is_small_flood(&self, step: &Step) -> bool {
        self.mitigation.is_none()
            && self.baseline.is_ready()
            && self.raised_seconds < NEW_NORMAL_AFTER.as_secs_f64()
            && step.rate() > (SURGE * self.baseline.rate()).max(self.floor / 10.0)
            && is_mostly_junk(&step.counted.samples)
    }

    fn learn(&mut self, step: Step, now: Duration) {
        let mut samples = step.counted.samples;
        if let Some(mitigation) = &self.mitigation {
            let is_learning = match mitigation.has_rules() {
                // What the rules leave is the best first baseline that there is.
                true => {
                    self.baseline.seconds() < 10.0
                        && mitigation.attack.normal_packets_per_second.is_none()
                }
                false => mitigation.age(now) > NEW_NORMAL_AFTER,
            };
            if !is_learning {
                return;
            }
            samples.retain(|sample| !mitigation.covers(sample));
        }
        self.period.seconds += step.totals.seconds;
        self.period.packets += packets(&samples);
        self.period.established += packets(&step.established.samples);
        if now >= self.junk_until {
            self.period
                .records
                .extend(samples.iter().map(|it| it.record));
        }
        if self.period.seconds >= 0.95 {
            let period = std::mem::take(&mut self.period);
            let rate = period.packets / period.seconds;
            self.raised_seconds = match self.baseline.is_raised(rate) {
                true => self.raised_seconds + period.seconds,
                false => 0.0,
            };

            if !self.baseline.may_hold_a_flood(rate, self.floor) {
                self.lull = Baseline::default();
                return self.baseline.learn(period, &mut self.random);
            }
            self.lull.learn(period, &mut self.random);
            if self.lull.seconds() >= LULL_SECONDS {
                self.baseline = std::mem::take(&mut self.lull);
            }
        }
    }
}
