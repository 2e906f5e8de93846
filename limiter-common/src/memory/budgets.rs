//! The budgets that no policy touches.

use bytemuck::Zeroable;

use crate::address::Address;
use crate::bucket::{Ticks, shortfall};
use crate::machine::Machine;
use crate::packet::Housekeeping;
use crate::table::add_debt;
use crate::word::Word;

/// Sources are spread over lanes, so that one flooder spends only its own lane's budget.
const LANES: usize = 32;
/// A lane holds a second's worth.
const CAPACITY: Ticks = Ticks::from_nanos(1_000_000_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    Housekeeping(Housekeeping),
    /// Resets that XDP sends.
    Resets,
    /// SYNs over a challenging rule's limit, which pass while their listener has room.
    Syns,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Budgets([[Word; LANES]; 6]);

#[inline(always)]
pub fn spend<M: Machine>(machine: &M, budget: Budget, source: Address, now: Ticks) -> bool {
    let (index, a_second) = match budget {
        Budget::Housekeeping(kind) => (kind as usize & 3, 200),
        Budget::Resets => (4, 1000),
        Budget::Syns => (5, 1000),
    };
    let (shared, price) = (machine.shared(), Ticks(CAPACITY.0 / a_second));
    let full_at = shared
        .secret
        .address(source)
        .pick(&shared.memory.budgets.0[index]);
    let has_room = shortfall(Ticks(full_at.get()), now, price, CAPACITY) == Ticks(0);
    if has_room {
        add_debt::<M>(full_at, now, price);
    }
    has_room
}
