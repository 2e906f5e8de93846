//! What the server counts and reports.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerCounts {
    /// Client connections that are open now.
    pub connections: u64,
    /// Client connections that were closed to stay within the open-file limit.
    pub evicted_connections: u64,
    /// Requests that were not valid HTTP, or were past a limit on size or time.
    pub bad_requests: u64,
    /// Responses of 502.
    pub upstream_failures: u64,
    /// Responses of 504.
    pub upstream_timeouts: u64,
}

/// Something that is counted, and logged now and then.
#[derive(Clone, Copy)]
pub enum Event {
    Evicted,
    BadRequest,
    UpstreamFailure,
    UpstreamTimeout,
    CostMissed,
    AcceptFailure,
}

pub const EVENTS: usize = Event::AcceptFailure as usize + 1;

#[derive(Default)]
pub struct Counters([AtomicU64; EVENTS]);

impl Counters {
    pub fn add(&self, event: Event, count: u64) {
        self.0[event as usize].fetch_add(count, Relaxed);
    }

    pub fn snapshot(&self, connections: u64) -> ServerCounts {
        let count = |event| self.0[event as usize].load(Relaxed);
        ServerCounts {
            connections,
            evicted_connections: count(Event::Evicted),
            bad_requests: count(Event::BadRequest),
            upstream_failures: count(Event::UpstreamFailure),
            upstream_timeouts: count(Event::UpstreamTimeout),
        }
    }
}
