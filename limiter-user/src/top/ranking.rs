//! The busiest and the most refused networks, or customers, among some samples.

use std::collections::HashMap;
use std::time::Duration;

use limiter_http::internal::Caller;
use limiter_policy::{Prefix, Tier};
use serde::Serialize;

use super::Rates;
use crate::sampled_event::{SampledEvent, Verdict};
use crate::tally::{BySource, Tally};

const LONGEST: usize = 30;

#[derive(Serialize)]
pub struct Ranking {
    /// How many different networks were sampled. A spoofed flood has more than that.
    pub sampled: usize,
    /// Whether most of what some rule refuses comes from networks that were each hardly seen.
    pub spread_thin: bool,
    pub busiest: Vec<Source>,
    pub most_refused: Vec<Source>,
}

#[derive(Serialize)]
pub struct Source {
    pub source: String,
    pub tier: Tier,
    #[serde(flatten)]
    pub rates: Rates,
    /// The last to refuse it.
    pub rule: Option<String>,
}

#[derive(Default)]
struct Network<'a> {
    tally: Tally,
    rates: Rates,
    rule: Option<&'a String>,
    customer: Option<&'a str>,
    is_notably_refused: bool,
}

impl Ranking {
    /// `span` is the time over which the samples were taken.
    pub fn of_networks(events: &[SampledEvent], prefix: Prefix, span: Duration) -> Self {
        Self::of(events, span, |it| {
            Some(Caller::of_address(it.source, prefix))
        })
    }

    pub fn of_customers(events: &[SampledEvent], span: Duration) -> Self {
        Self::of(events, span, |it| it.customer().map(Caller::of_customer))
    }

    fn of(
        events: &[SampledEvent],
        span: Duration,
        caller_of: impl Fn(&SampledEvent) -> Option<Caller>,
    ) -> Self {
        let mut networks: HashMap<_, Network<'_>> = HashMap::new();
        let mut tiers: HashMap<Tier, Tally> = HashMap::new();
        let mut refusals: HashMap<_, BySource<Caller>> = HashMap::new();
        for it in events {
            tiers.entry(it.tier).or_default().add(it.count);
            let Some(caller) = caller_of(it) else {
                continue;
            };
            let network = networks.entry((caller, it.tier)).or_default();
            let rate = it.count as f64 / span.as_secs_f64();
            network.rates.add(it.verdict, rate);
            network.tally.add(it.count);
            network.rule = it.rule.as_ref().or(network.rule);
            network.customer = it.customer().filter(|_| caller.is_customer());
            if it.verdict != Verdict::Admitted {
                let by_rule = refusals.entry((it.tier, &it.rule)).or_default();
                by_rule.add(caller, it.count);
            }
        }
        for (&(tier, _), refused) in &refusals {
            for (caller, _) in refused.notable(tiers[&tier]) {
                let network = networks.entry((caller, tier)).or_default();
                network.is_notably_refused = true;
            }
        }
        let ranked = |by: fn(Rates) -> f64, shows: &dyn Fn(Tier, &Network<'_>) -> bool| {
            let mut rows = Vec::from_iter(networks.iter().filter(|(key, it)| shows(key.1, it)));
            rows.sort_unstable_by(|a, b| {
                let order = by(b.1.rates).total_cmp(&by(a.1.rates));
                order.then(a.0.cmp(b.0))
            });
            let rows = rows.into_iter().take(LONGEST);
            rows.map(|(&(network, tier), it)| Source {
                source: it
                    .customer
                    .map_or_else(|| network.to_string(), str::to_owned),
                tier,
                rates: it.rates,
                rule: it.rule.cloned(),
            })
            .collect()
        };
        Self {
            sampled: networks.len(),
            spread_thin: refusals.values().any(BySource::is_spread_thin),
            busiest: ranked(Rates::all, &|tier, it| it.tally.is_reliable(tiers[&tier])),
            most_refused: ranked(Rates::over_limit, &|_, it| it.is_notably_refused),
        }
    }
}
