//! `action = "challenge"`: past a rule's limit, a browser earns a pass with a proof of work.

use std::path::Path;
use std::time::Duration;

use limiter_common::gcra::Gcra;
use limiter_common::rate::{Burst, Rate, Unit};

use super::{Algorithm, HttpRule, QuotaHeaders};
use crate::parse::{Field, Parsed, Section};
use crate::text::{self, counted, format_duration};
use crate::{Limit, Policy, rate_in_words};

const KEYS: [&str; 7] = [
    "pass_rate",
    "pass_burst",
    "pass_for",
    "difficulty",
    "passes_per_address",
    "passes_per_subnet",
    "no_script_rate",
];
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const MAX_PASS: Duration = Duration::from_secs(30 * 86_400);
const DEFAULT_PASS_BURST: u64 = 20;
const DEFAULT_DIFFICULTY: u8 = 16;
/// Browsers without JavaScript share this fraction of the rule's limit.
const NO_SCRIPT_DIVISOR: u32 = 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Challenge {
    /// Each pass's own bucket.
    pub pass: Limit,
    pub pass_for: Duration,
    /// The leading zero bits that a solution's hash needs, under the least pressure.
    pub difficulty: u8,
    /// How fast an address earns passes.
    pub per_address: Limit,
    pub per_subnet: Limit,
    /// Shared by all browsers without JavaScript.
    pub no_script: Limit,
}

/// The counters that a challenge keeps beside its rule's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChallengeCounter {
    /// The requests of each pass that was earned by work.
    EarnedPass,
    /// The requests of each pass that cost nothing.
    FreePass,
    NoScript,
    /// Each solution is accepted once.
    Solution,
    Address,
    Subnet,
}

impl ChallengeCounter {
    pub const ALL: [Self; 6] = [
        Self::EarnedPass,
        Self::FreePass,
        Self::NoScript,
        Self::Solution,
        Self::Address,
        Self::Subnet,
    ];
}

fn bucket(rate: Rate, burst: u64) -> Option<Limit> {
    let burst = Burst::new(burst)?;
    let gcra = Gcra::new(rate, burst).ok()?;
    Some(Limit { rate, burst, gcra })
}

fn rate(amount: u64, period: Duration) -> Rate {
    Rate::new(amount, Unit::Events, period).expect("neither is zero")
}

impl Challenge {
    pub const COOKIE: &str = "limiter-pass";
    /// How long a challenge can be answered.
    pub const LIFETIME: Duration = Duration::from_secs(300);

    /// `highest_cost` must fit in every bucket that a request may be charged to.
    pub(super) fn read(rule: &Section, by: &Algorithm, highest_cost: u64) -> Parsed<Option<Self>> {
        let choices = [("refuse", false), ("challenge", true)];
        let chosen = rule.optional("action", |field| field.choice(&choices))?;
        let (Some(action), Some(true)) = (rule.get("action"), chosen) else {
            return match KEYS.into_iter().find_map(|key| rule.get(key)) {
                None => Ok(None),
                Some(field) => Err(field.key_problem(
                    format!("`{}` means nothing without a challenge", field.key),
                    "add action = \"challenge\", or remove it",
                )),
            };
        };
        let Algorithm::Bucket(own) = by else {
            return Err(action.problem(
                "only a token bucket can challenge",
                "give the rule a `rate` above zero and a `burst`, and no `algorithm`",
            ));
        };
        if let Some(field) = rule.get("max_wait") {
            return Err(field.key_problem(
                "a request over the limit is either queued or challenged",
                "remove `max_wait`, or `action`",
            ));
        }
        let limit = |key, default: Rate, burst: &dyn Fn(Rate) -> u64| {
            let rate = rule.optional(key, request_rate)?.unwrap_or(default);
            bucket(rate, burst(rate)).ok_or_else(|| {
                rule.get(key).unwrap_or(action).problem(
                    format!("`{key}` is too fast, or too slow to refill its burst"),
                    format!("set it to a rate such as {key} = \"10/min\""),
                )
            })
        };
        let costs = highest_cost..=u64::from(u32::MAX);
        let pass_burst = rule.optional("pass_burst", |field| field.integer(costs.clone()))?;
        let pass_burst = pass_burst.unwrap_or(DEFAULT_PASS_BURST.max(highest_cost));
        let no_script_rate = super::store::share_of(own.rate, NO_SCRIPT_DIVISOR);
        let no_script_burst = own.burst.get().div_ceil(NO_SCRIPT_DIVISOR.into());
        let difficulty = rule.optional("difficulty", |field| field.integer(1..=24))?;
        Ok(Some(Self {
            pass: limit("pass_rate", rate(1, SECOND), &|_| pass_burst)?,
            pass_for: rule.optional("pass_for", pass_for)?.unwrap_or(HOUR),
            difficulty: difficulty.unwrap_or(DEFAULT_DIFFICULTY),
            per_address: limit("passes_per_address", rate(60, HOUR), &|it| it.amount())?,
            per_subnet: limit("passes_per_subnet", rate(600, HOUR), &|it| it.amount())?,
            no_script: limit("no_script_rate", no_script_rate, &|_| {
                no_script_burst.max(highest_cost)
            })?,
        }))
    }

