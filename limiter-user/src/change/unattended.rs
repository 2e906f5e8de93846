//! The changes that the daemon makes unasked, and so with more care than a command's.

use anyhow::{Result, bail, ensure};
use limiter_policy::text::quoted;

use super::attachments::AttachMode;
use super::reconcile::Plan;
use super::{Change, Outcome};
use crate::net::{Device, devices};
use crate::state::Applied;

impl Change<'_> {
    /// As [`Change::apply`], but interfaces that are not there yet are left for [`Change::repair`].
    pub fn apply_unattended(self, applied: &Applied) -> Result<Outcome> {
        let file = self.paths.config.display();
        ensure!(
            !self.state.undone.as_ref().is_some_and(|it| it.is(applied)),
            hint!(
                "{file} holds the change whose trial was undone",
                "fix it, or insist with limiter apply"
            )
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
            let (dropped, missing) = (&dropped.name, quoted(&missing.name));
            bail!(hint!(
                "the policy leaves out {dropped}, and there is no interface named {missing}",
                "fix the name, or run limiter apply once it is there"
            ));
        }
        self.apply_policy(applied, None, AttachMode::AttachPresent)
    }

    /// Brings the kernel up to the state, on whichever interfaces take it, with this build.
    pub fn resume(self) -> Result<Outcome> {
        let next = self.state.clone();
        self.reconcile(Plan::new(next, AttachMode::Resume))
    }

    /// The same with the build that is loaded, which may be newer than a daemon's own.
    pub fn repair(self) -> Result<Outcome> {
        let next = self.state.clone();
        self.reconcile(Plan::new(next, AttachMode::Repair))
    }

    /// The same, and moves one interface from generic to native mode.
    pub fn promote(self, index: u32) -> Result<Outcome> {
        let next = self.state.clone();
        self.reconcile(Plan::new(next, AttachMode::Promote(index)))
    }

    /// Replaces the policy `old` by `new`, which has the same text. `None` if a command has come
    /// in between.
    pub fn renew_lists(self, old: &Applied, new: &Applied) -> Result<Option<Outcome>> {
        if self.state.trial.is_some() || self.state.confirmed.policy != Some(old.id) {
            return Ok(None);
        }
        let next = self.next(|setting| setting.policy = Some(new.id));
        let plan = Plan {
            applied: Some(new),
            known_warnings: old.policy.warnings(&old.lists),
            ..Plan::new(next, AttachMode::Leave)
        };
        self.reconcile(plan).map(Some)
    }
}
