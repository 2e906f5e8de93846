//! Follows the kernel's sample of packets. Readers take nothing from one another, and cost the
//! packet path nothing.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use limiter_common::rules::Maps;
use limiter_common::traffic::Traffic;
use limiter_common::verdict::Reason;
use limiter_common::verdict::samples::{RING_SAMPLES, Sample, SampleRing};

use super::mapped::Mapped;
use super::{Kernel, Pins};

#[derive(Clone, Debug)]
pub struct PacketSample {
    pub at: Timestamp,
    pub source: IpAddr,
    /// How many packets this one stands for.
    pub weight: u64,
    pub traffic: Traffic,
    pub reason: Reason,
    /// The rule that refused it or would have, while that rule is in force.
    pub rule: Option<String>,
    /// With every header field that was sampled.
    pub raw: Sample,
}

/// It carries on across changes, detaching and upgrades.
pub struct Samples {
    pins: Pins,
    since: Timestamp,
    /// The ring's map ID, which tells it from its successor, and the first sample not yet read.
    place: Option<(u32, u64)>,
}

impl Samples {
    /// A flood on many CPUs laps a reader that takes less often. The weights make up for that.
    pub const INTERVAL: Duration = Duration::from_millis(250);

    /// The ring reaches back some seconds in a flood, and much further on a quiet host.
    pub fn since(pins: &Pins, since: Timestamp) -> Self {
        Self {
            pins: pins.clone(),
            since,
            place: None,
        }
    }

    /// All since the last call, oldest first. None while the pins are absent or cannot be read,
    /// which is for `status` to report.
    pub fn take(&mut self) -> Vec<PacketSample> {
        let Ok(Some(kernel)) = Kernel::open(&self.pins) else {
            return Vec::new();
        };
        let is_first = self.place.is_none();
        let samples = self.take_raw().unwrap_or_default();
        let (date, now) = (Timestamp::now(), kernel.now());
        let rule_name = |slot: u8| {
            let mut rules = kernel.rules_in_force();
            let rule = rules.find(|it| it.table_slot == u32::from(slot))?;
            Some(rule.name().to_owned())
        };
        let decode = |sample: Sample| {
            let reason = *Reason::ALL.get(usize::from(sample.reason))?;
            let is_ruled = matches!(reason, Reason::Refused | Reason::WouldRefuse);
            let at = date.checked_sub(now.after(sample.at).to_duration()).ok();
            Some(PacketSample {
                at: at.filter(|&at| !is_first || at >= self.since)?,
                source: sample.source.into(),
                weight: sample.weight.into(),
                traffic: *Traffic::ALL.get(usize::from(sample.traffic))?,
                reason,
                rule: is_ruled.then(|| rule_name(sample.table_slot)).flatten(),
                raw: sample,
            })
        };
        samples.into_iter().filter_map(decode).collect()
    }

    /// The same as the kernel wrote them, and at first all that the ring holds.
    pub fn take_raw(&mut self) -> Option<Vec<Sample>> {
        let map = self.pins.map("SAMPLES").ok()?;
        let (ring, id) = (Mapped::<SampleRing>::new(&map).ok()?, map.info().ok()?.id());
        let end = ring[0].written();
        let oldest = end.saturating_sub(RING_SAMPLES);
        let place = self.place.replace((id, end));
        let next = place.filter(|it| it.0 == id).map_or(oldest, |it| it.1);
        let kept = next.max(oldest)..end;
        let scale = (end - next) as f64 / (kept.end - kept.start) as f64;
        let scaled = |sample: Sample| Sample {
            weight: (f64::from(sample.weight) * scale).round() as u32,
            ..sample
        };
        Some(kept.filter_map(|it| ring[0].get(it)).map(scaled).collect())
    }
}
