//! Makes the files and the kernel match a state, all or nothing.
//!
//! Whatever can fail comes first. Then the files are renamed and the kernel's generation is stored,
//! in one step. An interface that a kill leaves attached on either side of that step meets no rule.

use anyhow::{Context, Result, ensure};
use limiter_common::gcra::Ticks;
use limiter_common::rules::generation::{MAX_EXEMPT, Selection, Side};
use limiter_policy::Warning;
use limiter_policy::compile::compile;

use super::attachments::{AttachMode, Attachments};
use super::drift::unsaved;
use super::{Change, Outcome, live};
use crate::clock::monotonic;
use crate::control::{self, Request};
use crate::kernel::{Kernel, Links, Stage};
use crate::net::devices;
use crate::state::{Applied, Durability, ForkSafe, Setting, StagedFile, State};

/// A new policy file is for anyone to read, as `check` and `replay` need no root.
const PUBLIC: u32 = 0o644;

pub(super) struct Plan<'a> {
    pub next: State,
    pub interfaces: AttachMode,
    /// A policy that the state folder may not hold yet.
    pub applied: Option<&'a Applied>,
    /// New text for the policy file.
    pub save: Option<String>,
    /// Warnings about the policy that are not to be repeated.
    pub known_warnings: Vec<Warning>,
}

impl Plan<'_> {
    pub fn new(next: State, interfaces: AttachMode) -> Self {
        Self {
            next,
            interfaces,
            applied: None,
            save: None,
            known_warnings: Vec::new(),
        }
    }
}

/// The arguments of [`Stage::publish`], worked out before the fork.
struct Publication<'a> {
    stage: &'a Stage<'a>,
    confirmed: Side<'a>,
    trial: Option<(Side<'a>, Ticks)>,
    serial: u64,
}

// SAFETY: publishing is a fixed number of atomic stores into memory that is already mapped.
unsafe impl ForkSafe for Publication<'_> {
    fn run(&self) {
        self.stage.publish(self.confirmed, self.trial, self.serial);
    }
}

