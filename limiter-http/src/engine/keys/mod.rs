//! Whom a rule charges for a request. Applications differ in which of several values they take, and
//! in how they spell names, so every value that one might read is charged.

mod callers;
mod fault;
mod field;
mod filter;
mod json;
mod jwt;
mod location;
mod multipart;
mod reader;

use callers::ClaimBuilder;
pub use fault::KeyFault;
pub(super) use field::{Field, FieldValues};
use filter::KeyFilter;
pub(super) use filter::ValueFilter;
pub(crate) use jwt::{Rejection, Token, Tokens, Verifier};
use limiter_policy::Lists;
use limiter_policy::http::{HttpRule, WithoutKey, normal};
pub(crate) use location::KeyLocation;
pub(super) use location::each_query_value;
use reader::{KeyReader, Source};

use super::subject::Subject;
use crate::{Caller, Claim, Cost, RequestView};

/// Stands between the parts of a key that is typed.
pub(super) const TYPED_SEPARATOR: &str = " + ";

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
        let (start, address) = (claims.len(), by_address.caller);
        let mut callers = ClaimBuilder::new(claims, &by_address);
        let found = match self.applies(subject, &mut callers) {
            Ok(true) => self.read_parts(subject, address, &mut callers),
            not => not.map(|_| callers.clear()),
        };
        if let Err(fault) = found {
            claims.truncate(start);
            claims.push(match fault {
                KeyFault::Unseen => by_address,
                _ => Claim {
                    cost: Cost(u64::MAX),
                    fault: Some(fault),
                    ..by_address
                },
            });
        }
    }

    /// Whether `keys` and `except_keys` leave the request to the rule. Adds the first part's listed
    /// keys. A fault counts only if the request would otherwise be the rule's.
    #[inline]
    fn applies(
        &self,
        subject: &Subject<impl RequestView>,
        callers: &mut ClaimBuilder,
    ) -> Result<bool, KeyFault> {
        let (mut is_listed, mut fault) = (self.keys.is_empty(), None);
        for filter in &self.except_keys {
            match filter.lists_all(subject) {
                Ok(true) => return Ok(false),
                Ok(false) | Err(KeyFault::Unseen) => {}
                Err(it) => fault = Some(it),
            }
        }
        for (filter, part) in &self.keys {
            let found = filter.each_member(subject, |caller| {
                is_listed = true;
                if *part == Some(0) {
                    callers.add(caller);
                }
            });
            match found {
                Ok(()) | Err(KeyFault::Unseen) => {}
                // The key that cannot be read may be a listed one.
                Err(it) => (is_listed, fault) = (true, Some(it)),
            }
        }
        fault.filter(|_| is_listed).map_or(Ok(is_listed), Err)
    }

    /// Of a part that has listed keys, no others are charged.
    #[inline]
    fn read_parts(
        &self,
        subject: &Subject<impl RequestView>,
        address: Caller,
        callers: &mut ClaimBuilder,
    ) -> Result<(), KeyFault> {
        let mut charges_address = self.parts.is_empty();
        for (index, reader) in self.parts.iter().enumerate() {
            if index > 0 {
                for (filter, _) in self.keys.iter().filter(|it| it.1 == Some(index)) {
                    filter.each_member(subject, |caller| callers.add(caller))?;
                }
            }
            if callers.part_is_empty() {
                reader.each(subject, |value| match reader.caller(value) {
                    Some(caller) => callers.add(caller),
                    None => charges_address |= self.falls_back_to_address(),
                })?;
            }
            if callers.part_is_empty() {
                callers.clear();
                match (self.without, &reader.source) {
                    (WithoutKey::Address, _) => callers.add(address),
                    (WithoutKey::Skip, _) => {}
                    (WithoutKey::Refuse, Source::Claim(_)) => return Err(KeyFault::NoValidToken),
                    (WithoutKey::Refuse, _) => return Err(KeyFault::Missing),
                }
                return Ok(());
            }
            // Decoys in other spellings may stand on both sides of the value that is read.
            if callers.has_dropped {
                match (&reader.source, self.parts.len()) {
                    (Source::Head(_), 1) => charges_address = true,
                    _ => return Err(KeyFault::TooManyValues),
                }
            }
            callers.end_part()?;
        }
        if self.with_address {
            callers.add(address);
            callers.end_part()?;
        }
        if charges_address {
            callers.add(address);
        }
        Ok(())
    }

    /// Whether `keys` and `except_keys` may leave a request with this token to the rule.
    pub fn may_take(&self, token: &Token) -> bool {
        let is_listed = |filter: &KeyFilter| filter.lists_claim_of(token);
        !self
            .except_keys
            .iter()
            .any(|it| is_listed(it) == Some(true))
            && (self.keys.is_empty() || self.keys.iter().any(|it| is_listed(&it.0) != Some(false)))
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
        let mut own = self.keys.iter().filter(|(_, part)| *part == Some(index));
        // A customer's name need not be a path or a host.
        if let Some(listed) = own
            .clone()
            .find_map(|(filter, _)| filter.caller_named(text))
        {
            return Some(listed);
        }
        let key = match reader.source {
            Source::Path if !text.starts_with('/') => return None,
            Source::Path => normal::path(text.as_bytes()),
            Source::Host => normal::host(text.as_bytes()),
            _ => text.as_bytes().into(),
        };
        let must_be_listed = !self.keys.is_empty() && own.clone().count() == self.keys.len();
        let listed = own.find_map(|(filter, _)| filter.caller_named(str::from_utf8(&key).ok()?));
        listed.or_else(|| reader.caller(&key).filter(|_| !must_be_listed))
    }

    /// Whether any request is charged to its address alone.
    pub fn falls_back_to_address(&self) -> bool {
        self.without == WithoutKey::Address
    }
}
