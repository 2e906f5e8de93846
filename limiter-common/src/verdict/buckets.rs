//! The steps that check a packet against its rules' buckets, and charge it to them.

use core::hint::cold_path;
use core::ops::ControlFlow::{self, Break, Continue};

use super::context::{Datapath, PacketCtx, Subprog};
use super::flood_clock::EmptyTotal;
use super::outcome::{Reason, Verdict};
use crate::action::Action;
use crate::gcra::{Ticks, debt_with};
use crate::packet::{Frame, Kind};
use crate::rate::Cost;
use crate::rule_mask::{Refuser, RuleMask};
use crate::rules::table::{Bucket, Room, full_at};
use crate::rules::{MAX_POLICY_RULES, Rule, RuleSet};

impl<'a, D: Datapath, F: Frame + ?Sized> PacketCtx<'a, D, F> {
    /// Every rule is checked before any is charged, so a refusal costs no tokens. Only the first
    /// rule's plain answers are taken in line: few packets need more.
    #[inline(always)]
    pub(super) fn check_and_charge(
        &mut self,
        rules: &RuleSet,
        mut verdict: Verdict,
    ) -> ControlFlow<Verdict, Verdict> {
        if verdict.rules().is_empty() {
            return Continue(verdict);
        }
        let mut rest = verdict.rules();
        let mut first = rest.take_first(rules.checked_first);
        let rule = rules.rule(first);
        let ((debt, bucket), capacity) = (self.least_debt(rule), rule.gcra.capacity());
        if debt <= capacity {
            if rest.is_empty() {
                let next = Ticks(debt.0 + rule.gcra.event_price().0);
                self.cache_refusal(rule, Refuser::rule(first), next.after(capacity));
            }
        } else if self.is_plain_refusal(rule) {
            self.count_refusal(rule);
            self.cache_refusal(rule, Refuser::rule(first), debt.after(capacity));
            return Break(verdict.dropped().by(Refuser::rule(first)));
        } else {
            (first, rest) = (RuleMask::NONE, verdict.rules());
        }
        if !rest.is_empty() {
            verdict = self.call(Subprog::CheckAll, verdict.under(rest));
            if !verdict.passes() {
                return Break(verdict);
            }
            rest = verdict.rules();
            verdict = verdict.under(rest | first);
        }
        if !first.is_empty() {
            self.charge_bucket(rule, bucket);
        }
        if !rest.is_empty() {
            self.call(Subprog::ChargeAll, verdict.under(rest));
        }
        match verdict.is(Reason::Unmatched) && !verdict.rules().is_empty() {
            true => Continue(verdict.because(Reason::Admitted)),
            false => Continue(verdict),
        }
    }

    /// Whether a packet for which `rule` has no token is simply dropped.
    #[inline(always)]
    fn is_plain_refusal(&self, rule: &Rule) -> bool {
        rule.action == Action::Drop as u8
            && !rule.has(Rule::OBSERVES)
            && !self.scratch.selection.observes()
            && !self.packet().is_fragment
            && (!rule.has(Rule::SHARED) || !self.may_overdraw())
    }

    /// Whether the rule is known to have no token, without a search for its bucket.
    #[inline(always)]
    pub(super) fn is_found_empty(&self, rule: &Rule) -> bool {
        rule.has(Rule::BLOCKS)
            || self.counters.empty_total == EmptyTotal::new(rule, self.scratch.now)
    }

    /// What the bucket would owe with this packet or, if it is found empty, just too much.
    #[inline(always)]
    pub(super) fn least_debt(&mut self, rule: &Rule) -> (Ticks, Bucket<'a>) {
        if self.is_found_empty(rule) {
            return (Ticks(u64::MAX), None);
        }
        let bucket = self.datapath.bucket(rule, self.packet());
        let debt = self.debt(rule, bucket);
        if rule.has(Rule::TOTAL_EVENTS) && debt > rule.gcra.capacity() {
            self.counters.empty_total = EmptyTotal::new(rule, self.scratch.now);
        }
        (debt, bucket)
    }

