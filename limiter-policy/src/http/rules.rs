//! Reads `[[http]]` rules.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use limiter_common::rate::{Cost, Rate, Unit};

use super::servers::require_proxy;
use super::{
    Algorithm, HttpRule, Key, KeyLists, KeyOptions, Matching, Queue, QuotaHeaders, ValueMatch,
    Wording, normal, quota,
};
use crate::Tier;
use crate::parse::rule::{self, Scope};
use crate::parse::{Field, Parsed, Section};
use crate::text::{self, TextError, format_count, quoted};

const MAX_RULES: usize = 10_000;
const MAX_PATTERN_BYTES: usize = 1024;
const MAX_MESSAGE_BYTES: usize = 500;
const MAX_WINDOW: Duration = Duration::from_secs(366 * 86_400);
const MAX_PER_WINDOW: u64 = 1_000_000_000;
const MAX_PER_LOG: u64 = 10_000;
const MAX_LOG_ENTRIES: u64 = 1_000_000_000;

pub(crate) fn rules(root: &Section, scope: &mut Scope) -> Parsed<Vec<HttpRule>> {
    root.at_most(
        "http",
        MAX_RULES,
        "merge rules, or put customers in key lists",
    )?;
    let read = |table: &Field| http_rule(root, &table.rule(Tier::Http)?, scope);
    root.each("http", read)
}

fn http_rule(root: &Section, rule: &Section, scope: &mut Scope) -> Parsed<HttpRule> {
    if let Some(field) = rule.get("count_status") {
        require_proxy(root, field, "`count_status` needs the response")?;
    }
    let name = scope.name(rule)?;
    let block = rule.get("rate").map_or(Ok(None), |_| block(rule))?;
    let concurrent = quota::concurrent(root, rule)?;
    let without_rate = quota::without_rate(rule, concurrent)?;
    let algorithm = block.or(without_rate).map_or_else(|| algorithm(rule), Ok)?;
    let queue = Queue::read(root, rule, &algorithm)?;
    let (key, per) = Key::read(root, rule)?;
    let matching = matching(root, rule, scope)?;
    let own_sources = key.iter().flat_map(|key| &key.sources);
    let sources = Vec::from_iter(own_sources.chain(matching.key_sources()));
    let costs = costs(rule, &algorithm)?;
    let highest_cost = costs.iter().map(|(_, cost)| cost.0).fold(1, u64::max);
    Ok(HttpRule {
        name,
        mode: scope.mode(rule)?,
        key_options: KeyOptions::read(rule, &sources)?,
        matching,
        per,
        key,
        callers: callers(rule, &algorithm)?,
        costs,
        challenge: super::Challenge::read(rule, &algorithm, highest_cost)?,
        blocks: block.is_some(),
        has_rate: without_rate.is_none(),
        algorithm,
        concurrent,
        cost_header: quota::cost_header(root, rule)?,
        queue,
        count_status: rule.each("count_status", |field| field.integer(100..=599))?,
        wording: wording(rule, block.is_some())?,
        escalate: rule.optional("escalate", |it| super::escalate::escalation(root, it))?,
    })
}

fn matching(root: &Section, rule: &Section, scope: &Scope) -> Parsed<Matching> {
    let keys = |key| rule.optional(key, |table| KeyLists::read(root, table, scope));
    Ok(Matching {
        hosts: rule.each("hosts", |field| field.parse(parse_host))?,
        methods: rule.each("methods", |field| field.parse(parse_method))?,
        except_methods: rule.each("except_methods", |field| field.parse(parse_method))?,
        paths: rule.each("paths", |field| field.parse(parse_path))?,
        except_paths: rule.each("except_paths", |field| field.parse(parse_path))?,
        user_agents: rule.each("user_agents", |field| field.parse(parse_user_agent))?,
        values: ValueMatch::read(rule, ["query", "headers"])?,
        except_values: ValueMatch::read(rule, ["except_query", "except_headers"])?,
        from: scope.from(rule)?,
        except: scope.addresses(rule, "except")?,
        keys: keys("keys")?.unwrap_or_default(),
        except_keys: keys("except_keys")?.unwrap_or_default(),
    })
}

