//! What was decided for each source in the last minutes, for `explain`.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use limiter_http::internal::Caller;
use limiter_policy::{Prefix, Tier};
use serde::{Deserialize, Serialize};

use crate::kernel::{Pins, Samples};
use crate::sampled_event::{SampledEvent, Verdict};
use crate::tally::Tally;

const REACH: Duration = Duration::from_secs(300);
const PERIOD: Duration = Duration::from_secs(30);
/// A period keeps this many sources once it is over, and up to eight times as many until then.
const SOURCES_A_PERIOD: usize = 4096;

#[derive(Default)]
pub struct Recent {
    /// Oldest first.
    periods: VecDeque<Period>,
}

struct Period {
    start: Timestamp,
    everyone: Outcomes,
    sources: HashMap<Caller, Outcomes>,
    has_dropped_sources: bool,
}

/// The decisions of one tier, with one verdict, by one rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Outcome {
    tier: Tier,
    verdict: Verdict,
    rule: Option<String>,
    tally: Tally,
    last: Timestamp,
}

#[derive(Default)]
struct Outcomes(Vec<Outcome>);

/// One address's part of the last minutes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// How far back the samples reach.
    pub seconds: u64,
    /// How many of its packets and requests were sampled.
    pub samples: u64,
    /// Whether those are all that it sent.
    pub exact: bool,
    /// Its own, the most first.
    pub refusals: Vec<Refusals>,
    /// Those of all callers together.
    pub all_refusals: Vec<Refusals>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Refusals {
    pub tier: Tier,
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// Without a `share`, only as many as were sampled.
    pub count: u64,
    /// Of what was sent to that tier. `None` if the samples are too few to tell.
    pub share: Option<f64>,
    pub last_seconds_ago: u64,
}

impl Outcomes {
    fn add(&mut self, new: &Outcome) {
        let is_same = |it: &&mut Outcome| {
            (it.tier, it.verdict, &it.rule) == (new.tier, new.verdict, &new.rule)
        };
        match self.0.iter_mut().find(is_same) {
            Some(outcome) => {
                outcome.tally.merge(new.tally);
                outcome.last = outcome.last.max(new.last);
            }
            None => {
                // Most sources have one outcome, and a flood has many sources.
                self.0.reserve_exact(1);
                self.0.push(new.clone());
            }
        }
    }

    fn tally(&self, tier: Option<Tier>) -> Tally {
        let outcomes = self.0.iter();
        let outcomes = outcomes.filter(|it| tier.is_none_or(|tier| tier == it.tier));
        outcomes.map(|it| it.tally).sum()
    }

    fn refusals(&self, everyone: &Self, now: Timestamp) -> Vec<Refusals> {
        let refused = self.0.iter().filter(|it| it.verdict != Verdict::Admitted);
        let mut refusals = Vec::from_iter(refused.map(|it| {
            let is_reliable = it.tally.is_reliable(everyone.tally(Some(it.tier)));
            Refusals {
                tier: it.tier,
                verdict: it.verdict,
                rule: it.rule.clone(),
                count: match is_reliable {
                    true => it.tally.count,
                    false => it.tally.samples,
                },
                share: is_reliable.then(|| it.tally.share_of(self.tally(Some(it.tier)))),
                last_seconds_ago: age(it.last, now).as_secs(),
            }
        }));
        refusals.sort_by_key(|it| Reverse(it.count));
        refusals
    }
}

impl Period {
    /// Keeps the most sampled, which a flood's forged sources are not.
    fn drop_rare_sources(&mut self) {
        if self.sources.len() > SOURCES_A_PERIOD {
            let mut sources = Vec::from_iter(std::mem::take(&mut self.sources));
            sources.select_nth_unstable_by_key(SOURCES_A_PERIOD, |(_, it)| {
                Reverse(it.tally(None).samples)
            });
            sources.truncate(SOURCES_A_PERIOD);
            self.sources = sources.into_iter().collect();
            self.has_dropped_sources = true;
        }
    }
}

/// A step of the system clock, either way, ages a sample.
fn age(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).unsigned_abs()
}

