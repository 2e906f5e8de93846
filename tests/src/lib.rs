//! Throwaway networks for running the `limiter` binary against a real kernel.
//!
//! A test starts with `let Some(lab) = Lab::new() else { return };`. Everything here panics on
//! failure, with the command and what it printed.

pub mod address;
pub mod browser;
pub mod examples;
mod flood;
pub mod http;
mod jwt;
mod lab;
mod namespace;
pub mod napi;
mod packet;
mod pcap;
mod process;
mod program;
mod redis;
pub mod scrape;
pub mod sessions;
mod skip;
mod status;
mod visitors;
mod wire;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use flood::{Flood, Sent};
pub use jwt::jwt;
pub use lab::{Lab, limiter_binary};
pub use namespace::{Namespace, cpus, pin_to_cpu};
pub use packet::{Packet, Tcp};
pub use pcap::pcap;
pub use process::{Background, Outcome, children, cpu_nanos, resident_kilobytes};
pub use program::{Program, Verdict, XDP_DROP};
pub use redis::Redis;
pub use skip::{cannot_run, corpus, installed, is_root, released_binary};
pub use status::{Counts, Status};
pub use visitors::{SpoofedFlood, Visitors, Visits};
pub use wire::{Tap, packet_socket};

/// How long anything may take before it counts as hung: emulation on a busy machine is slow.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep(Duration::from_millis(20));
    }
}
