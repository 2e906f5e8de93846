//! What the decision needs from wherever it runs: a clock, tables and atomic operations.

use bytemuck::Zeroable;

use crate::bucket::Ticks;
use crate::generation::Generation;
use crate::hash::Secret;
use crate::memory::Memory;
use crate::packet::Packet;
use crate::rules::RuleSet;
use crate::samples::SampleRing;
use crate::table::Set;
use crate::tree::Node;
use crate::word::{Atomics, Word};

/// Names the pinned maps. It changes with the shape or meaning of anything in them.
pub const LAYOUT_VERSION: u32 = 1;

/// Everything of fixed size that outlives a policy. All zeros is valid, and refuses nothing.
#[derive(Zeroable)]
#[repr(C)]
pub struct Shared {
    pub generation: Generation,
    /// The monotonic clock's nanoseconds when this was made.
    pub epoch: Word,
    pub secret: Secret,
    pub memory: Memory,
    pub samples: SampleRing,
    /// Names the saved state that `generation` carries out. Only userspace reads it.
    pub published: Word,
}

/// Something that should not happen. The packet passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    MissingTable { slot: u32 },
    MissingTree { slot: u32 },
}

pub trait Machine: Atomics {
    fn shared(&self) -> &Shared;
    fn rule_set(&self, slot: u32) -> Option<&RuleSet>;
    fn node(&self, tree_slot: u32, index: u32) -> Option<&Node>;
    fn set(&self, table_slot: u32, index: u32) -> Option<&Set>;
    fn monotonic_nanos(&self) -> u64;

    /// A number that is free to read, and changes at least every 10 ms.
    fn scheduler_tick(&self) -> u64 {
        self.monotonic_nanos()
    }

    /// Whether this host has a connected TCP socket that `packet` would be delivered to.
    fn has_socket_for(&self, _packet: &Packet) -> bool {
        false
    }

    /// Lets the kernel programs keep `value` on the stack. With BPF's ten registers, the compiler
    /// would otherwise shuffle each of its fields at every branch.
    fn keep_in_memory<T>(_value: &mut T) {}

    fn report(&self, _fault: Fault) {}

    #[inline(always)]
    fn now(&self) -> Ticks {
        Ticks::from_nanos(
            self.monotonic_nanos()
                .wrapping_sub(self.shared().epoch.get()),
        )
    }
}
