//! What the HTTP process answers to `explain`, `reset` and `usage`.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use limiter_http::internal::{Caller, Claim, Cost, Moment, Pipeline};
use limiter_http::{Engine, Rule};
use limiter_policy::Mode;
use limiter_policy::http::Algorithm;
use limiter_policy::text::{MONTH, format_rate, printable, quoted};

use super::customers::Customers;
use super::message::{BucketState, CallerState, Concurrency, CustomerUsage, TypedCaller};

/// A page of usage ends with the customer that takes it past either of these.
const PAGE_ROWS: usize = 2048;
const PAGE_NAME_BYTES: usize = 1 << 20;

pub(super) struct Inspector<'a> {
    pub pipeline: Arc<Pipeline>,
    pub customers: &'a Customers,
    pub now: Moment,
}

impl Inspector<'_> {
    fn rule(&self, claim: &Claim) -> &Rule {
        &self.pipeline.engine().rules()[claim.rule]
    }

    fn position(&self, name: &str) -> Result<usize> {
        let rules = self.pipeline.engine().rules();
        let name_in_words = quoted(name);
        (rules.iter().position(|rule| rule.name() == name)).with_context(|| {
            hint!(
                "no HTTP rule in force is named {name_in_words}",
                "limiter limit list"
            )
        })
    }

    async fn read(&self, claims: &mut [Claim]) -> Result<()> {
        (self.pipeline.read_claims(claims).await).context("the store is unavailable")
    }

    pub async fn explain_address(&self, address: IpAddr) -> Vec<BucketState> {
        self.states(&self.pipeline.read(address).await).await
    }

    pub async fn explain(&self, caller: &TypedCaller) -> Result<CallerState> {
        let claims = self.find(caller).await?;
        let is_address = caller.text.parse::<IpAddr>().is_ok();
        ensure!(is_address || !claims.is_empty(), only_combinations());
        Ok(self.state(&claims).await)
    }

    /// Gives the caller's state as it was before.
    pub async fn reset(&self, caller: &TypedCaller, rule: Option<&str>) -> Result<CallerState> {
        let only = rule.map(|name| self.position(name)).transpose()?;
        let rules = self.pipeline.engine().rules();
        let is_wanted = |rule: usize| has_bucket(&rules[rule]) && only.is_none_or(|it| it == rule);
        let combining = |customer: &str| {
            let combining = (0..rules.len())
                .filter(|&rule| is_wanted(rule) && self.customers.is_combined(rule, customer));
            Vec::from_iter(combining.map(|rule| rules[rule].name().to_owned()))
        };
        let mut claims = self.find(caller).await?;
        let mut before = self.state(&claims).await;
        before.not_reset = combining(before.customer.as_deref().unwrap_or(&caller.text));
        claims.retain(|claim| is_wanted(claim.rule));
        (before.rules).retain(|it| {
            claims
                .iter()
                .any(|claim| self.rule(claim).name() == it.name)
        });
        if claims.is_empty() {
            ensure!(before.not_reset.is_empty(), only_combinations());
            let which = rule.map_or("no HTTP rule gives".to_owned(), |name| {
                format!("the rule {} does not give", quoted(name))
            });
            bail!(hint!(
                "{which} this caller a bucket of its own",
                "limiter explain, which lists the rules that count it"
            ));
        }
        (self.pipeline.reset(&claims).await).context("the store is unavailable")?;
        for rule in before.rules.iter().filter(|it| it.used > 0) {
            let (name, caller) = (&rule.name, printable(&before.name_of(rule)));
            let (used, limit) = (rule.used, rule.at_once);
            tracing::info!("reset `{name}` for {caller}, who had used {used} of {limit}");
        }
        Ok(before)
    }

    /// The typed caller's claims, with their readings. No error repeats the text, which may be a key.
    async fn find(&self, caller: &TypedCaller) -> Result<Vec<Claim>> {
        let text = &caller.text;
        let rules = self.pipeline.engine().rules();
        let callers = self
            .pipeline
            .engine()
            .callers_named(text)
            .into_iter()
            .enumerate();
        let claim =
            |(position, caller): (_, Option<_>)| Some(self.pipeline.claim(position, caller?));
        let mut claims = Vec::from_iter(callers.filter_map(claim));
        self.read(&mut claims).await?;
        if text.parse::<IpAddr>().is_ok() {
            return Ok(claims);
        }
        // A rule with no list takes any text for a key, even a customer's name or a mistyped one.
        let mut busy = Vec::new();
        for claim in &claims {
            if self.pipeline.in_flight(claim).await > Some(0) {
                busy.push(claim.rule);
            }
        }
        let is_known = |claim: &Claim| {
            claim.caller.is_customer() || claim.reading.used > 0 || busy.contains(&claim.rule)
        };
        if claims.iter().any(|claim| claim.caller.is_customer()) {
            claims.retain(is_known);
        }
        let is_plausible = |claim: &Claim| {
            let rule = self.rule(claim).spec();
            let is_listed = rule
                .key
                .iter()
                .flat_map(|it| &it.sources)
                .any(|it| rule.is_always_listed(it));
            caller.is_key || is_known(claim) || is_listed || self.customers.is_empty()
        };
        let is_combined = |rule| self.customers.is_combined(rule, text);
        if claims.iter().any(is_plausible) || (0..rules.len()).any(is_combined) {
            return Ok(claims);
        }
        if let Some(name) = self.customers.spelt_like(text).map(quoted) {
            bail!(hint!(
                "no customer has this name, but one is named {name}",
                "type it in that case"
            ));
        }
        bail!(hint!(
            "this is no address, no customer's name, no JWT that verifies, and no key that a rule is counting",
            "check its spelling; `limiter usage` lists the customers, and `--key -` takes an unused key"
        ))
    }

    async fn state(&self, claims: &[Claim]) -> CallerState {
        let customer = claims.iter().find(|claim| claim.caller.is_customer());
        CallerState {
            customer: customer.and_then(|it| self.customers.name(it.caller).map(str::to_owned)),
            rules: self.states(claims).await,
            not_reset: Vec::new(),
        }
    }

    async fn states(&self, claims: &[Claim]) -> Vec<BucketState> {
        let mut states = Vec::new();
        for claim in claims {
            let rule = self.rule(claim);
            let has_bucket = u64::from(has_bucket(rule));
            let in_flight = rule
                .spec()
                .concurrent
                .zip(self.pipeline.in_flight(claim).await);
            let costs = rule.spec().costs.iter();
            let too_costly = costs.filter(|(_, cost)| cost.0 > remaining(rule, claim));
            states.push(BucketState {
                too_few_for: too_costly.map(|(path, _)| path.clone()).collect(),
                name: rule.name().to_owned(),
                mode: mode(self.pipeline.engine(), rule),
                caller: claim.caller,
                used: used(rule, claim),
                remaining: remaining(rule, claim) * has_bucket,
                at_once: rule.spec().algorithm.at_once() * has_bucket,
                wait: claim.reading.wait.to_duration(),
                in_flight: in_flight.map(|(limit, requests)| Concurrency { requests, limit }),
            });
        }
        states
    }

    /// The rows of the next customers `after` this name. There are none after the last.
    pub async fn usage(&self, rule: Option<&str>, after: &str) -> Result<Vec<CustomerUsage>> {
        let only = rule.map(|name| self.position(name)).transpose()?;
        if only.is_some_and(|only| !self.customers.has_rule(only)) {
            bail!(hint!(
                "this rule counts no named customer",
                "give its `per` and `keys` the same source, and put a name beside each listed key"
            ));
        }
        let (mut customers, mut rows) = (self.customers.after(after).peekable(), Vec::new());
        while rows.is_empty() && customers.peek().is_some() {
            let (mut claims, mut owners, mut name_bytes) = (Vec::new(), Vec::new(), 0);
            for (name, own) in customers.by_ref() {
                let caller = Caller::of_customer(name);
                for &position in own.union(self.customers.quotas()) {
                    let claim = self.pipeline.claim(position, caller);
                    if has_bucket(self.rule(&claim)) && only.is_none_or(|only| only == position) {
                        claims.push(claim);
                        owners.push((name, own.contains(&position)));
                        name_bytes += name.len();
                    }
                }
                if claims.len() >= PAGE_ROWS || name_bytes >= PAGE_NAME_BYTES {
                    break;
                }
            }
            self.read(&mut claims).await?;
            for (claim, (name, is_own_plan)) in claims.iter().zip(owners) {
                if is_own_plan || claim.reading.used > 0 {
                    rows.push(self.usage_row(claim, name)?);
                }
            }
        }
        Ok(rows)
    }

    fn usage_row(&self, claim: &Claim, name: &str) -> Result<CustomerUsage> {
        let rule = self.rule(claim);
        let algorithm = rule.spec().algorithm;
        let is_fixed = matches!(algorithm, Algorithm::FixedWindow(_));
        let ends = || window_end(self.now, claim, algorithm.rate().period());
        Ok(CustomerUsage {
            customer: name.to_owned(),
            rule: rule.name().to_owned(),
            rate: format_rate(algorithm.rate()),
            used: used(rule, claim),
            limit: algorithm.at_once(),
            remaining: remaining(rule, claim),
            window_ends: is_fixed.then(ends).transpose()?,
        })
    }
}

