//! A fetch or a form cannot be challenged. Its refusal sets a mark, and the browser's next page load
//! gets the challenge in its place, even outside the rule's paths.
//!
//! The mark is a cookie of its own, so a late refusal overwrites no pass. It holds the id of the
//! token that was refused, so it ends when the browser gets another: one mark, one challenge.

use bytes::Bytes;
use http::{HeaderValue, Response};

use super::token::{Kind, Token};
use super::{Challenge, Challenges, Counter, Redeemed, RuleState, is_page_load, millis};
use crate::cookie::{Cookie, Signed};
use crate::{Claim, Permit, RequestView};

pub(super) const COOKIE: &str = "limiter-refused";

fn id_of(token: Option<Token>) -> [u8; 8] {
    token.map_or(0, |it| it.id).to_be_bytes()
}

impl Challenges {
    /// The `Set-Cookie` of a mark, if these claims refuse a request that a pass would get in.
    pub fn mark(&self, claims: &[Claim], request: &impl RequestView) -> Option<HeaderValue> {
        self.challenging(claims)?;
        let cookie = Cookie {
            name: COOKIE,
            lifetime_ms: Challenge::LIFETIME.as_millis() as u64,
            http_only: true,
        };
        let mark = self.secret.sign(id_of(self.token(request)));
        Some(mark.set_cookie(cookie, request))
    }

    /// The id in a page load's mark.
    pub fn mark_of_page(&self, request: &impl RequestView) -> Option<[u8; 8]> {
        let mut mark = None;
        if is_page_load(request) {
            (self.mark_cookie).each(request, |value| mark = mark.or(Signed::parse(&value)));
        }
        self.secret.verify(&mark?)
    }

    /// What an admitted page load with a mark gets in the application's place: the challenge, and
    /// then the page that brings the pass.
    pub async fn answer_mark(
        &self,
        mark: [u8; 8],
        permit: &mut Permit<'_>,
        request: &impl RequestView,
    ) -> Option<Response<Bytes>> {
        let (pipeline, now, token) = (permit.pipeline, millis(permit.at()), self.token(request));
        let is_calm = |state: &RuleState| state.pressure.onset(now).is_none();
        // If a rule has just admitted this page, what the browser holds still helps there.
        let has_admitted = |rule, state: &RuleState| {
            let buckets = [rule, state.counter(Counter::NoScript)];
            (permit.decision.claims.iter()).any(|claim| buckets.contains(&claim.rule))
        };
        let (rule, state) = (self.rules_of_site(&pipeline.engine, request))
            .filter(|&(rule, state)| !has_admitted(rule, state))
            .min_by_key(|(_, state)| is_calm(state))?;
        match token.filter(|it| state.is_current(it, now)) {
            Some(solution) if solution.kind == Kind::Solution && permit.challenges.is_none() => {
                let redeemed = self.redeem(&*pipeline.backend, state, solution, request, now);
                let (pass, answer) = match redeemed.await.ok()? {
                    // Not with the application's page, which may be one that caches keep.
                    Redeemed::Pass(pass) => {
                        (pass, Some(self.respond(rule, &state.pages.solved, 1)))
                    }
                    Redeemed::Limited(_) => (Token::new(Kind::FreePass, now), None),
                    Redeemed::Spent => return None,
                };
                permit.challenge_pass = Some(self.set_cookie(pass, state, request));
                answer
            }
            Some(held) if matches!(held.kind, Kind::Solution | Kind::EarnedPass) => None,
            _ if is_calm(state) || mark != id_of(token) => None,
            _ => {
                permit.challenge_pass = None;
                Some(self.challenge((rule, state), 1, request, now))
            }
        }
    }
}
