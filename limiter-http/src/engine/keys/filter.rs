//! Conditions on a request's values: `keys`, `query`, `headers` and their `except_` twins.

use std::sync::Arc;

use limiter_policy::http::{KeyLists, KeyOptions, ValueMatch, fold, normal};
use limiter_policy::{KeyList, Lists, Member};

use super::location::words;
use super::reader::{KeyReader, Source};
use super::{KeyFault, KeyLocation, Token};
use crate::engine::patterns::Patterns;
use crate::engine::subject::Subject;
use crate::{Caller, RequestView};

/// How many words of one value are looked up in a key list.
const MAX_WORDS: usize = 8;

/// One entry of a rule's `keys` or `except_keys`.
pub(super) struct KeyFilter {
    reader: KeyReader,
    lists: Vec<Arc<KeyList>>,
    /// A claim's values that stand in the policy itself.
    values: Vec<Vec<u8>>,
}

impl KeyFilter {
    pub fn new(spec: &KeyLists, options: KeyOptions, lists: &Lists) -> Self {
        let reader = KeyReader::new(&spec.source, options);
        let named = spec.lists.iter().filter_map(|name| lists.keys(name));
        let normal = |value: &String| reader.normal(value.as_bytes()).into_owned();
        Self {
            values: spec.values.iter().map(normal).collect(),
            lists: named.cloned().collect(),
            reader,
        }
    }

    fn get(&self, key: &[u8]) -> Option<Member<'_>> {
        let folded = self.reader.folds.then(|| fold(key));
        let is_written = (self.values.iter()).any(|it| it == folded.as_deref().unwrap_or(key));
        let look_up = |list| KeyList::get(list, key).or_else(|| list.get_folded(folded.as_ref()?));
        let listed = self.lists.iter().map(Arc::as_ref).find_map(look_up);
        listed.or(is_written.then_some(Member { customer: None }))
    }

    fn without_scheme<'v>(&self, value: &'v [u8]) -> Option<&'v [u8]> {
        match &self.reader.source {
            Source::Head(location) => location.without_scheme(value).map(|(_, key)| key),
            _ => None,
        }
    }

    fn member(&self, value: &[u8]) -> Option<Member<'_>> {
        (self.without_scheme(value).and_then(|key| self.get(key))).or_else(|| self.get(value))
    }

    fn caller(&self, member: Member, key: &[u8]) -> Option<Caller> {
        (member.customer.map(Caller::of_customer)).or_else(|| self.reader.caller(key))
    }

    /// Whom a typed key or customer's name is charged as, if it is listed.
    pub fn caller_named(&self, text: &str) -> Option<Caller> {
        let is_customer = || self.lists.iter().any(|list| list.has_customer(text));
        match self.member(text.as_bytes()) {
            Some(member) => self.caller(member, text.as_bytes()),
            None => is_customer().then(|| Caller::of_customer(text)),
        }
    }

    /// Visits whom each listed key charges. A value in the head may hold one among other words, as
    /// when a gateway has joined two header lines.
    pub fn each_member(
        &self,
        subject: &Subject<impl RequestView>,
        mut visit: impl FnMut(Caller),
    ) -> Result<(), KeyFault> {
        let mut found = |member, key: &[u8]| self.caller(member, key).map(&mut visit);
        self.reader.each(subject, |value| {
            if let Some(member) = self.member(value) {
                found(member, value);
            } else if let Source::Head(_) = self.reader.source {
                let rest = self.without_scheme(value).unwrap_or(value);
                let mut words = words(rest).filter(|word| word.len() < rest.len());
                let mut look_up = |word| found(self.get(word)?, word);
                (words.by_ref().take(MAX_WORDS - 1)).for_each(|word| _ = look_up(word));
                words.last().and_then(look_up);
            }
        })
    }

    /// `None` unless this is for a claim. The issuer vouches for all of a claim's elements, such as
    /// roles, so one is enough.
    pub fn lists_claim_of(&self, token: &Token) -> Option<bool> {
        let Source::Claim(name) = &self.reader.source else {
            return None;
        };
        Some(token.claim(name).any(|it| self.member(it).is_some()))
    }

    /// Whether the request has a key, and whichever the application reads is listed.
    pub fn lists_all(&self, subject: &Subject<impl RequestView>) -> Result<bool, KeyFault> {
        let is_listed = |value: &[u8]| self.member(value).is_some();
        if let Source::Claim(_) = &self.reader.source {
            let tokens = subject.tokens()?;
            return Ok(!tokens.is_empty()
                && tokens
                    .iter()
                    .all(|it| self.lists_claim_of(it) == Some(true)));
        }
        let (mut any, mut all) = (false, true);
        (self.reader).each(subject, |it| (any, all) = (true, all && is_listed(it)))?;
        Ok(any && all)
    }
}

/// One name under a rule's `query` or `headers`, or their twins.
pub(crate) struct ValueFilter {
    location: KeyLocation,
    patterns: Patterns,
    takes_absent: bool,
}

/// Which of the values that the application might read match.
#[derive(Clone, Copy)]
pub(crate) struct Matches {
    pub any: bool,
    pub all: bool,
}

impl ValueFilter {
    pub fn new(spec: &ValueMatch) -> Self {
        Self {
            location: KeyLocation::of(&spec.source).expect("it is a header or a parameter"),
            patterns: Patterns::of_texts(&spec.patterns),
            takes_absent: spec.patterns.iter().any(String::is_empty),
        }
    }

    pub fn matches(&self, request: &impl RequestView) -> Matches {
        let (mut values, mut matching) = (0, 0);
        self.location.each(request, |value| {
            values += 1;
            matching += usize::from(self.patterns.matches(&normal::lower_case(&value)));
        });
        let any = matching > 0 || (values == 0 && self.takes_absent);
        Matches {
            any,
            all: any && matching == values,
        }
    }
}
