//! The keys that rules of both tiers share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use limiter_common::gcra::{Gcra, GcraError};
use limiter_common::rate::{Rate, Unit};
use limiter_common::rules::MAX_NAME_BYTES;

use super::{Field, Parsed, Section};
use crate::text::{self, format_count, quoted};
use crate::{Addresses, Limit, ListSource, MAX_CALLERS, Mode, Per, Prefix};

const MAX_WRITTEN_PREFIXES: usize = 1_000_000;
/// A full-size Ethernet frame. A smaller bucket could never admit one.
const MIN_BYTE_BURST: u64 = 1514;

/// Counts the prefixes in the policy's own text, where one short range can stand for hundreds.
#[derive(Default)]
pub(crate) struct PrefixBudget(Cell<usize>);

impl PrefixBudget {
    pub fn prefixes(&self, field: &Field) -> Parsed<Vec<IpNet>> {
        let prefixes = field.parse(text::parse_prefixes)?;
        self.0.update(|count| count + prefixes.len());
        if self.0.get() > MAX_WRITTEN_PREFIXES {
            let most = format_count(MAX_WRITTEN_PREFIXES as u64);
            return Err(field.problem(
                format!("the policy passes the limit of {most} prefixes here"),
                "move addresses to a file, and name it under [lists]",
            ));
        }
        Ok(prefixes)
    }
}

/// What a rule needs to know of the policy around it.
pub(crate) struct Scope<'a> {
    pub lists: &'a BTreeMap<String, ListSource>,
    pub written: PrefixBudget,
    pub unused_lists: RefCell<BTreeSet<String>>,
    pub mode: Mode,
    pub rule_names: BTreeSet<String>,
}

impl<'a> Scope<'a> {
    pub fn new(lists: &'a BTreeMap<String, ListSource>, mode: Mode, written: PrefixBudget) -> Self {
        Self {
            lists,
            written,
            unused_lists: RefCell::new(lists.keys().cloned().collect()),
            mode,
            rule_names: BTreeSet::new(),
        }
    }

    /// The rule's name, which no other rule of either tier may have.
    pub fn name(&mut self, rule: &Section) -> Parsed<String> {
        let field = rule.require("name", "name the rule, as in name = \"connections\"")?;
        let name = field.parse(parse_name)?;
        if !self.rule_names.insert(name.clone()) {
            return Err(field.problem(
                format!("two rules are named `{name}`"),
                "give each rule a name of its own",
            ));
        }
        Ok(name)
    }

    /// The rule's own mode, or else the policy's.
    pub fn mode(&self, rule: &Section) -> Parsed<Mode> {
        Ok(rule.optional("mode", mode)?.unwrap_or(self.mode))
    }

    /// The addresses and `@lists` under `key`; none if it is missing.
    pub fn addresses(&self, section: &Section, key: &str) -> Parsed<Addresses> {
        let (mut addresses, mut named) = (Addresses::default(), BTreeSet::new());
        section.each(key, |element| {
            let word = element.text()?;
            if word.trim().starts_with('@') || self.lists.contains_key(word.trim()) {
                let name = self.list(element, false)?;
                // Each mention would be one more copy of the list.
                if named.insert(name.clone()) {
                    addresses.lists.push(name);
                }
            } else {
                addresses.prefixes.extend(self.written.prefixes(element)?);
            }
            Ok(())
        })?;
        Ok(addresses)
    }

    /// The rule's `from`; `None` matches every source.
    pub fn from(&self, rule: &Section) -> Parsed<Option<Addresses>> {
        rule.optional("from", |_| self.addresses(rule, "from"))
    }

    /// The name in `"@name"`, which must be a list of keys or, if not `of_keys`, of addresses.
    pub fn list(&self, element: &Field, of_keys: bool) -> Parsed<String> {
        let word = element.text()?;
        let Some(name) = word.trim().strip_prefix('@') else {
            return Err(element.problem(
                "a list is named with an `@`",
                "write \"@name\", and define the name under [lists]",
            ));
        };
        let Some(list) = self.lists.get(name) else {
            let help = if self.lists.is_empty() {
                "define it under [lists], as in name = { files = [\"name.txt\"] }".to_owned()
            } else {
                text::suggest(name, self.lists.keys().map(String::as_str))
            };
            return Err(element.problem(format!("unknown list {}", quoted(name)), help));
        };
        self.unused_lists.borrow_mut().remove(name);
        match (list, of_keys) {
            (ListSource::Keys { .. }, false) => Err(element.problem(
                format!("the list `{name}` holds keys, not addresses"),
                "name a list that has `addresses` or `files`",
            )),
            (ListSource::Addresses { .. }, true) => Err(element.problem(
                format!("the list `{name}` holds addresses, not keys"),
                "name a list that has `key_files`",
            )),
            _ => Ok(name.to_owned()),
        }
    }
}

