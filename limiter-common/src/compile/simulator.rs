//! The packet tier in userspace, on a clock that the caller sets.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use ipnet::IpNet;

use super::live::{Ban, live_tree};
use super::rules::Compiled;
use crate::flows::{
    Callers, Connections, Conversations, FlowMaps, Ports, Recent, Sender, Sessions,
};
use crate::gcra::Ticks;
use crate::hash::Keys;
use crate::packet::{Frame, Packet, parse};
use crate::program;
use crate::rules::acl::Live;
use crate::rules::generation::{FIRST_OVERLAY, FIRST_OVERLAY_TREE, Selection, Side};
use crate::rules::table::Set;
use crate::rules::tree::{Node, Trees};
use crate::rules::{FIRST_OVERLAY_TABLE, Maps, Rule, RuleSet, Shared};
use crate::verdict::samples::SampleRing;
use crate::verdict::{Counters, Datapath, PacketCtx, Subprog, Verdict};

/// Fixed, so that a run can be repeated: an epoch of zero, then digits of pi.
const KEYS: [u64; 8] = [
    0,
    0x243f_6a88_85a3_08d3,
    0x1319_8a2e_0370_7344,
    0xa409_3822_299f_31d0,
    0x082e_fa98_ec4e_6c89,
    0x4528_21e6_38d0_1377,
    0xbe54_66cf_34e9_0c6c,
    0xc0ac_29b7_c97c_50dd,
];

pub struct Simulator {
    tables: Tables,
    counters: Box<Counters>,
}

struct Tables {
    fixed: Box<Fixed>,
    policy: Loaded,
    overlay: Option<Loaded>,
    live: Vec<Node>,
    now: Duration,
}

struct Loaded {
    compiled: Arc<Compiled>,
    /// In the order of the rules.
    buckets: Vec<Box<[Set]>>,
}

impl Loaded {
    fn new(compiled: Arc<Compiled>) -> Self {
        let table = |(_, rule): (_, &Rule)| bytemuck::zeroed_slice_box(rule.sets as usize);
        let buckets = compiled.rules.iter().map(table).collect();
        Self { compiled, buckets }
    }
}

#[derive(Zeroable)]
struct Fixed {
    shared: Shared,
    samples: SampleRing,
    ports: Ports,
    connections: Connections,
    conversations: Conversations,
    sessions: Sessions,
    callers: Callers,
    recent: Recent,
}

impl Simulator {
    /// A rule's table slot, in the counters, is its index in the policy.
    pub fn new(compiled: impl Into<Arc<Compiled>>) -> Self {
        let fixed: Box<Fixed> = bytemuck::zeroed_box();
        fixed.shared.keys.set(KEYS);
        // Linux's default.
        fixed.ports.set_ephemeral(32768, 60999);
        fixed.ports.finish_attaching(None);
        let tables = Tables {
            fixed,
            policy: Loaded::new(compiled.into()),
            overlay: None,
            live: Vec::new(),
            now: Duration::ZERO,
        };
        tables.select(None);
        Self {
            tables,
            counters: bytemuck::zeroed_box(),
        }
    }

    /// With a kernel's keys, the same callers share a slot here as there.
    pub fn set_keys(&mut self, [_, random @ ..]: [u64; 8]) {
        let mut keys = KEYS;
        keys[1..].copy_from_slice(&random);
        self.tables.keys().set(keys);
    }

    /// Replaces the automatic rules, which hold until `until`. One that is unchanged keeps its
    /// buckets. Their counters start at [`FIRST_OVERLAY_TABLE`], by their index.
    pub fn set_overlay(&mut self, compiled: Option<Compiled>, until: Duration) {
        let mut before = self.tables.overlay.take();
        self.tables.overlay = compiled.map(|mut compiled| {
            self.counters.last_destination[1] = Zeroable::zeroed();
            self.counters.empty_total = Zeroable::zeroed();
            compiled.rules.fields.tree_slot = FIRST_OVERLAY_TREE;
            for rule in &mut compiled.rules.rules {
                rule.table_slot += FIRST_OVERLAY_TABLE as u32;
            }
            let mut next = Loaded::new(compiled.into());
            for ((_, rule), buckets) in next.compiled.rules.iter().zip(&mut next.buckets) {
                let Some(before) = &mut before else { break };
                let mut rules = before.compiled.rules.iter();
                if let Some(same) = rules.position(|it| it.1.label.digest == rule.label.digest) {
                    std::mem::swap(buckets, &mut before.buckets[same]);
                }
            }
            next
        });
        self.renew_overlay(until);
    }

