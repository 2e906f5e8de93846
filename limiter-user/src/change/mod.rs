//! Every change to a running system. Each works out the next [`State`], and hands it to the
//! reconciler, which alone writes to the kernel.

mod attachments;
mod drift;
mod guards;
mod live;
mod reconcile;
#[cfg(test)]
mod tests;
mod unattended;

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use attachments::AttachMode;
pub use drift::drift;
use ipnet::IpNet;
use limiter_policy::Policy;
use limiter_policy::edit::top_level_keys;
use limiter_policy::text::{format_duration, parse_duration, quoted};
use reconcile::Plan;
use serde::Serialize;

use crate::control::{self, Request};
use crate::hint::Hint;
use crate::kernel::{Attached, Owner, Pins};
use crate::paths::Paths;
use crate::state::{
    Applied, Lock, MAX_ENTRIES, MAX_RECENT, Proposal, Setting, State, StateDir, Trial,
    WantedInterface, boot_id, require_not_empty,
};

#[derive(clap::Args, Clone, Debug, Default)]
#[group(skip)]
pub struct Options {
    /// Undo the change unless `limiter confirm` follows within this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub confirm_within: Option<Duration>,
    /// Go ahead even if the change denies this SSH session's address, or was undone before
    #[arg(long)]
    pub force: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub changed: bool,
    /// The interfaces that carry the programs now.
    pub interfaces: Vec<Attached>,
    /// Whether `limiter run` is there, and has followed the change.
    pub daemon: bool,
    /// The panic switch.
    pub observes: bool,
    /// Set while a change awaits confirmation.
    pub undone_in_seconds: Option<u64>,
    /// They have gone to standard error already.
    pub warnings: Vec<String>,
}

impl Outcome {
    /// Says it at once, since the change may be about to cut the reader off.
    fn warn(&mut self, warning: impl ToString) {
        let warning = warning.to_string();
        match tracing::dispatcher::has_been_set() {
            true => tracing::warn!("{warning}"),
            false => _ = writeln!(io::stderr(), "warning: {warning}"),
        }
        self.warnings.push(warning);
    }
}

/// The right to change the system. Other commands wait until it is dropped.
pub struct Change<'a> {
    paths: &'a Paths,
    options: &'a Options,
    folder: StateDir,
    pins: Pins,
    state: State,
    lock: Lock,
}

impl<'a> Change<'a> {
    pub fn begin(paths: &'a Paths, options: &'a Options) -> Result<Self> {
        Self::open(paths, options, StateDir::read)
    }

    /// For a call of [`Self::amend`] that depends only on the bans, and on the live entries that
    /// overlap `prefixes`. Others may be missing from the state, which spares reading them all.
    pub fn begin_near(paths: &'a Paths, options: &'a Options, prefixes: &[IpNet]) -> Result<Self> {
        Self::open(paths, options, |folder| {
            let mut state = folder.read_recent()?;
            if !state.has_archive() {
                return Ok(state);
            }
            let is_trial = state.trial.is_some() || options.confirm_within.is_some();
            let may_fill = state.confirmed.entry_count() + prefixes.len() > MAX_ENTRIES;
            if is_trial || may_fill || prefixes.len() > MAX_RECENT {
                return folder.read();
            }
            let guarded = guards::guarded_addresses().map(IpNet::from);
            let near = Vec::from_iter(guarded.chain(prefixes.iter().copied()));
            folder.load_near(&mut state.confirmed, &near)?;
            Ok(state)
        })
    }

    /// For a boot and for `detach`, which a damaged state must not stop.
    pub fn begin_or_reset(paths: &'a Paths, options: &'a Options) -> Result<Self> {
        Self::open(paths, options, StateDir::read_or_reset)
    }

