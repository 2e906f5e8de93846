//! What `top` shows: rates by rule from the counters, and floods, header fields and sources from the samples.

mod bans;
mod breakdown;
mod chart;
mod floods;
mod ranking;
pub mod screen;
pub mod text;

use std::time::{Duration, Instant};

use anyhow::Result;
use bans::Banned;
use breakdown::Breakdown;
use floods::Flood;
use jiff::Timestamp;
use limiter_analysis::detect::Attack;
use limiter_policy::{Prefix, Tier};
use ranking::Ranking;
use serde::Serialize;

use crate::control::{self, Request};
use crate::kernel::{Attached, Flows, PacketSample, Pins, Samples};
use crate::paths::Paths;
use crate::sampled_event::{SampledEvent, Verdict, WINDOW};
use crate::status::{Status, VerdictCounts};

/// One reading. Every figure is a number a second.
#[derive(Serialize)]
pub struct Frame {
    pub time: Timestamp,
    pub interfaces: Vec<Attached>,
    /// The panic switch.
    pub observes: bool,
    pub undone_in_seconds: Option<u64>,
    pub drift: Vec<String>,
    /// The one that `[auto]` is following.
    pub attack: Option<Attack>,
    pub bans: Banned,
    pub rules: Vec<RuleRates>,
    pub floods: Vec<Flood>,
    pub traffic: Breakdown,
    pub sources: Ranking,
    pub subnets: Ranking,
    /// Those that a key list names.
    pub customers: Ranking,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Rates {
    pub admitted: f64,
    pub refused: f64,
    pub would_refuse: f64,
}

#[derive(Serialize)]
pub struct RuleRates {
    pub name: String,
    pub tier: Tier,
    #[serde(flatten)]
    pub rates: Rates,
}

impl Rates {
    fn add(&mut self, verdict: Verdict, rate: f64) {
        *match verdict {
            Verdict::Admitted => &mut self.admitted,
            Verdict::Refused => &mut self.refused,
            Verdict::WouldRefuse => &mut self.would_refuse,
        } += rate;
    }

    pub fn all(self) -> f64 {
        self.admitted + self.over_limit()
    }

    pub fn over_limit(self) -> f64 {
        self.refused + self.would_refuse
    }
}

pub struct Watcher<'a> {
    paths: &'a Paths,
    interval: Duration,
    samples: Samples,
    packets: Vec<PacketSample>,
    /// Of both tiers.
    events: Vec<SampledEvent>,
    latest_request: Timestamp,
    counted: (Instant, Vec<VerdictCounts>),
}

impl<'a> Watcher<'a> {
    pub fn start(paths: &'a Paths, interval: Duration, status: &Status) -> Self {
        let since = Timestamp::now() - WINDOW;
        Self {
            paths,
            interval,
            samples: Samples::since(&Pins::new(&paths.pin_dir), since),
            packets: Vec::new(),
            events: Vec::new(),
            latest_request: since,
            counted: (Instant::now(), status.verdict_counts()),
        }
    }

    /// How long the caller may wait before it polls again.
    pub fn timeout(&self) -> Duration {
        let until_due = self.interval.saturating_sub(self.counted.0.elapsed());
        until_due.min(Samples::INTERVAL)
    }

    /// Keeps up with the samples, and gives a frame if one is due.
    pub fn poll(&mut self) -> Result<Option<Frame>> {
        let now = Timestamp::now();
        let packets = self.samples.take();
        self.events
            .extend(packets.iter().cloned().map(SampledEvent::from));
        self.packets.extend(packets);
        self.packets
            .retain(|it| now.duration_since(it.at).unsigned_abs() <= WINDOW);
        self.events.retain(|it| it.is_recent(now));
        if self.counted.0.elapsed() < self.interval {
            return Ok(None);
        }

        let status = Status::gather(self.paths)?;
        let (then, before) =
            std::mem::replace(&mut self.counted, (Instant::now(), status.verdict_counts()));
        let seconds = then.elapsed().as_secs_f64();
        let rates = |now: &VerdictCounts| {
            let before = before
                .iter()
                .find(|it| (it.tier, &it.name) == (now.tier, &now.name));
            let before = before.map_or([0; 3], |it| it.counts);
            // A rule that has changed counts from zero again.
            let [admitted, refused, would_refuse] = std::array::from_fn(|index| {
                let count = now.counts[index];
                count.checked_sub(before[index]).unwrap_or(count) as f64 / seconds
            });
            RuleRates {
                name: now.name.clone(),
                tier: now.tier,
                rates: Rates {
                    admitted,
                    refused,
                    would_refuse,
                },
            }
        };
        let shown = self
            .counted
            .1
            .iter()
            .filter(|it| it.is_rule || it.counts != [0; 3]);
        let rules = shown.map(rates).collect();

        if status.daemon {
            let request = Request::Requests {
                after: self.latest_request,
            };
            let requests: Vec<SampledEvent> =
                control::ask(&self.paths.state_dir, &request)?.unwrap_or_default();
            self.latest_request = requests
                .iter()
                .map(|it| it.time)
                .fold(self.latest_request, Ord::max);
            self.events.extend(requests);
        }
        let bans = Banned::mark(self.paths, &status, &mut self.events)?;
        let oldest = self.events.iter().map(|it| it.time).fold(now, Ord::min);
        let span = now
            .duration_since(oldest)
            .unsigned_abs()
            .max(self.interval.min(WINDOW));
        let flows = Flows::open(&Pins::new(&self.paths.pin_dir)).ok();
        let is_known = |source| flows.as_ref().is_some_and(|it| it.rank(source).is_some());
        Ok(Some(Frame {
            time: now,
            interfaces: status.interfaces,
            observes: status.observes,
            undone_in_seconds: status.undone_in_seconds,
            drift: status.drift,
            attack: status.auto.and_then(|it| it.attack),
            bans,
            rules,
            floods: floods::among(&self.packets, span, is_known),
            traffic: Breakdown::of(&self.packets, span),
            sources: Ranking::of_networks(&self.events, Prefix::ADDRESS, span),
            subnets: Ranking::of_networks(&self.events, Prefix::SUBNET, span),
            customers: Ranking::of_customers(&self.events, span),
        }))
    }
}
