//! Keeps a change from locking its author out.

use std::fs;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use limiter_policy::{Access, Mode, Warning};

use super::{Change, Outcome};
use crate::net::route::gateways;
use crate::state::{Applied, EntryKind, Setting, State};

impl Change<'_> {
    /// `new` is the policy that is being applied, if one is.
    pub(super) fn guard(
        &self,
        next: &State,
        new: Option<&Applied>,
        known: &[Warning],
        outcome: &mut Outcome,
    ) -> Result<()> {
        if let Some(Applied { policy, lists, .. }) = new {
            let live = &next.in_force().live;
            let allows_some = live.iter().any(|it| it.treatment == EntryKind::Allow);
            let mut warnings = policy.warnings(lists);
            warnings.retain(|it| !allows_some || it.kind != "ssh-shares-total");
            warnings.retain(|it| !known.contains(it));
            warnings.into_iter().for_each(|it| outcome.warn(it));
        }
        let comes_to_deny = |address| -> Result<bool> {
            // An undo brings the confirmed setting back, so that must be safe too.
            let undone = next
                .trial
                .as_ref()
                .map(|_| (&self.state.confirmed, &next.confirmed));
            for (before, after) in undone
                .into_iter()
                .chain([(self.state.in_force(), next.in_force())])
            {
                if self.denies_sooner(before, after, new, address)? {
                    return Ok(true);
                }
            }
            Ok(false)
        };

        if let Some(peer) = ssh_peer()
            && comes_to_deny(peer)?
        {
            ensure!(
                self.options.force,
                hint!(
                    "this would deny {peer}, which your SSH session comes from, so nothing was changed",
                    "limiter allow add {peer} first, or repeat the command with --force"
                )
            );
            outcome.warn(format!(
                "this denies {peer}, which your SSH session comes from"
            ));
        }
        for gateway in gateways() {
            if comes_to_deny(gateway)? {
                outcome.warn(hint!(
                    "this denies the gateway {gateway}. What it forwards still arrives, but not its \
                     own DNS answers or health checks", "limiter allow add {gateway}"));
            }
        }
        Ok(())
    }

    /// Whether `after` denies `address` sooner than `before` does, or on another interface.
    fn denies_sooner(
        &self,
        before: &Setting,
        after: &Setting,
        new: Option<&Applied>,
        address: IpAddr,
    ) -> Result<bool> {
        let mut names = after.interfaces.iter().map(|it| &it.name);
        let spreads = names.any(|name| before.interfaces.iter().all(|it| it.name != *name));
        // Most changes say nothing of the address, and need not read a policy to see that.
        let is_touched = spreads
            || before.policy != after.policy
            || (before.observe && !after.observe)
            || !before.covering(address).eq(after.covering(address));
        if !is_touched {
            return Ok(false);
        }
        let now = Timestamp::now();
        // A timed allow entry only postpones a denial.
        let denied_from = |setting: &Setting| -> Result<_> {
            let Some(id) = setting.policy else {
                return Ok(None);
            };
            let (policy, lists) = match new.filter(|new| new.id == id) {
                Some(new) => (&new.policy, new.lists_holding(address)),
                None => (
                    &self.folder.policy(id)?.1,
                    self.folder.lists_holding(id, address)?,
                ),
            };
            let enforces =
                !setting.interfaces.is_empty() && !setting.observe && policy.mode == Mode::Enforce;
            let times = setting
                .covering(address)
                .filter_map(|it| it.expires)
                .chain([now]);
            let denies = |at: &_| setting.access(policy, &lists, address, *at) == Access::Denied;
            Ok(times.filter(denies).min().filter(|_| enforces))
        };
        Ok(denied_from(after)?.is_some_and(|from| {
            // Damage to the old policy's copy must not stand in the way of a new one.
            spreads
                || denied_from(before)
                    .ok()
                    .flatten()
                    .is_none_or(|was| from < was)
        }))
    }
}

/// The addresses whose live entries the guard looks at.
pub(super) fn guarded_addresses() -> impl Iterator<Item = IpAddr> {
    ssh_peer().into_iter().chain(gateways())
}

/// sudo clears `SSH_CONNECTION`, so this looks through the ancestors' environments too.
fn ssh_peer() -> Option<IpAddr> {
    let parent = |process: &String| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        Some(parent.trim().to_owned())
    };
    std::iter::successors(Some("self".to_owned()), parent).find_map(|process| {
        let environment = fs::read(format!("/proc/{process}/environ")).ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        let value = variables.find_map(|it| it.strip_prefix(b"SSH_CONNECTION="))?;
        // A link-local peer is written with its zone.
        let peer: IpAddr = str::from_utf8(value)
            .ok()?
            .split([' ', '%'])
            .next()?
            .parse()
            .ok()?;
        Some(peer.to_canonical())
    })
}
