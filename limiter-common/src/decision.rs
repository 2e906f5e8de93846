//! The verdict on a packet. The kernel, `replay` and the tests all run this.

use crate::bucket::Ticks;
use crate::counters::Counters;
use crate::generation::Selection;
use crate::machine::Machine;
use crate::memory::{self, FirstFragment, Seconds};
use crate::packet::{Frame, Housekeeping, Kind, Packet, parse};
use crate::rate::Cost;
use crate::rules::{MAX_RULES, Rule, RuleMask, RuleSet};
use crate::samples::Sample;
use crate::standing::{Standing, standing};
use crate::table::Room;
use crate::traffic::Traffic;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Reason {
    /// No rule counts it.
    Unmatched,
    Admitted,
    Allowed,
    Reply,
    Housekeeping,
    /// An observing rule had no token for it.
    WouldRefuse,
    WouldDeny,
    Refused,
    Denied,
    /// Its first fragment was refused.
    FragmentRefused,
}

impl Reason {
    pub const ALL: [Self; 10] = [
        Self::Unmatched,
        Self::Admitted,
        Self::Allowed,
        Self::Reply,
        Self::Housekeeping,
        Self::WouldRefuse,
        Self::WouldDeny,
        Self::Refused,
        Self::Denied,
        Self::FragmentRefused,
    ];

    #[inline(always)]
    pub const fn passes(self) -> bool {
        !matches!(self, Self::Refused | Self::Denied | Self::FragmentRefused)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub reason: Reason,
    pub traffic: Traffic,
    /// The table slot of the rule that refused it, or of the last that would have.
    pub table_slot: u8,
    pub charged: RuleMask,
}

/// Decides on a frame that arrives on `interface`, and counts it. `None` if it holds no IP.
#[inline(always)]
pub fn ingress<M: Machine, F: Frame + ?Sized>(
    machine: &M,
    counters: &mut Counters,
    frame: &F,
    interface: impl FnOnce() -> u32,
) -> Option<Verdict> {
    let mut packet = Packet::UNREAD;
    if !parse(frame, &mut packet) {
        return None;
    }
    let selection = machine.shared().generation.select(machine, interface);
    let mut case = Case {
        machine,
        counters,
        frame,
        packet: &packet,
        selection,
        now: Ticks(0),
        verdict: Verdict {
            reason: Reason::Unmatched,
            traffic: memory::apparent_traffic(&packet),
            table_slot: 0,
            charged: RuleMask::NONE,
        },
    };
    case.verdict.reason = case.decide();
    case.record();
    Some(case.verdict)
}

/// Learns from a frame that the host sends. See [`memory::note_leaving`] for `is_connected`.
#[inline(always)]
pub fn egress<F: Frame + ?Sized>(
    machine: &impl Machine,
    frame: &F,
    is_connected: impl FnOnce() -> bool,
) {
    let mut packet = Packet::UNREAD;
    if parse(frame, &mut packet) {
        let now = Seconds::at(machine.now());
        memory::note_leaving(machine.shared(), frame, &packet, is_connected, now);
    }
}

struct Case<'a, M, F: ?Sized> {
    machine: &'a M,
    counters: &'a mut Counters,
    frame: &'a F,
    packet: &'a Packet,
    selection: Selection,
    /// Zero until it is needed: the clock costs more than all the rest of denying a packet.
    now: Ticks,
    verdict: Verdict,
}

