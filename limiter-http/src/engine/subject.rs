//! A request as patterns see it.

use std::borrow::Cow;
use std::cell::OnceCell;

use limiter_policy::http::normal;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, percent_encode};

use crate::RequestView;

/// A request, with each normal form worked out at most once.
pub(crate) struct Subject<'r, R> {
    pub request: &'r R,
    path: OnceCell<Cow<'r, [u8]>>,
    host: OnceCell<Cow<'r, [u8]>>,
}

impl<'r, R: RequestView> Subject<'r, R> {
    #[inline]
    pub fn new(request: &'r R) -> Self {
        Self {
            request,
            path: OnceCell::new(),
            host: OnceCell::new(),
        }
    }

    #[inline]
    pub fn path(&self) -> &[u8] {
        self.path
            .get_or_init(|| normal::path(self.request.target()))
    }

    pub fn host(&self) -> &[u8] {
        self.host.get_or_init(|| {
            let (in_target, _) = normal::split_authority(self.request.target());
            normal::host(in_target.unwrap_or_else(|| self.request.host()))
        })
    }

    /// The request as an application reads it that takes `..` for a name, as most routers do:
    /// `/api/user/..%2f..` is in `/api/*` for them. `None` if its path, so far as anything has
    /// asked for it, has no such segment.
    #[inline]
    pub fn unresolved(&self) -> Option<Self> {
        let Some(Cow::Owned(_)) = self.path.get() else {
            return None;
        };
        Some(Self {
            path: Cow::from(without_climbing(self.request.target())?).into(),
            ..Self::new(self.request)
        })
    }

    /// Whether `holds` of the path, by either reading.
    pub fn any_path(&self, holds: impl Fn(&[u8]) -> bool) -> bool {
        holds(self.path()) || self.unresolved().is_some_and(|it| holds(it.path()))
    }
}

/// The normal form of a target's path with a plain name for each `..`, if it has any.
#[cold]
fn without_climbing(target: &[u8]) -> Option<Vec<u8>> {
    let (_, target) = normal::split_authority(target);
    let decoded = Cow::from(percent_decode(
        target.split(|byte| b"?#".contains(byte)).next()?,
    ));
    let segments = || decoded.split(|byte| b"/\\".contains(byte));
    let climbs = |segment: &[u8]| matches!(segment, [b'.', b'.'] | [b'.', b'.', b';', ..]);
    segments().any(climbs).then(|| {
        let named = segments().map(|segment| if climbs(segment) { b"_" } else { segment });
        let path = named.collect::<Vec<_>>().join(&b'/');
        normal::path(
            percent_encode(&path, NON_ALPHANUMERIC)
                .to_string()
                .as_bytes(),
        )
        .into_owned()
    })
}
