//! Who is who in the lab. Every address is from a range kept for documentation, tests or carriers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The name of the link's end in both namespaces.
pub const INTERFACE: &str = "eth0";
pub const HOST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    /// The protected machine: 192.0.2.1 or 2001:db8::1.
    pub fn host(self) -> IpAddr {
        self.pick([192, 0, 2, 1], [0, 0, 1])
    }

    pub fn host_port(self, port: u16) -> SocketAddr {
        (self.host(), port).into()
    }

    /// The other end of the link, and the host's gateway: 192.0.2.2 or 2001:db8::2.
    pub fn client(self) -> IpAddr {
        self.pick([192, 0, 2, 2], [0, 0, 2])
    }

    /// 198.51.100.N or 2001:db8:1:N::1. Sockets in the client's namespace may bind to these.
    pub fn caller(self, n: u8) -> IpAddr {
        self.pick([198, 51, 100, n], [1, n.into(), 1])
    }

    /// A random source that nobody owns, from 100.64.0.0/10 or 2001:db8:8000::/33.
    pub fn spoofed(self) -> IpAddr {
        let [a, b, c, d] = fastrand::u32(..).to_be_bytes();
        let subnet = [
            u16::from_be_bytes([a | 0x80, b]),
            u16::from_be_bytes([c, d]),
            1,
        ];
        self.pick([100, 64 | (b & 63), c, d], subnet)
    }

    fn pick(self, v4: [u8; 4], [site, subnet, machine]: [u16; 3]) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::from(v4).into(),
            Self::V6 => Ipv6Addr::new(0x2001, 0xdb8, site, subnet, 0, 0, 0, machine).into(),
        }
    }
}
