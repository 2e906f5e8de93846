//! What is in force now, and what it has counted.

use anyhow::Result;
use limiter_common::counters::PacketCounts;
use limiter_common::rules::Rule;
use limiter_common::table::WAYS;
use limiter_policy::{Mode, Tier};
use serde::Serialize;

use crate::change::drift;
use crate::daemon::control::{self, Request};
use crate::http_tier::message::{Answer, Counters, Question};
use crate::kernel::{Attached, Kernel, Links, Pins};
use crate::net::devices;
use crate::paths::Paths;
use crate::state::Folder;

#[derive(Debug, Default, Serialize)]
pub struct Status {
    pub interfaces: Vec<Attached>,
    pub rules: Vec<RuleStatus>,
    #[serde(with = "PacketCountsJson")]
    pub packets: PacketCounts,
    /// All the kernel's tables together.
    pub memory_bytes: u64,
    /// The panic switch.
    pub observes: bool,
    pub undone_in_seconds: Option<u64>,
    pub drift: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct RuleStatus {
    pub name: String,
    pub tier: Tier,
    pub mode: Mode,
    pub admitted: u64,
    pub refused: u64,
    pub would_refuse: u64,
    /// How often a caller found no free slot in the rule's table.
    pub crowded: u64,
    /// How many callers the table has room for.
    pub callers: u64,
    pub memory_bytes: u64,
}

#[derive(Serialize)]
#[serde(remote = "PacketCounts")]
struct PacketCountsJson {
    admitted: u64,
    would_refuse: u64,
    refused: u64,
    allowed: u64,
    denied: u64,
    would_deny: u64,
    replies: u64,
    housekeeping: u64,
    housekeeping_refused: u64,
    fragments_refused: u64,
    unmatched: u64,
}

impl Status {
    pub fn gather(paths: &Paths) -> Result<Self> {
        let state = Folder::new(&paths.state_dir).read()?;
        let pins = Pins::new(&paths.pin_dir);
        let mut status = Self {
            observes: state.in_force().observe,
            undone_in_seconds: state.undone_in_seconds(),
            drift: drift(&state, &pins)?,
            ..Self::default()
        };
        // A user who cannot see the pins is told so by `drift`, if there should be some.
        if pins.exist()
            && let Some(kernel) = Kernel::open(&pins)?
        {
            status.interfaces = Links(&pins).limited(&kernel, &devices()?);
            status.add_packet_tier(&kernel)?;
        }
        let asked = control::ask(&paths.state_dir, &Request::Http(Question::Counters))?;
        if let Some(Answer::Counters(counters)) = asked.flatten() {
            status.add_http_tier(counters);
        }
        Ok(status)
    }

    fn add_http_tier(&mut self, counters: Counters) {
        self.rules
            .extend(counters.rules.into_iter().map(|rule| RuleStatus {
                name: rule.name,
                tier: Tier::Http,
                mode: rule.mode,
                admitted: rule.counts.admitted,
                refused: rule.counts.refused,
                would_refuse: rule.counts.would_refuse,
                crowded: rule.table.crowded_out,
                callers: rule.callers.into(),
                memory_bytes: rule.table.bytes,
            }));
    }

    fn add_packet_tier(&mut self, kernel: &Kernel) -> Result<()> {
        let mut counters = kernel.counters()?;
        self.packets = counters.packets;
        self.memory_bytes = kernel.memory_bytes()?;
        self.observes |= kernel.selection().observes();
        for (_, rule) in kernel
            .selected_rules()
            .iter()
            .flat_map(|rules| rules.iter())
        {
            let counts = counters.of(rule);
            self.rules.push(RuleStatus {
                name: rule.name().to_owned(),
                tier: Tier::Packet,
                mode: if self.observes || rule.has(Rule::OBSERVES) {
                    Mode::Observe
                } else {
                    Mode::Enforce
                },
                admitted: counts.admitted,
                refused: counts.refused,
                would_refuse: counts.would_refuse,
                crowded: counts.crowded,
                callers: u64::from(rule.sets) * WAYS as u64,
                memory_bytes: Kernel::table_bytes(rule),
            });
        }
        Ok(())
    }
}
