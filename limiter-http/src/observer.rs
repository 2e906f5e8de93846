//! Lets the owner of a limiter see the requests that its rules could count.

use std::net::IpAddr;

use http::header::USER_AGENT;

use crate::{Listing, Moment, RequestView};

/// It is called on the request's own path, so it must not wait.
pub trait Observer: Send + Sync {
    /// How many requests the next one would stand for, or `None` to pass over it.
    fn weight(&self) -> Option<u32>;
    fn observe(&self, request: Observed<'_>, weight: u32);
}

#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub at: Moment,
    /// After any trusted proxies.
    pub client: IpAddr,
    pub target: &'a [u8],
    pub user_agent: &'a [u8],
}

#[inline]
pub(crate) fn offer(
    observer: &dyn Observer,
    request: &impl RequestView,
    listing: Listing,
    at: Moment,
) {
    if listing == Listing::Unlisted
        && let Some(weight) = observer.weight()
    {
        let observed = Observed {
            at,
            client: request.client(),
            target: request.target(),
            user_agent: request.header(&USER_AGENT).next().unwrap_or_default(),
        };
        observer.observe(observed, weight);
    }
}
