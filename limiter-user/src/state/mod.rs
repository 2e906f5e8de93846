//! What should be in force, as the state folder keeps it across commands and reboots.

mod applied;
mod folder;
mod staged_file;

use std::time::Duration;

pub use applied::{Applied, PolicyId};
pub use folder::{Folder, Lock};
use ipnet::IpNet;
use jiff::Timestamp;
use limiter_policy::XdpMode;
use serde::{Deserialize, Serialize};
pub use staged_file::StagedFile;

/// The format of everything in the state folder.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// Rises with each change. The kernel holds the one that it carries out.
    pub serial: u64,
    pub confirmed: Setting,
    pub trial: Option<Trial>,
    /// The policy of the last trial that was never confirmed.
    pub undone: Option<PolicyId>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub policy: Option<PolicyId>,
    /// The policy's interfaces, less any that `detach` took off.
    pub interfaces: Vec<Wanted>,
    /// The panic switch.
    pub observe: bool,
    pub live: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    pub name: String,
    pub xdp_mode: Option<XdpMode>,
}

/// A change that is undone unless it is confirmed in time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub setting: Setting,
    /// A reboot ends a trial.
    pub boot_id: String,
    /// On the monotonic clock.
    pub deadline: Duration,
    /// If a command edited the policy: the file's text before that. The edit is saved only when
    /// it is confirmed, so that an undo needs no process.
    pub edited_from: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Treatment {
    Allow,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    pub prefix: IpNet,
    pub treatment: Treatment,
    pub expires: Option<Timestamp>,
    pub note: Option<String>,
}

impl State {
    pub fn in_force(&self) -> &Setting {
        self.trial
            .as_ref()
            .map_or(&self.confirmed, |trial| &trial.setting)
    }

    pub fn settings(&self) -> impl Iterator<Item = &Setting> {
        [&self.confirmed]
            .into_iter()
            .chain(self.trial.as_ref().map(|trial| &trial.setting))
    }

    pub fn settings_mut(&mut self) -> impl Iterator<Item = &mut Setting> {
        [&mut self.confirmed]
            .into_iter()
            .chain(self.trial.as_mut().map(|trial| &mut trial.setting))
    }

    pub fn undone_in_seconds(&self) -> Option<u64> {
        Some(self.trial.as_ref()?.time_left().as_secs_f64().ceil() as u64)
    }

    /// Catches up with what the kernel has done by itself: ended a trial, and expired entries.
    fn settle(&mut self) {
        if let Some(over) = self.trial.take_if(|trial| trial.time_left().is_zero()) {
            self.undone = over
                .setting
                .policy
                .filter(|id| Some(id) != self.confirmed.policy.as_ref());
        }
        let now = Timestamp::now();
        for setting in self.settings_mut() {
            setting
                .live
                .retain(|entry| entry.expires.is_none_or(|expires| expires > now));
        }
    }
}

impl Treatment {
    /// The command that manages such entries.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
        }
    }
}

impl Trial {
    pub fn time_left(&self) -> Duration {
        match self.boot_id == boot_id() {
            true => self.deadline.saturating_sub(crate::clock::monotonic()),
            false => Duration::ZERO,
        }
    }
}

pub fn boot_id() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.unwrap_or_default().trim().to_owned()
}
