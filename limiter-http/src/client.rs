//! Finds the client behind trusted proxies.

use std::net::{IpAddr, SocketAddr};

use http::HeaderMap;
use http::header::{FORWARDED, HeaderName};
use limiter_policy::AddressSet;
use limiter_policy::http::ClientAddress;
use smallvec::SmallVec;

use crate::RequestView;

pub(crate) const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// Which peers may name the client, and where they do.
#[derive(Clone, Debug)]
pub struct Trust {
    proxies: AddressSet,
    header: Option<HeaderName>,
}

impl Trust {
    pub fn new(proxies: AddressSet, source: &ClientAddress) -> Self {
        let header = match source {
            ClientAddress::XForwardedFor => Some(X_FORWARDED_FOR),
            ClientAddress::Forwarded => Some(FORWARDED),
            ClientAddress::Header(name) => name.parse().ok(),
            ClientAddress::ProxyProtocol => None,
        };
        Self { proxies, header }
    }

    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.proxies.contains(peer)
    }

    /// The header that names the client; `None` with the PROXY protocol.
    pub fn header(&self) -> Option<&HeaderName> {
        self.header.as_ref()
    }

    pub fn client(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        match &self.header {
            Some(name) => self.client_by(name, peer, headers),
            None => peer,
        }
    }

    pub(crate) fn client_by(&self, name: &HeaderName, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        if !self.trusts(peer) {
            return peer;
        }
        self.client_in(name, peer, crate::view::lines(headers, name))
    }

    /// The rightmost address that no trusted proxy owns, in the `lines` of the header `name`.
    /// An entry that is no address ends the search at the proxy that wrote it: whatever stands to
    /// its left may be the client's own invention.
    pub fn client_in<'a>(
        &self,
        name: &HeaderName,
        peer: IpAddr,
        lines: impl DoubleEndedIterator<Item = &'a [u8]>,
    ) -> IpAddr {
        first_hop_past(|hop| self.trusts(hop), name, peer, lines)
    }

    /// Whether the client's own packets arrive at this host, so that XDP can refuse them: it came
    /// through no proxy, or only through some on this host.
    pub(crate) fn is_direct(&self, request: &impl RequestView) -> bool {
        let is_local = |address: IpAddr| address.to_canonical().is_loopback();
        let (client, mut nearest) = (request.client(), request.socket_peer());
        if let Some(name) = self.header().filter(|_| is_local(nearest)) {
            let lines: SmallVec<[_; 2]> = request.header(name).collect();
            nearest = first_hop_past(is_local, name, nearest, lines.into_iter());
        }
        // A proxy on this host may also name the client in a PROXY header.
        (nearest == client || is_local(nearest)) && !is_local(client) && !self.trusts(client)
    }
}

/// Walks from `peer` towards the client, for as long as `is_passed` holds.
#[inline]
fn first_hop_past<'a>(
    is_passed: impl Fn(IpAddr) -> bool,
    name: &HeaderName,
    peer: IpAddr,
    lines: impl DoubleEndedIterator<Item = &'a [u8]>,
) -> IpAddr {
    let read = if name == FORWARDED {
        forwarded_for
    } else {
        address
    };
    let entries = lines
        .rev()
        .flat_map(|line| line.rsplit(|&byte| byte == b','));
    let mut hops = entries.filter(|entry| !entry.trim_ascii().is_empty());
    let mut client = peer;
    while is_passed(client)
        && let Some(hop) = hops.next().and_then(read)
    {
        client = hop;
    }
    client
}

/// The `for` of one element of `Forwarded` (RFC 7239).
fn forwarded_for(element: &[u8]) -> Option<IpAddr> {
    element.split(|&byte| byte == b';').find_map(|pair| {
        let (name, value) = pair.trim_ascii().split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then(|| address(value))?
    })
}

/// An address, perhaps with quotes, brackets or a port.
fn address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry.trim_ascii()).ok()?.trim_matches('"');
    if let Some(bracketed) = text.strip_prefix('[') {
        return bracketed.split_once(']')?.0.parse().ok();
    }
    let with_port = || text.parse::<SocketAddr>().ok().map(|socket| socket.ip());
    text.parse().ok().or_else(with_port)
}
