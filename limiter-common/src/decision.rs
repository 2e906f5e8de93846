//! The verdict on a packet. The kernel, `replay` and the tests all run this.

use core::hint::cold_path;
use core::ops::ControlFlow::{self, Break, Continue};

use crate::bucket::Ticks;
use crate::counters::Counters;
use crate::flood_clock::LastRefusal;
use crate::generation::Selection;
use crate::machine::Machine;
use crate::memory::{self, FirstFragment, Seconds};
use crate::packet::{Frame, Housekeeping, Kind, Packet, parse};
use crate::rate::Cost;
use crate::rules::{Rule, RuleMask, RuleSet, TABLE_SLOTS};
use crate::samples::Sample;
use crate::standing::{Standing, standing};
use crate::table::Room;
use crate::traffic::Traffic;

type Step<T = ()> = ControlFlow<(), T>;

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
}

/// Decides on a frame that arrives on `interface`, and counts it. `None` if it holds no IP.
#[inline(always)]
pub fn ingress<M: Machine, F: Frame + ?Sized>(
    machine: &M,
    counters: &mut Counters,
    frame: &F,
    interface: impl FnOnce() -> u32,
) -> Option<Verdict> {
    let (mut packet, mut findings) = (Packet::UNREAD, Findings::NONE);
    M::keep_in_memory(&mut packet);
    M::keep_in_memory(&mut findings);
    if !parse(frame, &mut packet) {
        return None;
    }
    findings.selection = machine.shared().generation.select(machine, interface);
    let mut case = Case {
        machine,
        counters,
        frame,
        packet: &packet,
        found: &mut findings,
    };
    let _ = case.decide();
    case.record();
    Some(case.verdict())
}

/// Learns from a frame that the host sends. See [`memory::note_leaving`] for `is_connected`.
#[inline(always)]
pub fn egress<M: Machine, F: Frame + ?Sized>(
    machine: &M,
    frame: &F,
    is_connected: impl FnOnce() -> bool,
) {
    let mut packet = Packet::UNREAD;
    M::keep_in_memory(&mut packet);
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
    found: &'a mut Findings,
}

/// What the steps of a decision leave for one another.
struct Findings {
    selection: Selection,
    /// Zero until it is needed: a denied packet does without the clock.
    now: Ticks,
    /// Narrows, step by step, to the rules that the packet is charged to.
    rules: RuleMask,
    reason: Reason,
    /// Whether a segment that looks like `tcp-stray` turned out to be `tcp`.
    is_of_connection: bool,
    table_slot: u8,
}

impl Findings {
    const NONE: Self = Self {
        selection: Selection::NONE,
        now: Ticks(0),
        rules: RuleMask::NONE,
        reason: Reason::Unmatched,
        is_of_connection: false,
        table_slot: 0,
    };
}

