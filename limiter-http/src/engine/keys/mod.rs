//! Whom a rule charges for a request. Applications differ in which of several values they take, and
//! in how they spell names, so every value that one might read is charged.

mod fault;
mod field;
mod filter;
mod json;
mod jwt;
mod location;
mod multipart;
mod reader;

pub use fault::KeyFault;
use filter::KeyFilter;
pub(super) use filter::ValueFilter;
pub(crate) use jwt::{Token, Tokens, Verifier};
use limiter_policy::Lists;
use limiter_policy::http::{HttpRule, WithoutKey, normal};
pub(crate) use location::KeyLocation;
pub(super) use location::each_query_value;
use reader::{KeyReader, Source};
use smallvec::SmallVec;

use super::subject::Subject;
use crate::{Caller, Claim, Cost, RequestView};

/// The most buckets of one rule that a request is charged to.
const MAX_KEYS: usize = 8;
/// Stands between the parts of a key that is typed.
const TYPED_SEPARATOR: &str = " + ";

/// Distinct callers.
#[derive(Default)]
struct Callers {
    list: SmallVec<[Caller; 2]>,
    has_dropped: bool,
}

impl Callers {
    #[inline]
    fn add(&mut self, caller: Caller) {
        if !self.list.contains(&caller) {
            // Applications read the first value or the last, so both always stay.
            self.has_dropped |= self.list.len() == MAX_KEYS;
            self.list.truncate(MAX_KEYS - 1);
            self.list.push(caller);
        }
    }
}

/// A rule's `per`, `keys` and `except_keys`.
pub(super) struct RuleKeys {
    parts: Vec<KeyReader>,
    with_address: bool,
    without: WithoutKey,
    /// Each with the part that has the same source, if any.
    keys: Vec<(KeyFilter, Option<usize>)>,
    except_keys: Vec<KeyFilter>,
}

impl RuleKeys {
    /// `None` for a rule that reads no key.
    pub fn of(spec: &HttpRule, lists: &Lists) -> Option<Self> {
        spec.key_sources().next()?;
        let (key, options, matching) = (spec.key.as_ref(), spec.key_options, &spec.matching);
        let sources = key.map_or(&[][..], |key| &key.sources);
        let filter = |entry| KeyFilter::new(entry, options, lists);
        let part_of = |source| sources.iter().position(|it| it == source);
        Some(Self {
            parts: Vec::from_iter(sources.iter().map(|it| KeyReader::new(it, options))),
            with_address: key.is_some_and(|key| key.with_address),
            without: key.map(|key| key.without).unwrap_or_default(),
            keys: Vec::from_iter(
                (matching.keys.iter()).map(|it| (filter(it), part_of(&it.source))),
            ),
            except_keys: matching.except_keys.iter().map(filter).collect(),
        })
    }

    /// Adds a claim like `by_address` for each caller: none, if the keys take the request out.
    #[inline(never)]
    pub fn claim(
        &self,
        subject: &Subject<impl RequestView>,
        by_address: Claim,
        claims: &mut Vec<Claim>,
    ) {
        let mut charge = |caller| {
            claims.push(Claim {
                caller,
                ..by_address
            })
        };
        match self.each_caller(subject, by_address.caller, &mut charge) {
            Ok(()) => {}
            Err(KeyFault::Unseen) => claims.push(by_address),
            Err(fault) => claims.push(Claim {
                cost: Cost(u64::MAX),
                fault: Some(fault),
                ..by_address
            }),
        }
    }

    /// Visits nobody if it fails.
    #[inline]
    fn each_caller(
        &self,
        subject: &Subject<impl RequestView>,
        address: Caller,
        visit: &mut impl FnMut(Caller),
    ) -> Result<(), KeyFault> {
        let mut fault = None;
        let mut note = |it| fault = fault.or(Some(it).filter(|&it| it != KeyFault::Unseen));
        for filter in &self.except_keys {
            if filter.lists_all(subject).map_err(&mut note) == Ok(true) {
                return Ok(());
            }
        }
        let mut parts = SmallVec::<[Callers; 2]>::new();
        parts.resize_with(self.parts.len(), Callers::default);
        let mut is_listed = self.keys.is_empty();
        for (filter, part) in &self.keys {
            let found = filter.each_member(subject, |caller| {
                is_listed = true;
                part.inspect(|&part| parts[part].add(caller));
            });
            // The key that cannot be read may be a listed one.
            is_listed |= found.is_err_and(|it| it != KeyFault::Unseen);
            found.unwrap_or_else(&mut note);
        }
        match (is_listed, fault) {
            (false, _) => Ok(()),
            (true, Some(fault)) => Err(fault),
            (true, None) => self.read_parts(subject, &mut parts, address, visit),
        }
    }

