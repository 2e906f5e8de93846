//! What tells an HTTP rule's callers apart: its `per`, `keys` and `except_keys`.

use std::fmt;

use super::HttpRule;
use super::rules::is_token;
use super::servers::{parse_size, require_proxy};
use crate::parse::rule::{self, Scope};
use crate::parse::{Field, Parsed, Section};
use crate::text::{self, TextError, printable, quoted, series};
use crate::{Per, Policy, Prefix};

const MAX_PARTS: usize = 4;
const MAX_NAME_BYTES: usize = 1024;
const DEFAULT_KEY_BODY: u64 = 1_000_000;
const MAX_KEY_BODY: u64 = 10_000_000;

/// A `per` that goes by something in the request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    /// Never empty. Each combination of their values has a bucket.
    pub sources: Vec<KeySource>,
    /// Whether the client's address or subnet is one more part of the key.
    pub with_address: bool,
    pub without: WithoutKey,
}

/// What a rule does with a request that lacks its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WithoutKey {
    #[default]
    Address,
    Skip,
    Refuse,
}

/// How a rule reads all of its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyOptions {
    /// `None` folds form and JSON values, and no others.
    pub fold_case: Option<bool>,
    /// The most bytes of a body that are read for a key.
    pub max_body: u64,
}

/// Where a request carries a key, and the lists (without the `@`) or values that it must be among.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyLists {
    pub source: KeySource,
    pub lists: Vec<String>,
    /// Only a claim has these: other keys are secrets, and stay out of the policy.
    pub values: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum KeySource {
    /// The name is in lower case.
    Header(String),
    Cookie(String),
    Query(String),
    Form(String),
    /// A JSON pointer (RFC 6901).
    Json(String),
    /// The name of a claim, or a JSON pointer into the claims.
    Jwt(String),
    Path,
    Host,
    /// Given by the application that holds the tower layer.
    App,
}

impl KeySource {
    pub fn is_in_body(&self) -> bool {
        matches!(self, Self::Form(_) | Self::Json(_))
    }

    pub fn is_claim(&self) -> bool {
        matches!(self, Self::Jwt(_))
    }

    pub(super) fn parse(text: &str) -> Result<Self, TextError> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        let is_name = |name: &str| (1..=MAX_NAME_BYTES).contains(&name.len());
        match (kind.trim().to_lowercase().as_str(), name.trim()) {
            ("header", name) if is_token(name) => Ok(Self::Header(name.to_lowercase())),
            ("cookie", name) if is_token(name) => Ok(Self::Cookie(name.to_owned())),
            ("query", name) if !name.is_empty() => Ok(Self::Query(name.to_owned())),
            ("form", name) if is_name(name) => Ok(Self::Form(name.to_owned())),
            ("json", name) if is_name(name) && name.starts_with('/') => {
                Ok(Self::Json(name.to_owned()))
            }
            ("json", name) => Err(TextError::new(
                format!("{} is not a JSON pointer", quoted(name)),
                "put a `/` before each name, as in \"json:/user/email\"",
            )),
            ("jwt", name) if is_name(name) => Ok(Self::Jwt(name.to_owned())),
            ("path", "") => Ok(Self::Path),
            ("host", "") => Ok(Self::Host),
            ("app", "") => Ok(Self::App),
            _ => Err(TextError::new(
                format!("{} does not say where a key is found", quoted(text)),
                "write \"header:NAME\", \"cookie:NAME\", \"query:NAME\", \"form:NAME\", \"json:/POINTER\", \"jwt:CLAIM\", \"path\", \"host\" or, in the tower layer, \"app\"",
            )),
        }
    }

    /// Refuses a source that the rest of the policy cannot supply.
    fn require_support(&self, root: &Section, field: &Field) -> Parsed<()> {
        if self.is_claim() && root.get("jwt").is_none() {
            return Err(field.problem(
                format!("{self} needs keys to verify tokens with, and there is no [jwt]"),
                "add [jwt], with jwks_file = \"jwks.json\" or a `key_file`",
            ));
        }
        match self.is_in_body() {
            true => require_proxy(root, field, &format!("{self} needs the request's body")),
            false => Ok(()),
        }
    }
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Query(name) => write!(f, "query:{}", printable(name)),
            Self::Form(name) => write!(f, "form:{}", printable(name)),
            Self::Json(pointer) => write!(f, "json:{}", printable(pointer)),
            Self::Jwt(claim) => write!(f, "jwt:{}", printable(claim)),
            Self::Path => f.write_str("path"),
            Self::Host => f.write_str("host"),
            Self::App => f.write_str("app"),
        }
    }
}

