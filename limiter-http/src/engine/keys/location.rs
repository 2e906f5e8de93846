//! Finds the values of a header, cookie or query parameter, in every spelling of its name.

use std::borrow::Cow;

use http::header::{AUTHORIZATION, COOKIE, HeaderName};
use limiter_policy::http::KeySource;
use memchr::memchr;
use percent_encoding::percent_decode;

use crate::{Caller, RequestView};

pub(crate) enum KeyLocation {
    /// With its spelling in underscores, which CGI and WSGI servers do not tell from it.
    Header(HeaderName, Option<HeaderName>),
    Cookie(Box<[u8]>),
    Query(Box<[u8]>),
    App,
}

impl KeyLocation {
    /// `None` for the other kinds of source.
    pub fn of(source: &KeySource) -> Option<Self> {
        Some(match source {
            KeySource::Header(name) => {
                let parse = |name: &str| name.parse().expect("the policy admits only valid names");
                let alias = match name.contains('-') {
                    true => name.replace('-', "_"),
                    false => name.replace('_', "-"),
                };
                Self::Header(parse(name), (alias != *name).then(|| parse(&alias)))
            }
            KeySource::Cookie(name) => Self::Cookie(name.as_bytes().into()),
            KeySource::Query(name) => Self::Query(name.as_bytes().into()),
            KeySource::App => Self::App,
            _ => return None,
        })
    }

    /// Visits each value as the application will read it, so that respelling one earns no fresh
    /// bucket. A value may be empty.
    #[inline]
    pub fn each<'r>(&self, request: &'r impl RequestView, mut visit: impl FnMut(Cow<'r, [u8]>)) {
        match self {
            Self::Header(name, alias) => {
                for name in [name].into_iter().chain(alias) {
                    (request.header(name)).for_each(|line| visit(line.trim_ascii().into()));
                }
            }
            Self::Cookie(name) => {
                let cookie = COOKIE;
                for (found, value) in request.header(&cookie).flat_map(|line| pairs(line, b';')) {
                    if is_spelling_of(name, found) {
                        visit(percent_decode(unquoted(value.trim_ascii())).into());
                    }
                }
            }
            Self::Query(name) => each_query_value(request.target(), name, visit),
            Self::App => request.app_key().map(Cow::from).into_iter().for_each(visit),
        }
    }

    /// The value, unless there are none or several that differ.
    pub fn find<'r>(&self, request: &'r impl RequestView) -> Option<Cow<'r, [u8]>> {
        let (mut first, mut all_agree) = (None, true);
        self.each(request, |value| match &first {
            None => first = Some(value),
            Some(first) => all_agree &= *first == value,
        });
        first.filter(|value| all_agree && !value.is_empty())
    }

    /// `Bearer  abc` and `bearer abc` are one credential.
    pub(super) fn without_scheme<'k>(&self, key: &'k [u8]) -> Option<(&'k [u8], &'k [u8])> {
        if !matches!(self, Self::Header(name, _) if name == AUTHORIZATION) {
            return None;
        }
        let (scheme, rest) = key.split_at(key.iter().position(u8::is_ascii_whitespace)?);
        Some((scheme, rest.trim_ascii()))
    }

    pub fn caller(&self, key: &[u8]) -> Caller {
        let is_one_word = |it: &[u8]| {
            [&b"bearer"[..], b"basic"]
                .iter()
                .any(|scheme| it.eq_ignore_ascii_case(scheme))
        };
        Caller::of_key(match self.without_scheme(key) {
            Some((scheme, rest)) if is_one_word(scheme) => words(rest).next().unwrap_or(rest),
            Some((_, rest)) => rest,
            None => key,
        })
    }
}

/// Visits each value that a target's query gives the parameter `name`.
pub(crate) fn each_query_value<'r>(
    target: &'r [u8],
    name: &[u8],
    mut visit: impl FnMut(Cow<'r, [u8]>),
) {
    let Some(start) = memchr(b'?', target) else {
        return;
    };
    for pair in target[start + 1..].split(|&byte| byte == b'&') {
        // Older frameworks also start a parameter at a semicolon.
        let later = memchr(b';', pair).map_or(&[][..], |at| &pair[at..]);
        for (found, value) in pairs(pair, b'&').chain(pairs(later, b';')) {
            if is_spelling_of(name, found) {
                visit(form_decoded(value));
            }
        }
    }
}

/// ASP.NET ignores case, PHP reads a dot or a space as `_`, and `name[]` is an array of `name`.
fn is_spelling_of(name: &[u8], found: &[u8]) -> bool {
    let fold = |byte: &u8| match byte {
        b'.' | b' ' => b'_',
        _ => byte.to_ascii_lowercase(),
    };
    if found.len() < name.len() {
        return false;
    }
    let decoded = form_decoded(found);
    let split = decoded.trim_ascii().split_at_checked(name.len());
    split.is_some_and(|(start, rest)| {
        start.iter().map(fold).eq(name.iter().map(fold))
            && matches!(rest, [] | [b'[', b']'] | [b'[', b'0'..=b'9', ..])
    })
}

/// A name without `=` has an empty value.
pub(super) fn pairs(text: &[u8], separator: u8) -> impl Iterator<Item = (&[u8], &[u8])> {
    let pairs = text.split(move |&byte| byte == separator);
    pairs.filter(|pair| !pair.is_empty()).map(|pair| {
        let equals = pair.iter().position(|&byte| byte == b'=');
        equals.map_or((pair, &[][..]), |at| (&pair[..at], &pair[at + 1..]))
    })
}

pub(super) fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let words = text.split(|byte| matches!(byte, b' ' | b'\t' | b',' | b';' | b'"'));
    words.filter(|word| !word.is_empty())
}

fn unquoted(value: &[u8]) -> &[u8] {
    match value {
        [b'"', inner @ .., b'"'] => inner,
        _ => value,
    }
}

pub(super) fn form_decoded(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_decode(text).into();
    }
    let spaced = text
        .iter()
        .map(|&byte| if byte == b'+' { b' ' } else { byte });
    percent_decode(&spaced.collect::<Vec<u8>>()).collect()
}