    /// `parts` already holds the listed keys, beside which no others are charged.
    #[inline]
    fn read_parts(
        &self,
        subject: &Subject<impl RequestView>,
        parts: &mut [Callers],
        address: Caller,
        visit: &mut impl FnMut(Caller),
    ) -> Result<(), KeyFault> {
        let mut has_empty_key = parts.is_empty();
        for (reader, part) in self.parts.iter().zip(&mut *parts) {
            if part.list.is_empty() {
                reader.each(subject, |value| match reader.caller(value) {
                    Some(caller) => part.add(caller),
                    None => has_empty_key = true,
                })?;
            }
            if part.list.is_empty() {
                match (self.without, &reader.source) {
                    (WithoutKey::Address, _) => visit(address),
                    (WithoutKey::Skip, _) => {}
                    (WithoutKey::Refuse, Source::Claim(_)) => return Err(KeyFault::NoValidToken),
                    (WithoutKey::Refuse, _) => return Err(KeyFault::Missing),
                }
                return Ok(());
            }
        }
        // Decoys in other spellings may stand on both sides of the value that the application reads.
        let has_dropped = parts.iter().any(|part| part.has_dropped);
        let is_plain = matches!(&self.parts[..], [only] if matches!(only.source, Source::Head(_)));
        let count: usize = parts.iter().map(|part| part.list.len()).product();
        if count > MAX_KEYS || (has_dropped && !is_plain) {
            return Err(KeyFault::TooManyValues);
        }
        if let [first, others @ ..] = parts {
            let others = others.iter().map(|part| &part.list[..]);
            for part in others.chain(self.with_address.then_some(&[address][..])) {
                let joined = |&start: &Caller| part.iter().map(move |&it| start.joined(it));
                first.list = first.list.iter().flat_map(joined).collect();
            }
            first.list.iter().for_each(|&caller| visit(caller));
        }
        if has_dropped || (has_empty_key && self.falls_back_to_address()) {
            visit(address);
        }
        Ok(())
    }

    /// The bucket of a typed key or customer. A key of several parts is typed as `acme + /search`,
    /// with any address last.
    pub fn caller_named(
        &self,
        text: &str,
        of_address: impl Fn(&str) -> Option<Caller>,
    ) -> Option<Caller> {
        let count = self.parts.len() + usize::from(self.with_address);
        let texts = Vec::from_iter(text.splitn(count, TYPED_SEPARATOR).map(str::trim));
        let part = |(index, text): (usize, &&str)| match index < self.parts.len() {
            true => self.part_named(index, text),
            false => of_address(text),
        };
        let parts = Option::<Vec<_>>::from_iter(texts.iter().enumerate().map(part))?;
        (parts.into_iter().reduce(Caller::joined)).filter(|_| texts.len() == count)
    }

    fn part_named(&self, index: usize, text: &str) -> Option<Caller> {
        let reader = &self.parts[index];
        let key = match reader.source {
            Source::Path if !text.starts_with('/') => return None,
            Source::Path => normal::path(text.as_bytes()),
            Source::Host => normal::host(text.as_bytes()),
            _ => text.as_bytes().into(),
        };
        let mut own = self.keys.iter().filter(|(_, part)| *part == Some(index));
        let must_be_listed = !self.keys.is_empty() && own.clone().count() == self.keys.len();
        let listed = own.find_map(|(filter, _)| filter.caller_named(str::from_utf8(&key).ok()?));
        listed.or_else(|| reader.caller(&key).filter(|_| !must_be_listed))
    }

    /// Whether any request is charged to its address alone.
    pub fn falls_back_to_address(&self) -> bool {
        self.without == WithoutKey::Address
    }
}
