//! What a server or an application knows of a request beyond its head.

use std::fmt;
use std::net::IpAddr;

use bytes::Bytes;
use limiter_common::rate::Cost;

use crate::KeyFault;

/// Who sent a request, as far as the server and the application know.
#[derive(Clone)]
pub struct Origin {
    pub(crate) peer: IpAddr,
    /// Differs from `peer` if a PROXY header named that.
    pub(crate) socket_peer: IpAddr,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) cost: Option<Cost>,
    /// `Ok(None)` if the request has no body that a rule needs.
    pub(crate) body: Result<Option<Bytes>, KeyFault>,
}

impl Origin {
    /// `peer` is the other end of the connection. If the policy trusts it, it may name the client.
    pub fn new(peer: IpAddr) -> Self {
        Self {
            peer,
            socket_peer: peer,
            key: None,
            cost: None,
            body: Err(KeyFault::Unread),
        }
    }

    /// The other end of the connection, if a PROXY header named `peer`.
    #[doc(hidden)]
    pub fn with_socket_peer(mut self, socket_peer: IpAddr) -> Self {
        self.socket_peer = socket_peer;
        self
    }

    /// The key for rules with `per = "app"`, such as an account's id.
    #[must_use]
    pub fn with_key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// The request's whole body, for rules with a `form:` or `json:` key. The layer reads axum's
    /// bodies itself; a caller of [`Limiter::handle`](crate::Limiter::handle) gives it here.
    #[must_use]
    pub fn with_body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = Ok(Some(body.into()));
        self
    }

    /// What every matching rule charges for this request, in place of its `costs`.
    #[must_use]
    pub fn with_cost(mut self, cost: u64) -> Self {
        self.cost = Some(Cost(cost));
        self
    }
}

/// Leaves out the key, which may be a secret.
impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut origin = f.debug_struct("Origin");
        origin.field("peer", &self.peer).finish_non_exhaustive()
    }
}
