//! One attack's rules: when to search for more, and when to withdraw them.

use std::time::Duration;

use jiff::Timestamp;
use limiter_common::action::Action;
use limiter_common::flows::known::Rank;

use super::MAX_SIGNATURES;
use super::attack::{Attack, NoRule, Signature};
use super::baseline::Baseline;
use super::induce::targets;
use super::matcher::Matcher;
use super::record::{Observed, packets};
use super::search::{Found, Search};
use super::services::Services;
use super::window::Step;

/// How long a rule, and an attack, outlast their flood. The next pulse finds them in force.
const HOLD: Duration = Duration::from_secs(20);
/// The share of normal traffic that all the dropping rules together may match.
const MAX_NORMAL_SHARE: f64 = 0.0008;
const MAX_SEARCHED_SAMPLES: usize = 2048;
/// A search that finds nothing is repeated at every step at first, and then this often.
const QUICK_SEARCHES: u32 = 5;
const SEARCH_PAUSE: Duration = Duration::from_secs(1);

struct Rule {
    name: String,
    found: Found,
    /// Below this rate its flood is over.
    quiet_rate: f64,
    last_flooded: Duration,
}

pub struct Mitigation {
    pub attack: Attack,
    began: Duration,
    /// Whether traffic rose slowly enough to have taught the baseline.
    was_gradual: bool,
    pub last_flooded: (Duration, Timestamp),
    rules: Vec<Rule>,
    rules_made: u64,
    failed_searches: u32,
    last_search: Duration,
    /// The unmatched rate when searches began to fail.
    failed_rate: f64,
}

impl Mitigation {
    pub fn new(attack: Attack, now: Duration, was_gradual: bool) -> Self {
        Self {
            last_flooded: (now, attack.start),
            attack,
            began: now,
            was_gradual,
            rules: Vec::new(),
            rules_made: 0,
            failed_searches: 0,
            last_search: now,
            failed_rate: 0.0,
        }
    }

    pub fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    pub fn covers(&self, sample: &Observed) -> bool {
        sample.follows_refusal || self.rules.iter().any(|it| it.found.matcher.matches(sample))
    }

    pub fn age(&self, now: Duration) -> Duration {
        now.saturating_sub(self.began)
    }

    pub fn is_over(&self, now: Duration) -> bool {
        self.rules.is_empty() && now >= self.last_flooded.0 + HOLD
    }

    /// Counts a step against the rules. True if one was withdrawn.
    pub fn follow(
        &mut self,
        step: &Step,
        services: &Services,
        now: Duration,
        utc: Timestamp,
    ) -> bool {
        for rule in &mut self.rules {
            let samples = step.counted.samples.iter();
            let matched = samples.filter(|it| rule.found.matcher.matches(it));
            let (count, packets) = matched.fold((0, 0.0), |sum, it| (sum.0 + 1, sum.1 + it.weight));
            // One sample may stand for many packets, and be a customer's.
            if count > 2 && packets > rule.quiet_rate * step.totals.seconds {
                (rule.last_flooded, self.last_flooded) = (now, (now, utc));
            }
            if let Some(signature) = self.attack.signature(&rule.name) {
                signature.packets += packets as u64;
            }
        }
        let before = self.rules.len();
        while self.withdraw_idlest(HOLD, now, utc) {}
        let covers_a_new_service =
            |it: &Rule| it.found.is_for_closed_ports && services.are_exposed_to(&it.found.matcher);
        while let Some(at) = self.rules.iter().position(covers_a_new_service) {
            self.withdraw(at, utc);
        }
        self.rules.len() < before
    }

    fn withdraw_idlest(&mut self, idle: Duration, now: Duration, utc: Timestamp) -> bool {
        let idlest = (0..self.rules.len()).min_by_key(|at| self.rules[*at].last_flooded);
        let Some(at) = idlest.filter(|at| now >= self.rules[*at].last_flooded + idle) else {
            return false;
        };
        self.withdraw(at, utc);
        true
    }

    fn withdraw(&mut self, at: usize, utc: Timestamp) {
        if let Some(signature) = self.attack.signature(&self.rules.remove(at).name) {
            signature.end = Some(utc);
        }
    }