/// Names of rules and lists go into headers, metrics and command lines, so they are kept plain.
pub(crate) fn parse_name(name: &str) -> Result<String, text::TextError> {
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if name.len() > MAX_NAME_BYTES
        || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !name.chars().all(plain)
    {
        return Err(text::TextError::new(
            format!("{} cannot be a name", quoted(name)),
            format!(
                "use up to {MAX_NAME_BYTES} letters, digits, `-`, `_` and `.`, starting with a letter or digit"
            ),
        ));
    }
    Ok(name.to_owned())
}

pub(crate) fn mode(field: &Field) -> Parsed<Mode> {
    field.choice(&[Mode::Enforce, Mode::Observe].map(|mode| (mode.name(), mode)))
}

pub(crate) fn rate_field<'s, 'a>(rule: &'s Section<'a>) -> Parsed<&'s Field<'a>> {
    rule.require("rate", "add the sustained rate, as in rate = \"10/s\"")
}

/// If the rule's rate is zero, the least above that. Such a rule has none of the `counting` keys.
pub(crate) fn blocks(rule: &Section, event: &str, counting: &[&str]) -> Parsed<Option<Rate>> {
    let field = rate_field(rule)?;
    let rate = field.text()?;
    let Some(("0", period)) = rate.split_once('/').map(|(amount, it)| (amount.trim(), it)) else {
        return Ok(None);
    };
    let least = text::parse_rate(&format!("1/{period}")).map_err(|_| {
        field.problem(
            format!("the rate {} has an unknown unit of time", quoted(&rate)),
            "write \"0/s\" to block",
        )
    })?;
    match counting.iter().find_map(|key| rule.get(key)) {
        Some(field) => Err(field.key_problem(
            format!(
                "a rate of zero blocks every {event}, so it takes no `{}`",
                field.key
            ),
            "remove it, or give a rate above zero",
        )),
        None => Ok(Some(least)),
    }
}

/// The rule's `rate` and `burst`.
pub(crate) fn limit(rule: &Section) -> Parsed<Limit> {
    let rate_field = rate_field(rule)?;
    let rate = rate_field.parse(text::parse_rate)?;
    let example = match rate.unit() {
        Unit::Events => "burst = 20",
        Unit::Bytes => "burst = \"1MB\"",
    };
    let burst_field = rule.require(
        "burst",
        &format!("add how much may arrive at once, as in {example}; there is no default"),
    )?;
    let (burst, unit) = burst_field.parse(text::parse_burst)?;
    if unit != rate.unit() {
        let cause = match unit {
            Unit::Events => "the rate counts bytes, but the burst is not a size",
            Unit::Bytes => "the burst is a size, but the rate does not count bytes",
        };
        return Err(burst_field.problem(cause, format!("write it as in {example}")));
    }
    if unit == Unit::Bytes && burst.get() < MIN_BYTE_BURST {
        return Err(burst_field.problem(
            format!(
                "a burst of {} bytes could never admit a full-size packet",
                burst.get()
            ),
            format!("raise it to at least \"{MIN_BYTE_BURST}B\""),
        ));
    }
    let gcra = Gcra::new(rate, burst).map_err(|error| match error {
        GcraError::TooFast(_) => rate_field.problem(error.to_string(), "lower the rate"),
        GcraError::TooSlowToFill => {
            burst_field.problem(error.to_string(), "lower the burst, or raise the rate")
        }
    })?;
    Ok(Limit { rate, burst, gcra })
}

/// [`Per::Total`], unless the rule has one of the `meaningless` keys.
pub(crate) fn total(rule: &Section, meaningless: &[&str]) -> Parsed<Per> {
    match meaningless.iter().find_map(|key| rule.get(key)) {
        None => Ok(Per::Total),
        Some(field) => Err(field.key_problem(
            format!(
                "`{}` means nothing in a `total` rule, which has one bucket",
                field.key
            ),
            "remove it, or use per = \"address\" or \"subnet\"",
        )),
    }
}

/// The rule's `prefix`, with `default` for the widths that it leaves out.
pub(crate) fn prefix(rule: &Section, default: Prefix) -> Parsed<Prefix> {
    let Some(widths) = rule.optional("prefix", |field| field.section(&["v4", "v6"]))? else {
        return Ok(default);
    };
    let width = |key, most| widths.optional(key, |field| field.integer(1..=most));
    Ok(Prefix {
        v4: width("v4", 32)?.unwrap_or(default.v4),
        v6: width("v6", 128)?.unwrap_or(default.v6),
    })
}

pub(crate) fn callers(rule: &Section) -> Parsed<Option<u32>> {
    rule.optional("callers", |field| field.integer(1..=MAX_CALLERS))
}