impl Recent {
    /// As much of the time up to `end` as the kernel's ring still holds.
    pub fn from_ring(pins: &Pins, end: Timestamp) -> Self {
        let mut recent = Self::default();
        let samples = Samples::since(pins, end - REACH).take().into_iter();
        let samples = samples.filter(|it| it.at < end);
        samples.for_each(|it| recent.note(&it.into()));
        recent
    }

    pub fn note(&mut self, event: &SampledEvent) {
        let current = self.periods.back_mut();
        if (current.as_ref()).is_none_or(|it| age(it.start, event.time) >= PERIOD) {
            current.into_iter().for_each(Period::drop_rare_sources);
            self.periods.retain(|it| age(it.start, event.time) <= REACH);
            self.periods.push_back(Period {
                start: event.time,
                everyone: Outcomes::default(),
                sources: HashMap::new(),
                has_dropped_sources: false,
            });
        }
        let period = self.periods.back_mut().expect("one was just made");
        let mut outcome = Outcome {
            tier: event.tier,
            verdict: event.verdict,
            rule: event.rule.clone(),
            tally: Tally::default(),
            last: event.time,
        };
        outcome.tally.add(event.count);
        period.everyone.add(&outcome);
        let caller = Caller::of_address(event.source, Prefix::ADDRESS);
        period.sources.entry(caller).or_default().add(&outcome);
        if period.sources.len() >= 8 * SOURCES_A_PERIOD {
            period.drop_rare_sources();
        }
    }

    pub fn history(&self, address: IpAddr, now: Timestamp) -> History {
        let caller = Caller::of_address(address, Prefix::ADDRESS);
        let (mut own, mut everyone) = (Outcomes::default(), Outcomes::default());
        let (mut reach, mut is_whole) = (Duration::ZERO, true);
        for period in self.periods.iter().filter(|it| age(it.start, now) <= REACH) {
            reach = reach.max(age(period.start, now));
            is_whole &= !period.has_dropped_sources;
            period.everyone.0.iter().for_each(|it| everyone.add(it));
            let outcomes = period.sources.get(&caller).into_iter();
            outcomes.flat_map(|it| &it.0).for_each(|it| own.add(it));
        }
        History {
            seconds: reach.as_secs_f64().ceil() as u64,
            samples: own.tally(None).samples,
            exact: is_whole && everyone.tally(None).is_exact(),
            refusals: own.refusals(&everyone, now),
            all_refusals: everyone.refusals(&everyone, now),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::sampled_event::Subject;

    fn at(second: u32) -> Timestamp {
        Timestamp::from_second(second.into()).unwrap()
    }

    fn event(second: u32, source: IpAddr, is_refused: bool) -> SampledEvent {
        SampledEvent {
            time: at(second),
            tier: Tier::Http,
            verdict: [Verdict::Admitted, Verdict::Refused][usize::from(is_refused)],
            rule: is_refused.then(|| "server".to_owned()),
            source,
            count: 64,
            subject: Subject::Request {
                method: String::new(),
                path: String::new(),
                caller: None,
                customer: None,
                cause: None,
            },
        }
    }

    #[test]
    fn a_callers_losses_outlast_a_spoofed_flood_in_bounded_memory_and_then_expire() {
        let player = IpAddr::from([198, 51, 100, 1]);
        let forged = |number: u32| Ipv4Addr::from_bits(0x6440_0000 + number).into();
        let mut recent = Recent::default();
        for second in 0..60 {
            recent.note(&event(second, player, second % 4 != 0));
            (0..2000).for_each(|it| recent.note(&event(second, forged(second * 2000 + it), true)));
        }
        recent.note(&event(200, forged(0), true));
        let kept: usize = recent.periods.iter().map(|it| it.sources.len()).sum();
        assert_eq!(kept, 2 * SOURCES_A_PERIOD + 1);

        let history = recent.history(player, at(240));
        let refusals = &history.refusals[0];
        assert_eq!((history.seconds, history.exact), (240, false));
        assert_eq!(
            (refusals.share, refusals.last_seconds_ago),
            (Some(0.75), 181)
        );
        let once = &recent.history(forged(0), at(400)).refusals[0];
        assert_eq!((once.count, once.share), (1, None));
        assert_eq!(recent.history(player, at(400)).samples, 0);
    }
}