impl Change<'_> {
    pub(super) fn reconcile(self, mut plan: Plan<'_>) -> Result<Outcome> {
        let mut outcome = Outcome {
            changed: plan.next != self.state || plan.save.is_some(),
            ..Outcome::default()
        };
        self.guard(&plan.next, plan.applied, &plan.known_warnings, &mut outcome)?;

        let mut attachments = Attachments::plan(&self, &plan.next, plan.interfaces)?;
        let mut kernel = None;
        let mut prepare_and_commit = || {
            kernel = attachments.open_kernel()?;
            self.commit(&mut plan, kernel.as_mut(), &mut attachments, &mut outcome)
        };
        if let Err(error) = prepare_and_commit() {
            self.folder.remove_unused_policies(&self.state);
            self.folder.remove_unused_archives();
            let failed = || format!("{error:#}\nputting the interfaces back failed too");
            attachments.restore().with_context(failed)?;
            return Err(error);
        }

        self.folder.remove_unused_policies(&plan.next);
        let detaches =
            plan.next.trial.is_none() && !attachments.exempt(&plan.next.confirmed).is_empty();
        attachments
            .finish()
            .context("the change is in force, but not all interfaces followed it")?;
        if let Some(kernel) = &kernel {
            if detaches {
                kernel.exempt(&[]);
            }
            outcome.interfaces = Links(&self.pins).limited(Some(kernel), &devices()?);
        }
        // A daemon that is slow to answer must not hold up the next command.
        drop(self.lock);
        outcome.daemon = control::ask::<()>(&self.paths.state_dir, &Request::Follow)
            .context("the change is saved, but `limiter run` could not follow it")?
            .is_some();
        outcome.undone_in_seconds = plan.next.undone_in_seconds();
        outcome.observes = plan.next.in_force().observe;
        Ok(outcome)
    }

    fn commit(
        &self,
        plan: &mut Plan<'_>,
        kernel: Option<&mut Kernel>,
        attachments: &mut Attachments<'_>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let is_new = plan.next != self.state || self.options.confirm_within.is_some();
        // A full or read-only disk must stop neither a boot nor `detach`.
        let durability = match plan.interfaces {
            AttachMode::Attach | AttachMode::Prune | AttachMode::Leave if is_new => {
                Durability::Disk
            }
            _ => Durability::BestEffort,
        };
        if let Some(applied) = plan.applied {
            self.folder.store(applied, durability)?;
        }
        let must_save = is_new || plan.next.expiry.is_dirty || self.folder.is_volatile();
        if must_save && self.state.serial == 0 {
            self.folder.set_archives_aside();
        }
        if must_save || self.state.has_archive() {
            self.folder.archive_entries(&mut plan.next);
        }
        let mut stage = kernel.map(Stage::new);
        let mut sides = Vec::new();
        if let Some(stage) = &mut stage {
            for setting in plan.next.settings() {
                let exempt = attachments.exempt(setting);
                ensure!(
                    exempt.len() <= MAX_EXEMPT || plan.next.trial.is_none(),
                    hint!(
                        "a change on trial can add or remove at most {MAX_EXEMPT} interfaces",
                        "make it in steps"
                    )
                );
                sides.push((self.stage(stage, setting, plan.applied)?, exempt));
            }
            attachments.attach(stage.kernel(), &self.state, outcome)?;
        }

        let next = &mut plan.next;
        if let (Some(trial), Some(within)) = (&mut next.trial, self.options.confirm_within) {
            trial.deadline = monotonic() + within;
        }
        let mut files = Vec::new();
        if let Some(text) = &plan.save {
            files.push(StagedFile::write(
                &self.paths.config,
                text.as_bytes(),
                PUBLIC,
            )?);
        }
        let mut is_on_disk = false;
        if must_save {
            next.advance_serial();
            let staged;
            (staged, is_on_disk) = self.folder.stage(next, durability)?;
            files.extend(staged);
        }
        let side = |index: usize| Side {
            selection: sides[index].0,
            exempt: &sides[index].1,
        };
        let publication = stage.as_ref().map(|stage| Publication {
            stage,
            confirmed: side(0),
            trial: (next.trial.as_ref()).map(|it| (side(1), stage.kernel().ticks(it.deadline))),
            serial: next.serial,
        });
        let folders = StagedFile::commit_together(files, publication.as_ref())?;

        // The change is made, and a failure from here on must not undo half of it.
        let synced = folders.iter().try_for_each(|folder| folder.sync_all());
        if is_on_disk && synced.is_ok() {
            self.folder.clear_volatile();
            self.folder.remove_unused_archives();
        } else if self.folder.is_volatile() {
            outcome.warn(unsaved(&self.folder));
        }
        let retired = stage.map_or(Ok(()), Stage::retire);
        if let Err(error) = retired.and(synced.map_err(Into::into)) {
            outcome.warn(format!(
                "the change is in force, but cleaning up after it failed: {error:#}"
            ));
        }
        Ok(())
    }

    fn stage(
        &self,
        stage: &mut Stage<'_>,
        setting: &Setting,
        new: Option<&Applied>,
    ) -> Result<Selection> {
        let Some(id) = setting.policy.filter(|_| !setting.interfaces.is_empty()) else {
            return Ok(Selection::default());
        };
        let compile = |applied: &Applied| Ok(compile(&applied.policy, &applied.lists)?);
        let rule_slot = stage.rules(id.0, || match new.filter(|new| new.id == id) {
            Some(new) => compile(new),
            None => compile(&self.folder.applied(id)?),
        })?;
        let mut live_slot = None;
        if setting.entry_count() > 0 {
            live_slot = Some(stage.live(&live::tree(&setting.live, stage.kernel()))?);
        }
        let selection = Selection::new(Some(rule_slot), live_slot).observing(setting.observe);
        let Some(archive) = &setting.archive else {
            return Ok(selection);
        };
        let build = |kernel: &Kernel| Ok(live::tree(&self.folder.read_archive(archive)?, kernel));
        Ok(selection.with_archive(stage.archive(&archive.digest, build)?))
    }
}