/// If the rule's rate is zero, an algorithm to stand in for it.
fn block(rule: &Section) -> Parsed<Option<Algorithm>> {
    let counting = [
        "burst",
        "algorithm",
        "costs",
        "count_status",
        "max_wait",
        "max_waiting",
        "callers",
        "concurrent",
        "cost_header",
    ];
    Ok(rule::blocks(rule, "request", &counting)?.map(Algorithm::FixedWindow))
}

fn algorithm(rule: &Section) -> Parsed<Algorithm> {
    type Window = (fn(Rate) -> Algorithm, u64);
    let choices: [(&str, Option<Window>); 4] = [
        ("bucket", None),
        (
            "fixed-window",
            Some((Algorithm::FixedWindow, MAX_PER_WINDOW)),
        ),
        (
            "sliding-window",
            Some((Algorithm::SlidingWindow, MAX_PER_WINDOW)),
        ),
        ("sliding-log", Some((Algorithm::SlidingLog, MAX_PER_LOG))),
    ];
    let field = rule::rate_field(rule)?;
    let rate = field.parse(text::parse_rate)?;
    if rate.unit() == Unit::Bytes {
        return Err(field.problem(
            "an HTTP rule counts requests, not bytes",
            "write it as \"10/s\", or limit bytes with a [[packet]] rule",
        ));
    }
    let chosen = rule.optional("algorithm", |field| field.choice(&choices))?;
    // A monthly quota with no burst is the calendar's.
    let is_quota = rate.period() == text::MONTH && rule.get("burst").is_none();
    let usual = choices[usize::from(is_quota)].1;
    let Some((window, most)) = chosen.unwrap_or(usual) else {
        return rule::limit(rule).map(Algorithm::Bucket);
    };
    if let Some(burst) = rule.get("burst") {
        return Err(burst.key_problem(
            "a window takes no `burst`: all of its allowance may arrive at once",
            "remove `burst`, or use algorithm = \"bucket\"",
        ));
    }
    if rate.amount() > most || rate.period() > MAX_WINDOW {
        return Err(field.problem(
            format!(
                "this algorithm counts at most {} requests in a window of at most 366 days",
                format_count(most)
            ),
            "shorten the window, or use another algorithm",
        ));
    }
    Ok(window(rate))
}

fn callers(rule: &Section, algorithm: &Algorithm) -> Parsed<Option<u32>> {
    match algorithm {
        Algorithm::SlidingLog(rate) => {
            let most = (MAX_LOG_ENTRIES / rate.amount()).min(crate::MAX_CALLERS.into()) as u32;
            rule.optional("callers", |field| field.integer(1..=most))
        }
        _ => rule::callers(rule),
    }
}

fn costs(rule: &Section, algorithm: &Algorithm) -> Parsed<Vec<(String, Cost)>> {
    let (mut costs, mut priced) = (Vec::new(), BTreeSet::new());
    for entry in rule.optional("costs", Field::entries)?.unwrap_or_default() {
        let pattern =
            parse_path(entry.key).map_err(|error| entry.key_problem(error.cause, error.help))?;
        let (cost, most) = (entry.integer(0..=u64::from(u32::MAX))?, algorithm.at_once());
        if cost > most {
            return Err(entry.problem(
                format!("a cost of {cost} could never be admitted: the rule allows {most} at once"),
                "lower the cost, or raise the limit",
            ));
        }
        if !priced.insert(pattern.clone()) {
            let cause = format!("the path {} has two costs", quoted(&pattern));
            return Err(entry.key_problem(cause, "remove one of the two"));
        }
        costs.push((pattern, Cost(cost)));
    }
    costs.sort_by_key(|(pattern, _)| {
        let stars = pattern.matches('*').count();
        (stars > 0, Reverse(pattern.len() - stars))
    });
    Ok(costs)
}