impl<M: Machine, F: Frame + ?Sized> Case<'_, M, F> {
    #[inline(always)]
    fn decide(&mut self) -> Reason {
        let (machine, packet) = (self.machine, self.packet);
        let shared = machine.shared();
        if shared
            .memory
            .budgets
            .admit(machine, packet.housekeeping, packet.source)
        {
            return Reason::Housekeeping;
        }

        // With no rules selected the packet is still classified, to keep the records whole.
        let slot = self.selection.rule_slot();
        let Some(rules) = machine.rule_set(slot.unwrap_or(0)) else {
            return Reason::Unmatched;
        };
        let (candidates, exemption) = match slot {
            None => (RuleMask::NONE, Reason::Unmatched),
            Some(_) => match standing(machine, self.selection, rules, packet.family, packet.source)
            {
                Standing::Ruled(candidates) => (candidates, Reason::Unmatched),
                Standing::Allowed => (RuleMask::NONE, Reason::Allowed),
                Standing::Denied if self.selection.observes() || rules.observes != 0 => {
                    (RuleMask::NONE, Reason::WouldDeny)
                }
                Standing::Denied => return Reason::Denied,
            },
        };

        self.now = machine.now();
        let seconds = Seconds::at(self.now);
        let first_fragment = match packet.kind {
            Kind::LaterFragment => shared.memory.fragments.follow(shared, packet),
            _ => None,
        };
        let mut reason = Reason::Admitted;
        let owed = match first_fragment {
            Some(FirstFragment::Passed(owed)) => owed & candidates,
            Some(FirstFragment::Refused)
                if !candidates.is_empty() && !self.selection.observes() =>
            {
                return Reason::FragmentRefused;
            }
            _ => {
                let Some(traffic) = memory::classify(machine, self.frame, packet, seconds) else {
                    return Reason::Reply;
                };
                self.verdict.traffic = traffic;
                let matching = candidates & rules.matching(traffic, packet);
                // Every rule is checked before any is charged, so a refusal costs no tokens.
                let Some(owed) = self.check(rules, matching) else {
                    return Reason::Refused;
                };
                if owed != matching {
                    reason = Reason::WouldRefuse;
                }
                owed
            }
        };
        memory::note_call(shared, packet, seconds);
        if owed.is_empty() && reason == Reason::Admitted {
            return exemption;
        }
        self.charge(rules, owed);
        reason
    }

    /// The rules among `matching` that have a token for the packet; `None` if one refuses it.
    #[inline(always)]
    fn check(&mut self, rules: &RuleSet, matching: RuleMask) -> Option<RuleMask> {
        let (mut left, mut owed) = (matching, matching);
        for _ in 0..MAX_RULES {
            if left.is_empty() {
                break;
            }
            let only = left.take_first();
            let rule = rules.rule(only);
            if self.has_token(rule) {
                continue;
            }
            self.verdict.table_slot = rule.table_slot as u8;
            if !rule.has(Rule::OBSERVES) && !self.selection.observes() {
                self.counters.of(rule).refused += 1;
                return None;
            }
            self.counters.of(rule).would_refuse += 1;
            owed = owed & !only;
        }
        Some(owed)
    }

    #[inline(always)]
    fn has_token(&self, rule: &Rule) -> bool {
        let Packet { family, source, .. } = *self.packet;
        let Some((set, key)) = rule.bucket(self.machine, family, source) else {
            return true;
        };
        let debt = set.full_at(key).after(self.now).0 + self.price(rule).0;
        let capacity = rule.pace.capacity().0;
        // A known caller may overdraw a shared bucket by one more burst. It still pays, so the
        // rate stays a hard cap, but a spoofed flood cannot starve it.
        debt <= capacity
            || (rule.has(Rule::SHARED)
                && debt <= 2 * capacity
                && memory::is_known(self.machine.shared(), family, source, Seconds::at(self.now)))
    }

    #[inline(always)]
    fn charge(&mut self, rules: &RuleSet, owed: RuleMask) {
        self.verdict.charged = owed;
        let mut left = owed;
        for _ in 0..MAX_RULES {
            if left.is_empty() {
                break;
            }
            let rule = rules.rule(left.take_first());
            let Packet { family, source, .. } = *self.packet;
            if let Some((set, key)) = rule.bucket(self.machine, family, source) {
                let room = set.charge::<M>(key, self.now, self.price(rule));
                let counts = self.counters.of(rule);
                counts.admitted += 1;
                if room == Room::Crowded {
                    counts.crowded += 1;
                }
            }
        }
    }

    #[inline(always)]
    fn price(&self, rule: &Rule) -> Ticks {
        match rule.has(Rule::COUNTS_BYTES) {
            true => rule.pace.price(Cost(self.frame.bytes().into())),
            false => rule.pace.event_price(),
        }
    }

    /// The one place that counts what no rule counted, and that samples.
    #[inline(always)]
    fn record(&mut self) {
        let (packet, verdict, shared) = (self.packet, self.verdict, self.machine.shared());
        let counts = &mut self.counters.packets;
        match verdict.reason {
            Reason::Admitted | Reason::WouldRefuse | Reason::Refused => {}
            Reason::Unmatched => counts.unmatched += 1,
            Reason::Allowed => counts.allowed += 1,
            Reason::Reply => counts.replies += 1,
            Reason::Housekeeping => counts.housekeeping += 1,
            Reason::WouldDeny => counts.would_deny += 1,
            Reason::Denied => counts.denied += 1,
            Reason::FragmentRefused => counts.fragments_refused += 1,
        }
        if packet.housekeeping != Housekeeping::None && !verdict.reason.passes() {
            counts.housekeeping_refused += 1;
        }

        if packet.is_fragment && packet.kind != Kind::LaterFragment {
            let first = match verdict.reason.passes() {
                true => FirstFragment::Passed(verdict.charged),
                false => FirstFragment::Refused,
            };
            shared.memory.fragments.note(shared, packet, first);
        }

        if self.counters.sampler.is_due(self.now) {
            let at = self.machine.now();
            shared.samples.push::<M>(Sample {
                at,
                source: packet.source,
                weight: self.counters.sampler.take(at),
                bytes: self.frame.bytes(),
                source_port: packet.source_port,
                destination_port: packet.destination_port,
                protocol: packet.protocol,
                traffic: verdict.traffic as u8,
                reason: verdict.reason as u8,
                table_slot: verdict.table_slot,
            });
        }
    }
}
