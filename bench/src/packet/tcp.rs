//! What an ordinary TCP packet pays: one thread sends a byte to and fro over veth.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use anyhow::Result;
use limiter_tests::address::Family::V4;
use limiter_tests::{Lab, Packet, Tcp};

use super::{lab, nftables, protected, rule};
use crate::programs::Programs;
use crate::report::{self, Target};

const PORT: u16 = 80;
/// The differences are a few percent of a round trip, so rounds are short and many.
const ROUNDS: usize = 501;
const TRIPS_A_ROUND: u32 = 100;

struct Connection {
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    fn open(lab: &Lab) -> Result<Self> {
        let listener = lab.host.listen(V4.host_port(PORT));
        let client = lab.client.connect(V4.caller(1), V4.host_port(PORT))?;
        let (server, _) = listener.accept()?;
        server.set_nodelay(true)?;
        Ok(Self { client, server })
    }

    /// Nanoseconds for one packet in and one out.
    fn round_trip(&self) -> f64 {
        let start = Instant::now();
        for _ in 0..TRIPS_A_ROUND {
            for (mut from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
                from.write_all(b"x").expect("sending a byte");
                to.read_exact(&mut [0]).expect("receiving a byte");
            }
        }
        start.elapsed().as_nanos() as f64 / f64::from(TRIPS_A_ROUND)
    }
}

pub fn run() -> Result<()> {
    report::heading("Added to a TCP round trip: one packet in and one out");
    let (bare, tracked, empty, ours) = (lab()?, lab()?, lab()?, protected(&rule("flood", ""))?);
    nftables(
        &tracked,
        "table ip bench { chain input {
        type filter hook input priority filter; ct state established accept; }; }",
    );
    // To run any XDP program on a socket's packet, veth copies it, which a NIC does not. So ours
    // is measured from an empty program.
    let mut programs = Programs::open()?;
    programs.attach("pass_all", &empty.host, "eth0")?;

    let [a, b, c, d] = [&bare, &tracked, &empty, &ours].map(Connection::open);
    let connections = [a?, b?, c?, d?];
    let [bare_trip, tracked_trip, empty_trip, our_trip] =
        report::medians(ROUNDS, connections.each_ref(), |it| it.round_trip());
    let (conntrack, added) = (tracked_trip - bare_trip, our_trip - empty_trip);
    report::figure("the round trip with nothing loaded", bare_trip, "ns");
    report::figure("nftables conntrack adds", conntrack, "ns");
    report::figure(
        "an empty XDP program adds, by veth's copy",
        empty_trip - bare_trip,
        "ns",
    );
    report::figure("ours adds to that", added, "ns");
    report::ratio("ours ÷ conntrack", added / conntrack, Target::AtMost(1.0));

    let port = connections[3].client.local_addr()?.port();
    let segment = Packet::tcp(V4.caller(1), PORT, Tcp::ack())
        .source_port(port)
        .payload(*b"x");
    for (name, program, frame) in [
        (
            "our XDP program alone, in a test run",
            ours.ingress(),
            segment.frame(),
        ),
        (
            "our egress program alone, in a test run",
            ours.egress(),
            segment.reversed().frame(),
        ),
    ] {
        let time = ours.host.run(|| program.repeat(&frame, 1_000_000).duration);
        report::figure(name, time.as_nanos() as f64, "ns");
    }
    Ok(())
}