fn wording(rule: &Section, blocks: bool) -> Parsed<Wording> {
    let styles = [
        ("ietf", QuotaHeaders::Ietf),
        ("x-ratelimit", QuotaHeaders::XRateLimit),
        ("off", QuotaHeaders::Off),
    ];
    let status = rule.optional("status", |field| field.integer(400..=599))?;
    let style = rule.optional("quota_headers", |field| field.choice(&styles))?;
    Ok(Wording {
        status: status.unwrap_or(if blocks { 403 } else { 429 }),
        message: rule.optional("message", |field| field.parse(parse_message))?,
        page: rule.optional("page", Field::path)?,
        quota_headers: if blocks {
            QuotaHeaders::Off
        } else {
            style.unwrap_or_default()
        },
    })
}

/// A message also travels in a header, so its lines are joined.
pub(super) fn parse_message(text: &str) -> Result<String, TextError> {
    let message = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if !(1..=MAX_MESSAGE_BYTES).contains(&message.len()) || message.contains(char::is_control) {
        return Err(TextError::new(
            format!("a message is 1 to {MAX_MESSAGE_BYTES} bytes of plain text"),
            "write a sentence or two, and put anything longer in a `page`",
        ));
    }
    Ok(message)
}

/// Whether `text` may be a method, or the name of a header or cookie (RFC 9110, 5.6.2).
pub(super) fn is_token(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "!#$%&'+-.^_`|~".contains(c);
    (1..=MAX_PATTERN_BYTES).contains(&text.len()) && text.chars().all(allowed)
}

fn parse_method(text: &str) -> Result<String, TextError> {
    if !is_token(text.trim()) {
        return Err(TextError::new(
            format!("{} is not a method", quoted(text)),
            "list each by itself, as in [\"POST\", \"PUT\"]; leave the key out to match all",
        ));
    }
    Ok(text.trim().to_uppercase())
}

/// Reads a path pattern into the normal form in which requests are matched.
pub fn parse_path(text: &str) -> Result<String, TextError> {
    let text = pattern(text)?;
    let help = if !text.starts_with(['/', '*']) {
        "start it with `/` or `*`, as in \"/login\", \"/api/*\" or \"*.css\""
    } else if text.contains(['?', '#', ';']) {
        "end it before the `?`, `#` or `;`: only the path is matched"
    } else if text.contains(['{', '^', '|']) || text.contains("/:") || text.ends_with("/.*") {
        "write `*` for any run of characters; match a literal `{`, `:` or `.` as %7B, %3A or %2E"
    } else {
        let path = normal::path(text.as_bytes());
        let added_slash = usize::from(text.starts_with('*') && path.starts_with(b"/*"));
        return Ok(String::from_utf8_lossy(&path[added_slash..]).into_owned());
    };
    let cause = format!("{} is not a path pattern", quoted(text));
    Err(TextError::new(cause, help))
}

pub(super) fn parse_host(text: &str) -> Result<String, TextError> {
    let host = normal::host(pattern(text)?.as_bytes());
    let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.*:".contains(byte);
    if text.contains('/') || host.is_empty() || host[0] == b'.' || !host.iter().all(allowed) {
        return Err(TextError::new(
            format!("{} is not a host", quoted(text)),
            "write it as \"shop.example\" or \"*.shop.example\", and a non-ASCII name in its xn-- form",
        ));
    }
    Ok(String::from_utf8_lossy(&host).into_owned())
}

/// A word without `*` matches anywhere, and the empty one matches a request that names no agent.
fn parse_user_agent(text: &str) -> Result<String, TextError> {
    let agent = pattern(text)?.to_ascii_lowercase();
    if agent.is_empty() || agent.contains('*') {
        return Ok(agent);
    }
    Ok(format!("*{agent}*"))
}

pub(super) fn pattern(text: &str) -> Result<&str, TextError> {
    if text.len() > MAX_PATTERN_BYTES {
        return Err(TextError::new(
            format!("{} is longer than {MAX_PATTERN_BYTES} bytes", quoted(text)),
            "shorten it with a `*`",
        ));
    }
    Ok(text.trim())
}
