//! The live entries: what `allow`, `deny` and `escalate` add to the policy's lists.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use limiter_policy::text::printable;
use limiter_policy::{Access, Policy};
use serde::{Deserialize, Serialize};

use super::{Ban, Setting, covering};

/// Longer lists belong in list files.
pub const MAX_ENTRIES: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EntryKind {
    Allow,
    Deny,
    /// Refused on some ports only, as the entry's `ban` says.
    Ban,
}

/// A prefix has one for each treatment and note, so that whoever takes theirs back by its note
/// leaves the others'.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    pub prefix: IpNet,
    pub treatment: EntryKind,
    pub expires: Option<Timestamp>,
    pub note: Option<String>,
    pub ban: Option<Ban>,
}

impl EntryKind {
    /// The command that manages such entries.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny | Self::Ban => "deny",
        }
    }
}

impl Entry {
    pub fn end(&self) -> Timestamp {
        self.expires.unwrap_or(Timestamp::MAX)
    }

    /// Why it is there, fit for a terminal; empty if nobody said.
    pub fn reason(&self) -> String {
        printable(&match &self.ban {
            Some(Ban { rule, nth, penalty }) => {
                format!(
                    "ban {nth} by the rule `{rule}`, with {}",
                    penalty.in_words()
                )
            }
            None => self.note.clone().unwrap_or_default(),
        })
    }
}

impl Setting {
    /// Adds entries for different prefixes. None cuts short one that would have lasted longer, and
    /// only one without a note, which no program takes back, replaces one with another note.
    pub fn add(&mut self, entries: &[Entry]) {
        let by_prefix: HashMap<_, _> = entries.iter().map(|it| (it.prefix, it)).collect();
        let mut needless = HashSet::new();
        self.live.retain(|old| {
            let new = by_prefix.get(&old.prefix);
            let Some(new) = new.filter(|it| it.treatment == old.treatment) else {
                return true;
            };
            if old.note != new.note {
                return new.note.is_some() || old.end() > new.end();
            }
            let stays = old.end() >= new.end();
            needless.extend(stays.then_some(old.prefix));
            stays
        });
        let needed = entries.iter().filter(|it| !needless.contains(&it.prefix));
        self.live.extend(needed.cloned());
    }

    /// What `policy` and the live entries say of `address` at a time. `lists` are those that hold it.
    pub fn access(
        &self,
        policy: &Policy,
        lists: &[String],
        address: IpAddr,
        at: Timestamp,
    ) -> Access {
        let is_in = |addresses| !covering(addresses, address, lists).is_empty();
        let has = |kind| {
            self.covering(address)
                .any(|it| it.treatment == kind && it.end() > at)
        };
        Access::resolve(
            is_in(&policy.allow) || has(EntryKind::Allow),
            || is_in(&policy.deny) || has(EntryKind::Deny),
            || has(EntryKind::Ban),
            || is_in(&policy.trusted_proxies),
        )
    }
}
