//! The one path that a request takes, whichever way it came in.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};
use limiter_common::bucket::Ticks;
use limiter_common::rate::Cost;

use crate::view::Arrival;
use crate::{
    Decision, Engine, Format, Limiter, Listing, Moment, Notice, Reading, RequestView, ResponseBody,
    quota,
};

/// The longest that a thread is expected to stall between reading the clock and the counters.
const LONGEST_STALL: Ticks = Ticks::from_nanos(1_000_000_000);

static DENIED: LazyLock<Notice> = LazyLock::new(|| {
    Notice::new(
        StatusCode::FORBIDDEN,
        "Requests from your address are not accepted.",
    )
});

/// Who sent a request, as far as the server and the application know.
#[derive(Clone)]
pub struct Origin {
    pub(crate) peer: IpAddr,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) cost: Option<Cost>,
}

impl Origin {
    /// `peer` is the other end of the connection. If the policy trusts it, it may name the client.
    pub fn new(peer: IpAddr) -> Self {
        Self {
            peer,
            key: None,
            cost: None,
        }
    }

    /// The key for rules with `per = "app"`, such as an account's id.
    #[must_use]
    pub fn with_key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// What every matching rule charges for this request, in place of its `costs`.
    #[must_use]
    pub fn with_cost(mut self, cost: u64) -> Self {
        self.cost = Some(Cost(cost));
        self
    }
}

/// A decision, with the engine that made it: a reload in mid-request changes nothing for it.
pub(crate) struct Ruling {
    engine: Arc<Engine>,
    decision: Decision,
    at: Moment,
}

impl Limiter {
    /// Answers a request in the application's place, or passes it to `next` and adds the quota
    /// headers to its response.
    pub async fn handle<B, R, E, F>(
        &self,
        request: Request<B>,
        origin: Origin,
        next: impl FnOnce(Request<B>) -> F,
    ) -> Result<Response<ResponseBody<R>>, E>
    where
        F: Future<Output = Result<Response<R>, E>>,
    {
        let engine = self.engine();
        let (head, body) = request.into_parts();
        let arrival = Arrival {
            head: &head,
            origin: &origin,
            client: engine.trust().client(origin.peer, &head.headers),
        };
        let mut ruling = self.rule_on(engine, &arrival).await;
        if let Some(refusal) = ruling.refusal(&head.headers) {
            return Ok(refusal.map(ResponseBody::whole));
        }
        let mut response = next(Request::from_parts(head, body)).await?;
        self.refund_uncounted(&mut ruling, response.status());
        ruling.write_quota(response.headers_mut());
        Ok(response.map(ResponseBody::streamed))
    }

    /// Applies the limits. This is all of the pipeline that the decision endpoint can use.
    pub(crate) async fn rule_on(&self, engine: Arc<Engine>, request: &impl RequestView) -> Ruling {
        let mut decision = Decision::default();
        engine.claim(request, &mut decision);
        let at = self.charge(&engine, &mut decision).await;
        engine.count(&decision);
        self.0.sampler.offer(&engine, request, &decision, at);
        Ruling {
            engine,
            decision,
            at,
        }
    }

    /// Gives each claim its reading and verdict. Only this and [`Limiter::refund_uncounted`] know
    /// where the counters are.
    async fn charge(&self, engine: &Engine, decision: &mut Decision) -> Moment {
        let mut at = self.clock().now();
        loop {
            engine.charge(&mut decision.claims, at);
            // A request that read the clock later may have been charged first. By this one's
            // older time the bucket then looks a little emptier than it is.
            let wait = decision.refusing().map(|claim| claim.reading.wait);
            let Some(wait) = wait.filter(|wait| *wait < LONGEST_STALL) else {
                return at;
            };
            let now = self.clock().now();
            if now.ticks.after(at.ticks) < wait {
                return at;
            }
            at = now;
        }
    }

    /// Under `count_status`, a request is charged on arrival, so that parallel guesses cannot
    /// outrun the limit. Any other response gets its tokens back.
    fn refund_uncounted(&self, ruling: &mut Ruling, status: StatusCode) {
        for claim in &mut ruling.decision.claims {
            let counted = &ruling.engine.rules()[claim.rule].spec().count_status;
            if !counted.is_empty() && !counted.contains(&status.as_u16()) {
                ruling.engine.refund(claim, ruling.at, self.clock().now());
            }
        }
    }
}

impl Ruling {
    /// The whole refusal, if the request with these headers is refused.
    pub fn refusal(&self, request: &HeaderMap) -> Option<Response<Bytes>> {
        if self.decision.listing == Listing::Denied {
            return Some(DENIED.response(Format::accepted(request), None));
        }
        let claim = self.decision.refusing()?;
        let words = &self.engine.rules()[claim.rule].words;
        let format = Format::accepted(request);
        let mut response = match claim.reading.wait {
            Reading::NEVER => words.never_fits.response(format, None),
            wait => words.over_limit.response(format, Some(wait.to_duration())),
        };
        self.write_quota(response.headers_mut());
        Some(response)
    }

    pub fn write_quota(&self, headers: &mut HeaderMap) {
        quota::write(&self.engine, &self.decision.claims, headers);
    }
}
