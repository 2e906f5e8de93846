//! What should be in force, as the state folder keeps it across commands and reboots.

mod applied;
mod archive;
mod ban;
mod dir;
mod entry;
mod expiry;
mod file;
mod list_index;
mod socket;
mod staged_file;
#[cfg(test)]
mod tests;
mod watch;

use std::net::IpAddr;
use std::time::Duration;

pub use applied::{Applied, PolicyId, Proposal, require_not_empty};
pub use archive::{LiveAddresses, MAX_RECENT};
pub use ban::Ban;
pub use dir::{DamagedState, Durability, Lock, StateDir, is_disk_fault};
pub use entry::{Entry, EntryKind, MAX_ENTRIES};
pub use file::StateFile;
use jiff::Timestamp;
use limiter_policy::XdpMode;
pub use list_index::covering;
use serde::{Deserialize, Serialize};
pub use staged_file::{ForkSafe, StagedFile};
pub use watch::{FileStamp, StateWatch};

use crate::net::Device;

/// The format of everything in the state folder. One without an archive is still of version 1.
const VERSION: u32 = 2;
/// The mode of its files. A policy may hold a store's password.
pub const PRIVATE: u32 = 0o600;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// Rises with each change. The kernel holds the one that it carries out.
    pub serial: u64,
    /// The first serial. It tells a state that was begun anew from one whose entries were removed.
    #[serde(default)]
    pub began: u64,
    pub confirmed: Setting,
    pub trial: Option<Trial>,
    /// The last policy whose trial was never confirmed. Only a command puts it in force again.
    pub undone: Option<Proposal>,
    #[serde(default)]
    pub expiry: expiry::Expiry,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub policy: Option<PolicyId>,
    /// The policy's interfaces, less any that `detach` took off.
    pub interfaces: Vec<WantedInterface>,
    /// Those that it took off.
    #[serde(default)]
    pub detached: Vec<String>,
    /// Whether the policy has `[proxy]` or `[decide]`, which only the daemon serves.
    pub serves_http: bool,
    /// The panic switch.
    pub observe: bool,
    /// All live entries, unless there is an archive.
    pub live: Vec<Entry>,
    /// [`StateDir::read`] leaves none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<archive::Archive>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WantedInterface {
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
    /// Set if the policy is among what is on trial.
    pub proposal: Option<Proposal>,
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

    /// Serials follow the date, so that two state folders never reach the same one.
    pub fn advance_serial(&mut self) {
        let date = Timestamp::now().as_microsecond().unsigned_abs();
        if self.serial == 0 {
            self.began = date;
        }
        self.serial = date.max(self.serial + 1);
        self.expiry.mark_saved();
    }

    /// Those that either side of a trial wants, as the side in force wants them.
    pub fn interfaces(&self) -> impl Iterator<Item = &WantedInterface> {
        let in_force = &self.in_force().interfaces;
        let confirmed = self.confirmed.interfaces.iter();
        in_force
            .iter()
            .chain(confirmed.filter(|old| in_force.iter().all(|it| it.name != old.name)))
    }

    /// Whether either side of a trial does.
    pub fn wants(&self, device: &Device) -> bool {
        self.settings().any(|it| it.wants(device))
    }

    pub fn has_archive(&self) -> bool {
        self.settings().any(|it| it.archive.is_some())
    }

    pub fn has_interfaces(&self) -> bool {
        self.interfaces().next().is_some()
    }

    pub fn undone_in_seconds(&self) -> Option<u64> {
        Some(self.trial.as_ref()?.time_left().as_secs_f64().ceil() as u64)
    }
}

impl Setting {
    pub fn covering(&self, address: IpAddr) -> impl Iterator<Item = &Entry> {
        self.live
            .iter()
            .filter(move |it| it.prefix.contains(&address))
    }

    pub fn wants(&self, device: &Device) -> bool {
        self.interfaces.iter().any(|it| device.is_named(&it.name))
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
