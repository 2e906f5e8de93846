//! Keeps a change from locking its author out.

use std::fs;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use limiter_policy::Mode;

use super::Outcome;
use crate::net::challenge;
use crate::net::route::gateways;
use crate::state::{Applied, Folder, Setting, Treatment};

/// `new` is the policy of `after`, if that is being applied.
pub(super) fn check(
    folder: &Folder,
    before: &Setting,
    after: &Setting,
    new: Option<&Applied>,
    force: bool,
    outcome: &mut Outcome,
) -> Result<()> {
    for warning in new.iter().flat_map(|new| new.policy.warnings(&new.lists)) {
        outcome.warn(warning);
    }
    for obstacle in new.iter().flat_map(|new| challenge::obstacles(&new.policy)) {
        outcome.warn(obstacle);
    }
    let denies = |setting: &Setting, address| match (setting.policy, new) {
        (Some(id), Some(new)) if id == new.id => Ok(denies(setting, new, address)),
        (Some(id), _) => folder
            .applied(id)
            .map(|applied| denies(setting, &applied, address)),
        (None, _) => Ok(false),
    };
    let comes_to_deny = |address| -> Result<bool> {
        // Most changes say nothing of the address, and need not read the lists to see that.
        let is_touched = new.is_some()
            || (before.observe && !after.observe)
            || !before.covering(address).eq(after.covering(address));
        // Damage to the old policy's copy must not stand in the way of a new one.
        Ok(is_touched && denies(after, address)? && !denies(before, address).unwrap_or(false))
    };

    if let Some(peer) = ssh_peer()
        && comes_to_deny(peer)?
    {
        ensure!(
            force,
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

/// Whether `address` is denied now, or will be when a timed allowance ends.
fn denies(setting: &Setting, Applied { policy, lists, .. }: &Applied, address: IpAddr) -> bool {
    let until = |treatment, listed| {
        let live = setting
            .covering(address)
            .filter(|entry| entry.treatment == treatment);
        let for_good = lists
            .resolve(listed)
            .contains(address)
            .then_some(Timestamp::MAX);
        live.map(|entry| entry.expires.unwrap_or(Timestamp::MAX))
            .chain(for_good)
            .max()
    };
    let enforces =
        !setting.interfaces.is_empty() && !setting.observe && policy.mode == Mode::Enforce;
    enforces && until(Treatment::Deny, &policy.deny) > until(Treatment::Allow, &policy.allow)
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
