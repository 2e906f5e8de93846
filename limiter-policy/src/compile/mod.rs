//! Turns a policy and its lists into the tables that the packet decision reads.

mod classes;
mod live;
mod simulator;
mod tree;

use std::ops::RangeInclusive;

use bytemuck::Zeroable;
use limiter_common::address::{Address, Family};
use limiter_common::flood_clock::FloodClock;
use limiter_common::rate::{Cost, Unit};
use limiter_common::reply::Action;
use limiter_common::rules::{Label, MAX_CLASSES, MAX_NAME_BYTES, Rule, RuleMask, RuleSet};
use limiter_common::table::WAYS;
use limiter_common::tree::Node;
pub use live::{Ban, live_tree};
use sha2::{Digest, Sha256};
pub use simulator::Simulator;

use crate::text::{format_addresses, format_ports};
use crate::{Lists, Mode, PacketRule, Per, Policy};

/// More packets a second than a host can take in, which is what fills a rule's table.
const FLOOD_PER_SECOND: f64 = 4e6;
const DEFAULT_CALLERS: RangeInclusive<u32> = 1 << 17..=1 << 21;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the lists in `from` and `except` overlap in more than {MAX_CLASSES} different ways\n  \
     try: merge lists, or give fewer rules lists of their own"
)]
pub struct TooManyOverlaps;

pub struct Compiled {
    /// Each rule's table slot is its index in the policy.
    pub rules: Box<RuleSet>,
    /// Empty if the policy names no address.
    pub lists: Vec<Node>,
}

pub fn compile(policy: &Policy, lists: &Lists) -> Result<Compiled, TooManyOverlaps> {
    let mut rules: Box<RuleSet> = bytemuck::zeroed_box();
    rules.observes = u16::from(policy.mode == Mode::Observe);
    rules.shares_clock = u16::from(policy.packet.iter().all(PacketRule::can_share_clock));
    let masked: Vec<(RuleMask, &PacketRule)> = (0..policy.packet.len())
        .map(RuleMask::only)
        .zip(&policy.packet)
        .collect();
    for (slot, &(only, rule)) in (0..).zip(&masked) {
        rules.all |= only;
        if (rule.per, rule.action, rule.mode) == (Per::Total, Action::Drop, Mode::Enforce) {
            rules.checked_first |= only;
        }
        rules.rules[only.place()] = compile_rule(rule, slot);
        for &traffic in &rule.traffic {
            rules.by_traffic[traffic as usize] |= only;
        }
        mark_ports(&mut rules.by_port, only, &rule.ports, &rule.except_ports);
        mark_ports(&mut rules.by_source_port, only, &rule.source_ports, &[]);
    }
    let lists = classes::compile(policy, lists, &masked, &mut rules)?;
    Ok(Compiled { rules, lists })
}

/// Whether [`compile`] would succeed. It takes no time unless many rules name addresses.
pub fn check(policy: &Policy, lists: &Lists) -> Result<(), TooManyOverlaps> {
    let names_addresses = |rule: &&PacketRule| rule.from.is_some() || !rule.except.is_empty();
    // Each such rule at most doubles the classes.
    if policy.packet.iter().filter(names_addresses).count() > MAX_CLASSES.ilog2() as usize {
        compile(policy, lists)?;
    }
    Ok(())
}

fn mark_ports(
    by_port: &mut [RuleMask],
    only: RuleMask,
    ports: &[RangeInclusive<u16>],
    except: &[RangeInclusive<u16>],
) {
    let span =
        |range: &RangeInclusive<u16>| usize::from(*range.start())..=usize::from(*range.end());
    let all = [0..=u16::MAX];
    for range in if ports.is_empty() { &all } else { ports } {
        by_port[span(range)]
            .iter_mut()
            .for_each(|mask| *mask |= only);
    }
    for range in except {
        by_port[span(range)]
            .iter_mut()
            .for_each(|mask| *mask = *mask & !only);
    }
}

fn compile_rule(rule: &PacketRule, table_slot: u32) -> Rule {
    let key_masks = match rule.per {
        Per::Address(prefix) | Per::Subnet(prefix) => [
            Address::mask(Family::V4, prefix.v4),
            Address::mask(Family::V6, prefix.v6),
        ],
        Per::Total => [Address::default(); 2],
    };
    let flag = |is_set: bool, flag: u16| if is_set { flag } else { 0 };
    let label = Label {
        name: padded(&rule.name),
        ..Label::zeroed()
    };
    let mut compiled = Rule {
        pace: rule.limit.pace,
        key_masks,
        table_slot,
        sets: rule.table_callers().div_ceil(WAYS as u32),
        flags: flag(rule.mode == Mode::Observe, Rule::OBSERVES)
            | flag(rule.counts_bytes(), Rule::COUNTS_BYTES)
            | flag(!matches!(rule.per, Per::Address(_)), Rule::SHARED),
        action: rule.action as u8,
        name_bytes: rule.name.len() as u8,
        unused: 0,
        label,
    };
    compiled.label.digest = digest(rule, compiled);
    compiled
}

fn padded(name: &str) -> [u8; MAX_NAME_BYTES] {
    std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))
}

/// Covers all that defines a rule but the contents of its lists, which change under it.
fn digest(rule: &PacketRule, compiled: Rule) -> [u8; 16] {
    let ports =
        |ranges: &[RangeInclusive<u16>]| ranges.iter().map(format_ports).collect::<Vec<_>>();
    let matches = serde_json::json!([
        rule.traffic
            .iter()
            .map(|traffic| traffic.name())
            .collect::<Vec<_>>(),
        ports(&rule.ports),
        ports(&rule.except_ports),
        ports(&rule.source_ports),
        rule.from.as_ref().map(format_addresses),
        format_addresses(&rule.except),
    ]);
    let wherever = Rule {
        table_slot: 0,
        ..compiled
    };
    let digest = Sha256::new()
        .chain_update(bytemuck::bytes_of(&wherever))
        .chain_update(matches.to_string())
        .finalize();
    std::array::from_fn(|index| digest[index])
}

impl PacketRule {
    fn counts_bytes(&self) -> bool {
        self.limit.rate.unit() == Unit::Bytes
    }

    fn can_share_clock(&self) -> bool {
        let (pace, full_frame) = (
            self.limit.pace,
            Cost(if self.counts_bytes() { 1514 } else { 1 }),
        );
        FloodClock::suits(pace.capacity(), pace.price(full_frame))
    }

    /// How many callers the rule's table has room for. By default, enough for the sources of a
    /// spoofed flood, each of which holds its slot until one packet's debt is repaid.
    pub fn table_callers(&self) -> u32 {
        if self.per == Per::Total {
            return 1;
        }
        self.callers.unwrap_or_else(|| {
            let small_packet = Cost(if self.counts_bytes() { 64 } else { 1 });
            let held = self.limit.pace.price(small_packet).to_duration();
            let in_debt = (FLOOD_PER_SECOND * held.as_secs_f64()) as u32;
            in_debt
                .clamp(*DEFAULT_CALLERS.start(), *DEFAULT_CALLERS.end())
                .next_power_of_two()
        })
    }
}
