//! Ends timed entries after the time that they were given, whatever the date is set to.
//!
//! Entries hold dates. The state also holds a reading of the date and the uptime together, so a
//! step of the date shows, and the entries are moved by that step. Across a reboot only the date is
//! left. One that has gone backwards is known to be wrong; one that has passed an entry's end may
//! be, so such an entry is set aside until the clock has had time to synchronise.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Entry, State, boot_id};

/// Smaller differences come from reading two clocks in turn.
const SMALLEST_STEP: SignedDuration = SignedDuration::from_secs(1);
const SYNCHRONISED_WITHIN: Duration = Duration::from_hours(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Clocks {
    pub boot_id: String,
    pub uptime: Duration,
    pub date: Timestamp,
}

impl Clocks {
    fn now() -> Self {
        Self {
            boot_id: boot_id(),
            uptime: crate::clock::uptime(),
            date: Timestamp::now(),
        }
    }

    /// How far the date has been set since `saved`. Across a reboot only a step back shows.
    fn step_since(&self, saved: &Self) -> SignedDuration {
        let passed = self.date.duration_since(saved.date);
        let elapsed = match saved.boot_id == self.boot_id {
            true => self.uptime.saturating_sub(saved.uptime),
            false if passed.is_negative() => self.uptime,
            false => return SignedDuration::ZERO,
        };
        passed - elapsed.try_into().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expiry {
    /// The clocks that the entries' dates go by.
    pub(super) clocks: Option<Clocks>,
    /// Entries that ended while the host was down, if the date is right, each with the last date
    /// at which it was known to be in force.
    suspended: Vec<(Timestamp, Entry)>,
    /// The uptime at which those are deleted.
    suspended_until: Duration,
    /// Whether reading the state has changed it in a way that must be saved and applied.
    #[serde(skip)]
    pub is_dirty: bool,
}

impl Expiry {
    /// Whether the entries' dates still hold: the host has not rebooted, and the date was not set.
    pub(super) fn are_dates_valid(&self) -> bool {
        let now = Clocks::now();
        self.clocks.as_ref().is_some_and(|saved| {
            saved.boot_id == now.boot_id && now.step_since(saved).abs() < SMALLEST_STEP
        })
    }

    pub(super) fn mark_saved(&mut self) {
        self.clocks = Some(Clocks::now());
    }
}

impl State {
    /// Catches up with what the kernel has done by itself: ended a trial, and expired entries.
    pub fn expire(&mut self) {
        if let Some(over) = self.trial.take_if(|trial| trial.time_left().is_zero()) {
            self.undone = over.proposal.or(self.undone.take());
        }
        self.expire_entries(&Clocks::now());
    }

    pub(super) fn expire_entries(&mut self, now: &Clocks) {
        let saved = self.expiry.clocks.as_ref();
        let serial_date = Timestamp::from_microsecond(self.serial as i64).unwrap_or_default();
        let saved_date = saved.map_or(serial_date, |it| it.date);
        let is_new_boot = saved.is_none_or(|it| it.boot_id != now.boot_id);
        let step = match saved {
            Some(saved) => now.step_since(saved),
            // An older state has no clocks, and only its serial's date.
            None => now
                .date
                .duration_since(saved_date)
                .min(SignedDuration::ZERO),
        };
        if is_new_boot || step.abs() >= SMALLEST_STEP {
            self.expiry.clocks = Some(now.clone());
            let entries = self.settings_mut().flat_map(|it| &mut it.live);
            for end in entries.filter_map(|it| it.expires.as_mut()) {
                *end = end.saturating_add(step).unwrap_or(*end);
            }
        }

        let (expiry, live) = (&mut self.expiry, &mut self.confirmed.live);
        if is_new_boot {
            expiry.is_dirty |= live.iter().any(|it| it.expires.is_some());
            let ended = live.extract_if(.., |it| step.is_zero() && it.end() <= now.date);
            expiry.suspended.extend(ended.map(|it| (saved_date, it)));
            expiry.is_dirty |= !expiry.suspended.is_empty();
            expiry.suspended_until = now.uptime + SYNCHRONISED_WITHIN;
        }
        if now.uptime >= expiry.suspended_until {
            expiry.suspended.clear();
        }
        let is_in_force = |(from, entry): &mut (_, Entry)| (*from..entry.end()).contains(&now.date);
        let resumed = Vec::from_iter(expiry.suspended.extract_if(.., is_in_force).map(|it| it.1));
        expiry.is_dirty |= !resumed.is_empty();
        for setting in self.settings_mut() {
            setting.live.retain(|entry| entry.end() > now.date);
            // `add` takes each prefix once.
            for batch in resumed.chunk_by(|a, b| a.prefix < b.prefix) {
                setting.add(batch);
            }
        }
    }
}
