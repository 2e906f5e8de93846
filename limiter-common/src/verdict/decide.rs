//! The order in which a packet is decided.

use core::hint::cold_path;
use core::ops::ControlFlow::{self, Break, Continue};

use super::context::{Datapath, PacketCtx, Subprog};
use super::outcome::{Reason, Verdict};
use super::repeat::NO_KEY;
use crate::action::Action;
use crate::flows::fragments::{self, FirstFragment};
use crate::flows::{self, control, cookie};
use crate::packet::{Control, Fragment, Frame, Kind};
use crate::rule_mask::RuleMask;
use crate::rules::RuleSet;
use crate::rules::acl::{self, AclResult, Live};
use crate::traffic::Traffic;

/// `Break` holds a verdict that no later step changes.
type Step<T = Verdict> = ControlFlow<Verdict, T>;

#[inline(always)]
fn unless_settled(verdict: Verdict) -> Step {
    match verdict.passes() && !verdict.is(Reason::Control) && !verdict.is(Reason::Reply) {
        true => Continue(verdict),
        false => Break(verdict),
    }
}

impl<'a, D: Datapath, F: Frame + ?Sized> PacketCtx<'a, D, F> {
    #[inline(always)]
    pub fn decide(&mut self) -> Verdict {
        let (Break(verdict) | Continue(verdict)) = self.steps();
        verdict
    }

    #[inline(always)]
    fn steps(&mut self) -> Step {
        let mut verdict = Verdict::UNMATCHED;
        if self.packet().control != Control::None {
            cold_path();
            unless_settled(self.call(Subprog::Control, verdict))?;
        }
        let Some(rules) = self.rule_set() else {
            return Break(verdict);
        };
        let is_banned;
        (verdict, is_banned) = self.apply_lists(rules, verdict)?;
        let may_share = rules.shares_clock != 0;
        self.scratch.now = self.counters.clock.now(self.datapath, may_share);
        verdict = self.find_rules(rules, verdict)?;
        if is_banned {
            cold_path();
            // A ban goes by port, which the key may not.
            self.counters.refusal_key = NO_KEY;
            verdict = unless_settled(self.call(Subprog::Ban, verdict))?;
        }
        if self.datapath.shared().overlay_until.get() != 0 && !verdict.is_established() {
            cold_path();
            verdict = unless_settled(self.apply_overlay(rules, verdict))?;
        }
        verdict = self.check_and_charge(rules, verdict)?;
        let (now, packet) = (self.coarse_now(), &self.scratch.packet);
        if !verdict.is_established()
            && !verdict.is_answered()
            && flows::may_begin_flow(self.datapath, &mut self.counters.tracker, packet, now)
        {
            self.call(Subprog::Track, verdict);
        }
        Continue(verdict)
    }

    #[inline(always)]
    pub(crate) fn admit_control(&mut self, verdict: Verdict) -> Verdict {
        self.scratch.now = self.datapath.now();
        if !control::admit(self.datapath, self.packet(), self.scratch.now) {
            return verdict;
        }
        // A DHCP server's answer must not look like the start of a conversation.
        if self.packet().kind == Kind::Udp {
            self.call(Subprog::Track, verdict);
        }
        verdict.because(Reason::Control)
    }

    /// Also says whether the source is banned. A packet that passes whatever the rules say goes on
    /// all the same, so that its flow is tracked.
    #[inline(always)]
    fn apply_lists(&self, rules: &RuleSet, verdict: Verdict) -> Step<(Verdict, bool)> {
        let (selection, packet) = (self.scratch.selection, self.packet());
        if rules.listed == [0; 2] && selection.live_slot().is_none() {
            return Continue((verdict.under(rules.by_class[0]), false));
        }
        let (family, source) = (packet.family, packet.source);
        let verdict = match acl::lookup(self.datapath, selection, rules, family, source) {
            AclResult::Ruled(rules) => verdict.under(rules),
            AclResult::Banned(rules) => return Continue((verdict.under(rules), true)),
            AclResult::Allowed => verdict.because(Reason::Allowed).exempt(),
            AclResult::TrustedProxy => verdict.exempt(),
            AclResult::Denied if self.only_observes(rules) => verdict.because(Reason::WouldDeny),
            AclResult::Denied => return Break(verdict.because(Reason::Denied)),
        };
        Continue((verdict, false))
    }

