//! What the engine made of one request.

use std::time::Duration;

use limiter_common::gcra::Ticks;
use limiter_common::rate::Cost;
use serde::{Deserialize, Serialize};

use crate::{Caller, KeyFault, Reading, Rule};

/// Reusing one for request after request saves an allocation each time.
#[derive(Clone, Debug, Default)]
pub struct Decision {
    pub listing: Listing,
    /// In the policy's order: one for each rule that matches, or for each of its keys.
    pub claims: Vec<Claim>,
}

/// What `allow`, `deny` and the bans say of the client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Listing {
    #[default]
    Unlisted,
    Allowed,
    Denied,
    /// Denied, but only observed.
    WouldDeny,
    /// Refused for a while, for having ignored refusals.
    Banned,
}

impl Listing {
    /// Whether this decides the request, so that no rule or admission stage sees it.
    #[inline]
    pub(crate) fn is_final(self) -> bool {
        matches!(self, Self::Allowed | Self::Denied | Self::Banned)
    }
}

/// What one rule asks of a request, and how that went.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// The rule's position in the policy's `http`, and in [`Engine::rules`](super::Engine::rules).
    pub rule: usize,
    pub caller: Caller,
    pub cost: Cost,
    /// False if the rule only observes.
    pub enforced: bool,
    /// The tokens by which this claim may overdraw a bucket.
    pub overdraft: u32,
    /// Why the rule cannot tell whom to charge. The cost is then one that never fits.
    pub fault: Option<KeyFault>,
    pub reading: Reading,
    /// The reading is of the caller's requests in flight, under `concurrent`, and not of its rate.
    pub reads_in_flight: bool,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// The cost was charged.
    Admitted,
    Refused,
    /// Over the limit of a rule that only observes.
    WouldRefuse,
    /// Within the limit, but not charged, since another rule refuses.
    Uncharged,
}

impl Claim {
    #[inline(always)]
    pub(crate) fn new(rule: usize, caller: Caller, cost: Cost, enforced: bool) -> Self {
        Self {
            rule,
            caller,
            cost,
            enforced,
            overdraft: 0,
            fault: None,
            reading: Reading::default(),
            reads_in_flight: false,
            verdict: Verdict::Uncharged,
        }
    }

    /// Sets the verdict from the reading, and from whether the cost was `charged`.
    #[inline]
    pub(crate) fn set_verdict(&mut self, charged: bool) {
        self.verdict = match (self.reading.fits(), charged, self.enforced) {
            (true, true, _) => Verdict::Admitted,
            (true, false, _) => Verdict::Uncharged,
            (false, _, true) => Verdict::Refused,
            (false, _, false) => Verdict::WouldRefuse,
        };
    }

    /// How long the request waits for the tokens that it has reserved under `max_wait`.
    #[inline]
    pub fn delay(&self, rules: &[Rule]) -> Duration {
        if !self.enforced || self.verdict != Verdict::Admitted {
            return Duration::ZERO;
        }
        (rules[self.rule].spec()).delay(Ticks(self.reading.used), self.cost)
    }
}

impl Decision {
    #[inline]
    pub fn is_refused(&self) -> bool {
        matches!(self.listing, Listing::Denied | Listing::Banned)
            || self.claims.iter().any(|it| it.verdict == Verdict::Refused)
    }

    /// One claim for each rule: of several, the one nearest to its limit.
    #[inline]
    pub fn by_rule(&self) -> impl Iterator<Item = &Claim> {
        let rules = self.claims.chunk_by(|a, b| a.rule == b.rule);
        rules.flat_map(|claims| {
            claims
                .iter()
                .max_by_key(|it| (it.reading.wait, it.reading.used))
        })
    }

    /// Of the rules that refuse, the one with the longest wait: after it, all of them admit.
    #[inline]
    pub fn refusing(&self) -> Option<&Claim> {
        longest_refusal(&self.claims)
    }
}

#[inline]
pub(crate) fn longest_refusal(claims: &[Claim]) -> Option<&Claim> {
    let refusing = claims.iter().filter(|it| it.verdict == Verdict::Refused);
    refusing.rev().max_by_key(|claim| claim.reading.wait)
}
