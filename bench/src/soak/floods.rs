//! The soak's packets: from one source, from random sources, and from a denied one.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use limiter_tests::address::Family::{self, V4};
use limiter_tests::{Flood, Lab, Packet};

use super::Sum;

const ONE_PORT: u16 = 5001;
const RANDOM_PORT: u16 = 5002;
/// Between one flood's packets.
const GAP: Duration = Duration::from_micros(300);

pub fn denied() -> IpAddr {
    V4.caller(67)
}

pub fn policy() -> String {
    let rule = |name, port, per, rate| {
        format!(
            "[[packet]]\nname = '{name}'\ntraffic = ['udp']\nports = [{port}]\nper = '{per}'
            rate = '{rate}/s'\nburst = {rate}\n"
        )
    };
    rule("one", ONE_PORT, "address", 100)
        + &rule("each", RANDOM_PORT, "address", 10)
        + &rule("all", RANDOM_PORT, "total", 1000)
}

pub struct Floods<'a> {
    lab: &'a Lab,
    servers: [UdpSocket; 2],
    /// From one source, from random ones, and from the denied one.
    sent: [u64; 3],
    received: u64,
}

impl<'a> Floods<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let servers = [ONE_PORT, RANDOM_PORT].map(|port| {
            let socket = lab.host.udp(([0; 16], port));
            socket.set_nonblocking(true).expect("not blocking");
            socket
        });
        Self {
            lab,
            servers,
            sent: [0; 3],
            received: 0,
        }
    }

    pub fn during(&mut self, work: impl FnOnce()) {
        let packets: [fn() -> Packet; 3] = [
            || Packet::udp(V4.caller(66), ONE_PORT),
            || Packet::udp(Family::BOTH[fastrand::usize(..2)].spoofed(), RANDOM_PORT),
            || Packet::udp(denied(), ONE_PORT),
        ];
        let floods =
            packets.map(|next| Flood::paced(&self.lab.client, GAP, move || next().frame()));
        work();
        for (sent, flood) in self.sent.iter_mut().zip(floods) {
            *sent += flood.stop().frames;
        }
        // Waits for whatever is still on the link.
        self.lab.deliver(&[]);
        for server in &self.servers {
            self.received += std::iter::from_fn(|| server.recv(&mut [0]).ok()).count() as u64;
        }
    }

    pub fn finish(self) -> [Sum; 4] {
        let status = self.lab.status();
        let [one, each, all] = ["one", "each", "all"].map(|name| status.rule(name));
        let [from_one, from_random, from_denied] = self.sent;
        [
            Sum::new("packets from one source", from_one, one.seen()),
            Sum::new(
                "packets from random sources",
                from_random,
                all.seen() + each.refused,
            ),
            Sum::new(
                "packets from a denied source",
                from_denied,
                status.packets.denied,
            ),
            Sum::new(
                "packets that reached a socket, and those admitted",
                self.received,
                one.admitted + all.admitted,
            ),
        ]
    }
}
