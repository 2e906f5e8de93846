//! The budgets of neighbour discovery, DHCP and path-MTU errors, which no policy touches.

use bytemuck::Zeroable;

use crate::address::Address;
use crate::bucket::Ticks;
use crate::machine::Machine;
use crate::packet::Housekeeping;
use crate::table::add_debt;
use crate::word::Word;

/// Sources are spread over lanes, so that one flooder spends only its own lane's budget.
const LANES: usize = 32;
/// Each lane admits 200 a second, and 200 at once.
const PRICE: Ticks = Ticks::from_nanos(5_000_000);
const CAPACITY: Ticks = Ticks(200 * PRICE.0);

#[derive(Zeroable)]
#[repr(C)]
pub struct Budgets([[Word; LANES]; 3]);

impl Budgets {
    #[inline(always)]
    pub fn admit<M: Machine>(&self, machine: &M, kind: Housekeeping, source: Address) -> bool {
        if kind == Housekeeping::None {
            return false;
        }
        core::hint::cold_path();
        let lanes = match kind {
            Housekeeping::Neighbours => &self.0[0],
            Housekeeping::Dhcp => &self.0[1],
            _ => &self.0[2],
        };
        let now = machine.now();
        let full_at = machine.shared().secret.address(source).pick(lanes);
        let has_room = Ticks(full_at.get()).after(now).0 + PRICE.0 <= CAPACITY.0;
        if has_room {
            add_debt::<M>(full_at, now, PRICE);
        }
        has_room
    }
}
