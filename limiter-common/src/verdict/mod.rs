//! The verdict on a packet. The kernel, `replay` and the tests all run [`PacketCtx::decide`].

mod buckets;
mod context;
mod counters;
mod decide;
mod flood_clock;
mod outcome;
mod overdraft;
mod overlay;
mod record;
mod repeat;
pub mod samples;

pub use context::{Datapath, PacketCtx, Scratch, Subprog, SynCookie};
pub use counters::{Counters, PacketCounts};
pub use flood_clock::FloodClock;
pub use outcome::{Reason, Verdict};
pub use overdraft::greatest_overdraft;
pub(crate) use repeat::repeat_refusal;
