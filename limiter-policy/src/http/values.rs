//! A rule's `query` and `headers`, and their `except_` twins.

use super::KeySource;
use super::rules::{is_token, pattern};
use crate::parse::{Field, Parsed, Section};
use crate::text::{quoted, series};

const MAX_NAMES: usize = 32;

/// A query parameter or header, and patterns in lower case for its value. The empty pattern also
/// matches a request that lacks it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueMatch {
    pub source: KeySource,
    pub patterns: Vec<String>,
}

impl ValueMatch {
    /// The entries under the rule's keys for parameters and for headers.
    pub(super) fn read(rule: &Section, [query, headers]: [&str; 2]) -> Parsed<Vec<Self>> {
        let mut matches = Vec::new();
        for (key, is_header) in [(query, false), (headers, true)] {
            let Some(table) = rule.get(key) else { continue };
            let entries = table.entries()?;
            if !(1..=MAX_NAMES).contains(&entries.len()) {
                let cause = format!("`{key}` takes 1 to {MAX_NAMES} names");
                return Err(table.problem(cause, "write it as { name = [\"value\"] }"));
            }
            for entry in entries {
                let source = match (is_header, entry.key.trim()) {
                    (true, name) if is_token(name) => KeySource::Header(name.to_lowercase()),
                    (false, name) if !name.is_empty() => KeySource::Query(name.to_owned()),
                    _ => {
                        let cause = format!("{} cannot be a name in `{key}`", quoted(entry.key));
                        return Err(entry.key_problem(cause, "write the name alone, without `:`"));
                    }
                };
                let read = |it: &Field| it.parse(|it| pattern(it).map(str::to_ascii_lowercase));
                let patterns = entry.not_empty()?.each(read)?;
                matches.push(Self { source, patterns });
            }
        }
        Ok(matches)
    }

    pub(super) fn in_words(&self) -> String {
        let words = self.patterns.iter().map(|pattern| match pattern.as_str() {
            "" => "absent".to_owned(),
            "*" => "present".to_owned(),
            _ => quoted(pattern),
        });
        format!("{} is {}", self.source, series(words, "or"))
    }
}
