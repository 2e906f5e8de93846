//! Repeats the refusal of a source that is over its limit, ahead of every other step.

use core::ops::ControlFlow::{self, Break, Continue};

use super::context::{Datapath, PacketCtx};
use super::counters::Counters;
use super::outcome::Verdict;
use crate::address::Address;
use crate::flows::obvious_traffic;
use crate::gcra::Ticks;
use crate::hash::Hash;
use crate::packet::{Control, Frame, parse_plain};
use crate::rule_mask::Refuser;
use crate::rules::Rule;
use crate::rules::refusal_cache::CachedRefusal;

/// After a refusal, a CPU looks this many packets up. Other traffic pays for no lookup.
const LOOKUPS: u64 = 4;

/// For a packet whose refusal is not to be cached.
pub const NO_KEY: Hash = Hash(0);

/// Refuses and counts the packet, or gives the key for its refusal. The key holds all that led to
/// that: the source, the rules for its kind and ports, and the lists in force.
#[inline(always)]
pub fn repeat_refusal(
    datapath: &impl Datapath,
    counters: &mut Counters,
    start: &(impl Frame + ?Sized),
    interface: impl FnOnce() -> u32,
) -> ControlFlow<Verdict, Hash> {
    if counters.lookups_left == 0 {
        return Continue(NO_KEY);
    }
    counters.lookups_left -= 1;
    let Some(packet) = parse_plain(start).filter(|it| it.control == Control::None) else {
        return Continue(NO_KEY);
    };
    let shared = datapath.shared();
    let selection = shared.generation.select(|| datapath.now(), interface);
    let (Some(traffic), Some(rules)) = (
        obvious_traffic(datapath, &packet),
        datapath.rule_set(selection.rules_or_none()),
    ) else {
        return Continue(NO_KEY);
    };
    let matching = rules.matching(traffic, &packet);
    if matching.meets(rules.uses_fields) || selection.observes() {
        return Continue(NO_KEY);
    }
    let circumstances = Address {
        high: matching.0,
        low: shared.generation.version(selection) << 1 | packet.family as u64,
    };
    let key = shared.keys.secret.pair(packet.source, circumstances, 0);
    let Some(refusal) = shared.refusals.get(key, packet.source) else {
        return Continue(key);
    };
    let now = counters.clock.now(datapath, rules.shares_clock != 0);
    if !refusal.holds_at(now) || !counters.sampler.skips(now) {
        return Continue(key);
    }
    counters.lookups_left = LOOKUPS;
    counters.packets.refused += 1;
    counters.rules[usize::from(refusal.table_slot())].refused += 1;
    Break(Verdict::UNMATCHED.dropped().by(refusal.refuser()))
}

impl<D: Datapath, F: Frame + ?Sized> PacketCtx<'_, D, F> {
    #[inline(always)]
    pub(super) fn count_refusal(&mut self, rule: &Rule) {
        self.counters.of(rule).refused += 1;
        if rule.has(Rule::REPEATS) {
            self.counters.lookups_left = LOOKUPS;
        }
    }

    /// Notes that `rule` has no token for this packet's source, for the time that is `lacking`.
    #[inline(always)]
    pub(super) fn cache_refusal(&self, rule: &Rule, refuser: Refuser, lacking: Ticks) {
        let (key, now) = (self.scratch.refusal_key, self.scratch.now);
        if key != NO_KEY && rule.has(Rule::REPEATS) && lacking != Ticks(0) {
            let refusal = CachedRefusal::new(now, lacking, refuser, rule.table_slot as u8);
            let cache = &self.datapath.shared().refusals;
            cache.insert(key, self.packet().source, refusal, now);
        }
    }
}
