//! Repeats the refusal of a source that is over its limit, ahead of every other step.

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
use crate::rules::fields::bounded;
use crate::rules::refusal_cache::CachedRefusal;

/// After a refusal, a CPU looks this many packets up. Other traffic pays for no lookup.
const LOOKUPS: u64 = 4;

/// For a packet whose refusal is not to be cached.
pub const NO_KEY: Hash = Hash(0);

/// Refuses and counts the packet, or notes the key for its refusal. The key holds all that leads to
/// one: the source, the rules for its kind and ports, and the lists in force.
#[inline(always)]
pub fn repeat_refusal(
    datapath: &impl Datapath,
    counters: &mut Counters,
    start: &(impl Frame + ?Sized),
    interface: impl FnOnce() -> u32,
) -> Option<Verdict> {
    counters.refusal_key = NO_KEY;
    counters.lookups_left = counters.lookups_left.checked_sub(1)?;
    let mut packet = parse_plain(start).filter(|it| it.control == Control::None)?;
    packet.destination_port = bounded(packet.destination_port);
    packet.source_port = bounded(packet.source_port);
    let shared = datapath.shared();
    let selection = shared.generation.select(|| datapath.now(), interface);
    let traffic = obvious_traffic(datapath, &packet)?;
    let rules = datapath.rule_set(selection.rules_or_none())?;
    let matching = rules.matching(traffic, &packet);
    if matching.meets(rules.uses_fields) || selection.observes() {
        return None;
    }
    let circumstances = Address {
        high: matching.0,
        low: shared.generation.version(selection) << 1 | packet.family as u64,
    };
    let key = shared.keys.secret.pair(packet.source, circumstances, 0);
    counters.refusal_key = key;
    let refusal = shared.refusals.get(key, packet.source)?;
    let now = counters.clock.now(datapath, rules.shares_clock != 0);
    if !refusal.holds_at(now) || !counters.sampler.skips(now) {
        return None;
    }
    counters.lookups_left = LOOKUPS;
    counters.packets.refused += 1;
    counters.rules[usize::from(refusal.table_slot())].refused += 1;
    Some(Verdict::UNMATCHED.dropped().by(refusal.refuser()))
}

impl<D: Datapath, F: Frame + ?Sized> PacketCtx<'_, D, F> {
    #[inline(always)]
    pub(super) fn count_refusal(&mut self, rule: &Rule) {
        self.counters.of(rule).refused += 1;
        if rule.has(Rule::REPEATS) {
            self.counters.lookups_left = LOOKUPS;
        }
    }

    /// Such a rule is to see the source's next packets too, so nothing is cached.
    #[inline(always)]
    pub(super) fn count_observed(&mut self, rule: &Rule) {
        self.counters.of(rule).would_refuse += 1;
        self.counters.refusal_key = NO_KEY;
    }

    /// Notes that `rule` has no token for this packet's source, for the time that is `lacking`.
    #[inline(always)]
    pub(super) fn cache_refusal(&self, rule: &Rule, refuser: Refuser, lacking: Ticks) {
        let (key, now) = (self.counters.refusal_key, self.scratch.now);
        if key != NO_KEY && rule.has(Rule::REPEATS) && lacking != Ticks(0) {
            let refusal = CachedRefusal::new(now, lacking, refuser, rule.table_slot as u8);
            let cache = &self.datapath.shared().refusals;
            cache.insert(key, self.packet().source, refusal, now);
        }
    }
}
