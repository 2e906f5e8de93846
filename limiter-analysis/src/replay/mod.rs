//! Who a policy would have refused, found by running past traffic through the code that enforces.

mod auto;
mod bans;
mod coverage;
mod handshakes;
pub mod packets;
pub mod pipeline;
mod refused;
mod report;
mod requests;
mod tally;

use std::path::Path;

use anyhow::Result;
pub use auto::AutoMitigation;
pub use coverage::needs;
use jiff::Timestamp;
use limiter_policy::{Lists, Policy, base_dir};
use packets::ProtectedHost;
pub use refused::RefusedPcap;
pub(crate) use report::short_agent;
use serde::Serialize;
pub use tally::{Outcome, RuleOutcome};

use crate::detect::Attack;
use crate::history::{History, Skipped, both, progress, timestamp};

#[derive(Serialize)]
pub struct Replay {
    #[serde(flatten)]
    pub input: Input,
    /// Everything read that was not refused.
    pub admitted: u64,
    pub refused: u64,
    /// Only for logs whose times are whole seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused_if_spread: Option<u64>,
    pub rules: Vec<RuleOutcome>,
    pub tiers: Vec<Outcome>,
    /// Those that `[auto]` would have found.
    pub attacks: Vec<Attack>,
    pub notes: Vec<String>,
}

/// What the files held.
#[derive(Serialize)]
pub struct Input {
    pub files: Vec<String>,
    pub read: u64,
    pub skipped: u64,
    pub skipped_examples: Vec<Skipped>,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Input {
    pub fn of(history: &History) -> Self {
        let (first, last) = history.span();
        Self {
            files: history.files.clone(),
            read: history.records(),
            skipped: history.skipped,
            skipped_examples: history.skipped_examples.clone(),
            first: timestamp(first),
            last: timestamp(last),
        }
    }
}

/// The policy's lists, without the files of `[store]`: only root may read its password.
pub fn load_lists(policy: &Policy, config: &Path) -> Result<Lists> {
    Ok(Lists::load(&policy.without_store(), base_dir(config))?)
}

impl Replay {
    pub fn run(
        history: &History,
        policy: &Policy,
        lists: &Lists,
        refused: Option<&mut RefusedPcap>,
    ) -> Result<Self> {
        let is_coarse = history.requests.has_whole_seconds() && !policy.http.is_empty();
        let (refused_if_spread, mut replay) = both(
            || {
                is_coarse
                    .then(|| requests::refused_if_spread(history, policy, lists))
                    .transpose()
            },
            || {
                Self::as_written(
                    history,
                    &ProtectedHost::of(history)?,
                    policy,
                    lists,
                    refused,
                )
            },
        )?;
        replay.refused_if_spread = refused_if_spread;
        for (is_there, has_rules, files, rules) in [
            (
                !history.requests.is_empty(),
                !policy.http.is_empty(),
                "Logs",
                "[[http]]",
            ),
            (
                !history.packets.is_empty(),
                !policy.packet.is_empty() || policy.auto.is_some(),
                "Captures",
                "[[packet]]",
            ),
        ] {
            if is_there && !has_rules {
                replay.notes.push(format!(
                    "{files} are replayed through {rules} rules, and the policy has none."
                ));
            }
        }
        Ok(replay)
    }

    /// Takes the files' times as they are written.
    pub fn as_written(
        history: &History,
        host: &ProtectedHost,
        policy: &Policy,
        lists: &Lists,
        refused: Option<&mut RefusedPcap>,
    ) -> Result<Self> {
        let progress = progress("replaying", Some(history.records()));
        let mut tiers = Vec::new();
        if !history.packets.is_empty() {
            tiers.push(packets::replay(
                history, host, policy, lists, &progress, refused,
            )?);
        }
        if !history.requests.is_empty() {
            tiers.push(requests::replay(history, policy, lists, &progress)?);
        }
        let refused = tiers.iter().map(|tier| tier.refused).sum();
        Ok(Self {
            input: Input::of(history),
            admitted: history.records() - refused,
            refused,
            refused_if_spread: None,
            rules: tiers
                .iter_mut()
                .flat_map(|tier| tier.rules.drain(..))
                .collect(),
            notes: (history.notes.iter().cloned())
                .chain(tiers.iter_mut().flat_map(|tier| tier.notes.drain(..)))
                .collect(),
            attacks: tiers
                .iter_mut()
                .flat_map(|tier| tier.attacks.drain(..))
                .collect(),
            tiers,
        })
    }
}