impl Key {
    /// The rule's `per`: its key, if it has one, and how it groups addresses.
    pub(super) fn read(root: &Section, rule: &Section) -> Parsed<(Option<Self>, Per)> {
        rule.at_most("per", MAX_PARTS, "leave out a part")?;
        let (mut sources, mut by_address) = (Vec::new(), None);
        let parts = rule.get("per").map(Field::elements).unwrap_or_default();
        if let (Some(field), []) = (rule.get("per"), &parts[..]) {
            return Err(field.problem("`per` is empty", "remove it to count by address"));
        }
        for part in &parts {
            let is_repeated = match part.text()?.trim().to_lowercase().as_str() {
                "total" if parts.len() > 1 => {
                    let cause = "\"total\" is one bucket, and combines with nothing";
                    return Err(part.problem(cause, "remove it, or the other parts"));
                }
                "total" => by_address.replace(Per::Total).is_some(),
                "address" => by_address.replace(Per::Address(Prefix::ADDRESS)).is_some(),
                "subnet" => by_address.replace(Per::Subnet(Prefix::SUBNET)).is_some(),
                _ => {
                    let source = part.parse(parse_part)?;
                    source.require_support(root, rule.get("per").unwrap_or(part))?;
                    let is_repeated = sources.contains(&source);
                    sources.push(source);
                    is_repeated
                }
            };
            if is_repeated {
                let cause = "`per` has a part twice, or goes both by address and by subnet";
                return Err(part.problem(cause, "remove one of the two"));
            }
        }
        let per = match by_address {
            Some(Per::Total) => rule::total(rule, &["prefix", "callers"])?,
            Some(Per::Subnet(usual)) => Per::Subnet(rule::prefix(rule, usual)?),
            _ => Per::Address(rule::prefix(rule, Prefix::ADDRESS)?),
        };
        if sources.is_empty() {
            forbid(rule, "without_key", "a key in `per`")?;
            return Ok((None, per));
        }
        let choices = [
            ("address", WithoutKey::Address),
            ("skip", WithoutKey::Skip),
            ("refuse", WithoutKey::Refuse),
        ];
        let without = rule.optional("without_key", |field| field.choice(&choices))?;
        let key = Self {
            sources,
            with_address: by_address.is_some(),
            without: without.unwrap_or_default(),
        };
        Ok((Some(key), per))
    }
}

fn parse_part(text: &str) -> Result<KeySource, TextError> {
    KeySource::parse(text).map_err(|error| {
        let help = format!("{}; or \"address\", \"subnet\" or \"total\"", error.help);
        TextError::new(error.cause, help)
    })
}

fn forbid(rule: &Section, key: &str, missing: &str) -> Parsed<()> {
    rule.get(key).map_or(Ok(()), |field| {
        Err(field.key_problem(
            format!("`{key}` means nothing without {missing}"),
            "remove it, or set `per`, as in per = \"form:username\"",
        ))
    })
}

impl KeyOptions {
    pub(super) fn read(rule: &Section, sources: &[&KeySource]) -> Parsed<Self> {
        if sources.is_empty() {
            forbid(rule, "fold_case", "a key")?;
        }
        if !sources.iter().any(|source| source.is_in_body()) {
            forbid(rule, "max_key_body", "a form or JSON key")?;
        }
        let switch = |field: &Field| match field.value().and_then(|it| it.as_bool()) {
            Some(is_on) => Ok(is_on),
            None => field.choice(&[("true", true), ("false", false)]),
        };
        let size = |field: &Field| match field.parse(parse_size)? {
            size @ 1..=MAX_KEY_BODY => Ok(size),
            _ => Err(field.problem("`max_key_body` is from 1B to 10MB", "write it as \"1MB\"")),
        };
        Ok(Self {
            fold_case: rule.optional("fold_case", switch)?,
            max_body: (rule.optional("max_key_body", size)?).unwrap_or(DEFAULT_KEY_BODY),
        })
    }

    /// Whether values from `source` are trimmed and case-folded.
    pub fn folds(&self, source: &KeySource) -> bool {
        self.fold_case.unwrap_or(source.is_in_body())
    }
}

