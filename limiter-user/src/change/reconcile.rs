//! Makes the files and the kernel match a state, all or nothing.
//!
//! Whatever can fail comes first, and packets see none of it. Then two renames and one store make
//! the change. A kill between those leaves each part whole, and the next command catches up.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use jiff::Timestamp;
use limiter_common::bucket::Ticks;
use limiter_common::generation::{MAX_SPARED, Selection, Side};
use limiter_common::machine::Machine;
use limiter_common::standing::Live;
use limiter_policy::XdpMode;
use limiter_policy::compile::{compile, live_tree};
use limiter_policy::text::{quoted, suggest};

use super::{Change, Outcome, guards};
use crate::clock::monotonic;
use crate::daemon::control::{self, Request};
use crate::kernel::{Kernel, Links, Programs, Stage};
use crate::net::{Device, devices};
use crate::state::{Applied, Entry, Setting, StagedFile, State, Treatment, Wanted};

/// A new policy file is for anyone to read, as `check` and `replay` need no root.
const PUBLIC: u32 = 0o644;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Interfaces {
    /// Attach to those wanted, and detach from the rest.
    Attach,
    /// Only detach from those no longer wanted.
    Prune,
    Leave,
}

pub(super) struct Plan<'a> {
    pub next: State,
    pub interfaces: Interfaces,
    /// A policy that the state folder may not hold yet.
    pub applied: Option<&'a Applied>,
    /// New text for the policy file.
    pub save: Option<String>,
}

impl Plan<'_> {
    pub fn new(next: State, interfaces: Interfaces) -> Self {
        Self {
            next,
            interfaces,
            applied: None,
            save: None,
        }
    }
}

impl Change<'_> {
    pub(super) fn carry_out(self, mut plan: Plan<'_>) -> Result<Outcome> {
        let mut outcome = Outcome {
            changed: plan.next != self.state,
            ..Outcome::default()
        };
        let (before, after) = (self.state.in_force(), plan.next.in_force());
        guards::check(
            &self.folder,
            before,
            after,
            plan.applied,
            self.options.force,
            &mut outcome,
        )?;

        let links = Links(&self.pins);
        let has_interfaces = plan.next.settings().any(|it| !it.interfaces.is_empty());
        let devices = devices()?;
        let mut targets = Vec::new();
        if plan.interfaces == Interfaces::Attach {
            targets = targets_of(&after.interfaces, &devices, &links)?;
        }
        let modes_before: Vec<_> = devices.iter().map(|device| links.mode(device)).collect();
        let had_pins = self.pins.exist();

        let mut programs = None;
        let mut kernel = None;
        let mut prepare_and_commit = || {
            if !targets.is_empty() {
                programs = Some(Programs::ensure(&self.pins)?);
            }
            if has_interfaces {
                kernel = self.open_kernel()?;
            }
            self.commit(
                &mut plan,
                kernel.as_mut(),
                &devices,
                |kernel| match &mut programs {
                    Some(programs) => attach(kernel, &links, programs, &targets, &mut outcome),
                    None => Ok(()),
                },
            )
        };
        if let Err(error) = prepare_and_commit() {
            self.folder.tidy(&self.state);
            if !targets.is_empty() {
                restore(&links, programs.as_mut(), &devices, &modes_before)
                    .and_then(|()| if had_pins { Ok(()) } else { self.pins.remove() })
                    .with_context(|| {
                        format!("{error:#}\nputting the interfaces back failed too")
                    })?;
            }
            return Err(error);
        }

        self.folder.tidy(&plan.next);
        if let Some(programs) = &mut programs {
            for (device, _) in &targets {
                links.upgrade(programs, device)?;
            }
            links.forget_other_layouts()?;
        }
        if plan.interfaces != Interfaces::Leave {
            let wanted: Vec<_> = plan
                .next
                .settings()
                .flat_map(|it| indexes(it, &devices))
                .collect();
            links.keep_only(&devices, |index| wanted.contains(&index))?;
            if !has_interfaces {
                self.pins.remove()?;
            }
        }
        if let Some(kernel) = &kernel {
            outcome.interfaces = links.limited(kernel, &crate::net::devices()?);
        }
        control::ask::<()>(&self.paths.state_dir, &Request::Follow)
            .context("the change is saved, but `limiter run` could not follow it")?;
        outcome.undone_in_seconds = plan.next.undone_in_seconds();
        outcome.observes = plan.next.in_force().observe;
        Ok(outcome)
    }

    fn open_kernel(&self) -> Result<Option<Kernel>> {
        let kernel = Kernel::open(&self.pins)?;
        ensure!(
            kernel.is_some() || !self.pins.exist(),
            "the loaded programs are of another version of limiter\n  try: limiter apply, which upgrades them"
        );
        Ok(kernel)
    }

    fn commit(
        &self,
        plan: &mut Plan<'_>,
        kernel: Option<&mut Kernel>,
        devices: &[Device],
        attach: impl FnOnce(&Kernel) -> Result<()>,
    ) -> Result<()> {
        if let Some(applied) = plan.applied {
            self.folder.keep(applied)?;
        }
        let mut stage = kernel.map(Stage::new);
        let mut sides = Vec::new();
        if let Some(stage) = &mut stage {
            for setting in plan.next.settings() {
                let spared = spared(setting, &plan.next, devices)?;
                sides.push((self.stage(stage, setting, plan.applied)?, spared));
            }
            attach(stage.kernel())?;
        }

        let next = &mut plan.next;
        next.serial += 1;
        if let (Some(trial), Some(within)) = (&mut next.trial, self.options.confirm_within) {
            trial.deadline = monotonic() + within;
        }
        let save = plan
            .save
            .as_ref()
            .map(|text| StagedFile::write(&self.paths.config, text.as_bytes(), PUBLIC));
        let files = [save.transpose()?, Some(self.folder.stage(next)?)];
        let folders: Vec<_> = files
            .into_iter()
            .flatten()
            .map(StagedFile::commit)
            .collect::<Result<_>>()?;
        if let Some(stage) = &stage {
            let side = |index: usize| Side {
                selection: sides[index].0,
                spared: &sides[index].1,
            };
            let trial = next
                .trial
                .as_ref()
                .map(|it| (side(1), stage.kernel().ticks(it.deadline)));
            stage.publish(side(0), trial, next.serial);
        }

        // The change is made, and a failure from here on must not undo half of it.
        let synced = folders.iter().try_for_each(|folder| folder.sync_all());
        if let Err(error) = stage
            .map_or(Ok(()), Stage::retire)
            .and(synced.map_err(Into::into))
        {
            eprintln!("warning: the change is in force, but tidying up after it failed: {error:#}");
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
        if !setting.live.is_empty() {
            let clocks = (Timestamp::now(), monotonic());
            let entries = setting
                .live
                .iter()
                .map(|entry| live(entry, stage.kernel(), clocks));
            live_slot = Some(stage.live(&live_tree(entries.collect()))?);
        }
        Ok(Selection::new(Some(rule_slot), live_slot).observing(setting.observe))
    }
}