impl<M: Machine, F: Frame + ?Sized> Case<'_, M, F> {
    /// A step that breaks has settled the packet.
    #[inline(always)]
    fn decide(&mut self) -> Step {
        let (machine, packet) = (self.machine, self.packet);
        let shared = machine.shared();
        if shared
            .memory
            .budgets
            .admit(machine, packet.housekeeping, packet.source)
        {
            return self.settle(Reason::Housekeeping);
        }
        let Some(rules) = machine.rule_set(self.found.selection.rules_or_none()) else {
            return self.settle(Reason::Unmatched);
        };
        self.consult_lists(rules)?;
        self.found.now = self.counters.clock.now(machine, rules.shares_clock != 0);
        if !self.follows_first_fragment()? {
            self.match_rules(rules)?;
            self.repeat_refusal()?;
            // Every rule is checked before any is charged, so a refusal costs no tokens.
            self.found.rules.try_each(
                #[inline(always)]
                |only| self.check(rules.rule(only), only),
            )?;
        }
        self.found.rules.try_each(
            #[inline(always)]
            |only| self.charge(rules.rule(only)),
        )?;
        memory::note_call(shared, packet, Seconds::at(self.found.now));
        Continue(())
    }

    #[inline(always)]
    fn settle<T>(&mut self, reason: Reason) -> Step<T> {
        self.found.reason = reason;
        Break(())
    }

    /// A packet that passes whatever the rules say goes on all the same, to keep the records whole.
    #[inline(always)]
    fn consult_lists(&mut self, rules: &RuleSet) -> Step {
        let (selection, packet) = (self.found.selection, self.packet);
        if rules.listed == [0; 2] && selection.live_slot().is_none() {
            self.found.rules = rules.by_class[0];
            return Continue(());
        }
        match standing(self.machine, selection, rules, packet.family, packet.source) {
            Standing::Ruled(rules) => self.found.rules = rules,
            Standing::Allowed => self.found.reason = Reason::Allowed,
            Standing::Denied if self.found.selection.observes() || rules.observes != 0 => {
                self.found.reason = Reason::WouldDeny;
            }
            Standing::Denied => return self.settle(Reason::Denied),
        }
        Continue(())
    }

    #[inline(always)]
    fn follows_first_fragment(&mut self) -> Step<bool> {
        if self.packet.kind != Kind::LaterFragment {
            return Continue(false);
        }
        cold_path();
        let shared = self.machine.shared();
        let is_limited = !self.found.rules.is_empty() && !self.found.selection.observes();
        match shared.memory.fragments.follow(shared, self.packet) {
            Some(FirstFragment::Passed(rules)) => {
                self.found.rules = self.found.rules & rules;
                Continue(true)
            }
            Some(FirstFragment::Refused) if is_limited => self.settle(Reason::FragmentRefused),
            _ => Continue(false),
        }
    }

    #[inline(always)]
    fn match_rules(&mut self, rules: &RuleSet) -> Step {
        let now = Seconds::at(self.found.now);
        let Some(traffic) = memory::classify(self.machine, self.frame, self.packet, now) else {
            self.found.rules = RuleMask::NONE;
            return self.settle(Reason::Reply);
        };
        if traffic == Traffic::Tcp {
            self.found.is_of_connection = true;
        }
        self.found.rules = self.found.rules & rules.matching(traffic, self.packet);
        Continue(())
    }

    #[inline(always)]
    fn repeat_refusal(&mut self) -> Step {
        let (last, found) = (&self.counters.last_refusal, &mut *self.found);
        if last.source != self.packet.source
            || last.at != found.now
            || last.matching != found.rules
            || last.selection != found.selection
            || found.rules.is_empty()
        {
            return Continue(());
        }
        found.table_slot = last.table_slot as u8;
        self.counters.rules[usize::from(last.table_slot) % TABLE_SLOTS].refused += 1;
        self.settle(Reason::Refused)
    }

    #[inline(always)]
    fn check(&mut self, rule: &Rule, only: RuleMask) -> Step {
        if self.has_token(rule) {
            return Continue(());
        }
        self.found.table_slot = rule.table_slot as u8;
        if rule.has(Rule::OBSERVES) || self.found.selection.observes() {
            cold_path();
            self.counters.of(rule).would_refuse += 1;
            self.found.rules = self.found.rules & !only;
            self.found.reason = Reason::WouldRefuse;
            return Continue(());
        }
        self.counters.of(rule).refused += 1;
        // A smaller packet might fit a rule of bytes, and an observing rule counts each packet.
        if !rule.has(Rule::COUNTS_BYTES) && self.found.reason != Reason::WouldRefuse {
            self.counters.last_refusal = LastRefusal {
                at: self.found.now,
                source: self.packet.source,
                matching: self.found.rules,
                selection: self.found.selection,
                table_slot: rule.table_slot as u16,
            };
        }
        self.settle(Reason::Refused)
    }

    #[inline(always)]
    fn has_token(&self, rule: &Rule) -> bool {
        let (machine, packet) = (self.machine, self.packet);
        let Some((set, key)) = rule.bucket(machine, packet.family, packet.source) else {
            return true;
        };
        let (full_at, now) = (set.full_at(key), self.found.now);
        let full_again = full_at.max(now).0 + self.price(rule).0;
        let capacity = rule.pace.capacity().0;
        // A known caller may overdraw a shared bucket by one more burst. It still pays, so the
        // rate stays a hard cap, but a spoofed flood cannot starve it.
        full_again <= now.0 + capacity
            || (rule.has(Rule::SHARED)
                && full_again <= now.0 + 2 * capacity
                && memory::is_known(
                    machine.shared(),
                    packet.family,
                    packet.source,
                    Seconds::at(now),
                ))
    }

    #[inline(always)]
    fn charge(&mut self, rule: &Rule) -> Step {
        let packet = self.packet;
        if let Some((set, key)) = rule.bucket(self.machine, packet.family, packet.source) {
            let room = set.charge::<M>(key, self.found.now, self.price(rule));
            let counts = self.counters.of(rule);
            counts.admitted += 1;
            if room == Room::Crowded {
                counts.crowded += 1;
            }
        }
        if self.found.reason == Reason::Unmatched {
            self.found.reason = Reason::Admitted;
        }
        Continue(())
    }

    #[inline(always)]
    fn price(&self, rule: &Rule) -> Ticks {
        if !rule.has(Rule::COUNTS_BYTES) {
            return rule.pace.event_price();
        }
        cold_path();
        rule.pace.price(Cost(self.frame.bytes().into()))
    }

    #[inline(always)]
    fn verdict(&self) -> Verdict {
        Verdict {
            reason: self.found.reason,
            traffic: match self.found.is_of_connection {
                true => Traffic::Tcp,
                false => memory::apparent_traffic(self.packet),
            },
            table_slot: self.found.table_slot,
        }
    }

    /// The one place that counts packets by their reason, and that samples them.
    #[inline(always)]
    fn record(&mut self) {
        M::keep_in_memory(self.found);
        let (packet, reason, shared) = (self.packet, self.found.reason, self.machine.shared());
        *self.counters.packets.of(reason) += 1;
        if packet.housekeeping != Housekeeping::None && !reason.passes() {
            cold_path();
            self.counters.packets.housekeeping_refused += 1;
        }
        if packet.is_fragment && packet.kind != Kind::LaterFragment {
            cold_path();
            let first = match reason.passes() {
                true => FirstFragment::Passed(self.found.rules),
                false => FirstFragment::Refused,
            };
            shared.memory.fragments.note(shared, packet, first);
        }
        if self.counters.sampler.is_due(self.found.now) {
            cold_path();
            let (at, bytes, verdict) = (self.machine.now(), self.frame.bytes(), self.verdict());
            shared.samples.push::<M>(Sample {
                at,
                source: packet.source,
                weight: self.counters.sampler.take(at),
                bytes,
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
