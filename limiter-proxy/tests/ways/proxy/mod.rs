//! The proxy as a proxy. The tests play the upstream themselves.

mod against_hyper;
mod bodies;
mod connections;
mod failures;
mod fast_path;
mod headers;
mod protocols;
mod quotas;
mod reloads;
mod targets;

use std::net::TcpListener;

use limiter_tests::http::{Connection, Message};

use crate::rig::{Rig, loopback};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

struct Upstream(TcpListener);

impl Upstream {
    fn accept(&self) -> Connection {
        Connection::over(self.0.accept().unwrap().0)
    }
}

fn proxy(policy: &str, settings: &str) -> (Rig, Upstream) {
    let (listener, address) = loopback();
    (Rig::before(address, policy, settings), Upstream(listener))
}

/// A request that has reached the upstream: the client, the upstream's end, and what it got.
fn in_flight(rig: &Rig, upstream: &Upstream, request: &str) -> (Connection, Connection, Message) {
    let mut client = rig.connect();
    client.send(request);
    let mut served = upstream.accept();
    let request = served.read_head().unwrap();
    (client, served, request)
}