/// `date` and `uptime` are the same instant on the two clocks.
fn live(entry: &Entry, kernel: &Kernel, (date, uptime): (Timestamp, Duration)) -> (IpNet, Live) {
    let until = entry.expires.map_or(Ticks(u64::MAX), |expires| {
        kernel.ticks(uptime + expires.duration_since(date).try_into().unwrap_or_default())
    });
    let mut live = Live::default();
    match entry.treatment {
        Treatment::Allow => live.allowed_until = until,
        Treatment::Deny => live.denied_until = until,
    }
    (entry.prefix, live)
}

/// The devices of `wanted`, once each is seen to be there and free.
pub(super) fn targets_of<'d>(
    wanted: &[Wanted],
    devices: &'d [Device],
    links: &Links<'_>,
) -> Result<Vec<(&'d Device, Option<XdpMode>)>> {
    let target = |Wanted { name, xdp_mode }: &Wanted| {
        let device = devices
            .iter()
            .find(|device| device.is_named(name))
            .with_context(|| {
                let help = suggest(name, devices.iter().map(|device| device.name.as_str()));
                format!(
                    "there is no interface named {}\n  try: {help}",
                    quoted(name)
                )
            })?;
        crate::kernel::require_privileges()?;
        links.check(device)?;
        Ok((device, *xdp_mode))
    };
    wanted.iter().map(target).collect()
}

fn attach(
    kernel: &Kernel,
    links: &Links<'_>,
    programs: &mut Programs,
    targets: &[(&Device, Option<XdpMode>)],
    outcome: &mut Outcome,
) -> Result<()> {
    kernel.learn_ephemeral_ports()?;
    let mut was_blind = kernel.shared().published.get() == 0;
    for &(device, mode) in targets {
        was_blind |= links.mode(device).is_none() || !links.has_egress(device)?;
        if let Some(fallback) = links.attach(programs, device, mode)? {
            outcome.warn(fallback);
        }
    }
    outcome.changed |= was_blind;
    if was_blind && let Err(error) = kernel.adopt_flows() {
        outcome.warn(format!(
            "connections that this host was already forwarding may count as strays: {error:#}"
        ));
    }
    Ok(())
}

/// Puts each device back as it was.
fn restore(
    links: &Links<'_>,
    programs: Option<&mut Programs>,
    before: &[Device],
    modes: &[Option<XdpMode>],
) -> Result<()> {
    let Some(programs) = programs else {
        return Ok(());
    };
    let mode_of = |index| {
        before
            .iter()
            .zip(modes)
            .find(|(it, _)| it.index == index)
            .and_then(|(_, mode)| *mode)
    };
    let now = devices()?;
    links.keep_only(&now, |index| mode_of(index).is_some())?;
    for device in &now {
        if let Some(mode) = mode_of(device.index).filter(|&mode| links.mode(device) != Some(mode)) {
            links.attach(programs, device, Some(mode))?;
        }
    }
    Ok(())
}

fn indexes(setting: &Setting, devices: &[Device]) -> Vec<u32> {
    let is_wanted = |device: &&Device| {
        setting
            .interfaces
            .iter()
            .any(|it| device.is_named(&it.name))
    };
    devices
        .iter()
        .filter(is_wanted)
        .map(|device| device.index)
        .collect()
}

/// The interfaces that carry the programs only for the other side of a trial.
fn spared(setting: &Setting, state: &State, devices: &[Device]) -> Result<Vec<u32>> {
    let own = indexes(setting, devices);
    let all: Vec<u32> = state
        .settings()
        .flat_map(|it| indexes(it, devices))
        .collect();
    let is_foreign = |index: u32| all.contains(&index) && !own.contains(&index);
    // On a bond, packets arrive with the index of a member.
    let is_spared = |it: &&Device| {
        !own.is_empty()
            && !own.contains(&it.index)
            && (is_foreign(it.index) || it.controller.is_some_and(is_foreign))
    };
    let spared: Vec<u32> = devices
        .iter()
        .filter(is_spared)
        .map(|device| device.index)
        .collect();
    ensure!(
        spared.len() <= MAX_SPARED,
        "a change on trial can add or remove at most {MAX_SPARED} interfaces\n  try: make it in steps"
    );
    Ok(spared)
}