    /// Checks every rule of the verdict, and leaves in it those that are to be charged.
    #[inline(always)]
    pub(crate) fn check_all(&mut self, rules: &RuleSet, mut verdict: Verdict) -> Verdict {
        let mut rest = verdict.rules();
        for _ in 0..MAX_POLICY_RULES {
            let only = rest.take_first(rules.checked_first);
            if only.is_empty() {
                break;
            }
            let checked = self.call(Subprog::CheckRule, verdict.under(only));
            verdict = checked.under(verdict.rules() & !only | checked.rules());
            if !verdict.passes() {
                break;
            }
        }
        verdict
    }

    /// Checks the verdict's one rule.
    #[inline(always)]
    pub(crate) fn check_rule(&mut self, rules: &RuleSet, verdict: Verdict) -> Verdict {
        let (rule, refuser) = (rules.rule(verdict.rules()), Refuser::rule(verdict.rules()));
        let mut lacking = self.shortfall(rule);
        if self.packet().kind == Kind::LaterFragment && verdict.is(Reason::Admitted) {
            lacking = lacking.after(rule.credit_for_fragments());
        }
        if lacking == Ticks(0) || (rule.has(Rule::SHARED) && self.overdraws(rule, lacking)) {
            return verdict;
        }
        let uncharged = verdict.under(RuleMask::NONE);
        if rule.has(Rule::OBSERVES) || self.scratch.selection.observes() {
            self.count_observed(rule);
            return match verdict.action() {
                Action::Drop => uncharged.because(Reason::WouldRefuse).by(refuser),
                _ => uncharged,
            };
        }
        let action = match Action::from_number(rule.action) {
            // A challenged SYN still answers to the other rules, and spends their tokens.
            Action::Challenge if self.packet().tcp_flags.opens() => {
                return uncharged.doing(Action::Challenge).by(refuser);
            }
            Action::Challenge => Action::Drop,
            action => action,
        };
        self.count_refusal(rule);
        self.cache_refusal(rule, refuser, lacking);
        verdict.because(Reason::Refused).doing(action).by(refuser)
    }

    #[inline(always)]
    fn debt(&self, rule: &Rule, bucket: Bucket<'_>) -> Ticks {
        debt_with(full_at(bucket), self.scratch.now, self.price(rule))
    }

    #[inline(always)]
    pub(crate) fn shortfall(&self, rule: &Rule) -> Ticks {
        let bucket = self.datapath.bucket(rule, self.packet());
        self.debt(rule, bucket).after(rule.gcra.capacity())
    }

    /// Calls `subprog` for each of the verdict's rules.
    #[inline(always)]
    pub(crate) fn for_each_rule(&mut self, subprog: Subprog, verdict: Verdict) {
        let mut rest = verdict.rules();
        for _ in 0..MAX_POLICY_RULES {
            if rest.is_empty() {
                break;
            }
            self.call(
                subprog,
                verdict.by(Refuser::rule(rest.take_first(RuleMask::NONE))),
            );
        }
    }

    #[inline(always)]
    pub(crate) fn charge_rule(&mut self, rule: &Rule) {
        self.charge_bucket(rule, self.datapath.bucket(rule, self.packet()));
    }

    #[inline(always)]
    fn charge_bucket(&mut self, rule: &Rule, bucket: Bucket<'_>) {
        let room = self.add_debt(bucket, self.price(rule));
        let counts = self.counters.of(rule);
        counts.admitted += 1;
        if room == Room::Crowded {
            counts.crowded += 1;
        }
    }

    #[inline(always)]
    pub(super) fn add_debt(&self, bucket: Bucket<'_>, price: Ticks) -> Room {
        match bucket {
            Some((set, key)) => set.charge::<D>(key, self.scratch.now, price),
            None => Room::Enough,
        }
    }

    #[inline(always)]
    pub(crate) fn price(&self, rule: &Rule) -> Ticks {
        if !rule.has(Rule::COUNTS_BYTES) {
            return rule.gcra.event_price();
        }
        cold_path();
        rule.gcra.price(Cost(self.frame.bytes().into()))
    }
}
