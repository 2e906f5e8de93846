//! The verdict on a packet. The kernel, `replay` and the tests all run this.

mod answer;
mod buckets;
mod record;

use core::hint::cold_path;
use core::ops::ControlFlow::{self, Break, Continue};

use bytemuck::Zeroable;

use crate::bucket::Ticks;
use crate::counters::Counters;
use crate::generation::Selection;
use crate::machine::Machine;
use crate::memory::{self, Budget, FirstFragment, Seconds};
use crate::packet::{Frame, Housekeeping, Kind, Packet, parse};
use crate::reply::Action;
use crate::reply::cookie::Refuser;
use crate::rules::{MAX_RULES, RuleMask, RuleSet};
use crate::standing::{Standing, standing};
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
    /// It is of a connection that XDP accepted only to say 429.
    TurnedAway,
}

impl Reason {
    pub const ALL: [Self; 11] = [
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
        Self::TurnedAway,
    ];

    #[inline(always)]
    pub const fn passes(self) -> bool {
        !matches!(
            self,
            Self::Refused | Self::Denied | Self::FragmentRefused | Self::TurnedAway
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub reason: Reason,
    pub traffic: Traffic,
    /// The table slot of the rule that refused it, or of the last that would have.
    pub table_slot: u8,
    /// Whether [`Counters::reply`] is to be sent back in its place.
    pub is_answered: bool,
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
            if case.notes.action != Action::Drop {
                let _ = M::run_apart(Errand::Answer, &mut case);
            }
            if case.notes.is_answered {
                let _ = M::run_apart(Errand::BuildReply, &mut case);
            }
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
    is_banned: bool,
    /// Whether it is a later fragment of a datagram whose first one passed.
    continues_datagram: bool,
    /// What is still to be done for the packet, and on whose account.
    action: Action,
    refuser: Refuser,
    is_answered: bool,
}

/// A step that is long or is repeated. See [`Machine::run_apart`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errand {
    Classify,
    CheckOtherRules,
    ChargeOtherRules,
    Sample,
    ApplyBan,
    Answer,
    TurnAway,
    BuildReply,
}

impl<'a, M: Machine, F: Frame + ?Sized> Case<'a, M, F> {
    #[inline(always)]
    fn decide(&mut self) -> Step {
        let (machine, packet) = (self.machine, &self.notes.packet);
        let shared = machine.shared();
        if packet.housekeeping != Housekeeping::None {
            cold_path();
            // None is ever large enough for fragments, whose later ones would then meet no rule.
            if !packet.is_fragment
                && memory::spend(
                    machine,
                    Budget::Housekeeping(packet.housekeeping),
                    packet.source,
                    machine.now(),
                )
            {
                return self.settle(Reason::Housekeeping);
            }
        }
        let rules = self.rule_set()?;
        self.consult_lists(rules)?;
        self.notes.now = self.counters.clock.now(machine, rules.shares_clock != 0);
        if !self.follows_first_fragment()? {
            match memory::obvious_traffic(shared, &self.notes.packet) {
                Some(traffic) => self.narrow(rules, traffic),
                None => {
                    let may_be_ours = shared.cookies.are_in_use(Seconds::at(self.notes.now));
                    if may_be_ours && self.notes.packet.kind == Kind::Tcp {
                        M::run_apart(Errand::TurnAway, self)?;
                    }
                    M::run_apart(Errand::Classify, self)?;
                }
            }
            if self.notes.is_banned {
                cold_path();
                M::run_apart(Errand::ApplyBan, self)?;
            }
            self.repeat_refusal()?;
        }
        // Every rule is checked before any is charged, so a refusal costs no tokens. Only the
        // first is taken in line, since few packets match more.
        self.notes.left = self.notes.rules;
        self.check_next(rules)?;
        if !self.notes.left.is_empty() {
            M::run_apart(Errand::CheckOtherRules, self)?;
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
            Errand::ApplyBan => self.apply_ban(rules)?,
            Errand::Answer => _ = self.answer(rules),
            Errand::BuildReply => self.build_reply(),
            Errand::TurnAway => self.turn_away(rules)?,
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
            Standing::Banned(rules) => (self.notes.rules, self.notes.is_banned) = (rules, true),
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
                self.notes.continues_datagram = true;
                Continue(true)
            }
            Some(FirstFragment::Refused) if is_limited => self.settle(Reason::FragmentRefused),
            _ => Continue(false),
        }
    }

    #[inline(always)]
    fn classify(&mut self, rules: &RuleSet) -> Step {
        if self.notes.packet.kind == Kind::Concealed {
            cold_path();
            self.notes.rules = self.notes.rules & rules.matching_concealed();
            return Continue(());
        }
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
    fn verdict(&self) -> Verdict {
        Verdict {
            reason: self.notes.reason,
            traffic: match self.notes.is_of_connection {
                true => Traffic::Tcp,
                false => memory::apparent_traffic(&self.notes.packet),
            },
            table_slot: self.notes.table_slot,
            is_answered: self.notes.is_answered,
        }
    }
}
