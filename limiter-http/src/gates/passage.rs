//! What a request carries on from the gates: where it was charged, a new pass, and a slot.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, SET_COOKIE};
use http::{HeaderValue, Response};
use limiter_common::bucket::Ticks;

use crate::shed::Slot;
use crate::{Claim, Engine, Moment, ResponseBody, Verdict};

#[derive(Default)]
pub(crate) struct Passage {
    pub(super) counted: Counted,
    /// Given in the application's place.
    pub answer: Option<Response<Bytes>>,
    /// The `Set-Cookie` of a new pass.
    pub(super) pass: Option<HeaderValue>,
    pub(super) slot: Option<Slot>,
}

/// Where a request's claims were charged.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Counted {
    #[default]
    InMemory,
    InShare,
    InStore {
        at: u64,
    },
    Nowhere,
}

impl Passage {
    /// The engine whose limits the request was held to.
    #[inline]
    pub fn counting<'e>(passage: Option<&Self>, engine: &'e Engine) -> &'e Engine {
        let share = passage.filter(|it| it.counted == Counted::InShare);
        share
            .and_then(|_| engine.gates.as_ref()?.divided.as_ref())
            .unwrap_or(engine)
    }

    /// How long a request waits for the tokens that it has booked with this claim.
    pub(super) fn delay(&self, engine: &Engine, claim: &Claim) -> Duration {
        if !claim.enforced || claim.verdict != Verdict::Admitted {
            return Duration::ZERO;
        }
        let rule = &Self::counting(Some(self), engine).rules()[claim.rule];
        rule.spec().delay(Ticks(claim.reading.used), claim.cost)
    }

    pub fn refund(
        passage: Option<&Self>,
        engine: &Engine,
        claim: &mut Claim,
        at: Moment,
        now: Moment,
    ) {
        let counters = engine
            .gates
            .as_ref()
            .and_then(|gates| gates.counters.as_ref());
        match (passage.map(|it| it.counted), counters) {
            (Some(Counted::InStore { at }), Some(counters)) => counters.refund(claim, at),
            _ => Self::counting(passage, engine).refund(claim, at, now),
        }
    }

    /// No cache may hand one person's pass to others.
    pub(super) fn give_pass<B>(&mut self, response: &mut Response<B>) {
        if let Some(pass) = self.pass.take() {
            let headers = response.headers_mut();
            headers.append(SET_COOKIE, pass);
            headers.insert(
                CACHE_CONTROL,
                const { HeaderValue::from_static("no-store") },
            );
        }
    }

    /// Gives the application's response the pass, and its body the slot.
    pub fn finish<B>(mut self, response: &mut Response<ResponseBody<B>>) {
        self.give_pass(response);
        if let Some(slot) = self.slot {
            // A quick failure says nothing of how long real work takes.
            if !response.status().is_server_error() {
                slot.answered();
            }
            response.body_mut().hold(slot);
        }
    }
}
