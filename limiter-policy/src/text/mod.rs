//! Values as people write them, in policy files and on the command line: read and printed.

mod address;
mod lines;
mod quantity;

use std::fmt;
use std::ops::RangeInclusive;

pub(crate) use address::{AddressRange, parse_plain_v4, parse_range};
pub use address::{
    format_addresses, format_prefix, parse_peer_address, parse_prefix, parse_prefixes,
};
pub use lines::{Line, lines};
pub use quantity::{
    MONTH, format_burst, format_duration, format_rate, format_size, parse_burst, parse_duration,
    parse_rate,
};

/// What is wrong with a value, and what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}\n  try: {help}")]
pub struct TextError {
    pub cause: String,
    pub help: String,
}

impl TextError {
    pub fn new(cause: impl Into<String>, help: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            help: help.into(),
        }
    }
}

/// Shows a user's text in a message: in backticks, cut short, and harmless to a terminal.
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    let shown: String = text.chars().take(MAX_CHARS).collect();
    let more = if shown.len() < text.len() { "…" } else { "" };
    format!("`{}{more}`", printable(&shown))
}

/// Escapes control and invisible characters, and leaves the rest.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// Joins as a sentence does: `a, b and c`.
pub fn series<T: fmt::Display>(items: impl IntoIterator<Item = T>, conjunction: &str) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.as_slice() {
        [rest @ .., last] if !rest.is_empty() => {
            format!("{} {conjunction} {last}", rest.join(", "))
        }
        _ => items.concat(),
    }
}

/// Groups digits in threes: `1,234,567`.
pub fn format_count(count: impl Into<u128>) -> String {
    match count.into() {
        count @ ..1000 => count.to_string(),
        count => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

/// A count and its noun: `1 packet`, `2,000 packets`, `3 prefixes`.
pub fn counted(count: impl Into<u128>, noun: &str) -> String {
    let count = count.into();
    let ending = match count {
        1 => "",
        _ if noun.ends_with(['s', 'x']) => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", format_count(count))
}

/// Names the known word nearest to a mistaken one, or else the first of them.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 40;
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let known: Vec<&str> = known.into_iter().collect();
    let likeness = |name: &str| strsim::jaro_winkler(&word, name);
    let nearest = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest {
        Some(name) if likeness(name) > 0.8 => format!("did you mean `{name}`?"),
        _ => format!(
            "use {}",
            series(known.iter().take(SHOWN).map(|name| quoted(name)), "or")
        ),
    }
}

/// Picks the choice that `text` names, whatever its letter case. `what` names the kind of thing.
pub fn parse_choice<T: Copy>(
    text: &str,
    what: &str,
    choices: &[(&str, T)],
) -> Result<T, TextError> {
    let named = |choice: &&(&str, T)| choice.0.eq_ignore_ascii_case(text.trim());
    let found = choices.iter().find(named).map(|choice| choice.1);
    found.ok_or_else(|| {
        TextError::new(
            format!("unknown {what} {}", quoted(text)),
            suggest(text, choices.iter().map(|choice| choice.0)),
        )
    })
}

/// Reads `443` or `8000-8099`.
pub fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, TextError> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        (Ok(first), Ok(last)) => Err(TextError::new(
            format!("the port range {} is in the wrong order", quoted(text)),
            format!("write \"{last}-{first}\""),
        )),
        _ => Err(TextError::new(
            format!("{} is not a port", quoted(text)),
            "write a number up to 65535, or a range such as \"8000-8099\"",
        )),
    }
}

pub fn format_ports(ports: &RangeInclusive<u16>) -> String {
    match (ports.start(), ports.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    }
}