impl KeyLists {
    /// The entries of `keys` or `except_keys`.
    pub(super) fn read(root: &Section, table: &Field, scope: &Scope) -> Parsed<Vec<Self>> {
        let read = |entry: &Field| {
            let source = KeySource::parse(entry.key)
                .map_err(|error| entry.key_problem(error.cause, error.help))?;
            source.require_support(root, entry)?;
            let (mut lists, mut values) = (Vec::new(), Vec::new());
            for element in entry.not_empty()?.elements() {
                let word = match element.value().and_then(|it| it.as_bool()) {
                    Some(truth) => truth.to_string().into(),
                    None => element.text()?,
                };
                match source.is_claim() && !word.trim().starts_with('@') {
                    true => values.push(word.into_owned()),
                    false => lists.push(scope.list(&element, true)?),
                }
            }
            Ok(Self {
                source,
                lists,
                values,
            })
        };
        // A key may have been written in a list's place.
        let hiding = |entry: &Field| {
            read(entry).map_err(|it| table.value().map_or(entry, |_| table).hide_in(it))
        };
        let entries = table.entries().map_err(|it| table.hide_in(it))?;
        entries.iter().map(hiding).collect()
    }

    pub(super) fn in_words(&self) -> String {
        let lists = self.lists.iter().map(|name| format!("@{name}"));
        let among = series(lists.chain(self.values.iter().map(|it| quoted(it))), "or");
        match self.lists[..] {
            [] => format!("{} equal to {among}", self.source),
            _ => format!("{} in {among}", self.source),
        }
    }
}

impl Policy {
    /// Whether a rule looks up case-folded keys in the list with this name.
    pub(crate) fn folds_list(&self, name: &str) -> bool {
        self.http.iter().any(|rule| {
            let mut entries = rule.matching.keys.iter().chain(&rule.matching.except_keys);
            entries.any(|it| {
                rule.key_options.folds(&it.source) && it.lists.iter().any(|it| it == name)
            })
        })
    }
}

impl HttpRule {
    /// The sources of `per`, then those of `keys` and `except_keys`.
    pub fn key_sources(&self) -> impl Iterator<Item = &KeySource> {
        let own = self.key.iter().flat_map(|key| &key.sources);
        own.chain(self.matching.key_sources())
    }

    pub fn reads_body(&self) -> bool {
        self.key_sources().any(KeySource::is_in_body)
    }

    /// The parts of its key that a client can make up, to get a fresh bucket.
    pub fn forgeable_sources(&self) -> impl Iterator<Item = &KeySource> {
        let sources = self.key.iter().flat_map(|key| &key.sources);
        sources.filter(|source| !source.is_claim() && !self.is_always_listed(source))
    }

    /// Any one entry of `keys` is enough for the rule to apply, so there must be no other.
    pub fn is_always_listed(&self, source: &KeySource) -> bool {
        let keys = &self.matching.keys;
        !keys.is_empty() && keys.iter().all(|it| it.source == *source)
    }

    /// Whose bucket it is, as the subject of a sentence.
    pub(super) fn key_in_words(&self, key: &Key) -> String {
        let by_address = self.per.owner().unwrap_or("address");
        let mut parts = Vec::from_iter(key.sources.iter().map(KeySource::to_string));
        parts.extend(key.with_address.then(|| by_address.to_owned()));
        let who = match (&key.sources[..], &parts[..]) {
            ([KeySource::Path | KeySource::Host], [part]) => format!("Each {part}"),
            ([KeySource::Form(_) | KeySource::Json(_) | KeySource::Jwt(_)], [part]) => {
                format!("Each value of {part}")
            }
            (_, [part]) => format!("Each key in {part}"),
            _ => format!("Each combination of {}", series(parts, "and")),
        };
        let is_certain = |source: &KeySource| {
            matches!(source, KeySource::Path | KeySource::Host) || self.is_always_listed(source)
        };
        match key.without == WithoutKey::Address && !key.sources.iter().all(is_certain) {
            true => format!("{who} (or {by_address}, without one)"),
            false => who,
        }
    }

    /// Sentences on how keys are read, and on requests that have none.
    pub(super) fn key_notes(&self) -> String {
        let mut notes = String::from(match self.key.as_ref().map(|key| key.without) {
            Some(WithoutKey::Skip) => " A request without the key is not counted.",
            Some(WithoutKey::Refuse) => " A request without the key is refused.",
            Some(WithoutKey::Address) | None => "",
        });
        let options = self.key_options;
        if self.key_sources().any(|source| options.folds(source)) {
            notes += match options.fold_case {
                Some(_) => " Keys are trimmed and case-folded.",
                None => " Keys from the body are trimmed and case-folded.",
            };
        }
        if self.reads_body() {
            let most = text::format_size(options.max_body);
            notes += &format!(" A body that is over {most} or cannot be read is refused.");
        }
        notes
    }
}