    /// Finds what a packet counts as, and narrows its rules to those that match it.
    #[inline(always)]
    fn find_rules(&mut self, rules: &RuleSet, mut verdict: Verdict) -> Step {
        let packet = self.packet();
        if let Some(traffic) = flows::obvious_traffic(self.datapath, packet) {
            return Continue(self.match_fields(rules, verdict, rules.matching(traffic, packet)));
        }
        verdict = match packet.kind {
            Kind::Tcp => {
                if cookie::any_in_use(self.datapath, self.coarse_now()) {
                    cold_path();
                    unless_settled(self.call(Subprog::Intercept, verdict))?;
                }
                self.call(Subprog::ClassifyTcp, verdict)
            }
            Kind::LaterFragment => {
                return unless_settled(self.call(Subprog::ClassifyFragment, verdict));
            }
            Kind::HiddenL4 => verdict.under(verdict.rules() & rules.matching_hidden()),
            _ => self.call(Subprog::ClassifyDatagram, verdict),
        };
        unless_settled(self.match_fields(rules, verdict, !RuleMask::NONE))
    }

    /// `traffic` is `None` for a reply.
    #[inline(always)]
    pub(crate) fn narrow(
        &self,
        rules: &RuleSet,
        verdict: Verdict,
        traffic: Option<Traffic>,
    ) -> Verdict {
        let Some(traffic) = traffic else {
            return verdict.under(RuleMask::NONE).because(Reason::Reply);
        };
        let matching = verdict.rules() & rules.matching(traffic, self.packet());
        verdict.under(matching).counted_as(traffic)
    }

    /// One whose first fragment was admitted is `Admitted` so far, which earns it credit.
    #[inline(always)]
    pub(crate) fn classify_fragment(&mut self, rules: &RuleSet, verdict: Verdict) -> Verdict {
        let (datapath, now) = (self.datapath, self.coarse_now());
        let follows = |charged| {
            let later = rules.fields.by_fragment[Fragment::Later as usize];
            match verdict.rules() & charged & later {
                RuleMask::NONE => verdict.under(RuleMask::NONE),
                charged => verdict.under(charged).because(Reason::Admitted),
            }
        };
        let own = rules.matching_orphan(self.packet());
        match fragments::follow(datapath, self.packet()) {
            Some(FirstFragment::Exempt(charged)) => follows(charged).exempt(),
            Some(FirstFragment::Passed(charged)) => {
                let named = self.match_fields(rules, verdict, own & rules.names_later);
                follows(charged).under(follows(charged).rules() | named.rules())
            }
            Some(FirstFragment::Refused)
                if !verdict.is_exempt() && !self.scratch.selection.observes() =>
            {
                verdict.because(Reason::FragmentRefused)
            }
            _ => {
                let verdict = match fragments::is_expected(datapath, self.packet(), now) {
                    true => verdict.under(RuleMask::NONE).exempt(),
                    false => self.match_fields(rules, verdict, own),
                };
                fragments::note_orphan(datapath, self.packet(), verdict.rules());
                verdict
            }
        }
    }

    /// Narrows the verdict's rules to those of `among` whose other conditions hold.
    #[inline(always)]
    fn match_fields(&mut self, rules: &RuleSet, verdict: Verdict, among: RuleMask) -> Verdict {
        let verdict = verdict.under(verdict.rules() & among);
        match verdict.rules().meets(rules.uses_fields) {
            true => verdict.under(self.call(Subprog::Match, verdict).rules()),
            false => verdict,
        }
    }

    #[inline(always)]
    pub(crate) fn apply_fields(&mut self, rules: &RuleSet, verdict: Verdict) -> Verdict {
        let (last, packet) = (&mut self.counters.last_destination[0], &self.scratch.packet);
        let fields = &rules.fields;
        verdict.under(fields.narrow(self.datapath, self.frame, packet, last, verdict.rules()))
    }

    #[inline(always)]
    pub(crate) fn apply_ban(&self, rules: &RuleSet, verdict: Verdict) -> Verdict {
        let packet = self.packet();
        let is_hidden = packet.kind == Kind::HiddenL4;
        let Some(live) = self.live().filter(|live| {
            is_hidden || (packet.kind == Kind::Tcp && live.bans(packet.destination_port))
        }) else {
            return verdict;
        };
        let action = Action::from_number(live.ban_action);
        if action == Action::Http429 && !packet.tcp_flags.opens() && !is_hidden {
            return verdict;
        }
        match self.only_observes(rules) {
            true => verdict.because(Reason::WouldDeny),
            false => verdict.because(Reason::Denied).doing(action),
        }
    }

    #[inline(always)]
    pub(crate) fn live(&self) -> Option<&'a Live> {
        let (slot, packet) = (self.scratch.selection.live_slot()?, self.packet());
        acl::live(self.datapath, slot, packet.family, packet.source)
    }
}