/// The reading is by the store's clock, so this takes the nearest time at which a window can end.
fn window_end(now: Moment, claim: &Claim, period: Duration) -> Result<Timestamp> {
    const DAY: Duration = Duration::from_secs(86_400);
    let step = if period == MONTH { DAY } else { period }.as_nanos();
    let about = u128::from(now.utc_nanos) + claim.reading.renews_in.to_duration().as_nanos();
    let nearest = (about + step / 2) / step * step;
    Ok(Timestamp::from_nanosecond(nearest.try_into()?)?)
}

fn only_combinations() -> anyhow::Error {
    anyhow!(hint!(
        "this customer has no bucket of its own, but one for each combination",
        "name one, as in 'acme + /search'"
    ))
}

fn has_bucket(rule: &Rule) -> bool {
    rule.spec().has_rate && !rule.spec().blocks
}

/// Above the limit for a caller in debt.
fn used(rule: &Rule, claim: &Claim) -> u64 {
    match rule.spec().algorithm {
        Algorithm::Bucket(limit) => claim.reading.used.div_ceil(limit.gcra.event_price().0),
        _ => claim.reading.used,
    }
}

fn remaining(rule: &Rule, claim: &Claim) -> u64 {
    rule.counters().quota(&claim.reading, Cost(0)).remaining
}

pub(super) fn mode(engine: &Engine, rule: &Rule) -> Mode {
    match engine.enforces(rule) {
        true => Mode::Enforce,
        false => Mode::Observe,
    }
}
