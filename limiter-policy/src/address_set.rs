//! A set of addresses, as sorted ranges that neither overlap nor touch.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct AddressSet {
    v4: Vec<(u32, u32)>,
    v6: Vec<(u128, u128)>,
}

impl AddressSet {
    /// Takes inclusive `(first, last)` ranges, in any order and overlapping freely.
    pub fn from_ranges(v4: Vec<(u32, u32)>, v6: Vec<(u128, u128)>) -> Self {
        Self {
            v4: merged(v4),
            v6: merged(v6),
        }
    }

    /// The inclusive IPv4 ranges, in order.
    pub fn v4(&self) -> &[(u32, u32)] {
        &self.v4
    }

    /// The inclusive IPv6 ranges, in order.
    pub fn v6(&self) -> &[(u128, u128)] {
        &self.v6
    }

    pub fn is_empty(&self) -> bool {
        self.v4.is_empty() && self.v6.is_empty()
    }

    /// An IPv4-mapped IPv6 address counts as the IPv4 address that it holds.
    pub fn contains(&self, address: IpAddr) -> bool {
        match address.to_canonical() {
            IpAddr::V4(address) => holds(&self.v4, address.into()),
            IpAddr::V6(address) => holds(&self.v6, address.into()),
        }
    }
}

impl FromIterator<IpNet> for AddressSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(prefixes: I) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for prefix in prefixes {
            match prefix {
                IpNet::V4(net) => v4.push((net.network().into(), net.broadcast().into())),
                IpNet::V6(net) => v6.push((net.network().into(), net.broadcast().into())),
            }
        }
        Self::from_ranges(v4, v6)
    }
}

fn merged<T: Copy + Ord + Into<u128>>(mut ranges: Vec<(T, T)>) -> Vec<(T, T)> {
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let joins = next.0.into() <= kept.1.into().saturating_add(1);
        if joins {
            kept.1 = kept.1.max(next.1);
        }
        joins
    });
    ranges
}

fn holds<T: Copy + Ord>(ranges: &[(T, T)], address: T) -> bool {
    let index = ranges.partition_point(|&(_, last)| last < address);
    ranges.get(index).is_some_and(|range| range.0 <= address)
}
