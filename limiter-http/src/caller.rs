//! Who a rule charges.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use limiter_policy::Prefix;
use limiter_policy::text::format_prefix;
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;

/// One bucket's owner: everyone, a network, or the digest of a key. It never holds a key itself,
/// and is the same on every machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Caller {
    high: u64,
    low: u64,
    kind: Kind,
    prefix_len: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Kind {
    Everyone,
    V4,
    V6,
    Key,
    Customer,
}

/// The address by which a client is counted and banned. NAT64's well-known prefix (RFC 6052) puts
/// all of IPv4 in one /64, so a client in it is the IPv4 address inside.
#[inline]
pub(crate) fn counted_address(client: IpAddr) -> IpAddr {
    const NAT64: u128 = 0x0064_ff9b << 64;
    match client {
        IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64 => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => client.to_canonical(),
    }
}

impl Caller {
    pub const EVERYONE: Self = Self::new(Kind::Everyone, 0, 0);

    #[inline]
    const fn new(kind: Kind, bits: u128, prefix_len: u8) -> Self {
        Self {
            high: (bits >> 64) as u64,
            low: bits as u64,
            kind,
            prefix_len,
        }
    }

    /// The network of this width around `address`.
    #[inline]
    pub fn of_address(address: IpAddr, prefix: Prefix) -> Self {
        match counted_address(address) {
            IpAddr::V4(address) => {
                let host = u32::MAX.unbounded_shr(prefix.v4.into());
                Self::new(Kind::V4, (address.to_bits() & !host).into(), prefix.v4)
            }
            IpAddr::V6(address) => {
                let host = u128::MAX.unbounded_shr(prefix.v6.into());
                Self::new(Kind::V6, address.to_bits() & !host, prefix.v6)
            }
        }
    }

    #[inline]
    pub fn of_key(key: &[u8]) -> Self {
        Self::digest(Kind::Key, key)
    }

    /// The customer that a key list names beside a key. No key can pose as one.
    pub fn of_customer(name: &str) -> Self {
        Self::digest(Kind::Customer, name.as_bytes())
    }

    /// The key that has these two as its parts.
    pub(crate) fn joined(self, next: Self) -> Self {
        let parts = [self, next].map(|it| [it.high, it.low, it.kind as u64].map(u64::to_le_bytes));
        Self::digest(Kind::Key, parts.as_flattened().as_flattened())
    }

    #[inline]
    fn digest(kind: Kind, text: &[u8]) -> Self {
        let digest = SipHasher13::new_with_keys(kind as u64, 0).hash(text);
        Self::new(kind, digest.as_u128(), 0)
    }

    /// `None` unless the caller is told apart by address.
    pub fn network(&self) -> Option<IpNet> {
        let address = match self.kind {
            Kind::V4 => Ipv4Addr::from_bits(self.low as u32).into(),
            Kind::V6 => Ipv6Addr::from_bits(self.bits()).into(),
            Kind::Everyone | Kind::Key | Kind::Customer => return None,
        };
        IpNet::new(address, self.prefix_len).ok()
    }

    pub fn is_customer(&self) -> bool {
        self.kind == Kind::Customer
    }

    /// A number that tells this caller from a rule's others.
    #[inline]
    pub fn bits(&self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }
}

impl Hash for Caller {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u128(self.bits());
    }
}

/// A key shows as eight digits of its digest, which tell it apart and do not give it away.
impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.network(), self.kind) {
            (Some(network), _) => f.write_str(&format_prefix(network)),
            (None, Kind::Key) => write!(f, "key {:08x}", self.high >> 32),
            (None, Kind::Customer) => write!(f, "customer {:08x}", self.high >> 32),
            (None, _) => f.write_str("everyone"),
        }
    }
}
