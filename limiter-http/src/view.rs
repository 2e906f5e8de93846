//! What the engine needs to know of a request, wherever that request is kept.

use std::net::IpAddr;

use http::HeaderMap;
use http::header::{
    ACCESS_CONTROL_REQUEST_METHOD, AUTHORIZATION, CONTENT_LENGTH, COOKIE, HOST, HeaderName, ORIGIN,
    TRANSFER_ENCODING,
};
use http::request::Parts;
use limiter_common::rate::Cost;

use crate::{KeyFault, Origin};

/// A borrowed request: a live one, or a line of a log. The engine asks only for what the rules
/// use, and puts it into normal form itself.
pub trait RequestView {
    /// The client, after any trusted proxies.
    fn client(&self) -> IpAddr;

    /// The other end of the connection, whatever any header says.
    fn socket_peer(&self) -> IpAddr {
        self.client()
    }

    fn method(&self) -> &[u8] {
        b""
    }

    /// The path and query as they were sent, or an absolute URL.
    fn target(&self) -> &[u8] {
        b""
    }

    /// The `Host` as it was sent. An absolute URL in the target wins over it.
    fn host(&self) -> &[u8] {
        b""
    }

    /// Each line of this header, in order.
    fn header(&self, _name: &HeaderName) -> impl Iterator<Item = &[u8]> {
        std::iter::empty()
    }

    /// Whether the method only reads, or is unknown.
    fn is_safe(&self) -> bool {
        matches!(self.method(), b"GET" | b"HEAD" | b"OPTIONS" | b"")
    }

    /// Whether it is a CORS preflight as browsers send one, with no credentials and no body.
    #[inline]
    fn is_preflight(&self) -> bool {
        let has = |name: &HeaderName| self.header(name).next().is_some();
        self.method() == b"OPTIONS"
            && [ORIGIN, ACCESS_CONTROL_REQUEST_METHOD].iter().all(has)
            && ![AUTHORIZATION, COOKIE, TRANSFER_ENCODING].iter().any(has)
            && self.header(&CONTENT_LENGTH).all(|length| length == b"0")
    }

    /// The whole body, which is empty if there is none.
    fn body(&self) -> Result<&[u8], KeyFault> {
        Err(KeyFault::Unseen)
    }

    /// The key for rules with `per = "app"`.
    fn app_key(&self) -> Option<&[u8]> {
        None
    }

    /// Replaces the cost that the rules would give.
    fn cost(&self) -> Option<Cost> {
        None
    }
}

/// A request of which only the client is known.
impl RequestView for IpAddr {
    #[inline]
    fn client(&self) -> IpAddr {
        *self
    }
}

/// Each line of one header.
pub fn lines<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl DoubleEndedIterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .map(|line| line.as_bytes())
}

/// A request that reached the layer or the proxy.
pub struct LiveRequest<'a> {
    pub head: &'a Parts,
    pub origin: &'a Origin,
    pub client: IpAddr,
}

impl RequestView for LiveRequest<'_> {
    fn client(&self) -> IpAddr {
        self.client
    }

    fn socket_peer(&self) -> IpAddr {
        self.origin.socket_peer
    }

    fn method(&self) -> &[u8] {
        self.head.method.as_str().as_bytes()
    }

    fn target(&self) -> &[u8] {
        let target = self.head.uri.path_and_query();
        target.map_or(b"", |target| target.as_str().as_bytes())
    }

    fn host(&self) -> &[u8] {
        match self.head.uri.authority() {
            Some(authority) => authority.as_str().as_bytes(),
            None => self.header(&HOST).next().unwrap_or_default(),
        }
    }

    fn header(&self, name: &HeaderName) -> impl Iterator<Item = &[u8]> {
        lines(&self.head.headers, name)
    }

    fn body(&self) -> Result<&[u8], KeyFault> {
        let body = self.origin.body.as_ref().map_err(|&fault| fault)?;
        Ok(body.as_deref().unwrap_or_default())
    }

    fn app_key(&self) -> Option<&[u8]> {
        self.origin.key.as_deref()
    }

    fn cost(&self) -> Option<Cost> {
        self.origin.cost
    }
}