    pub fn renew_overlay(&mut self, until: Duration) {
        let until = self.tables.overlay.as_ref().map_or(0, |_| until.as_nanos());
        let until = Ticks::from_nanos(until as u64);
        self.tables.shared().overlay_until.set(until.0);
    }

    pub fn set_live(&mut self, entries: Vec<(IpNet, Live)>, bans: &[Ban]) {
        self.tables.live = live_tree(entries, bans);
        self.tables.select(Some(0));
    }

    /// Decides on an Ethernet frame that arrives at `now`, which is within eight years of zero.
    /// `None` if it holds no IP, and so passes.
    pub fn ingress(&mut self, frame: &[u8], now: Duration) -> Option<Verdict> {
        self.tables.now = now;
        let mut parsed = Packet::UNREAD;
        let holds_ip = parse(frame, &mut parsed);
        let parse = |packet: &mut Packet| {
            *packet = parsed;
            holds_ip
        };
        let counters = &mut self.counters;
        let verdict = program::ingress(&self.tables, counters, frame, frame, parse, || 0)?;
        Some(verdict.with_traffic_of(&parsed))
    }

    /// Learns from an Ethernet frame that the host sends at `now`.
    pub fn egress(&mut self, frame: &[u8], now: Duration) {
        self.tables.now = now;
        let tables = &self.tables;
        program::egress(
            tables,
            |packet| parse(frame, packet),
            |packet| program::egress_tcp(tables, frame, packet, || Sender::Host),
            |packet| program::egress_datagram(tables, frame, packet, || Sender::Host),
        );
    }

    pub fn samples(&self) -> &SampleRing {
        self.tables.samples()
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }
}

impl Tables {
    fn select(&self, live_slot: Option<u32>) {
        let side = Side {
            selection: Selection::new(Some(0), live_slot),
            exempt: &[],
        };
        self.shared().generation.publish(side, None);
    }
}

impl Trees for Tables {
    fn node(&self, slot: u32, index: u32) -> Option<&Node> {
        match slot {
            0 => self.policy.compiled.lists.get(index as usize),
            FIRST_OVERLAY_TREE => self.overlay.as_ref()?.compiled.lists.get(index as usize),
            _ => self.live.get(index as usize),
        }
    }
}

impl Maps for Tables {
    fn shared(&self) -> &Shared {
        &self.fixed.shared
    }

    fn rule_set(&self, slot: u32) -> Option<&RuleSet> {
        match slot {
            FIRST_OVERLAY => Some(&self.overlay.as_ref()?.compiled.rules),
            _ => Some(&self.policy.compiled.rules),
        }
    }

    fn set(&self, table_slot: u32, index: u32) -> Option<&Set> {
        let buckets = match (table_slot as usize).checked_sub(FIRST_OVERLAY_TABLE) {
            Some(rule) => self.overlay.as_ref()?.buckets.get(rule),
            None => self.policy.buckets.get(table_slot as usize),
        };
        buckets?.get(index as usize)
    }

    fn monotonic_nanos(&self) -> u64 {
        self.now.as_nanos() as u64
    }
}

impl FlowMaps for Tables {
    fn keys(&self) -> &Keys {
        &self.fixed.shared.keys
    }

    fn ports(&self) -> &Ports {
        &self.fixed.ports
    }

    fn connections(&self) -> &Connections {
        &self.fixed.connections
    }

    fn conversations(&self) -> &Conversations {
        &self.fixed.conversations
    }

    fn sessions(&self) -> &Sessions {
        &self.fixed.sessions
    }

    fn callers(&self) -> &Callers {
        &self.fixed.callers
    }

    fn recent(&self) -> &Recent {
        &self.fixed.recent
    }
}

impl Datapath for Tables {
    fn samples(&self) -> &SampleRing {
        &self.fixed.samples
    }

    // Steps call one another, so this is where the inlining ends.
    #[inline(never)]
    fn call<F: Frame + ?Sized>(
        subprog: Subprog,
        context: &mut PacketCtx<'_, Self, F>,
        verdict: Verdict,
    ) -> Verdict {
        program::run(subprog, context, verdict)
    }
}
