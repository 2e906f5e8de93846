//! The backend that counts in this process.

use std::sync::Arc;

use limiter_common::gcra::Ticks;

use super::{Backend, ChargeTime, Receipt, Reply, Unavailable};
use crate::engine::longest_refusal;
use crate::{Claim, Clock, Moment, Rule, Verdict};

/// The longest that a thread is expected to stall between reading the clock and the counters.
const MAX_STALL: Ticks = Ticks::from_nanos(1_000_000_000);

#[derive(Clone)]
pub(crate) struct Memory {
    pub rules: Arc<[Rule]>,
    pub(super) clock: Clock,
}

impl Memory {
    pub fn new(rules: Arc<[Rule]>, clock: &Clock) -> Self {
        Self {
            rules,
            clock: clock.clone(),
        }
    }

    /// Runs `decide` again if its refusal has already ended. A request that read the clock later
    /// may have been charged first, and by the older time its bucket looks emptier than it is.
    #[inline]
    pub(super) fn run(
        &self,
        decide: impl Fn(&[Rule], &mut [Claim], Moment),
        claims: &mut [Claim],
    ) -> Receipt<'_> {
        let mut at = self.clock.now();
        loop {
            decide(&self.rules, claims, at);
            if let Some(wait) = longest_refusal(claims).map(|claim| claim.reading.wait)
                && wait < MAX_STALL
                && let now = self.clock.now()
                && now.ticks.after(at.ticks) >= wait
            {
                at = now;
            } else {
                return Receipt::local(&self.rules, at);
            }
        }
    }
}

impl Backend for Memory {
    fn charge<'b: 'c, 'c>(
        &'b self,
        claims: &'c mut Vec<Claim>,
    ) -> Reply<'c, Result<Receipt<'b>, Unavailable>> {
        Reply::Ready(Ok(self.run(charge, claims)))
    }

    fn peek(&self, claims: &mut Vec<Claim>) -> Receipt<'_> {
        self.run(read, claims)
    }

    fn read<'c>(&'c self, claims: &'c mut Vec<Claim>) -> Reply<'c, Result<(), Unavailable>> {
        self.peek(claims);
        Reply::Ready(Ok(()))
    }

    fn refund(&self, claim: &mut Claim, receipt: &Receipt) {
        refund(receipt.rules, claim, receipt.at, self.clock.now());
    }

    fn adjust(&self, claim: &Claim, by: i64, charged: ChargeTime) {
        let counters = self.rules[claim.rule].counters();
        counters.adjust(claim.caller, by, charged.at, self.clock.now());
    }

    fn reset<'c>(&'c self, claims: &'c [Claim]) -> Reply<'c, Result<(), Unavailable>> {
        for claim in claims {
            self.rules[claim.rule]
                .counters()
                .reset(claim.caller, self.clock.now());
        }
        Reply::Ready(Ok(()))
    }
}

/// [`Backend::charge`], at a given time.
#[inline]
pub(crate) fn charge(rules: &[Rule], claims: &mut [Claim], now: Moment) {
    match claims {
        [claim] => drop(charge_one(rules, claim, now)),
        _ => charge_several(rules, claims, now),
    }
}

#[inline]
fn charge_one(rules: &[Rule], claim: &mut Claim, now: Moment) -> bool {
    let counters = rules[claim.rule].counters();
    claim.reading = match claim.overdraft {
        0 => counters.charge(claim.caller, claim.cost, now),
        _ => counters.overdraw(claim, true, now),
    };
    claim.set_verdict(true);
    claim.reading.fits()
}

#[inline(never)]
fn charge_several(rules: &[Rule], claims: &mut [Claim], now: Moment) {
    read(rules, claims, now);
    for enforced in [true, false] {
        let in_group = |claim: &&mut Claim| claim.enforced == enforced;
        if !(claims.iter_mut().filter(in_group)).all(|claim| claim.reading.fits()) {
            return;
        }
        // Another thread may have taken the last token since the reading.
        if !(claims.iter_mut().filter(in_group)).all(|claim| charge_one(rules, claim, now)) {
            for claim in claims.iter_mut().filter(in_group) {
                refund(rules, claim, now, now);
            }
            return;
        }
    }
}

fn read(rules: &[Rule], claims: &mut [Claim], now: Moment) {
    for claim in claims {
        let counters = rules[claim.rule].counters();
        claim.reading = match claim.overdraft {
            0 => counters.read(claim.caller, claim.cost, now),
            _ => counters.overdraw(claim, false, now),
        };
        claim.set_verdict(false);
    }
}

fn refund(rules: &[Rule], claim: &mut Claim, charged_at: Moment, now: Moment) {
    if claim.verdict == Verdict::Admitted {
        let counters = rules[claim.rule].counters();
        counters.refund(claim.caller, claim.cost, charged_at, now);
        claim.set_verdict(false);
    }
}
