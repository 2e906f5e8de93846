//! The ports that this namespace serves.

use std::fs;

/// The local ports of `udp` or `tcp` sockets that have no peer: servers and listeners.
pub fn unconnected_ports(protocol: &str) -> Vec<u16> {
    // Rows are `slot local:port remote:port …`, in hexadecimal. Without IPv6 there is no second file.
    let tables = ["", "6"]
        .map(|family| fs::read_to_string(format!("/proc/thread-self/net/{protocol}{family}")));
    let port = |end: &str| u16::from_str_radix(end.split_once(':')?.1, 16).ok();
    let unconnected = |row: &str| {
        let mut ends = row.split_whitespace().skip(1).map(port);
        let (local, remote) = (ends.next()??, ends.next()??);
        (remote == 0).then_some(local)
    };
    tables
        .iter()
        .flatten()
        .flat_map(|table| table.lines())
        .filter_map(unconnected)
        .collect()
}
