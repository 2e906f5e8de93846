//! An immutable map from address ranges to values, in an array of cache lines.
//!
//! An address is read 32 bits at a time. Its top bits index a first node directly, which for
//! IPv4 nearly always holds the answer. Where it cannot, it is the root of an 8-way search tree,
//! whose leaves hold values or, for IPv6, the root for the address's next 32 bits.

use bytemuck::{Pod, Zeroable};

use crate::address::{Address, Family};
use crate::machine::{Fault, Machine};

pub const FAN_OUT: usize = 8;
/// The most nodes that one lookup reads. Ten million boundaries need no more, however they lie.
const MAX_DEPTH: u32 = 32;

/// `links[i]` covers from `starts[i]` up to the next start. Spare places repeat the last.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Node {
    pub starts: [u32; FAN_OUT],
    pub links: [Link; FAN_OUT],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Link(u32);

impl Link {
    const NODE: u32 = 1 << 31;
    const NEXT_WORD: u32 = 1 << 30;

    /// `value` is below 2^30.
    pub const fn value(value: u32) -> Self {
        Self(value)
    }

    pub const fn node(index: u32) -> Self {
        Self(Self::NODE | index)
    }

    pub const fn next_word(index: u32) -> Self {
        Self(Self::NODE | Self::NEXT_WORD | index)
    }
}

/// The directly indexed nodes of one family: 2^`bits` of them, from `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Root {
    pub first: u32,
    pub bits: u32,
}

impl Node {
    #[inline(always)]
    fn follow(&self, word: u32) -> Link {
        let mut place = 0;
        for step in [4, 2, 1] {
            if self.starts[(place + step) % FAN_OUT] <= word {
                place += step;
            }
        }
        self.links[place % FAN_OUT]
    }
}

/// The value of `address` in the tree in `slot`.
#[inline(always)]
pub fn find(
    machine: &impl Machine,
    slot: u32,
    root: Root,
    family: Family,
    address: Address,
) -> Option<u32> {
    let Address { mut high, mut low } = address;
    if family == Family::V4 {
        high = low << 32;
    }
    let mut index = root.first + ((high >> 32) >> (32 - root.bits)) as u32;
    for _ in 0..MAX_DEPTH {
        let Some(node) = machine.node(slot, index) else {
            break;
        };
        let Link(link) = node.follow((high >> 32) as u32);
        if link & Link::NODE == 0 {
            return Some(link);
        }
        if link & Link::NEXT_WORD != 0 {
            (high, low) = (high << 32 | low >> 32, low << 32);
        }
        index = link & !(Link::NODE | Link::NEXT_WORD);
    }
    machine.report(Fault::MissingTree { slot });
    None
}
