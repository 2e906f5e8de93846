//! Keeps a change from locking its author out.

use std::fs;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use limiter_policy::{Mode, Policy};

use super::{Change, Outcome};
use crate::net::challenge;
use crate::net::route::gateways;
use crate::state::{Applied, Setting, State, Treatment, covering};

impl Change<'_> {
    /// `new` is the policy that is being applied, if one is.
    pub(super) fn guard(
        &self,
        next: &State,
        new: Option<&Applied>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        if let Some(Applied { policy, lists, .. }) = new {
            let live = &next.in_force().live;
            let allows_some = live.iter().any(|it| it.treatment == Treatment::Allow);
            let mut warnings = policy.warnings(lists);
            warnings.retain(|it| !allows_some || it.kind != "ssh-shares-total");
            warnings.into_iter().for_each(|it| outcome.warn(it));
            challenge::obstacles(policy)
                .into_iter()
                .for_each(|it| outcome.warn(it));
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
                "this would deny {peer}, which your SSH session comes from, so nothing was changed\n  \
                 try: limiter allow add {peer} first, or repeat the command with --force"
            );
            outcome.warn(format!(
                "this denies {peer}, which your SSH session comes from"
            ));
        }
        for gateway in gateways() {
            if comes_to_deny(gateway)? {
                outcome.warn(format!(
                    "this denies the gateway {gateway}. What it forwards still arrives, but not its own \
                     DNS answers or health checks\n  try: limiter allow add {gateway}"
                ));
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
        let denied_from = |setting: &Setting| -> Result<_> {
            let from =
                |policy: &Policy, lists: Vec<String>| denied_from(setting, policy, &lists, address);
            let from = match (setting.policy, new) {
                (Some(id), Some(new)) if id == new.id => {
                    from(&new.policy, new.lists_holding(address))
                }
                (Some(id), _) => from(
                    &self.folder.policy(id)?.1,
                    self.folder.lists_holding(id, address)?,
                ),
                (None, _) => None,
            };
            Ok(from.map(|it| it.max(now)))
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

/// When `address`, which is in `lists`, starts to be denied: a timed allowance only puts that off.
fn denied_from(
    setting: &Setting,
    policy: &Policy,
    lists: &[String],
    address: IpAddr,
) -> Option<Timestamp> {
    let until = |treatment, listed| {
        if !covering(listed, address, lists).is_empty() {
            return Timestamp::MAX;
        }
        let live = setting
            .covering(address)
            .filter(|it| it.treatment == treatment);
        live.map(|it| it.end()).fold(Timestamp::MIN, Ord::max)
    };
    let enforces =
        !setting.interfaces.is_empty() && !setting.observe && policy.mode == Mode::Enforce;
    let allowed_until = until(Treatment::Allow, &policy.allow);
    (enforces && until(Treatment::Deny, &policy.deny) > allowed_until).then_some(allowed_until)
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
