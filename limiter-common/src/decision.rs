//! The verdict on a packet. The kernel, `replay` and the tests all run this.

use core::hint::cold_path;
use core::ops::ControlFlow::{self, Break, Continue};

use bytemuck::Zeroable;

use crate::bucket::Ticks;
use crate::counters::Counters;
use crate::flood_clock::LastRefusal;
use crate::generation::Selection;
use crate::machine::Machine;
use crate::memory::{self, FirstFragment, Seconds};
use crate::packet::{Frame, Housekeeping, Kind, Packet, parse};
use crate::rate::Cost;
use crate::rules::{MAX_RULES, Rule, RuleMask, RuleSet, TABLE_SLOTS};
use crate::samples::Sample;
use crate::standing::{Standing, standing};
use crate::table::Room;
use crate::traffic::Traffic;

/// A step that breaks has settled the packet.
pub type Step<T = ()> = ControlFlow<(), T>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Zeroable)]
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
    machine.with_notes(
        #[inline(always)]
        |notes| {
            if !parse(frame, &mut notes.packet) {
                return None;
            }
            notes.selection = machine.shared().generation.select(machine, interface);
            let mut case = Case {
                machine,
                counters,
                frame,
                notes,
            };
            let _ = case.decide();
            case.record();
            Some(case.verdict())
        },
    )
}

/// Learns from a frame that the host sends. See [`memory::note_leaving`] for `is_connected`.
#[inline(always)]
pub fn egress<M: Machine, F: Frame + ?Sized>(
    machine: &M,
    frame: &F,
    is_connected: impl FnOnce() -> bool,
) {
    machine.with_notes(
        #[inline(always)]
        |Notes { packet, .. }| {
            if parse(frame, packet) {
                let now = Seconds::at(machine.now());
                memory::note_leaving(machine.shared(), frame, packet, is_connected, now);
            }
        },
    );
}

/// One packet's decision, under way.
pub struct Case<'a, M, F: ?Sized> {
    pub machine: &'a M,
    pub counters: &'a mut Counters,
    pub frame: &'a F,
    pub notes: &'a mut Notes,
}

/// What the steps of a decision leave for one another.
#[derive(Zeroable)]
pub struct Notes {
    pub packet: Packet,
    selection: Selection,
    /// Zero until it is needed: a denied packet does without the clock.
    now: Ticks,
    /// Narrows, step by step, to the rules that the packet is charged to.
    rules: RuleMask,
    /// The rules that the check, or the charge, has yet to reach.
    left: RuleMask,
    reason: Reason,
    /// Whether a segment that looks like `tcp-stray` turned out to be `tcp`.
    is_of_connection: bool,
    table_slot: u8,
}

/// A step that is long or is repeated. See [`Machine::run_apart`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errand {
    Classify,
    CheckOtherRules,
    ChargeOtherRules,
    Sample,
}

impl<'a, M: Machine, F: Frame + ?Sized> Case<'a, M, F> {
    #[inline(always)]
    fn decide(&mut self) -> Step {
        let (machine, packet) = (self.machine, &self.notes.packet);
        let shared = machine.shared();
        if shared
            .memory
            .budgets
            .admit(machine, packet.housekeeping, packet.source)
        {
            return self.settle(Reason::Housekeeping);
        }
        let rules = self.rule_set()?;
        self.consult_lists(rules)?;
        self.notes.now = self.counters.clock.now(machine, rules.shares_clock != 0);
        if !self.follows_first_fragment()? {
            match memory::obvious_traffic(shared, &self.notes.packet) {
                Some(traffic) => self.narrow(rules, traffic),
                None => M::run_apart(Errand::Classify, self)?,
            }
            self.repeat_refusal()?;
            // Every rule is checked before any is charged, so a refusal costs no tokens. Only the
            // first is taken in line, since few packets match more.
            self.notes.left = self.notes.rules;
            self.check_next(rules)?;
            if !self.notes.left.is_empty() {
                M::run_apart(Errand::CheckOtherRules, self)?;
            }
        }
        self.notes.left = self.notes.rules;
        self.charge_next(rules);
        if !self.notes.left.is_empty() {
            M::run_apart(Errand::ChargeOtherRules, self)?;
        }
        let now = Seconds::at(self.notes.now);
        memory::note_call(
            shared,
            &mut self.counters.busiest_port,
            &self.notes.packet,
            now,
        );
        Continue(())
    }

