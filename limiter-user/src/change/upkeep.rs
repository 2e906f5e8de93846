//! The changes that the daemon makes unasked, and so with more care than a command's.

use anyhow::{Result, bail, ensure};
use limiter_policy::text::quoted;

use super::attachments::Interfaces;
use super::reconcile::Plan;
use super::{Change, Outcome};
use crate::net::{Device, devices};
use crate::state::{Applied, PolicyId};

impl Change<'_> {
    /// As [`Change::apply`], but interfaces that are not there yet are left for [`Change::mend`].
    pub fn apply_unattended(self, applied: &Applied) -> Result<Outcome> {
        ensure!(
            !self.state.undone.as_ref().is_some_and(|it| it.is(applied)),
            "{} holds the change whose trial was undone\n  try: mend it, or insist with limiter apply",
            self.paths.config.display()
        );
        // A mistyped name must not take the protection off the interface that has it.
        let (devices, named) = (devices()?, &applied.policy.interfaces);
        let is_dropped = |device: &&Device| {
            self.state.confirmed.wants(device) && !named.iter().any(|it| device.is_named(&it.name))
        };
        let missing = named
            .iter()
            .find(|it| Device::named(&it.name, &devices).is_err());
        if let (Some(missing), Some(dropped)) = (missing, devices.iter().find(is_dropped)) {
            bail!(
                "the policy leaves out {}, and there is no interface named {}\n  try: mend the name, \
                 or run limiter apply once it is there",
                dropped.name,
                quoted(&missing.name)
            );
        }
        self.put_in_force(applied, None, Interfaces::AttachPresent)
    }

    /// Brings the kernel up to the state, on whichever interfaces take it, with this build.
    pub fn resume(self) -> Result<Outcome> {
        let next = self.state.clone();
        self.carry_out(Plan::new(next, Interfaces::Resume))
    }

    /// The same with the build that is loaded, which may be newer than a daemon's own.
    pub fn mend(self) -> Result<Outcome> {
        let next = self.state.clone();
        self.carry_out(Plan::new(next, Interfaces::Mend))
    }

    /// Replaces the policy `old` by `new`, which has the same text. `None` if a command has come
    /// in between.
    pub fn renew_lists(self, old: PolicyId, new: &Applied) -> Result<Option<Outcome>> {
        if self.state.trial.is_some() || self.state.confirmed.policy != Some(old) {
            return Ok(None);
        }
        let next = self.next(|setting| setting.policy = Some(new.id));
        let plan = Plan {
            applied: Some(new),
            ..Plan::new(next, Interfaces::Leave)
        };
        self.carry_out(plan).map(Some)
    }
}
