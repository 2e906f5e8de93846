//! The steps that check a packet against its rules' buckets, and charge it to them.

use core::hint::cold_path;
use core::ops::ControlFlow::Continue;

use super::{Case, Reason, Step};
use crate::bucket::{Ticks, shortfall};
use crate::flood_clock::LastRefusal;
use crate::machine::Machine;
use crate::memory::{self, Seconds};
use crate::packet::Frame;
use crate::rate::Cost;
use crate::reply::Action;
use crate::reply::cookie::Refuser;
use crate::rules::{Rule, RuleMask, RuleSet, TABLE_SLOTS};
use crate::table::Room;

impl<M: Machine, F: Frame + ?Sized> Case<'_, M, F> {
    #[inline(always)]
    pub(super) fn repeat_refusal(&mut self) -> Step {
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
    pub(super) fn check_next(&mut self, rules: &RuleSet) -> Step {
        let only = self.notes.left.take_first(rules.checked_first);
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
        self.notes.action = Action::Drop;
        if rule.action != Action::Drop as u8 {
            cold_path();
            return self.refuse_with_answer(rule, only);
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
    fn refuse_with_answer(&mut self, rule: &Rule, only: RuleMask) -> Step {
        let action = Action::from_number(rule.action);
        if action != Action::Challenge || self.notes.packet.tcp_flags.opens() {
            (self.notes.action, self.notes.refuser) = (action, Refuser(only.place() as u8));
        }
        // A challenged SYN still answers to the other rules, and spends their tokens.
        if self.notes.action == Action::Challenge {
            self.notes.rules = self.notes.rules & !only;
            return Continue(());
        }
        self.counters.of(rule).refused += 1;
        self.settle(Reason::Refused)
    }

    #[inline(always)]
    fn has_token(&self, rule: &Rule) -> bool {
        let (machine, packet) = (self.machine, &self.notes.packet);
        let Some((set, key)) = rule.bucket(machine, packet.family, packet.source) else {
            return true;
        };
        let (now, price, capacity) = (self.notes.now, self.price(rule), rule.pace.capacity());
        let mut lacking = shortfall(set.full_at(key), now, price, capacity);
        if self.notes.continues_datagram {
            cold_path();
            lacking = lacking.after(rule.credit_for_fragments());
        }
        lacking == Ticks(0)
            || (lacking <= rule.overdraft()
                && memory::is_known(
                    machine.shared(),
                    packet.family,
                    packet.source,
                    Seconds::at(now),
                ))
    }

    #[inline(always)]
    pub(super) fn charge_next(&mut self, rules: &RuleSet) {
        let only = self.notes.left.take_first(RuleMask::NONE);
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
    pub(super) fn price(&self, rule: &Rule) -> Ticks {
        if !rule.has(Rule::COUNTS_BYTES) {
            return rule.pace.event_price();
        }
        cold_path();
        rule.pace.price(Cost(self.frame.bytes().into()))
    }
}
