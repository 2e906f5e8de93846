//! The packet tier in userspace, on a clock that the caller sets.

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use limiter_common::counters::Counters;
use limiter_common::decision::{self, Verdict};
use limiter_common::generation::{Selection, Side};
use limiter_common::machine::{Machine, Shared, SynCookie};
use limiter_common::packet::Packet;
use limiter_common::rules::RuleSet;
use limiter_common::standing::Live;
use limiter_common::table::Set;
use limiter_common::tree::Node;

use super::{Ban, Compiled, TooManyOverlaps, compile, live_tree};
use crate::{Lists, Policy};

/// Fixed, so that a run can be repeated. These are digits of pi.
const SECRET: [u64; 5] = [
    0x243f_6a88_85a3_08d3,
    0x1319_8a2e_0370_7344,
    0xa409_3822_299f_31d0,
    0x082e_fa98_ec4e_6c89,
    0x4528_21e6_38d0_1377,
];

pub struct Simulator {
    tables: Tables,
    counters: Box<Counters>,
}

struct Tables {
    shared: Box<Shared>,
    compiled: Arc<Compiled>,
    live: Vec<Node>,
    buckets: Vec<Box<[Set]>>,
    now: Duration,
    has_listeners: bool,
}

impl Simulator {
    /// A rule's table slot, in verdicts and counters, is its index in `policy`.
    pub fn new(policy: &Policy, lists: &Lists) -> Result<Self, TooManyOverlaps> {
        Ok(Self::of(compile(policy, lists)?.into()))
    }

    pub fn of(compiled: Arc<Compiled>) -> Self {
        let mut rules: Vec<_> = compiled.rules.iter().map(|(_, rule)| rule).collect();
        rules.sort_by_key(|rule| rule.table_slot);
        let buckets = rules
            .iter()
            .map(|rule| bytemuck::zeroed_slice_box(rule.sets as usize));
        let shared: Box<Shared> = bytemuck::zeroed_box();
        shared.secret.set(SECRET);
        // Linux's default.
        shared.memory.set_ephemeral_ports(32768, 60999);
        let tables = Tables {
            shared,
            buckets: buckets.collect(),
            compiled,
            live: Vec::new(),
            now: Duration::ZERO,
            has_listeners: false,
        };
        tables.select(None);
        Self {
            tables,
            counters: bytemuck::zeroed_box(),
        }
    }

    /// Gives every port a listener that takes SYN cookies. Without one, `challenge` only drops.
    #[must_use]
    pub fn with_listeners(mut self) -> Self {
        self.tables.has_listeners = true;
        self
    }

    pub fn set_live(&mut self, entries: Vec<(IpNet, Live)>, bans: &[Ban]) {
        self.tables.live = live_tree(entries, bans);
        self.tables.select(Some(0));
    }

    /// Decides on an Ethernet frame that arrives at `now`, which is within eight years of zero.
    /// `None` if it holds no IP, and so passes.
    pub fn ingress(&mut self, frame: &[u8], now: Duration) -> Option<Verdict> {
        self.tables.now = now;
        decision::ingress(&self.tables, &mut self.counters, frame, || 0)
    }

    /// Learns from an Ethernet frame that the host sends at `now`.
    pub fn egress(&mut self, frame: &[u8], now: Duration) {
        self.tables.now = now;
        decision::egress(&self.tables, frame, || false);
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }
}

impl Tables {
    fn select(&self, live_slot: Option<u32>) {
        let selection = Selection::new(Some(0), live_slot);
        self.shared.generation.publish(
            Side {
                selection,
                spared: &[],
            },
            None,
        );
    }
}

impl Machine for Tables {
    fn shared(&self) -> &Shared {
        &self.shared
    }

    fn rule_set(&self, _slot: u32) -> Option<&RuleSet> {
        Some(&self.compiled.rules)
    }

    fn node(&self, tree_slot: u32, index: u32) -> Option<&Node> {
        let tree = if tree_slot == 0 {
            &self.compiled.lists
        } else {
            &self.live
        };
        tree.get(index as usize)
    }

    fn set(&self, table_slot: u32, index: u32) -> Option<&Set> {
        self.buckets.get(table_slot as usize)?.get(index as usize)
    }

    fn monotonic_nanos(&self) -> u64 {
        self.now.as_nanos() as u64
    }

    fn syn_cookie(&self, _syn: &Packet, mss: u16) -> SynCookie {
        match self.has_listeners {
            true => SynCookie::Made { cookie: 0, mss },
            false => SynCookie::Impossible,
        }
    }
}
