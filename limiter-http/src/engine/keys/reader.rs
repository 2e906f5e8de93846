//! Reads one source of keys, whatever its kind.

use std::borrow::Cow;
use std::sync::Arc;

use limiter_policy::http::{KeyOptions, KeySource, fold};

use super::field::Field;
use super::{KeyFault, KeyLocation};
use crate::engine::subject::Subject;
use crate::{Caller, RequestView};

pub(super) struct KeyReader {
    pub source: Source,
    pub folds: bool,
}

pub(super) enum Source {
    Head(KeyLocation),
    Body { field: Arc<Field>, max_bytes: u64 },
    Claim(String),
    Path,
    Host,
}

impl KeyReader {
    pub fn new(source: &KeySource, options: KeyOptions) -> Self {
        let body = |field| Source::Body {
            field: Arc::new(field),
            max_bytes: options.max_body,
        };
        Self {
            source: match source {
                KeySource::Form(name) => body(Field::of_form(name)),
                KeySource::Json(pointer) => body(Field::of_json(pointer)),
                KeySource::Jwt(name) => Source::Claim(name.clone()),
                KeySource::Path => Source::Path,
                KeySource::Host => Source::Host,
                _ => Source::Head(KeyLocation::of(source).expect("the others are in the head")),
            },
            folds: options.folds(source),
        }
    }

    /// Visits each value that the application might read. A value may be empty.
    #[inline]
    pub fn each(
        &self,
        subject: &Subject<impl RequestView>,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<(), KeyFault> {
        let request = subject.request;
        match &self.source {
            Source::Head(location) => location.each(request, |value| visit(&value)),
            Source::Body { field, max_bytes } => {
                if request.body()?.len() as u64 > *max_bytes {
                    return Err(KeyFault::TooLarge);
                }
                subject.values(field)?.iter().for_each(|it| visit(it));
            }
            Source::Claim(name) => {
                let tokens = subject.tokens()?.iter();
                tokens.flat_map(|token| token.claim(name)).for_each(visit);
            }
            Source::Path => visit(subject.path()),
            Source::Host => visit(subject.host()),
        }
        Ok(())
    }

    #[inline]
    pub fn normal<'v>(&self, value: &'v [u8]) -> Cow<'v, [u8]> {
        if self.folds {
            fold(value)
        } else {
            value.into()
        }
    }

    /// Whom a value is charged to. `None` if it is empty.
    #[inline]
    pub fn caller(&self, value: &[u8]) -> Option<Caller> {
        let key = self.normal(value);
        (!key.is_empty()).then(|| match &self.source {
            Source::Head(location) => location.caller(&key),
            _ => Caller::of_key(&key),
        })
    }
}