    /// Looks for signatures in what the rules do not match. True if it added one.
    pub fn search(
        &mut self,
        steps: &[&Step],
        baseline: &Baseline,
        services: &Services,
        floor: f64,
        now: Duration,
        utc: Timestamp,
    ) -> bool {
        let seconds: f64 = steps.iter().map(|step| step.totals.seconds).sum();
        let all = steps.iter().flat_map(|step| &step.counted.samples);
        let (covered, mut samples): (Vec<_>, Vec<_>) = all.partition(|it| self.covers(it));
        let (covered_rate, unmatched_rate) = (
            packets(covered) / seconds,
            packets(samples.iter().copied()) / seconds,
        );
        if unmatched_rate < 1.15 * baseline.rate() {
            return false;
        }
        if unmatched_rate > 2.0 * self.failed_rate {
            (self.failed_searches, self.failed_rate) = (0, unmatched_rate);
        }
        if self.failed_searches >= QUICK_SEARCHES && now < self.last_search + SEARCH_PAUSE {
            return false;
        }
        self.last_search = now;
        if self.attack.targets.is_empty() {
            // Known callers are more likely a neighbour's customers, unless they are most of it.
            let strangers = Vec::from_iter(samples.iter().copied().filter(|it| it.rank.is_none()));
            let is_most = 2 * strangers.len() > samples.len();
            self.attack
                .add_targets(&targets(if is_most { &strangers } else { &samples }));
        }
        samples.retain(|sample| sample.rank != Some(Rank::Verified));
        let is_mostly_verified = packets(samples.iter().copied()) / seconds < unmatched_rate / 2.0;
        let stride = samples.len().div_ceil(MAX_SEARCHED_SAMPLES).max(1);
        let samples = Vec::from_iter(samples.into_iter().step_by(stride));
        let in_force: Vec<&Matcher> = self.rules.iter().map(|it| &it.found.matcher).collect();
        let search = |distrusted: f64| {
            Search {
                samples: &samples,
                seconds: seconds / stride as f64,
                rate: covered_rate + unmatched_rate,
                covered_rate,
                floor,
                services,
                normal: &baseline.without_latest(distrusted),
                normal_rate: baseline.is_ready().then(|| baseline.rate()),
                handshake_rate: handshake_rate(steps, baseline),
                sees_handshakes: baseline.established_rate() > 0.0,
                attack_seconds: self.age(now).as_secs_f64(),
                in_force: &in_force,
            }
            .run()
        };
        let is_narrow = |found: &Vec<Found>| found.iter().any(Found::spares_normal_traffic);
        let mut result = search(0.0);
        if self.was_gradual && !result.as_ref().is_ok_and(is_narrow) {
            let older = [0.5, 0.8, 0.95]
                .into_iter()
                .find_map(|share| search(share).ok().filter(is_narrow));
            result = older.map_or(result, Ok);
        }
        let before = self.rules_made;
        match result {
            Ok(found) => found
                .into_iter()
                .for_each(|it| self.add(it, baseline, now, utc)),
            Err(_) if !self.attack.signatures.is_empty() => {}
            Err(NoRule::LikeCustomers) if is_mostly_verified => {
                self.attack.no_rule = Some(NoRule::VerifiedCallers)
            }
            Err(why) => self.attack.no_rule = Some(why),
        }
        let has_added = self.rules_made > before;
        self.failed_searches += 1;
        if has_added {
            self.failed_rate = 0.0;
        }
        has_added
    }

    fn add(&mut self, found: Found, baseline: &Baseline, now: Duration, utc: Timestamp) {
        let drops = found.action == Action::Drop;
        let is_full = |rules: &[Rule]| {
            let all = rules.iter().map(|rule| &rule.found).chain([&found]);
            let dropping = all.filter(|it| it.action == Action::Drop);
            rules.len() >= MAX_SIGNATURES
                || dropping.map(|it| it.normal_share).sum::<f64>() > MAX_NORMAL_SHARE
        };
        while is_full(&self.rules) {
            if !self.withdraw_idlest(Duration::from_millis(500), now, utc) {
                return;
            }
        }
        self.rules_made += 1;
        let name = format!("auto-{}-{}", self.attack.id, self.rules_made);
        let usual = found.normal_share * baseline.rate();
        let limit = if found.spares_normal_traffic() {
            (2.0 * usual).ceil() as u64
        } else {
            0
        };
        // A signature knows the targets better than the first guess.
        if self.attack.signatures.is_empty() {
            self.attack.targets.clear();
        }
        self.attack.add_targets(&found.matcher.to);
        self.attack.add_signature(Signature {
            words: found.matcher.words(),
            normal_share: baseline.is_ready().then_some(found.normal_share),
            syn_cookies: !drops,
            tcpdump: found.matcher.tcpdump(),
            rule: found.matcher.rule(&name, limit.max(1), found.action),
            name: name.clone(),
            start: utc,
            end: None,
            packets: 0,
        });
        self.rules.push(Rule {
            name,
            quiet_rate: (3.0 * usual).max(found.rate / if drops { 50.0 } else { 4.0 }),
            found,
            last_flooded: now,
        });
    }
}

/// A new connection adds both packets and a flow. One fast transfer adds only packets.
pub fn handshake_rate(steps: &[&Step], baseline: &Baseline) -> f64 {
    let seconds: f64 = steps.iter().map(|step| step.totals.seconds).sum();
    let mut samples = Vec::from_iter(steps.iter().flat_map(|step| &step.established.samples));
    let extra = packets(samples.iter().copied()) / seconds - baseline.established_rate();
    samples.sort_by_key(|sample| sample.record.flow());
    samples.dedup_by_key(|sample| sample.record.flow());
    extra.min(packets(samples) / seconds)
}
