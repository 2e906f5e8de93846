//! The automatic rules, which come before the policy's and end by themselves.

use super::context::{Datapath, PacketCtx, Subprog};
use super::outcome::{Reason, Verdict};
use crate::action::Action;
use crate::flows::apparent_traffic;
use crate::flows::known::{self, Rank};
use crate::gcra::Ticks;
use crate::packet::{Frame, Kind};
use crate::rule_mask::{Refuser, RuleMask};
use crate::rules::{Rule, RuleSet};

impl<'a, D: Datapath, F: Frame + ?Sized> PacketCtx<'a, D, F> {
    /// Only the first that matches counts a packet.
    #[inline(always)]
    pub(crate) fn apply_overlay(&mut self, policy: &RuleSet, verdict: Verdict) -> Verdict {
        let (datapath, packet) = (self.datapath, &self.scratch.packet);
        let until = &datapath.shared().overlay_until;
        let end = until.get();
        if Ticks(end) <= self.scratch.now {
            // Later packets are spared this call.
            D::compare_swap(until, end, 0);
            return verdict;
        }
        let Some(overlay) = self.overlay().filter(|_| !verdict.is_exempt()) else {
            return verdict;
        };
        let mut rules = match packet.kind {
            Kind::LaterFragment => overlay.matching_orphan(packet),
            _ => overlay.matching(apparent_traffic(packet), packet),
        };
        if rules.meets(overlay.uses_fields) {
            let (fields, last) = (&overlay.fields, &mut self.counters.last_destination[1]);
            rules = fields.narrow(datapath, self.frame, packet, last, rules);
        }
        if rules.is_empty() {
            return verdict;
        }
        let only = rules.take_first(RuleMask::NONE);
        let (rule, counted) = (overlay.rule(only), verdict.by(Refuser::overlay(only)));
        let caller = known::key(datapath, packet.family, packet.source);
        // A return from a subprogram is slow where the kernel guards against speculation.
        if self.is_found_empty(rule) && !known::may_be_known(datapath, caller) {
            return self.refuse_automatically(policy, rule, counted);
        }
        self.call(Subprog::Overlay, counted)
    }

    /// Checks and charges the rule that the verdict has as its refuser.
    #[inline(always)]
    pub(crate) fn check_automatic_rule(
        &mut self,
        policy: &'a RuleSet,
        verdict: Verdict,
    ) -> Verdict {
        let rule = self.refusing_rule(policy, verdict.refuser());
        let mut has_token = self.least_debt(rule).0 <= rule.gcra.capacity();
        if !has_token {
            let (datapath, packet) = (self.datapath, self.packet());
            let caller = known::key(datapath, packet.family, packet.source);
            match known::rank(datapath, caller, self.coarse_now()) {
                Some(Rank::Verified) => return verdict.by(Refuser::NONE).exempt(),
                Some(Rank::New | Rank::Seen) => {
                    has_token = rule.has(Rule::SHARED) && self.overdraws(rule, self.shortfall(rule))
                }
                None => {}
            }
        }
        if has_token {
            self.call(Subprog::ChargeRule, verdict);
            return verdict.by(Refuser::NONE);
        }
        self.refuse_automatically(policy, rule, verdict)
    }

    #[inline(always)]
    fn refuse_automatically(&mut self, policy: &RuleSet, rule: &Rule, verdict: Verdict) -> Verdict {
        if rule.has(Rule::OBSERVES) || self.only_observes(policy) {
            self.count_observed(rule);
            return verdict.because(Reason::WouldRefuse);
        }
        if rule.action == Action::Challenge as u8 && self.packet().tcp_flags.opens() {
            return verdict.doing(Action::Challenge);
        }
        self.counters.of(rule).refused += 1;
        verdict.because(Reason::Refused)
    }
}
