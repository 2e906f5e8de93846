//! A policy's address lists, laid out so that looking one address up reads almost none of them.
//!
//! ```text
//! one line of JSON: [[name, IPv4 ranges, IPv6 ranges], …]
//! then each list's ranges, IPv4 first, in order: first and last address, big-endian
//! ```

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;
use std::os::unix::fs::FileExt;

use limiter_policy::text::format_prefix;
use limiter_policy::{Addresses, Lists};

pub fn to_bytes(lists: &Lists) -> Vec<u8> {
    let sets = || (lists.counts()).filter_map(|(name, _)| Some((name, lists.get(name)?)));
    let header: Vec<_> = sets()
        .map(|(name, set)| (name, set.v4().len(), set.v6().len()))
        .collect();
    let mut bytes = format!("{}\n", serde_json::json!(header)).into_bytes();
    for (_, set) in sets() {
        for (first, last) in set.v4() {
            bytes.extend_from_slice([first.to_be_bytes(), last.to_be_bytes()].as_flattened());
        }
        for (first, last) in set.v6() {
            bytes.extend_from_slice([first.to_be_bytes(), last.to_be_bytes()].as_flattened());
        }
    }
    bytes
}

/// The names of the lists that hold `address`.
pub fn holding(index: &File, address: IpAddr) -> io::Result<Vec<String>> {
    let mut header = String::new();
    let mut start = BufReader::new(index).read_line(&mut header)? as u64;
    let mut names = Vec::new();
    for (name, v4, v6) in serde_json::from_str::<Vec<(String, u64, u64)>>(&header)? {
        let is_held = match address {
            IpAddr::V4(address) => search(index, start, v4, address.octets())?,
            IpAddr::V6(address) => search(index, start + 8 * v4, v6, address.octets())?,
        };
        names.extend(is_held.then_some(name));
        start += 8 * v4 + 32 * v6;
    }
    Ok(names)
}

/// What in `addresses` covers `address`, as the policy writes it. `lists` are those that hold it.
pub fn covering(addresses: &Addresses, address: IpAddr, lists: &[String]) -> Vec<String> {
    let prefixes = addresses.prefixes.iter().filter(|it| it.contains(&address));
    let named = addresses.lists.iter().filter(|it| lists.contains(it));
    prefixes
        .map(|it| format_prefix(*it))
        .chain(named.map(|it| format!("@{it}")))
        .collect()
}

fn search<const N: usize>(
    index: &File,
    start: u64,
    ranges: u64,
    address: [u8; N],
) -> io::Result<bool> {
    let (mut low, mut high) = (0, ranges);
    while low < high {
        let middle = low.midpoint(high);
        let mut range = [[0; N]; 2];
        index.read_exact_at(range.as_flattened_mut(), start + middle * 2 * N as u64)?;
        match range {
            [first, _] if address < first => high = middle,
            [_, last] if address > last => low = middle + 1,
            _ => return Ok(true),
        }
    }
    Ok(false)
}
