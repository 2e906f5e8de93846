//! Turns rules into the bit masks by which a packet finds them.

use std::ops::RangeInclusive;

use bytemuck::Zeroable;

use super::classes::{self, TooManyOverlaps};
use super::spec::{Keying, RuleSpec, Spec, padded};
use super::{fields, tree};
use crate::action::Action;
use crate::address::{Address, Family};
use crate::gcra::Gcra;
use crate::packet::Fragment;
use crate::rate::Cost;
use crate::rule_mask::RuleMask;
use crate::rules::table::WAYS;
use crate::rules::tree::{Node, Root};
use crate::rules::{Label, Rule, RuleSet};
use crate::verdict::FloodClock;

/// More packets a second than a host can take in, which is what fills a rule's table.
const FLOOD_PER_SECOND: f64 = 4e6;
const DEFAULT_CALLERS: RangeInclusive<u32> = 1 << 17..=1 << 21;

pub struct Compiled {
    /// Each rule's table slot is its index in the policy.
    pub rules: Box<RuleSet>,
    /// Empty if the policy names no address.
    pub lists: Vec<Node>,
}

pub fn compile(spec: &Spec<'_>) -> Result<Compiled, TooManyOverlaps> {
    let mut rules: Box<RuleSet> = bytemuck::zeroed_box();
    rules.observes = spec.observes.into();
    rules.shares_clock = spec.rules.iter().all(RuleSpec::can_share_clock).into();
    let (mut any_source, mut any_destination) = (RuleMask::NONE, RuleMask::NONE);
    for (slot, rule) in spec.rules.iter().enumerate() {
        let (only, conditions) = (RuleMask::only(slot), rule.conditions);
        let is_total = rule.keying == Keying::Total;
        let uses_tcp = conditions.of_tcp().iter().any(|it| !it.is_empty());
        let later = &(Fragment::Later as u16);
        rules.all |= only;
        rules.totals |= only.when(is_total && rule.gcra.is_some());
        rules.checked_first |= only.when(rule.drops() && (is_total || rule.gcra.is_none()));
        rules.any_port |= only.when(!conditions.has_ports());
        rules.ip_only |=
            only.when(!conditions.has_ports() && !uses_tcp && conditions.payload.is_empty());
        rules.names_later |=
            only.when(conditions.fragment.only.iter().any(|it| it.contains(later)));
        any_source |= only.when(!rule.has_from);
        any_destination |= only.when(!rule.has_to);
        rules.rules[only.place()] = rule.compile(slot as u32);
        for &traffic in &rule.traffic {
            rules.by_traffic[traffic as usize] |= only;
        }
    }

    let mut lists = Vec::new();
    let roots = classes::compile(&spec.sources, any_source, &mut lists, &mut rules.by_class)?;
    rules.listed = roots.map(|root| root.is_some().into());
    rules.roots = roots.map(|root| root.unwrap_or(Root::zeroed()));

    let (tables, layers) = (&mut rules.fields, &spec.destinations);
    fields::compile(
        &Vec::from_iter(spec.rules.iter().map(|it| it.conditions)),
        tables,
    )?;
    layers
        .iter()
        .for_each(|it| tables.uses_destination |= it.from | it.except);
    if !tables.uses_destination.is_empty() {
        let roots = classes::compile(
            layers,
            any_destination,
            &mut lists,
            &mut tables.by_destination,
        )?;
        // One node of zeros puts a whole family in class zero.
        let first = tree::store(&mut lists, Node::zeroed());
        tables.roots = roots.map(|root| root.unwrap_or(Root { first, bits: 0 }));
    }
    rules.uses_fields = tables.uses_destination | tables.uses_payload | tables.uses_headers;
    Ok(Compiled { rules, lists })
}

fn masks([v4, v6]: [u8; 2]) -> [Address; 2] {
    [Address::mask(Family::V4, v4), Address::mask(Family::V6, v6)]
}

impl RuleSpec<'_> {
    fn is_per_target(&self) -> bool {
        self.per_destination.is_some() || self.per_port
    }

    fn drops(&self) -> bool {
        self.action == Action::Drop && !self.observes
    }

    fn has_one_bucket(&self) -> bool {
        self.keying == Keying::Total && !self.is_per_target()
    }

    fn compile(&self, table_slot: u32) -> Rule {
        let flag = |is_set: bool, flag: u16| if is_set { flag } else { 0 };
        let is_shared = self.gcra.is_some() && !matches!(self.keying, Keying::Address(_));
        let repeats = self.gcra.is_some()
            && self.drops()
            && !(is_shared || self.counts_bytes || self.is_per_target());
        Rule {
            gcra: self.gcra.unwrap_or(Gcra::NEVER),
            key_masks: match self.keying {
                Keying::Address(lengths) | Keying::Subnet(lengths) => masks(lengths),
                Keying::Total => Default::default(),
            },
            destination_masks: self.per_destination.map(masks).unwrap_or_default(),
            table_slot,
            sets: self.table_callers().div_ceil(WAYS as u32),
            flags: flag(self.observes, Rule::OBSERVES)
                | flag(self.counts_bytes, Rule::COUNTS_BYTES)
                | flag(is_shared, Rule::SHARED)
                | flag(repeats, Rule::REPEATS)
                | flag(self.is_per_target(), Rule::PER_TARGET)
                | flag(self.gcra.is_none(), Rule::BLOCKS)
                | flag(
                    self.has_one_bucket() && !self.counts_bytes,
                    Rule::TOTAL_EVENTS,
                ),
            action: self.action as u8,
            name_bytes: self.name.len() as u8,
            port_mask: if self.per_port { u32::MAX } else { 0 },
            label: Label {
                name: padded(self.name),
                digest: self.digest,
                ..Label::zeroed()
            },
        }
    }

    fn can_share_clock(&self) -> bool {
        let full_frame = Cost(if self.counts_bytes { 1514 } else { 1 });
        let suits = |gcra: Gcra| FloodClock::suits(gcra.capacity(), gcra.price(full_frame));
        self.gcra.is_none_or(suits)
    }

    /// By default, enough for the sources of a spoofed flood, each of which holds its slot until
    /// one packet's debt is repaid.
    fn table_callers(&self) -> u32 {
        let Some(gcra) = self.gcra.filter(|_| !self.has_one_bucket()) else {
            return 1;
        };
        self.callers.unwrap_or_else(|| {
            let small_packet = Cost(if self.counts_bytes { 64 } else { 1 });
            let held = gcra.price(small_packet).to_duration();
            let in_debt = (FLOOD_PER_SECOND * held.as_secs_f64()) as u32;
            in_debt
                .clamp(*DEFAULT_CALLERS.start(), *DEFAULT_CALLERS.end())
                .next_power_of_two()
        })
    }
}
