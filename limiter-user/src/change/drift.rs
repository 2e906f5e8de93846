//! Where the kernel differs from what should be in force.

use anyhow::Result;
use limiter_common::flows::EgressView;
use limiter_common::rules::Maps;
use limiter_policy::compile::compile;

use super::attachments::{AttachMode, Attachments};
use super::{Change, Outcome};
use crate::kernel::{Flows, Kernel, Links, Owner, Pins, Position, Programs};
use crate::net::{Device, devices};
use crate::state::{Applied, State, StateDir, WantedInterface};

/// A sentence for each difference.
pub fn drift(state: &State, folder: &StateDir, pins: &Pins) -> Result<Vec<String>> {
    let wanted = &state.in_force().interfaces;
    let mut drift = Vec::from_iter(folder.is_volatile().then(|| unsaved(folder)));
    match pins.owner(folder.path()) {
        Owner::Other(_) | Owner::Unknown if wanted.is_empty() => return Ok(drift),
        Owner::Other(other) => drift.push(format!(
            "the pins belong to the state folder {}",
            other.display()
        )),
        _ => {}
    }
    let (links, devices, kernel) = (Links(pins), devices()?, Kernel::open(pins)?);
    let is_attached = |device: &&Device| links.mode(device).is_some();
    let mut attached = devices.iter().filter(is_attached);
    let is_unwanted = |device: &&Device| {
        !state.in_force().wants(device) && kernel.as_ref().is_none_or(|it| it.limits(device.index))
    };
    let unwanted = attached.clone().filter(is_unwanted);
    drift.extend(unwanted.map(|it| format!("{} is attached, but should not be", it.name)));
    if wanted.is_empty() {
        return Ok(drift);
    }
    match &kernel {
        Some(kernel) if kernel.shared().published.get() != state.serial => {
            drift.push("the last change did not reach the kernel".to_owned())
        }
        None if attached.clone().next().is_some() && !pins.has_other_layout() => drift.push(
            "the maps' pins are gone: packets are still limited, by rules that cannot be read or changed".to_owned()),
        _ => {}
    }
    if (pins.exist() && !Programs::are_current(pins)) || attached.any(|it| !links.is_current(it)) {
        drift.push("the loaded programs are of another build of limiter".to_owned());
    }
    for WantedInterface { name, xdp_mode } in wanted {
        let Some(device) = devices.iter().find(|device| device.is_named(name)) else {
            drift.push(format!("{name} is gone"));
            continue;
        };
        let Some(mode) = links.mode(device) else {
            drift.push(format!("{name} is not attached"));
            continue;
        };
        if xdp_mode.is_some_and(|asked| asked != mode) {
            drift.push(format!(
                "{name} runs in {} mode, against the policy's `xdp_mode`",
                mode.name()
            ));
        }
        let egress = links.egress(device)?;
        drift.extend(egress.fault(name).map(|it| it.problem));
        if egress == Position::First
            && kernel.is_some()
            && Flows::egress_view(pins)? == EgressView::Exact
        {
            drift.push(format!("{name} has gained another egress program, and replies are not recognised if that does NAT"));
        }
    }
    Ok(drift)
}

pub(super) fn unsaved(folder: &StateDir) -> String {
    let folder = folder.path().display();
    format!(
        "the state could not be saved in {folder}, whose disk was full or read-only, and lasts \
     only until a reboot; `limiter apply` saves it"
    )
}

impl Change<'_> {
    /// Goes as far as [`Change::apply`] can without changing anything.
    pub fn dry_run(&self, applied: &Applied) -> Result<Outcome> {
        self.require_applicable(applied)?;
        let next = self.next(|setting| setting.adopt(applied));
        let (before, after) = (self.state.in_force(), next.in_force());
        let mut outcome = Outcome::default();
        self.guard(&next, Some(applied), &[], &mut outcome)?;
        compile(&applied.policy, &applied.lists)?;
        Attachments::plan(self, &next, AttachMode::Attach)?;
        outcome.changed =
            after != before || !drift(&self.state, &self.folder, &self.pins)?.is_empty();
        Ok(outcome)
    }
}
