//! The pipeline's result for one request: a refusal, or leave to go on until the response ends.

use std::net::IpAddr;
use std::sync::LazyLock;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, SET_COOKIE, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};

use crate::backend::Receipt;
use crate::body::Ending;
use crate::challenge::Challenges;
use crate::shed::Slot;
use crate::{
    Decision, Format, InFlight, Limiter, Listing, Moment, Notice, Pipeline, Reading, RequestView,
    ResponseBody, Rule, Settlement, cors, lines, quota,
};

static DENIED: LazyLock<Notice> = LazyLock::new(|| {
    let sentence = "Requests from your address are not accepted.";
    Notice::new(StatusCode::FORBIDDEN, sentence)
});

pub struct Permit<'p> {
    pub(crate) pipeline: &'p Pipeline,
    /// What the claims refer to: the policy's rules, or the one for preflights.
    pub(crate) rules: &'p [Rule],
    pub decision: Decision,
    pub(crate) receipt: Receipt<'p>,
    client: IpAddr,
    /// An admission stage's response, given in the application's place.
    pub(crate) answer: Option<Box<Response<Bytes>>>,
    /// The `Set-Cookie` of a waiting room's new pass.
    pub(crate) pass: Option<HeaderValue>,
    /// `None` unless a rule that challenges has matched.
    pub(crate) challenges: Option<&'p Challenges>,
    /// The `Set-Cookie` of a challenge's new pass, or of a refusal's mark.
    pub(crate) challenge_pass: Option<HeaderValue>,
    /// Its place in the load shedder.
    pub slot: Option<Slot>,
    pub in_flight: Option<InFlight>,
    settlement: Option<Settlement>,
}

impl<'p> Permit<'p> {
    #[inline]
    pub(crate) fn new(
        pipeline: &'p Pipeline,
        rules: &'p [Rule],
        request: &impl RequestView,
        decision: Decision,
        receipt: Receipt<'p>,
    ) -> Self {
        Self {
            pipeline,
            rules,
            decision,
            receipt,
            client: request.client(),
            answer: None,
            pass: None,
            challenges: None,
            challenge_pass: None,
            slot: None,
            in_flight: None,
            settlement: None,
        }
    }

    #[inline]
    pub fn at(&self) -> Moment {
        self.receipt.at
    }

    pub(crate) fn answer_with(&mut self, response: Response<Bytes>) {
        self.answer = Some(Box::new(response));
    }

    /// Takes the response that the request gets in the application's place, if any.
    pub fn refusal(&mut self, request: &impl RequestView) -> Option<Response<Bytes>> {
        let (engine, format) = (&self.pipeline.engine, || Format::of(request));
        let mut response = match (self.decision.listing, self.answer.take()) {
            (Listing::Denied, _) => DENIED.response(format(), None),
            (Listing::Banned, _) => engine.bans().refusal(self.client, format(), self.at())?,
            (_, Some(answer)) => *answer,
            (_, None) => {
                let claim = self.decision.refusing()?;
                let notices = &self.rules[claim.rule].notices;
                let page = |it: &Challenges| it.page(&self.decision.claims, request, self.at());
                let challenge = self.challenges.and_then(page);
                if let (Some(challenges), None) = (self.challenges, &challenge) {
                    let mark = || challenges.mark(&self.decision.claims, request);
                    self.challenge_pass = self.challenge_pass.take().or_else(mark);
                }
                match (challenge, claim.reading.wait) {
                    (Some(challenge), _) => challenge,
                    (None, Reading::NEVER) => match claim.fault {
                        Some(fault) => fault.response(format()),
                        None => notices.never_fits.response(format(), None),
                    },
                    (None, wait) => notices
                        .reached(claim)
                        .response(format(), Some(wait.to_duration())),
                }
            }
        };
        self.write_headers(response.headers_mut());
        cors::allow_reading(request, response.headers_mut());
        Some(response)
    }

