//! One row of a table, or one JSON object: which addresses its named values stand for.

use std::net::IpAddr;

use super::Sink;
use crate::text::{AddressRange, TextError, parse_range};

/// What a column's name says about its values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    First,
    Last,
    /// A prefix length or netmask, for the address beside it.
    Length,
    Other,
}

impl Role {
    pub fn of(name: &str) -> Self {
        let letters = name.chars().filter(char::is_ascii_alphabetic);
        let mut word: String = letters.map(|c| c.to_ascii_lowercase()).collect();
        for filler in ["address", "addr", "range", "ipv", "ip", "subnet", "net"] {
            word = word.replace(filler, "");
        }
        match word.as_str() {
            "start" | "first" | "begin" | "from" => Self::First,
            "end" | "last" | "to" => Self::Last,
            "mask" | "masklen" | "maskbits" | "bits" | "cidr" | "prefix" | "prefixlen"
            | "prefixlength" => Self::Length,
            _ => Self::Other,
        }
    }
}

/// Holds single addresses back until it is known whether a neighbouring value widens them.
#[derive(Default)]
pub(super) struct Record {
    /// Prefixes and ranges went straight to the sink.
    pub spans: usize,
    pub singles: Vec<IpAddr>,
    first: Option<IpAddr>,
    last: Option<IpAddr>,
    length: Option<String>,
}

impl Record {
    /// Takes one value. `role` is asked only when it matters.
    pub fn add(
        &mut self,
        value: &str,
        role: impl FnOnce() -> Role,
        sink: &mut Sink,
    ) -> Result<(), TextError> {
        let value = value.trim();
        if let Ok(address) = value.parse::<IpAddr>() {
            match role() {
                Role::First => self.first = Some(address),
                Role::Last => self.last = Some(address),
                Role::Length if value.starts_with("255.") => self.length = Some(value.to_owned()),
                Role::Length | Role::Other => self.singles.push(address),
            }
        } else if let Some(range) = parse_range(value) {
            self.spans += 1;
            sink.add(range)?;
        } else if resembles_address(value) {
            return Err(TextError::bad_address(value));
        } else if let Ok(length) = value.trim_start_matches('/').parse::<u8>()
            && (value.starts_with('/') || role() == Role::Length)
        {
            self.length = Some(length.to_string());
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.spans == 0 && self.singles.is_empty() && self.first.or(self.last).is_none()
    }

    pub fn finish(mut self, sink: &mut Sink) -> Result<(), TextError> {
        let mut add = |text: String| {
            sink.add(parse_range(&text).ok_or_else(|| TextError::bad_address(&text))?)
        };
        match (self.first, self.last) {
            (Some(first), Some(last)) => add(format!("{first}-{last}"))?,
            (first, last) => self.singles.extend(first.or(last)),
        }
        if let ([address], Some(length)) = (self.singles.as_slice(), self.length) {
            return add(format!("{address}/{length}"));
        }
        let single = |address: IpAddr| AddressRange::of_prefix(address.into());
        self.singles
            .into_iter()
            .try_for_each(|address| sink.add(single(address)))
    }
}

/// Whether `text` was surely meant as an address, so that passing over it would lose an entry.
pub(super) fn resembles_address(text: &str) -> bool {
    let part_of_one = |byte: u8| byte.is_ascii_hexdigit() || b".:/-".contains(&byte);
    if !text.bytes().all(part_of_one) {
        return false;
    }
    let head = text.split(['/', '-']).next().unwrap_or(text);
    let octet =
        |part: &str| (1..=3).contains(&part.len()) && part.bytes().all(|b| b.is_ascii_digit());
    head.contains("::") || (head.split('.').count() == 4 && head.split('.').all(octet))
}
