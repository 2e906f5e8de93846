//! Finds a request's valid JWTs. A signature is checked once, and the result is remembered.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use limiter_policy::http::{Jwt, KeySource};
use limiter_policy::{JwtKeys, Lists, Policy};
use memchr::{memchr, memchr3_iter};
use quick_cache::UnitWeighter;
use quick_cache::sync::Cache;
use serde_json::Value;
use siphasher::sip128::SipHasher13;
use smallvec::SmallVec;

use super::KeyFault;
use super::location::KeyLocation;
use crate::{Clock, RequestView};

const CACHED_TOKENS: usize = 100_000;
/// Bounds the signatures that one request can have checked.
const MAX_TOKENS: usize = 4;

pub(crate) type Tokens = Result<SmallVec<[Arc<Token>; 1]>, KeyFault>;

type Checked = Result<Arc<Token>, Rejection>;

/// Why a token does not count.
#[derive(Clone, Copy)]
pub(crate) enum Rejection {
    Absent,
    Signature,
    Issuer,
    Audience,
    BadTime,
    Expired,
    Early,
}

impl Rejection {
    /// For the operator's log.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Absent => "it has no token",
            Self::Signature => "no key of [jwt] verifies its token",
            Self::Issuer => "its token's `iss` is not `issuer`",
            Self::Audience => "its token's `aud` is not `audience`",
            Self::BadTime => "its token's `exp` or `nbf` is not a number",
            Self::Expired => "its token has expired",
            Self::Early => "its token is not valid yet",
        }
    }
}

pub(crate) struct Verifier {
    spec: Jwt,
    keys: JwtKeys,
    location: KeyLocation,
    /// Those that the rules use.
    claims: BTreeSet<Arc<str>>,
    /// Keyed at random, so that nobody can make a token with the digest of a valid one.
    hasher: SipHasher13,
    /// By digest, whatever the time.
    cache: Cache<u128, Checked, UnitWeighter, foldhash::fast::RandomState>,
    clock: Clock,
}

/// A token with the right signature, issuer and audience.
pub(crate) struct Token {
    /// In seconds since 1970.
    valid: Range<f64>,
    /// An array has an entry for each element.
    claims: Vec<(Arc<str>, String)>,
}

impl Token {
    pub fn claim(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let named = self.claims.iter().filter(move |(it, _)| **it == *name);
        named.map(|(_, value)| value.as_bytes())
    }
}

impl Verifier {
    /// `None` unless the policy has `[jwt]`.
    pub fn new(policy: &Policy, lists: &Lists, clock: &Clock) -> Option<Self> {
        let spec = policy.jwt.clone()?;
        let sources = policy.http.iter().flat_map(|rule| rule.key_sources());
        let claims = sources.filter_map(|source| match source {
            KeySource::Jwt(name) => Some(Arc::from(&**name)),
            _ => None,
        });
        let mut key = [0; 16];
        getrandom::fill(&mut key).expect("Linux always has random bytes");
        Some(Self {
            keys: lists.jwt_keys()?,
            location: KeyLocation::of(&spec.token)?,
            claims: BTreeSet::from_iter(claims),
            hasher: SipHasher13::new_with_key(&key),
            cache: Cache::with(
                CACHED_TOKENS,
                CACHED_TOKENS as u64,
                UnitWeighter,
                Default::default(),
                Default::default(),
            ),
            clock: clock.clone(),
            spec,
        })
    }

    /// Each token that the application might read, if it is valid now.
    pub fn tokens(&self, request: &impl RequestView) -> Tokens {
        let mut tokens = SmallVec::new();
        self.check_each(request, |token| tokens.extend(token))?;
        Ok(tokens)
    }

    /// Why the request has no valid token. `None` if it has one.
    pub fn rejection(&self, request: &impl RequestView) -> Option<Rejection> {
        let mut rejection = Some(Rejection::Absent);
        let note = |token: Checked| rejection = rejection.and(token.err());
        self.check_each(request, note).ok()?;
        rejection
    }

    fn check_each(
        &self,
        request: &impl RequestView,
        mut visit: impl FnMut(Checked),
    ) -> Result<(), KeyFault> {
        let (now, mut seen) = (self.clock.now().utc_nanos as f64 / 1e9, 0);
        self.location.each(request, |value| {
            for text in candidates(&value) {
                seen += 1;
                if seen <= MAX_TOKENS {
                    visit(self.look_up(text).and_then(|token| match now {
                        _ if now >= token.valid.end => Err(Rejection::Expired),
                        _ if now < token.valid.start => Err(Rejection::Early),
                        _ => Ok(token),
                    }));
                }
            }
        });
        match seen {
            ..=MAX_TOKENS => Ok(()),
            _ => Err(KeyFault::TooManyValues),
        }
    }

    fn look_up(&self, text: &[u8]) -> Checked {
        let digest = self.hasher.hash(text).as_u128();
        self.cache.get(&digest).unwrap_or_else(|| {
            let token = self.verify(text).map(Arc::new);
            self.cache.insert(digest, token.clone());
            token
        })
    }

    /// It may have expired.
    pub fn verify(&self, text: &[u8]) -> Result<Token, Rejection> {
        let all = self.keys.verify(text).ok_or(Rejection::Signature)?;
        let is_among = |name, allowed: &[String]| {
            allowed.is_empty() || values(&all, name).iter().any(|it| allowed.contains(it))
        };
        if !is_among("iss", &self.spec.issuers) {
            return Err(Rejection::Issuer);
        }
        if !is_among("aud", &self.spec.audiences) {
            return Err(Rejection::Audience);
        }
        let time = |name, unset| {
            (all.get(name)).map_or(Ok(unset), |it| it.as_f64().ok_or(Rejection::BadTime))
        };
        let leeway = self.spec.leeway.as_secs_f64();
        let valid = time("nbf", f64::MIN)? - leeway..time("exp", f64::MAX)? + leeway;
        let claims = self.claims.iter().flat_map(|name| {
            let values = values(&all, name).into_iter();
            values.map(|value| (name.clone(), value))
        });
        let claims = claims.collect();
        Ok(Token { valid, claims })
    }
}

/// Each word that has a dot, with all up to the next such word, since a signature may have spaces
/// and commas inside. [`super::location::words`] looks at each byte in turn, which is too slow here.
fn candidates(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let ends = memchr3_iter(b' ', b'\t', b',', text).chain([text.len()]);
    let words = ends.scan(0, |start, end| Some(std::mem::replace(start, end + 1)..end));
    let dotted = words.filter(|word| memchr(b'.', &text[word.clone()]).is_some());
    let mut starts = dotted.map(|word| word.start).peekable();
    std::iter::from_fn(move || {
        let start = starts.next()?;
        Some(&text[start..starts.peek().copied().unwrap_or(text.len())])
    })
}

/// The claim's value or elements, as text. A name that starts with `/` is a JSON pointer.
fn values(claims: &Value, name: &str) -> Vec<String> {
    let text = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    };
    match claims.get(name).or_else(|| claims.pointer(name)) {
        Some(Value::Array(elements)) => elements.iter().filter_map(text).collect(),
        // OAuth writes this list with spaces (RFC 8693, 4.2).
        Some(Value::String(scopes)) if name == "scope" => {
            scopes.split(' ').map(String::from).collect()
        }
        value => value.and_then(text).into_iter().collect(),
    }
}