    pub(super) fn in_words(&self) -> String {
        format!(
            " A browser gets a challenge instead, and earns a pass for {}: {} at once, then {}. Browsers without JavaScript share {}.",
            format_duration(self.pass_for),
            counted(self.pass.burst.get(), "request"),
            rate_in_words(self.pass.rate),
            rate_in_words(self.no_script.rate),
        )
    }
}

fn request_rate(field: &Field) -> Parsed<Rate> {
    match field.parse(text::parse_rate)? {
        rate if rate.unit() == Unit::Events => Ok(rate),
        _ => Err(field.problem("this rate does not count bytes", "write it as \"10/min\"")),
    }
}

fn pass_for(field: &Field) -> Parsed<Duration> {
    match field.parse(text::parse_duration)? {
        time if (SECOND..=MAX_PASS).contains(&time) => Ok(time),
        _ => Err(field.problem("a pass lasts from 1s to 30d", "write it as \"1h\"")),
    }
}

impl HttpRule {
    /// The name of the policy's rule that this one is, or counts for.
    pub fn owner(&self) -> &str {
        self.name.split_once(':').map_or(&self.name, |it| it.0)
    }

    /// The most tokens by which the holders of free passes, or settled costs, may overdraw the
    /// rule's bucket.
    pub fn max_overdraft(&self) -> u32 {
        if self.cost_header.is_some() {
            return u32::MAX;
        }
        let tokens = |it: &Challenge| it.pass.burst.get() + self.algorithm.at_once();
        (self.challenge.as_ref()).map_or(0, |it| tokens(it).try_into().unwrap_or(u32::MAX))
    }

    /// A rule for each of [`ChallengeCounter::ALL`], if this one challenges. They match no request
    /// by themselves, and no policy can use their names.
    pub fn challenge_counters(&self) -> Vec<Self> {
        let Some(challenge) = &self.challenge else {
            return Vec::new();
        };
        let by_pass = &*format!("cookie:{}", Challenge::COOKIE);
        let once = bucket(rate(1, 2 * Challenge::LIFETIME), 1).expect("it refills in minutes");
        let counter = |counter| {
            let (suffix, per, limit) = match counter {
                ChallengeCounter::EarnedPass => ("pass", by_pass, challenge.pass),
                ChallengeCounter::FreePass => ("free-pass", by_pass, challenge.pass),
                ChallengeCounter::NoScript => ("no-script", "total", challenge.no_script),
                ChallengeCounter::Solution => ("solution", by_pass, once),
                ChallengeCounter::Address => ("address", "address", challenge.per_address),
                ChallengeCounter::Subnet => ("subnet", "subnet", challenge.per_subnet),
            };
            let text = format!("http = [{{ name = 'a', per = '{per}', rate = '1/s', burst = 1 }}]");
            let plain = Policy::parse(&text, Path::new(suffix)).expect("it is valid");
            let mut rule = plain.http[0].clone();
            rule.name = format!("{}:{suffix}", self.name);
            rule.algorithm = Algorithm::Bucket(limit);
            if let ChallengeCounter::EarnedPass
            | ChallengeCounter::FreePass
            | ChallengeCounter::NoScript = counter
            {
                rule.costs = self.costs.clone();
                rule.count_status = self.count_status.clone();
            }
            rule.wording.status = self.wording.status;
            rule.wording.message = self.wording.message.clone();
            rule.wording.quota_headers = match counter {
                ChallengeCounter::EarnedPass => self.wording.quota_headers,
                _ => QuotaHeaders::Off,
            };
            rule
        };
        ChallengeCounter::ALL.map(counter).into()
    }
}
