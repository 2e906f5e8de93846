//! Where the kernel differs from what should be in force.

use anyhow::Result;
use limiter_common::machine::Machine;
use limiter_policy::compile::compile;

use super::reconcile::targets_of;
use super::{Change, Outcome, guards};
use crate::kernel::{Kernel, Links, Pins, Programs};
use crate::net::devices;
use crate::state::{Applied, State};

/// A sentence for each difference. `limiter apply` mends them all.
pub fn drift(state: &State, pins: &Pins) -> Result<Vec<String>> {
    let wanted = &state.in_force().interfaces;
    let mut drift = Vec::new();
    if wanted.is_empty() {
        return Ok(drift);
    }
    let kernel = Kernel::open(pins)?;
    if pins.exist() && !Programs::are_current(pins) {
        drift.push("the loaded programs are of another build of limiter".to_owned());
    }
    if kernel.is_some_and(|kernel| kernel.shared().published.get() != state.serial) {
        drift.push("the last change did not reach the kernel".to_owned());
    }
    let (links, devices) = (Links(pins), devices()?);
    for interface in wanted {
        let name = &interface.name;
        match devices.iter().find(|device| device.is_named(name)) {
            None => drift.push(format!("{name} is gone")),
            Some(device) if links.mode(device).is_none() => {
                drift.push(format!("{name} is not attached"))
            }
            Some(device) if !links.has_egress(device)? => {
                drift.push(format!(
                    "{name} has lost its egress program, so replies are limited"
                ));
            }
            Some(_) => {}
        }
    }
    Ok(drift)
}

impl Change<'_> {
    /// Goes as far as [`Change::apply`] can without changing anything.
    pub fn rehearse(&self, applied: &Applied) -> Result<Outcome> {
        let before = self.state.in_force();
        let mut after = before.clone();
        after.adopt(applied);
        let mut outcome = Outcome::default();
        guards::check(
            &self.folder,
            before,
            &after,
            Some(applied),
            self.options.force,
            &mut outcome,
        )?;
        compile(&applied.policy, &applied.lists)?;
        let (links, devices) = (Links(&self.pins), devices()?);
        targets_of(&after.interfaces, &devices, &links)?;
        outcome.changed = after != *before || !drift(&self.state, &self.pins)?.is_empty();
        Ok(outcome)
    }
}