    fn open(
        paths: &'a Paths,
        options: &'a Options,
        read: impl FnOnce(&StateDir) -> Result<State>,
    ) -> Result<Self> {
        let folder = StateDir::new(&paths.state_dir);
        let lock = folder.lock()?;
        Ok(Self {
            paths,
            options,
            pins: Pins::new(&paths.pin_dir),
            state: read(&folder)?,
            folder,
            lock,
        })
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Puts `applied` in force, on all of its interfaces.
    pub fn apply(self, applied: &Applied) -> Result<Outcome> {
        self.apply_policy(applied, None, AttachMode::Attach)
    }

    /// Edits the policy file and applies it, or does neither.
    pub fn edit(self, edit: impl FnOnce(&str) -> Result<String>) -> Result<(Applied, Outcome)> {
        let on_disk = self.policy_file()?;
        if self.state.confirmed.policy.is_some() && self.paths.config.exists() {
            require_not_empty(&on_disk, &self.paths.config)?;
        }
        let is_undone = (self.state.undone.as_ref()).is_some_and(|it| it.is_from(&on_disk));
        let file = self.paths.config.display();
        ensure!(
            !is_undone || self.options.force || self.options.confirm_within.is_some(),
            hint!(
                "{file} still holds the change whose trial was undone, and this would apply it again",
                "repeat the command with --confirm-within 60s, or fix the file first"
            )
        );
        let on_trial = match &self.state.trial {
            Some(Trial {
                edited_from: Some(from),
                setting,
                ..
            }) if *from == on_disk => setting.policy,
            _ => None,
        };
        let text = match on_trial {
            Some(id) => edit(&self.folder.policy(id)?.0)?,
            None => edit(&on_disk)?,
        };
        let applied = Applied::from_text(text, &self.paths.config)?;
        let edited_from = (applied.text != on_disk).then_some(on_disk);
        let outcome = self.apply_policy(&applied, edited_from, AttachMode::Attach)?;
        Ok((applied, outcome))
    }

    /// Changes what is not in the policy: the live entries and the panic switch.
    pub fn amend(mut self, amend: impl Fn(&mut Setting)) -> Result<Outcome> {
        let mut next = self.next(&amend);
        if next.confirmed.has_outgrown_archive() {
            self.state = self.folder.read()?;
            next = self.next(&amend);
        }
        self.reconcile(Plan::new(next, AttachMode::Leave))
    }

    /// Takes the programs off `names`, or off everything.
    pub fn detach(self, names: &[String]) -> Result<Outcome> {
        for name in names {
            let attached = &self.state.in_force().interfaces;
            ensure!(
                attached.iter().any(|wanted| wanted.name == *name),
                Hint::new(
                    format!("limiter is not attached to {}", quoted(name)),
                    "limiter status"
                )
            );
        }
        let is_kept = |wanted: &WantedInterface| !names.is_empty() && !names.contains(&wanted.name);
        let next = self.next(|setting| {
            let removed = setting.interfaces.extract_if(.., |it| !is_kept(it));
            setting.detached.extend(removed.map(|it| it.name));
        });
        self.reconcile(Plan::new(next, AttachMode::Detach))
    }

    pub fn confirm(self) -> Result<Outcome> {
        let mut next = self.state.clone();
        let trial = next.trial.take().context(
            "no change awaits confirmation: if there was one, its time ran out and it was undone",
        )?;
        let mut save = None;
        if let (Some(before), Some(id)) = (trial.edited_from, trial.setting.policy) {
            let (edited, on_disk) = (self.folder.policy(id)?.0, self.policy_file()?);
            let file = self.paths.config.display();
            ensure!(
                on_disk == before || on_disk == edited,
                hint!(
                    "{file} was edited during the trial, and confirming would overwrite that edit",
                    "limiter apply --confirm-within 60s, then confirm"
                )
            );
            save = Some(edited);
        }
        next.confirmed = trial.setting;
        next.undone.take_if(|_| trial.proposal.is_some());
        self.reconcile(Plan {
            save,
            ..Plan::new(next, AttachMode::Prune)
        })
    }

    fn apply_policy(
        self,
        applied: &Applied,
        edited_from: Option<String>,
        interfaces: AttachMode,
    ) -> Result<Outcome> {
        self.require_applicable(applied)?;
        let mut next = self.next(|setting| setting.adopt(applied));
        let mut save = None;
        match &mut next.trial {
            Some(trial) => {
                let confirmed = self.state.confirmed.policy;
                let confirmed_text = confirmed.and_then(|id| Some(self.folder.policy(id).ok()?.0));
                let file = edited_from.as_deref().unwrap_or(&applied.text);
                let file = (confirmed_text.as_deref() != Some(file)).then_some(file);
                let is_new = confirmed != Some(applied.id);
                trial.proposal = is_new.then(|| Proposal::new(applied.id, file));
                trial.edited_from = edited_from;
            }
            None => {
                next.undone = None;
                save = edited_from.map(|_| applied.text.clone());
            }
        }
        self.reconcile(Plan {
            applied: Some(applied),
            save,
            ..Plan::new(next, interfaces)
        })
    }

    fn require_applicable(&self, applied: &Applied) -> Result<()> {
        self.require_no_other_trial()?;
        let is_protecting = self.state.has_interfaces()
            || (self.state.serial == 0 && self.pins.owner(self.folder.path()) == Owner::This);
        let has_key = |keys: Vec<String>| keys.iter().any(|it| it == "interfaces");
        let file = self.paths.config.display();
        ensure!(
            !is_protecting
                || !applied.policy.interfaces.is_empty()
                || top_level_keys(&applied.text).is_some_and(has_key),
            hint!(
                "{file} has no `interfaces`, so applying it would detach limiter",
                "restore that line; to remove the protection, run limiter detach or write `interfaces = []`"
            )
        );
        let request = Request::DryRun {
            policy: applied.text.clone(),
        };
        control::ask::<()>(&self.paths.state_dir, &request).map(drop)
    }

    fn require_no_other_trial(&self) -> Result<()> {
        if let (Some(seconds), None) = (self.state.undone_in_seconds(), self.options.confirm_within)
        {
            let left = format_duration(Duration::from_secs(seconds));
            bail!(hint!(
                "another change is on trial, and is undone in {left} unless confirmed",
                "limiter confirm first, or add this change to the trial with --confirm-within"
            ));
        }
        Ok(())
    }

    /// With `--confirm-within` the edit is on trial. Otherwise it holds whatever becomes of a trial.
    fn next(&self, edit: impl Fn(&mut Setting)) -> State {
        let mut next = self.state.clone();
        if self.options.confirm_within.is_none() {
            next.settings_mut().for_each(edit);
            return next;
        }
        let trial = next.trial.get_or_insert_with(|| Trial {
            setting: self.state.confirmed.clone(),
            boot_id: boot_id(),
            // The reconciler starts the clock, once the slow work is done.
            deadline: Duration::MAX,
            edited_from: None,
            proposal: None,
        });
        edit(&mut trial.setting);
        next
    }

    /// Empty if there is none yet.
    fn policy_file(&self) -> Result<String> {
        match fs::metadata(&self.paths.config) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            _ => Ok(Policy::read_text(&self.paths.config)?),
        }
    }
}

impl Setting {
    fn adopt(&mut self, applied: &Applied) {
        let wanted = |it: &limiter_policy::Interface| WantedInterface {
            name: it.name.clone(),
            xdp_mode: it.xdp_mode,
        };
        self.policy = Some(applied.id);
        self.serves_http = applied.policy.proxy.is_some() || applied.policy.decide.is_some();
        self.interfaces = applied.policy.interfaces.iter().map(wanted).collect();
        self.detached.clear();
    }
}
