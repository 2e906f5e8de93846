//! The floods in a capture, from which no limit should be learned.

use std::ops::RangeInclusive;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use limiter_policy::Auto;
use limiter_policy::text::counted;

use super::BasePolicy;
use crate::document::format_span;
use crate::history::{History, Time, progress, timestamp};
use crate::replay::AutoMitigation;
use crate::replay::packets::{ProtectedHost, each_verdict};

/// A flood is under way a little before it is seen, and after.
const MARGIN: SignedDuration = SignedDuration::from_millis(500);

/// In order of time.
pub struct Attacks(Vec<RangeInclusive<Timestamp>>);

impl Attacks {
    /// A surge with no signature may be customers, so it is not among them.
    pub fn find(history: &History, host: &ProtectedHost, base: &BasePolicy) -> Result<Self> {
        let floor = base.policy.auto.as_ref().map(|auto| auto.floor);
        let mut auto = AutoMitigation::new(floor.unwrap_or(Auto::DEFAULT_FLOOR));
        if !history.packets.is_empty() {
            let progress = progress("looking for attacks", Some(history.packets.len()));
            let policy = (&base.policy.with_rules("")?, &base.lists);
            each_verdict(
                history,
                host,
                policy,
                Some(&mut auto),
                &progress,
                |_, _, _, _| Ok(()),
            )?;
        }
        let floods = auto
            .finish()
            .into_iter()
            .filter(|it| !it.signatures.is_empty());
        Ok(Self(
            floods
                .map(|it| it.start..=it.end.unwrap_or(it.start))
                .collect(),
        ))
    }

    pub fn cover(&self, time: Time) -> bool {
        let time = || timestamp(time.utc);
        let next = self
            .0
            .partition_point(|span| time().duration_since(*span.end()) > MARGIN);
        (self.0.get(next)).is_some_and(|span| span.start().duration_since(time()) <= MARGIN)
    }

    pub fn summary(&self) -> Option<String> {
        let first = self.0.first()?;
        Some(format!(
            "The packets from during {} are left out of the limits. The first lasted {}.",
            counted(self.0.len() as u64, "attack"),
            format_span(*first.start(), *first.end())
        ))
    }
}