    #[inline(always)]
    pub fn run(&mut self, errand: Errand) -> Step {
        let rules = self.rule_set()?;
        match errand {
            Errand::Classify => self.classify(rules)?,
            Errand::Sample => self.sample(),
            Errand::CheckOtherRules | Errand::ChargeOtherRules => {
                for _ in 1..MAX_RULES {
                    match errand {
                        _ if self.notes.left.is_empty() => break,
                        Errand::CheckOtherRules => self.check_next(rules)?,
                        _ => self.charge_next(rules),
                    }
                }
            }
        }
        Continue(())
    }

    #[inline(always)]
    fn rule_set(&self) -> Step<&'a RuleSet> {
        let rules = self.machine.rule_set(self.notes.selection.rules_or_none());
        rules.map_or(Break(()), Continue)
    }

    #[inline(always)]
    fn settle<T>(&mut self, reason: Reason) -> Step<T> {
        self.notes.reason = reason;
        Break(())
    }

    /// A packet that passes whatever the rules say goes on all the same, to keep the records whole.
    #[inline(always)]
    fn consult_lists(&mut self, rules: &RuleSet) -> Step {
        let (selection, packet) = (self.notes.selection, &self.notes.packet);
        if rules.listed == [0; 2] && selection.live_slot().is_none() {
            self.notes.rules = rules.by_class[0];
            return Continue(());
        }
        match standing(self.machine, selection, rules, packet.family, packet.source) {
            Standing::Ruled(rules) => self.notes.rules = rules,
            Standing::Allowed => self.notes.reason = Reason::Allowed,
            Standing::Denied if self.notes.selection.observes() || rules.observes != 0 => {
                self.notes.reason = Reason::WouldDeny;
            }
            Standing::Denied => return self.settle(Reason::Denied),
        }
        Continue(())
    }

    #[inline(always)]
    fn follows_first_fragment(&mut self) -> Step<bool> {
        if self.notes.packet.kind != Kind::LaterFragment {
            return Continue(false);
        }
        cold_path();
        let shared = self.machine.shared();
        let is_limited = !self.notes.rules.is_empty() && !self.notes.selection.observes();
        match shared.memory.fragments.follow(shared, &self.notes.packet) {
            Some(FirstFragment::Passed(rules)) => {
                self.notes.rules = self.notes.rules & rules;
                Continue(true)
            }
            Some(FirstFragment::Refused) if is_limited => self.settle(Reason::FragmentRefused),
            _ => Continue(false),
        }
    }

    #[inline(always)]
    fn classify(&mut self, rules: &RuleSet) -> Step {
        let now = Seconds::at(self.notes.now);
        let Some(traffic) = memory::classify(self.machine, self.frame, &self.notes.packet, now)
        else {
            self.notes.rules = RuleMask::NONE;
            return self.settle(Reason::Reply);
        };
        if traffic == Traffic::Tcp {
            self.notes.is_of_connection = true;
        }
        self.narrow(rules, traffic);
        Continue(())
    }

    #[inline(always)]
    fn narrow(&mut self, rules: &RuleSet, traffic: Traffic) {
        self.notes.rules = self.notes.rules & rules.matching(traffic, &self.notes.packet);
    }

    #[inline(always)]
    fn repeat_refusal(&mut self) -> Step {
        let (last, notes) = (&self.counters.last_refusal, &mut *self.notes);
        if last.source != notes.packet.source
            || last.at != notes.now
            || last.matching != notes.rules
            || last.selection != notes.selection
            || notes.rules.is_empty()
        {
            return Continue(());
        }
        notes.table_slot = last.table_slot as u8;
        self.counters.rules[usize::from(last.table_slot) % TABLE_SLOTS].refused += 1;
        self.settle(Reason::Refused)
    }

    #[inline(always)]
    fn check_next(&mut self, rules: &RuleSet) -> Step {
        let only = self.notes.left.take_first();
        let rule = rules.rule(only);
        if only.is_empty() || self.has_token(rule) {
            return Continue(());
        }
        self.notes.table_slot = rule.table_slot as u8;
        if rule.has(Rule::OBSERVES) || self.notes.selection.observes() {
            cold_path();
            self.counters.of(rule).would_refuse += 1;
            self.notes.rules = self.notes.rules & !only;
            self.notes.reason = Reason::WouldRefuse;
            return Continue(());
        }
        self.counters.of(rule).refused += 1;
        // A smaller packet might fit a rule of bytes, and an observing rule counts each packet.
        if !rule.has(Rule::COUNTS_BYTES) && self.notes.reason != Reason::WouldRefuse {
            self.counters.last_refusal = LastRefusal {
                at: self.notes.now,
                source: self.notes.packet.source,
                matching: self.notes.rules,
                selection: self.notes.selection,
                table_slot: rule.table_slot as u16,
            };
        }
        self.settle(Reason::Refused)
    }

    #[inline(always)]
    fn has_token(&self, rule: &Rule) -> bool {
        let (machine, packet) = (self.machine, &self.notes.packet);
        let Some((set, key)) = rule.bucket(machine, packet.family, packet.source) else {
            return true;
        };
        let (full_at, now) = (set.full_at(key), self.notes.now);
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
    fn charge_next(&mut self, rules: &RuleSet) {
        let only = self.notes.left.take_first();
        if only.is_empty() {
            return;
        }
        let (rule, packet) = (rules.rule(only), &self.notes.packet);
        if let Some((set, key)) = rule.bucket(self.machine, packet.family, packet.source) {
            let room = set.charge::<M>(key, self.notes.now, self.price(rule));
            let counts = self.counters.of(rule);
            counts.admitted += 1;
            if room == Room::Crowded {
                counts.crowded += 1;
            }
        }
        if self.notes.reason == Reason::Unmatched {
            self.notes.reason = Reason::Admitted;
        }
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
            reason: self.notes.reason,
            traffic: match self.notes.is_of_connection {
                true => Traffic::Tcp,
                false => memory::apparent_traffic(&self.notes.packet),
            },
            table_slot: self.notes.table_slot,
        }
    }

    /// The one place that counts packets by their reason, and that samples them.
    #[inline(always)]
    fn record(&mut self) {
        let (packet, reason, shared) =
            (&self.notes.packet, self.notes.reason, self.machine.shared());
        *self.counters.packets.of(reason) += 1;
        if packet.housekeeping != Housekeeping::None && !reason.passes() {
            cold_path();
            self.counters.packets.housekeeping_refused += 1;
        }
        if packet.is_fragment && packet.kind != Kind::LaterFragment {
            cold_path();
            let first = match reason.passes() {
                true => FirstFragment::Passed(self.notes.rules),
                false => FirstFragment::Refused,
            };
            shared.memory.fragments.note(shared, packet, first);
        }
        if self.counters.sampler.is_due(self.notes.now) {
            cold_path();
            let _ = M::run_apart(Errand::Sample, self);
        }
    }

    #[inline(always)]
    fn sample(&mut self) {
        let (at, bytes, verdict) = (self.machine.now(), self.frame.bytes(), self.verdict());
        let packet = &self.notes.packet;
        self.machine.shared().samples.push::<M>(Sample {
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
