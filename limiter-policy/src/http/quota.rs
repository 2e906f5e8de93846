//! `concurrent` and `cost_header`: the limits that follow a request until its response ends.

use std::time::Duration;

use limiter_common::rate::{Cost, Rate, Unit};

use super::rules::is_token;
use super::servers::require_proxy;
use super::{Algorithm, HttpRule};
use crate::parse::{Field, Parsed, Section};
use crate::text::{TextError, counted, format_count, quoted};
use crate::{Warning, rate_in_words};

const MAX_CONCURRENT: u32 = 100_000;
/// A response that names a higher cost is charged this.
pub const MAX_SETTLED_COST: u64 = 1_000_000_000;
/// A response cannot do without these, and a cost header is removed.
const RESERVED_HEADERS: [&str; 7] = [
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub(super) fn concurrent(root: &Section, rule: &Section) -> Parsed<Option<u32>> {
    rule.optional("concurrent", |field| {
        require_proxy(root, field, "`concurrent` needs the end of the response")?;
        refuse_challenge(rule, field)?;
        field.integer(1..=MAX_CONCURRENT)
    })
}

/// If `concurrent` is the rule's only limit, an algorithm to stand in for its rate.
pub(super) fn without_rate(rule: &Section, concurrent: Option<u32>) -> Parsed<Option<Algorithm>> {
    let (Some(most), None) = (concurrent, rule.get("rate")) else {
        return Ok(None);
    };
    let of_a_rate = [
        "burst",
        "algorithm",
        "costs",
        "cost_header",
        "count_status",
        "max_wait",
        "max_waiting",
        "callers",
    ];
    if let Some(field) = of_a_rate.into_iter().find_map(|key| rule.get(key)) {
        return Err(field.key_problem(
            format!("`{}` means nothing without a `rate`", field.key),
            "add one, as in rate = \"10/s\", or leave `concurrent` as the rule's only limit",
        ));
    }
    let rate = Rate::new(most.into(), Unit::Events, Duration::from_secs(1));
    Ok(rate.map(Algorithm::FixedWindow))
}

pub(super) fn cost_header(root: &Section, rule: &Section) -> Parsed<Option<String>> {
    rule.optional("cost_header", |field| {
        require_proxy(root, field, "`cost_header` needs the response")?;
        refuse_challenge(rule, field)?;
        field.parse(parse_cost_header)
    })
}

fn parse_cost_header(text: &str) -> Result<String, TextError> {
    let name = text.trim().to_lowercase();
    let cause = if !is_token(&name) {
        "is not the name of a header"
    } else if RESERVED_HEADERS.contains(&&*name) {
        "must reach the client, and a cost header is removed"
    } else {
        return Ok(name);
    };
    Err(TextError::new(
        format!("{} {cause}", quoted(text)),
        "name a header that the application adds for this, such as \"x-tokens-used\"",
    ))
}

fn refuse_challenge(rule: &Section, field: &Field) -> Parsed<()> {
    let action = rule.optional("action", |it| Ok(it.text()?.trim().to_lowercase()))?;
    if action.as_deref() == Some("challenge") {
        return Err(field.key_problem(
            format!("a rule that challenges takes no `{}`", field.key),
            "move it to a rule of its own",
        ));
    }
    Ok(())
}

impl HttpRule {
    /// What every request costs, whatever its path or its application says.
    pub fn fixed_cost(&self) -> Option<Cost> {
        match (self.blocks, self.has_rate) {
            (true, _) => Some(Cost(u64::MAX)),
            (_, false) => Some(Cost(0)),
            _ => None,
        }
    }

    /// Whether a response may change what its request was charged.
    pub fn is_settled(&self) -> bool {
        self.cost_header.is_some() || !self.count_status.is_empty()
    }

    /// What a caller who is refused by the rate has reached. A bucket of `1000/day` with a burst of 50
    /// refuses long before the thousandth request.
    pub fn rate_limit_in_words(&self) -> String {
        let (rate, at_once) = (self.algorithm.rate(), self.algorithm.at_once());
        match at_once < rate.amount() && rate.period() > Duration::from_secs(1) {
            true => format!(
                "{} at once, then {}",
                format_count(at_once),
                rate_in_words(rate)
            ),
            false => rate_in_words(rate),
        }
    }

    /// `2 requests in flight`.
    pub fn concurrent_in_words(&self) -> Option<String> {
        (self.concurrent).map(|most| format!("{} in flight", counted(most, "request")))
    }

    pub(super) fn cost_header_in_words(&self) -> Option<String> {
        let debt = match self.algorithm {
            Algorithm::Bucket(_) => "owes the excess, which the rate pays off",
            _ => "is refused until the window has room again",
        };
        self.cost_header.as_ref().map(|name| format!(
            " A request is charged on arrival, and settled at the cost in its response's {name} header or trailer. A caller who ends over the limit {debt}."
        ))
    }

    /// For a policy with both `[proxy]` and `[decide]`.
    pub(super) fn unseen_by_decide(&self) -> impl Iterator<Item = Warning> {
        let warning = |code, effect| {
            Warning::new(
                code,
                format!(
                    "[decide] sees no responses, so there the rule `{}` {effect}",
                    self.name
                ),
                "send this rule's paths through [proxy]",
            )
        };
        let status = (!self.count_status.is_empty())
            .then(|| warning("count-status-unseen", "counts every request"));
        let concurrent = (self.concurrent)
            .map(|_| warning("concurrent-unseen", "does not limit requests in flight"));
        let cost = (self.cost_header.as_ref())
            .map(|_| warning("cost-header-unseen", "charges only the cost on arrival"));
        [status, concurrent, cost].into_iter().flatten()
    }
}
