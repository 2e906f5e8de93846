//! The clock that the kernel programs read.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time since boot, less any suspension. Setting the date does not move it.
pub fn monotonic() -> Duration {
    let now = clock_gettime(ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
