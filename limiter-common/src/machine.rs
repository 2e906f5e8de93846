//! What the decision needs from wherever it runs: a clock, tables and atomic operations.

use bytemuck::Zeroable;

use crate::address::Address;
use crate::bucket::Ticks;
use crate::decision::{Case, Errand, Notes, Step};
use crate::generation::Generation;
use crate::hash::Secret;
use crate::memory::Memory;
use crate::packet::{Frame, Packet};
use crate::reply::cookie::Cookies;
use crate::rules::RuleSet;
use crate::samples::SampleRing;
use crate::table::Set;
use crate::tree::{self, Link, Node};
use crate::word::{Atomics, Word};

/// Names the pinned maps. It changes with the shape or meaning of anything in them.
pub const LAYOUT_VERSION: u32 = 1;
const _: () = assert!(
    size_of::<Shared>() == 22_876_040,
    "a new shape needs a new version"
);

/// Everything of fixed size that outlives a policy. All zeros is valid, and refuses nothing.
#[derive(Zeroable)]
#[repr(C)]
pub struct Shared {
    pub generation: Generation,
    /// The monotonic clock's nanoseconds when this was made.
    pub epoch: Word,
    pub secret: Secret,
    /// Always zero, which the verifier cannot know.
    pub zero: Word,
    /// The kernel programs log what they cannot make sense of until this time, in ticks.
    pub log_until: Word,
    /// Names the saved state that `generation` carries out. Only userspace reads it.
    pub published: Word,
    pub cookies: Cookies,
    pub unused: Word,
    pub memory: Memory,
    pub samples: SampleRing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Socket {
    None,
    Connected,
    /// The segment returns a listener's SYN cookie.
    OwedByCookie,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SynCookie {
    Made {
        cookie: u32,
        mss: u16,
    },
    /// The listener's queue has room, and it accepts no cookies until it has none.
    NotNeeded,
    /// There is no listener in this namespace, or `tcp_syncookies` is off.
    Impossible,
}

pub trait Machine: Atomics + Sized {
    fn shared(&self) -> &Shared;
    fn rule_set(&self, slot: u32) -> Option<&RuleSet>;
    fn node(&self, tree_slot: u32, index: u32) -> Option<&Node>;
    fn set(&self, table_slot: u32, index: u32) -> Option<&Set>;
    fn monotonic_nanos(&self) -> u64;

    /// A number that is free to read, and changes at least every 10 ms.
    fn scheduler_tick(&self) -> u64 {
        self.monotonic_nanos()
    }

    /// What this host has for a TCP segment that is no SYN.
    fn socket_for(&self, _packet: &Packet) -> Socket {
        Socket::None
    }

    /// A cookie that the listener for `syn` will accept. `mss` is the sender's, or zero.
    fn syn_cookie(&self, _syn: &Packet, _mss: u16) -> SynCookie {
        SynCookie::Impossible
    }

    /// Hears of each sampled packet that could not be read.
    fn note_unreadable(&self, _packet: &Packet, _bytes: u32) {}

    #[inline(always)]
    fn now(&self) -> Ticks {
        Ticks::from_nanos(
            self.monotonic_nanos()
                .wrapping_sub(self.shared().epoch.get()),
        )
    }

    // The rest only shape the kernel programs, for the compiler and the verifier.

    /// Calls `work` with zeroed notes. The kernel programs keep them on the stack, since with ten
    /// registers the compiler would shuffle every field at every branch.
    #[inline(always)]
    fn with_notes<R>(&self, work: impl FnOnce(&mut Notes) -> R) -> R {
        work(&mut Notes::zeroed())
    }

    /// [`Case::run`]. In the kernel each errand is a global function, which the verifier checks
    /// once, not once for every way of reaching it.
    #[inline(always)]
    fn run_apart<F: Frame + ?Sized>(errand: Errand, case: &mut Case<'_, Self, F>) -> Step {
        case.run(errand)
    }

    /// [`tree::descend`], likewise.
    #[inline(always)]
    fn descend_apart(&self, slot: u32, link: Link, rest: Address) -> Link {
        tree::descend(self, slot, link, rest)
    }
}
