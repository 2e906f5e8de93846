//! What the steps of a decision work with.

use bytemuck::Zeroable;

use super::counters::Counters;
use super::outcome::Verdict;
use super::samples::SampleRing;
use crate::flows::{CoarseTime, FlowMaps};
use crate::gcra::Ticks;
use crate::packet::{Frame, Packet};
use crate::rule_mask::Refuser;
use crate::rules::generation::Selection;
use crate::rules::{Maps, Rule, RuleSet};

/// A step that is long or is repeated. In the kernel each is a global function, which the verifier
/// checks once, not once for every way of reaching it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subprog {
    Control,
    ClassifyTcp,
    ClassifyDatagram,
    ClassifyFragment,
    Match,
    Overlay,
    Ban,
    CheckAll,
    CheckRule,
    ChargeAll,
    /// These two charge the rule that the verdict has as its refuser.
    ChargeRule,
    ChargeDatagram,
    Track,
    Fragment,
    Sample,
    Intercept,
    Respond,
    BuildReply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SynCookie {
    Made {
        cookie: u32,
        mss: u16,
    },
    /// The listener's queue has room, and it accepts no cookies until it has none.
    NotNeeded,
    /// There is no listener in this namespace, or `tcp_syncookies` is off.
    Impossible,
}

/// What the decision needs from wherever it runs.
pub trait Datapath: Maps + FlowMaps {
    fn samples(&self) -> &SampleRing;

    /// [`program::run`](crate::program::run).
    fn call<F: Frame + ?Sized>(
        subprog: Subprog,
        context: &mut PacketCtx<'_, Self, F>,
        verdict: Verdict,
    ) -> Verdict;

    /// A cookie that the listener for `syn` will accept. `mss` is the sender's, or zero.
    fn syn_cookie(&self, _syn: &Packet, _mss: u16) -> SynCookie {
        SynCookie::Impossible
    }

    /// Hears of each sampled packet that could not be read.
    fn note_unreadable(&self, _packet: &Packet, _bytes: u32) {}

    /// Calls `work` with a zeroed scratch. The kernel programs keep it on the stack, since with ten
    /// registers the compiler would shuffle every field at every branch.
    #[inline(always)]
    fn with_scratch<R>(&self, work: impl FnOnce(&mut Scratch) -> R) -> R {
        work(&mut Scratch::zeroed())
    }
}

/// What every step reads, and what is read only once for a packet.
#[derive(Zeroable)]
pub struct Scratch {
    pub packet: Packet,
    pub selection: Selection,
    /// Zero until the lists have been consulted: a denied packet does without the clock.
    pub now: Ticks,
}

pub struct PacketCtx<'a, D, F: ?Sized> {
    pub datapath: &'a D,
    pub counters: &'a mut Counters,
    pub frame: &'a F,
    pub scratch: &'a mut Scratch,
}

impl<'a, D: Datapath, F: Frame + ?Sized> PacketCtx<'a, D, F> {
    #[inline(always)]
    pub fn call(&mut self, subprog: Subprog, verdict: Verdict) -> Verdict {
        D::call(subprog, self, verdict)
    }

    #[inline(always)]
    pub fn packet(&self) -> &Packet {
        &self.scratch.packet
    }

    #[inline(always)]
    pub fn coarse_now(&self) -> CoarseTime {
        CoarseTime::at(self.scratch.now)
    }

    #[inline(always)]
    pub fn rule_set(&self) -> Option<&'a RuleSet> {
        let slot = self.scratch.selection.rules_or_none();
        self.datapath.rule_set(slot)
    }

    #[inline(always)]
    pub fn overlay(&self) -> Option<&'a RuleSet> {
        // An interface that is not the policy's to limit has no rules at all.
        self.scratch.selection.rule_slot()?;
        self.datapath.overlay_rules()
    }

    #[inline(always)]
    pub fn rule_set_of(&self, policy: &'a RuleSet, refuser: Refuser) -> &'a RuleSet {
        match refuser.is_overlay() {
            true => self.overlay().unwrap_or(policy),
            false => policy,
        }
    }

    #[inline(always)]
    pub fn refusing_rule(&self, policy: &'a RuleSet, refuser: Refuser) -> &'a Rule {
        self.rule_set_of(policy, refuser).refuser(refuser)
    }

    /// Whether the lists and bans only count, and refuse nothing.
    #[inline(always)]
    pub fn only_observes(&self, rules: &RuleSet) -> bool {
        self.scratch.selection.observes() || rules.observes != 0
    }
}
