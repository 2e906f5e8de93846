//! The bans in `top`.

use anyhow::Result;
use limiter_policy::AddressSet;
use limiter_policy::text::{counted, format_prefix, series};
use serde::Serialize;

use crate::paths::Paths;
use crate::sampled_event::{DENIED, SampledEvent};
use crate::state::{Entry, StateDir};
use crate::status::Status;

/// Shown in place of a rule's name.
const BANNED: &str = "(banned)";
const LATEST: usize = 3;

#[derive(Default, Serialize)]
pub struct Banned {
    pub count: usize,
    pub latest: Vec<Entry>,
}

impl Banned {
    /// Both tiers count a ban's refusals as denials; this tells them apart among `events`.
    pub fn mark(paths: &Paths, status: &Status, events: &mut [SampledEvent]) -> Result<Self> {
        if status.bans == 0 {
            return Ok(Self::default());
        }
        let state = StateDir::new(&paths.state_dir).read_recent()?;
        let entries = || state.in_force().bans().map(|(entry, _)| entry);
        let banned: AddressSet = entries().map(|it| it.prefix).collect();
        for it in events {
            if it.rule.as_deref() == Some(DENIED) && banned.contains(it.source) {
                it.rule = Some(BANNED.to_owned());
            }
        }
        Ok(Self {
            count: entries().count(),
            latest: entries().rev().take(LATEST).cloned().collect(),
        })
    }

    pub fn notice(&self) -> Option<String> {
        let latest = series(self.latest.iter().map(|it| format_prefix(it.prefix)), "and");
        let bans = counted(self.count as u64, "ban");
        (self.count > 0).then(|| format!("{bans} in `limiter deny list`; the latest: {latest}."))
    }
}
