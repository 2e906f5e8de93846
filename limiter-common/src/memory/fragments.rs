//! The verdicts on first fragments, for the later ones, which carry no ports.
//!
//! ```text
//!  63   40 39      32 31    0
//! | tag   | allowance | rules |
//! ```

use bytemuck::Zeroable;

use crate::hash::Hash;
use crate::machine::Shared;
use crate::packet::Packet;
use crate::rules::RuleMask;
use crate::word::Word;

/// Enough for the largest datagram over the smallest MTU in use, 576.
pub const MOST_FRAGMENTS: u64 = 128;
const REFUSED: u64 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstFragment {
    /// It passed, and was charged to these rules.
    Passed(RuleMask),
    Refused,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Fragments([Word; 1 << 16]);

#[inline(always)]
fn key(shared: &Shared, packet: &Packet) -> Hash {
    shared
        .secret
        .pair(packet.source, packet.destination, packet.datagram.into())
}

impl Fragments {
    #[inline(always)]
    pub fn note(&self, shared: &Shared, packet: &Packet, first: FirstFragment) {
        let key = key(shared, packet);
        let verdict = match first {
            FirstFragment::Passed(rules) => MOST_FRAGMENTS << 32 | u64::from(rules.0),
            FirstFragment::Refused => REFUSED << 32,
        };
        key.pick(&self.0).set(key.0 << 40 | verdict);
    }

    /// `None` for an orphan, or for more fragments than one datagram has.
    #[inline(always)]
    pub fn follow(&self, shared: &Shared, packet: &Packet) -> Option<FirstFragment> {
        let key = key(shared, packet);
        let place = key.pick(&self.0);
        let word = place.get();
        if (word ^ key.0 << 40) >> 40 != 0 {
            return None;
        }
        match word >> 32 & 0xff {
            0 => None,
            REFUSED => Some(FirstFragment::Refused),
            _ => {
                place.set(word - (1 << 32));
                Some(FirstFragment::Passed(RuleMask(word as u32)))
            }
        }
    }
}
