//! Rules in words, so that a user can see whether the file says what they meant.

use std::time::Duration;

use limiter_common::rate::{Rate, Unit};
use serde::Serialize;

use crate::text::{self, counted, format_count, series};
use crate::{Addresses, Mode, Per, Policy, Prefix, Tier};

/// What `check` says about one rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RuleSummary {
    pub name: String,
    pub tier: Tier,
    pub mode: Mode,
    pub words: String,
    /// The most that the rule lets through at once, in a sentence.
    pub worst_instant: String,
}

impl Policy {
    /// Every rule in words, with its worst instant when `callers` arrive together.
    pub fn summaries(&self, callers: u64) -> Vec<RuleSummary> {
        let packet = self.packet.iter().map(|rule| RuleSummary {
            name: rule.name.clone(),
            tier: Tier::Packet,
            mode: rule.mode,
            words: rule.in_words(),
            worst_instant: rule.worst_instant(callers),
        });
        let http = self.http.iter().map(|rule| RuleSummary {
            name: rule.name.clone(),
            tier: Tier::Http,
            mode: rule.mode,
            words: rule.in_words(),
            worst_instant: rule.worst_instant(callers),
        });
        packet.chain(http).collect()
    }
}

impl Per {
    /// What has a bucket of its own, unless all share one.
    pub(crate) fn owner(self) -> Option<&'static str> {
        match self {
            Self::Address(_) => Some("address"),
            Self::Subnet(_) => Some("subnet"),
            Self::Total => None,
        }
    }
}

/// The burst when every bucket is full and is emptied together. `buckets` counts and names
/// the callers, unless they all share one.
pub(crate) fn worst_instant(
    (each, event, when): (u64, &str, &str),
    rate: Rate,
    buckets: Option<(u64, &str)>,
) -> String {
    let (count, who) = match buckets {
        Some((count, caller)) => (count, format!("from {}", counted(count, caller))),
        None => (1, "however many callers there are".to_owned()),
    };
    let at_once = u128::from(each) * u128::from(count);
    let (amount, unit) = (rate.amount().saturating_mul(count), rate.unit());
    let sustained = Rate::new(amount, unit, rate.period()).unwrap_or(rate);
    format!(
        "{} at once{when}, {who}, then {}.",
        amount_in_words(at_once, unit, event),
        rate_in_words(sustained)
    )
}

/// The subject of a sentence.
pub(crate) fn per_in_words(per: Per) -> String {
    match per {
        Per::Address(Prefix::ADDRESS) => "Each address".to_owned(),
        Per::Address(Prefix { v4, v6 }) | Per::Subnet(Prefix { v4, v6 }) => {
            format!("Each IPv4 /{v4} and IPv6 /{v6}")
        }
        Per::Total => "All callers together".to_owned(),
    }
}

/// `50 a second`, `100 every 10s`.
pub fn rate_in_words(rate: Rate) -> String {
    const PERIODS: [(u64, &str); 5] = [
        (1, "a second"),
        (60, "a minute"),
        (3600, "an hour"),
        (86_400, "a day"),
        (text::MONTH.as_secs(), "a month"),
    ];
    let amount = match rate.unit() {
        Unit::Events => format_count(rate.amount()),
        Unit::Bytes => text::format_size(rate.amount()),
    };
    match PERIODS
        .iter()
        .find(|(seconds, _)| rate.period() == Duration::from_secs(*seconds))
    {
        Some((_, period)) => format!("{amount} {period}"),
        None => format!("{amount} every {}", text::format_duration(rate.period())),
    }
}

pub(crate) fn amount_in_words(amount: u128, unit: Unit, event: &str) -> String {
    match (unit, u64::try_from(amount)) {
        (Unit::Events, _) => counted(amount, event),
        (Unit::Bytes, Ok(bytes)) => text::format_size(bytes),
        (Unit::Bytes, Err(_)) => counted(amount, "byte"),
    }
}

/// A rule's `from` and `except`, as clauses to end a sentence with.
pub(crate) fn sources_in_words(from: Option<&Addresses>, except: &Addresses) -> String {
    let from = from.map(|from| format!(", only from {}", from.in_words()));
    let except = (!except.is_empty()).then(|| format!(", except from {}", except.in_words()));
    from.into_iter().chain(except).collect()
}

impl Addresses {
    pub fn is_empty(&self) -> bool {
        self.prefixes.is_empty() && self.lists.is_empty()
    }

    /// The first few, and a count of the rest.
    pub fn in_words(&self) -> String {
        const SHOWN: usize = 6;
        let mut names = text::format_addresses(self);
        if names.len() > SHOWN {
            let rest = names.split_off(SHOWN - 1).len();
            names.push(format!("{} more", format_count(rest as u64)));
        }
        series(names, "and")
    }
}
