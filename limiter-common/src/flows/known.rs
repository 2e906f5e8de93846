//! The callers that go first when a shared bucket is empty.

use super::flow::Flow;
use super::maps::FlowMaps;
use super::records::CoarseTime;
use crate::address::{Address, Family};
use crate::hash::Hash;

/// About an hour.
const KNOWN_FOR: u32 = 3400;
/// A period outlasts a record, so each record was made in the latest period or the one before.
const PERIOD_BITS: u32 = KNOWN_FOR.next_power_of_two().ilog2();
const BITS_A_PERIOD: u32 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rank {
    /// As `Seen`, but among so many newcomers that they may be a flood.
    New = 2,
    /// The host kept answering it over UDP in calm times. Its address may still be forged.
    Seen = 0,
    /// It finished a TCP or session handshake, so it receives what is sent to its address.
    Verified = 1,
}

impl Rank {
    #[inline(always)]
    pub fn from_number(number: u32) -> Self {
        match number {
            0 => Self::Seen,
            1 => Self::Verified,
            _ => Self::New,
        }
    }
}

/// An IPv6 host may use any address of its /64.
#[inline(always)]
pub fn key(maps: &impl FlowMaps, family: Family, source: Address) -> Hash {
    let (family, mut address) = source.caller(family);
    if family == Family::V6 {
        address.low = 0;
    }
    maps.keys().secret.address(address)
}

#[inline(always)]
fn hint_bit(caller: Hash) -> u64 {
    1 << Hash(caller.0 << 16).below(BITS_A_PERIOD)
}

/// False for nearly every stranger, and never for a known caller.
#[inline(always)]
pub fn may_be_known(maps: &impl FlowMaps, caller: Hash) -> bool {
    let hints = caller.pick(&maps.callers().hints).get();
    (hints | hints >> BITS_A_PERIOD) & hint_bit(caller) != 0
}

#[inline(always)]
pub fn rank(maps: &impl FlowMaps, caller: Hash, now: CoarseTime) -> Option<Rank> {
    if !may_be_known(maps, caller) {
        return None;
    }
    let record = maps.callers().records.get(caller, now)?;
    Some(Rank::from_number(record.state()))
}

/// Keeps the flow's remote end known for another hour, at the higher of its rank and `earned`.
///
/// Of two CPUs that write the same word at once, one loses its caller until the next renewal.
#[inline(always)]
pub fn renew(maps: &impl FlowMaps, flow: &Flow, earned: Option<Rank>, now: CoarseTime) {
    let caller = key(maps, flow.family, flow.remote);
    let rank = match earned {
        Some(Rank::Verified) => earned,
        _ => match rank(maps, caller, now) {
            held @ (None | Some(Rank::New)) => earned.or(held),
            held => held,
        },
    };
    let Some(rank) = rank else { return };
    let callers = maps.callers();
    maps.put(&callers.records, caller, rank as u32, now.plus(KNOWN_FOR));
    let (word, period) = (caller.pick(&callers.hints), u64::from(now.0 >> PERIOD_BITS));
    let old = word.get();
    let mut new = old;
    if old >> (2 * BITS_A_PERIOD) < period {
        let latest = old & ((1 << BITS_A_PERIOD) - 1);
        new = (period << BITS_A_PERIOD | latest) << BITS_A_PERIOD;
    }
    new |= hint_bit(caller);
    if new != old {
        word.set(new);
    }
}
