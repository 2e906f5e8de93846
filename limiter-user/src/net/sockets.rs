//! This namespace's UDP sockets.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;

pub struct UdpSocket {
    pub port: u16,
    pub has_peer: bool,
    pub is_loopback: bool,
}

pub fn udp() -> impl Iterator<Item = UdpSocket> {
    // Without IPv6 there is no table for it.
    let files = ["udp", "udp6"].map(|it| File::open(format!("/proc/thread-self/net/{it}")));
    let rows = |file| BufReader::new(file).lines().map_while(Result::ok).skip(1);
    // After a heading, rows are `slot local:port remote:port …`, in hexadecimal.
    files
        .into_iter()
        .flatten()
        .flat_map(rows)
        .filter_map(|row| {
            let port = |end: &str| u16::from_str_radix(end.split_once(':')?.1, 16).ok();
            let mut ends = row.split_whitespace().skip(1);
            let (local, remote) = (ends.next()?, ends.next()?);
            Some(UdpSocket {
                port: port(local)?,
                has_peer: port(remote)? != 0,
                is_loopback: address(local)?.to_canonical().is_loopback(),
            })
        })
}

/// An address is written as 32-bit words in the host's byte order.
fn address(end: &str) -> Option<IpAddr> {
    let bytes = hex::decode(end.split_once(':')?.0).ok()?;
    let words = bytes.as_chunks().0.iter();
    let octets = Vec::from_iter(words.flat_map(|it| u32::from_be_bytes(*it).to_ne_bytes()));
    match <[u8; 4]>::try_from(&*octets) {
        Ok(v4) => Some(v4.into()),
        Err(_) => Some(<[u8; 16]>::try_from(octets).ok()?.into()),
    }
}