    /// A banned caller's own connection is closed, so that XDP handles its next request.
    pub fn closes_connection_of(&self, peer: IpAddr) -> bool {
        self.decision.listing == Listing::Banned && self.client == peer
    }

    /// Adds the quota, and any new pass.
    pub fn write_headers(&mut self, headers: &mut HeaderMap) {
        quota::write(self.receipt.rules, &self.decision, headers);
        for pass in [self.pass.take(), self.challenge_pass.take()]
            .into_iter()
            .flatten()
        {
            headers.append(SET_COOKIE, pass);
            // No cache may hand one person's pass to others.
            let no_store = const { HeaderValue::from_static("no-store") };
            headers.insert(CACHE_CONTROL, no_store);
        }
    }

    /// Gives back all that the request was charged.
    pub(crate) fn refund(&mut self) {
        for claim in &mut self.decision.claims {
            self.pipeline.backend.refund(claim, &self.receipt);
        }
    }

    /// Under `count_status`, a request is charged on arrival, so that parallel guesses cannot
    /// outrun the limit. A response with any other status is refunded.
    pub(crate) fn settle_status(&mut self, status: u16) {
        for claim in &mut self.decision.claims {
            let counted = &self.receipt.rules[claim.rule].spec().count_status;
            if !counted.is_empty() && !counted.contains(&status) {
                self.pipeline.backend.refund(claim, &self.receipt);
            }
        }
    }

    /// Gives an admitted request the extensions through which the application settles its cost, and
    /// keeps an upgraded connection in flight.
    #[inline]
    pub(crate) fn extend(&mut self, head: &mut Parts, limiter: &Limiter) {
        if self.pipeline.cost_headers.is_some()
            && let Some(settlement) = Settlement::of(self, limiter)
        {
            head.extensions.insert(settlement.clone());
            self.settlement = Some(settlement);
        }
        if let Some(in_flight) = &self.in_flight
            && (head.headers.contains_key(UPGRADE) || head.method == Method::CONNECT)
        {
            head.extensions.insert(in_flight.clone());
        }
    }

    /// Settles with the application's response, whose body keeps the shedder's slot and the leases
    /// until it ends.
    pub fn settle<B>(mut self, response: Response<B>) -> Response<ResponseBody<B>> {
        let mut response = response.map(ResponseBody::streamed);
        self.settle_status(response.status().as_u16());
        if let Some(settlement) = &self.settlement {
            settlement.settle_head(response.headers(), &mut self.decision.claims);
        }
        let cost_headers = &self.pipeline.cost_headers;
        if let Some(names) = cost_headers {
            names.remove_from(response.headers_mut());
        }
        if cost_headers.is_some() || self.in_flight.is_some() {
            response.body_mut().end_with(Ending {
                _in_flight: self.in_flight.take(),
                settlement: self.settlement.take(),
                cost_headers: cost_headers.clone(),
            });
        }
        // No rule challenges this page, and a pass would keep it out of a CDN.
        (self.challenge_pass)
            .take_if(|_| self.challenges.is_none() && is_public(response.headers()));
        self.write_headers(response.headers_mut());
        if !self.decision.claims.is_empty() {
            cors::expose_quota(response.headers_mut());
        }
        if let Some(slot) = self.slot {
            // A quick failure says nothing of how long real work takes.
            if !response.status().is_server_error() {
                slot.answered();
            }
            response.body_mut().hold(slot);
        }
        response
    }
}

/// Whether a response asks shared caches to keep it.
fn is_public(headers: &HeaderMap) -> bool {
    let directives =
        lines(headers, &CACHE_CONTROL).flat_map(|it| it.split(|byte| b",=".contains(byte)));
    let mut names = directives.map(<[u8]>::trim_ascii);
    names.any(|it| it.eq_ignore_ascii_case(b"public") || it.eq_ignore_ascii_case(b"s-maxage"))
}
