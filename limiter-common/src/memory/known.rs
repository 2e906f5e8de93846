//! The callers that have lately proved that they receive what is sent to them.

use bytemuck::Zeroable;

use super::Flow;
use super::records::{Records, Seconds};
use crate::address::{Address, Family};
use crate::hash::Hash;
use crate::machine::Shared;
use crate::word::Word;

/// About an hour.
const KNOWN_FOR: u32 = 3400;
/// A period outlasts a record, so each record was made in the latest period or the one before.
const PERIOD_BITS: u32 = KNOWN_FOR.next_power_of_two().ilog2();
const BITS_A_PERIOD: u32 = 24;

#[derive(Zeroable)]
#[repr(C)]
pub struct Known {
    records: Records<{ 1 << 17 }>,
    /// Every packet of a spoofed flood asks after a stranger. These stay in the cache, which the
    /// records do not, and a clear bit answers for them.
    ///
    /// ```text
    ///  63    48 47             24 23             0
    /// | period | the one before  | in that period |
    /// ```
    hints: [Word; 1 << 13],
}

/// An IPv6 host may use any address of its /64.
#[inline(always)]
fn caller(shared: &Shared, family: Family, mut address: Address) -> Hash {
    if family == Family::V6 {
        address.low = 0;
    }
    shared.secret.address(address)
}

#[inline(always)]
fn hint_bit(caller: Hash) -> u64 {
    1 << Hash(caller.0 << 16).below(BITS_A_PERIOD)
}

#[inline(always)]
pub fn is_known(shared: &Shared, family: Family, source: Address, now: Seconds) -> bool {
    let (known, caller) = (&shared.memory.known, caller(shared, family, source));
    let hints = caller.pick(&known.hints).get();
    (hints | hints >> BITS_A_PERIOD) & hint_bit(caller) != 0
        && known.records.get(caller, now).is_some()
}

/// As with the records, one of two CPUs that write the same word at once loses its caller, until
/// that caller's next handshake or answer.
#[inline(always)]
pub fn make_known(shared: &Shared, flow: &Flow, now: Seconds) {
    let (known, caller) = (
        &shared.memory.known,
        caller(shared, flow.family, flow.remote),
    );
    known.records.put(caller, 0, now.plus(KNOWN_FOR));
    let (word, period) = (caller.pick(&known.hints), u64::from(now.0 >> PERIOD_BITS));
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
