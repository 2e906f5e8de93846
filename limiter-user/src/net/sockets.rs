//! The ports that this namespace serves.

use std::fs::File;
use std::io::{BufRead, BufReader};

/// The ports of UDP sockets that have no peer.
pub fn udp_servers() -> impl Iterator<Item = u16> {
    ["udp", "udp6"].into_iter().flat_map(rows).flatten()
}

pub fn tcp_listeners() -> impl Iterator<Item = u16> {
    // The kernel lists them first, and under a flood a million connections may follow.
    let listeners = |table| rows(table).map_while(|port| port);
    ["tcp", "tcp6"].into_iter().flat_map(listeners)
}

/// For each socket, its port if it has no peer. Without IPv6 there is no table for it.
fn rows(table: &str) -> impl Iterator<Item = Option<u16>> {
    let file = File::open(format!("/proc/thread-self/net/{table}"));
    let lines = file.into_iter().flat_map(|it| BufReader::new(it).lines());
    // After a heading, rows are `slot local:port remote:port …`, in hexadecimal.
    lines.map_while(Result::ok).skip(1).map(|row| {
        let port = |end: &str| u16::from_str_radix(end.split_once(':')?.1, 16).ok();
        let mut ends = row.split_whitespace().skip(1).map(port);
        let (local, remote) = (ends.next()??, ends.next()??);
        (remote == 0).then_some(local)
    })
}
