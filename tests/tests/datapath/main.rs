//! The packet decision on a simulated clock, for what takes minutes or millions of packets.

mod control;
mod flows;
mod keys;
mod ranks;
mod repeats;
mod sessions;

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use limiter_common::compile::Simulator;
use limiter_common::verdict::Verdict;
use limiter_policy::compile::compile;
use limiter_policy::{Lists, Policy};
use limiter_tests::Packet;

struct Host {
    simulator: Simulator,
    now: Duration,
}

impl Host {
    fn new(policy: &str) -> Self {
        let policy = Policy::parse(policy, Path::new("limiter.toml")).unwrap();
        Self {
            simulator: Simulator::new(compile(&policy, &Lists::default()).unwrap()),
            now: Duration::from_secs(100),
        }
    }

    /// One rule, which earns no token in a test.
    fn with_quota(burst: u32, keys: &str) -> Self {
        Self::new(&format!(
            "[[packet]]\nname = 'r'\nrate = '1/day'\nburst = {burst}\n{keys}"
        ))
    }

    fn verdict(&mut self, frame: &[u8]) -> Verdict {
        self.simulator.ingress(frame, self.now).unwrap()
    }

    fn passes(&mut self, packet: &Packet) -> bool {
        self.verdict(&packet.frame()).passes()
    }

    fn count(&mut self, frames: &[Vec<u8>]) -> usize {
        let passed = frames.iter().filter(|it| self.verdict(it).passes());
        passed.count()
    }

    fn send(&mut self, packet: &Packet) {
        self.simulator.egress(&packet.frame(), self.now);
    }

    /// Sends `payload` back to where `request` came from.
    fn answer(&mut self, request: &Packet, payload: impl Into<Vec<u8>>) {
        self.send(&request.clone().reversed().payload(payload));
    }
}

fn stranger(number: u32) -> IpAddr {
    IpAddr::V4((0x6440_0000 + number % (1 << 22)).into())
}

fn noise(bytes: usize) -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::u8(1..))
        .take(bytes)
        .collect()
}
