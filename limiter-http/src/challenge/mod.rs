//! The browser challenge: past a rule's limit, a browser does a proof of work and gets a pass with
//! a bucket of its own. Nothing is stored for a challenge until it is solved.
//!
//! A request with a pass is first charged to that pass's buckets in place of the rule's. If those
//! refuse it, it is tried again as if it had none, so a pass never makes anyone worse off.

mod mark;
mod page;
mod pressure;
mod secret;
#[cfg(feature = "redis")]
mod sync;
mod token;

use std::sync::Arc;

use bytes::Bytes;
use http::header::SET_COOKIE;
use http::{HeaderValue, Response};
use limiter_policy::Lists;
use limiter_policy::http::{Challenge, ChallengeCounter as Counter};
use page::{Pages, REFRESH};
use pressure::Pressure;
pub(crate) use secret::{Key, Secret};
use smallvec::SmallVec;
use token::{Kind, Token};
use tokio::sync::watch;

use crate::backend::{Backend, Receipt};
use crate::cookie::Cookie;
use crate::engine::keys::KeyLocation;
use crate::engine::longest_refusal;
use crate::refusal::{respond, whole_seconds};
use crate::room::{is_navigation, may_queue};
use crate::store::{Store, Unavailable};
use crate::{
    Caller, Claim, Clock, Cost, Deployment, Engine, Format, Moment, Reading, RequestView, Rule,
    Verdict,
};

/// Other sites of a domain can set cookies of the same name.
const MAX_COOKIES: usize = 3;
/// By how much the clocks of instances may differ.
const SKEW_MS: u64 = 1000;
/// A free pass given this long before an overload began gets the whole overdraft. A scrape
/// collects free passes while it drains the bucket, and those must not crowd out the older ones.
const SENIORITY_MS: u64 = 1000;

/// The policy's rules that challenge.
pub(crate) struct Challenges {
    rules: Arc<[Rule]>,
    /// By the rule's position.
    states: Vec<Option<Box<RuleState>>>,
    /// The positions that have one.
    positions: Vec<usize>,
    cookie: KeyLocation,
    mark_cookie: KeyLocation,
    secret: Arc<Secret>,
    /// Closes once the store has been asked for the key.
    syncing: Option<Arc<watch::Receiver<()>>>,
}

struct RuleState {
    spec: Challenge,
    /// The position of the first of its [`Counter`]s among the rules.
    counters: usize,
    pages: Pages,
    pressure: Arc<Pressure>,
}

/// What the challenge adds to a request's permit.
#[derive(Default)]
pub(crate) struct Outcome {
    /// The `Set-Cookie` of a new pass.
    pub pass: Option<HeaderValue>,
    /// A response in the application's place.
    pub answer: Option<Box<Response<Bytes>>>,
}

/// What becomes of a solution.
enum Redeemed {
    Pass(Token),
    /// Its address or subnet has earned too many passes, as this claim says.
    Limited(Claim),
    Spent,
}

fn millis(at: Moment) -> u64 {
    at.utc_nanos / 1_000_000
}

/// Whether a page that reloads itself can stand in for the response.
fn is_page_load(request: &impl RequestView) -> bool {
    request.method() == b"GET" && Format::of(request) == Format::Page && is_navigation(request)
}

impl RuleState {
    fn counter(&self, counter: Counter) -> usize {
        self.counters + counter as usize
    }

    fn is_current(&self, token: &Token, now: u64) -> bool {
        let age = now.saturating_sub(token.issued);
        let lifetime = Challenge::LIFETIME.as_millis() as u64;
        match token.kind {
            Kind::FreePass | Kind::EarnedPass => age < self.spec.pass_for.as_millis() as u64,
            Kind::Solution => age < lifetime,
            // Unsolved, it shows that the browser has waited.
            Kind::Challenge { .. } => {
                (REFRESH.as_millis() as u64 - SKEW_MS..lifetime).contains(&age)
            }
        }
    }

    /// A free pass cost nothing, so it adds nothing to the rule's rate: it goes first, on credit.
    fn overdraft(&self, rule: &Rule, pass: &Token, now: u64) -> u32 {
        let onset = self.pressure.onset(now).unwrap_or(now);
        let shortfall = SENIORITY_MS.saturating_sub(onset.saturating_sub(pass.issued));
        let withheld = rule.spec().algorithm.at_once() * shortfall / SENIORITY_MS;
        u64::from(rule.spec().max_overdraft()).saturating_sub(withheld) as u32
    }
}

impl Challenges {
    /// `None` if no rule challenges.
    pub fn new(
        engine: &Engine,
        lists: &Lists,
        secret: &Arc<Secret>,
        store: Option<&Store>,
        last: Option<&Self>,
    ) -> Option<Self> {
        let mut next_counter = engine.rules().len();
        let state = |rule: &Rule| {
            let (spec, counters) = (rule.spec().challenge.clone()?, next_counter);
            next_counter += Counter::ALL.len();
            let earlier = last.and_then(|last| {
                last.state(last.rules.iter().position(|it| it.name() == rule.name())?)
            });
            Some(Box::new(RuleState {
                spec,
                counters,
                pages: Pages::new(rule.spec(), lists.page(rule.name())),
                pressure: earlier.map(|it| it.pressure.clone()).unwrap_or_default(),
            }))
        };
        let states = Vec::from_iter(engine.rules().iter().map(state));
        let positions = Vec::from_iter((0..states.len()).filter(|&it| states[it].is_some()));
        (!positions.is_empty()).then(|| Self {
            rules: engine.rules.clone(),
            states,
            positions,
            cookie: KeyLocation::Cookie(Challenge::COOKIE.as_bytes().into()),
            mark_cookie: KeyLocation::Cookie(mark::COOKIE.as_bytes().into()),
            secret: secret.clone(),
            #[cfg(not(feature = "redis"))]
            syncing: None,
            #[cfg(feature = "redis")]
            syncing: store.map(|store| secret.follow(store)),
        })
    }

    fn state(&self, rule: usize) -> Option<&RuleState> {
        self.states.get(rule)?.as_deref()
    }

    /// The first of the request's claims that may end in a challenge.
    fn first<'c>(&self, claims: &'c [Claim]) -> Option<(&'c Claim, &RuleState)> {
        let mut enforced = claims.iter().filter(|claim| claim.enforced);
        enforced.find_map(|claim| Some((claim, self.state(claim.rule)?)))
    }

    #[inline]
    pub fn covers(&self, claims: &[Claim]) -> bool {
        self.first(claims).is_some()
    }

    fn pending_sync(&self) -> Option<&watch::Receiver<()>> {
        (self.syncing.as_deref()).filter(|it| it.has_changed().is_ok())
    }

    fn token(&self, request: &impl RequestView) -> Option<Token> {
        let (mut token, mut tried) = (None, 0);
        self.cookie.each(request, |value| {
            if token.is_none() && tried < MAX_COOKIES {
                (token, tried) = (Token::verify(&value, &self.secret), tried + 1);
            }
        });
        token
    }

    /// Whether the rules' own buckets decide the request, with no help from its cookie.
    pub fn is_anonymous(
        &self,
        request: &impl RequestView,
        claims: &[Claim],
        clock: &Clock,
    ) -> bool {
        let helps = |token: Token| {
            let mut states = claims.iter().filter_map(|claim| self.state(claim.rule));
            states.any(|state| state.is_current(&token, millis(clock.now())))
        };
        self.pending_sync().is_none() && !self.token(request).is_some_and(helps)
    }

    fn set_cookie(&self, token: Token, state: &RuleState, to: &impl RequestView) -> HeaderValue {
        let (lifetime, http_only) = match token.kind {
            Kind::Challenge { .. } => (Challenge::LIFETIME, false),
            _ => (state.spec.pass_for, true),
        };
        let cookie = Cookie {
            name: Challenge::COOKIE,
            lifetime_ms: lifetime.as_millis() as u64,
            http_only,
        };
        token.sign(&self.secret).set_cookie(cookie, to)
    }

    /// [`Backend::charge`], for claims that this [covers](Self::covers).
    pub async fn charge<'b>(
        &self,
        (backend, now): (&'b dyn Backend, Moment),
        claims: &mut Vec<Claim>,
        (request, deployment): (&impl RequestView, Deployment),
        outcome: &mut Outcome,
    ) -> Result<Receipt<'b>, Unavailable> {
        if let Some(syncing) = self.pending_sync() {
            let mut syncing = syncing.clone();
            let _closed = Box::pin(syncing.changed()).await;
        }
        let (&first, state) = self.first(claims).expect("the caller has checked");
        let now = millis(now);
        let mut token = self.token(request);
        // The claim of a challenge's own counter that refused the request, if it is to be told so.
        let mut limited = None;
        if let Some(solution) = token.take_if(|it| it.kind == Kind::Solution)
            && state.is_current(&solution, now)
            && is_page_load(request)
        {
            match Box::pin(self.redeem(backend, state, solution, request, now)).await? {
                Redeemed::Spent => {}
                Redeemed::Limited(refused) => limited = Some(refused),
                Redeemed::Pass(pass) => {
                    token = Some(pass);
                    outcome.pass = Some(self.set_cookie(pass, state, request));
                    // A gateway may drop the cookie from a response that admits, but never from a refusal.
                    if deployment == Deployment::ForwardAuth {
                        claims.clear();
                        let solved = self.respond(first.rule, &state.pages.solved, 1);
                        outcome.answer = Some(solved.into());
                        return backend.charge(claims).get().await;
                    }
                }
            }
        }
        let anonymous = SmallVec::<[Claim; 4]>::from_slice(claims);
        let mut receipt = None;
        if token.is_some_and(|token| self.substitute(claims, &token, now)) {
            let charged = backend.charge(claims).get().await?;
            let own = |it: &&Claim| it.rule >= self.states.len() && it.verdict == Verdict::Refused;
            match claims.iter().find(own) {
                None => receipt = Some(charged),
                Some(refused) => {
                    // Any other holder may still earn a pass.
                    let is_earned = token.is_some_and(|it| it.kind == Kind::EarnedPass);
                    limited = is_earned.then_some(*refused);
                    claims.clear();
                    claims.extend(anonymous);
                }
            }
        }
        let receipt = match receipt {
            Some(receipt) => receipt,
            None => backend.charge(claims).get().await?,
        };
        if let (Some(limited), Some(_)) = (limited, self.challenging(claims)) {
            let (notices, wait) = (&self.rules[limited.rule].notices, limited.reading.wait);
            let refusal = notices
                .over_limit
                .response(Format::of(request), Some(wait.to_duration()));
            outcome.answer = Some(refusal.into());
        } else if outcome.pass.is_none() && longest_refusal(claims).is_none() {
            outcome.pass = self.free_pass((first.rule, state), claims, token, request, now);
        }
        Ok(receipt)
    }

    /// Charges a solution to the counters that limit how passes are earned.
    async fn redeem(
        &self,
        backend: &dyn Backend,
        state: &RuleState,
        solution: Token,
        request: &impl RequestView,
        now: u64,
    ) -> Result<Redeemed, Unavailable> {
        let claim = |counter| {
            let rule = state.counter(counter);
            let caller = match counter {
                Counter::Solution => solution.caller(),
                _ => self.rules[rule].caller_at(request.client()),
            };
            Claim::new(rule, caller, Cost::ONE, true)
        };
        let counters = [Counter::Solution, Counter::Address, Counter::Subnet];
        let mut earning = Vec::from(counters.map(claim));
        backend.charge(&mut earning).get().await?;
        let is_spent = |it: &Claim| {
            it.rule == state.counter(Counter::Solution) && it.verdict == Verdict::Refused
        };
        Ok(match longest_refusal(&earning) {
            Some(_) if earning.iter().any(is_spent) => Redeemed::Spent,
            Some(refused) => Redeemed::Limited(*refused),
            None => Redeemed::Pass(Token {
                kind: Kind::EarnedPass,
                issued: now,
                ..solution
            }),
        })
    }

    /// Moves each challenging rule's claim to the token's buckets, and says whether any moved.
    fn substitute(&self, claims: &mut Vec<Claim>, token: &Token, now: u64) -> bool {
        let (mut last_rule, mut index) = (None, 0);
        while let Some(&claim) = claims.get(index) {
            index += 1;
            let state = self.state(claim.rule).filter(|_| claim.enforced);
            let Some(state) = state.filter(|state| state.is_current(token, now)) else {
                continue;
            };
            let moved =
                |counter, caller| Claim::new(state.counter(counter), caller, claim.cost, true);
            // A request with several keys has a claim for each, but only one pass.
            let is_repeat = last_rule.replace(claim.rule) == Some(claim.rule);
            match (token.kind, is_repeat) {
                (Kind::FreePass, _) => {
                    claims[index - 1].overdraft =
                        state.overdraft(&self.rules[claim.rule], token, now);
                }
                (_, true) => {
                    index -= 1;
                    claims.remove(index);
                }
                (Kind::EarnedPass, _) => {
                    claims[index - 1] = moved(Counter::EarnedPass, token.caller())
                }
                _ => claims[index - 1] = moved(Counter::NoScript, Caller::EVERYONE),
            }
            if token.kind != Kind::EarnedPass && !is_repeat {
                claims.push(moved(Counter::FreePass, token.caller()));
            }
        }
        last_rule.is_some()
    }

    /// A free pass for an admitted page that this does not [cover](Self::covers). The page's
    /// scripts and forms may meet a rule that does, and can be shown no challenge.
    pub fn pass_for_other_page(
        &self,
        engine: &Engine,
        request: &impl RequestView,
        at: Moment,
    ) -> Option<HeaderValue> {
        if !is_page_load(request) || self.pending_sync().is_some() {
            return None;
        }
        let rule = self.rules_of_site(engine, request).next()?;
        self.free_pass(rule, &[], self.token(request), request, millis(at))
    }

    /// The rules that may challenge this caller somewhere on this host.
    fn rules_of_site<'a>(
        &'a self,
        engine: &'a Engine,
        request: &'a impl RequestView,
    ) -> impl Iterator<Item = (usize, &'a RuleState)> {
        let subject = engine.subject(request);
        self.positions.iter().filter_map(move |&position| {
            let rule = &self.rules[position];
            let applies = engine.enforces(rule) && rule.covers_site(&subject);
            Some((position, self.state(position).filter(|_| applies)?))
        })
    }

    /// A pass for an admitted visitor who has none, or one that is half over. One from during an
    /// overload goes after all others, so it replaces no pass, and no challenge under way.
    fn free_pass(
        &self,
        (rule, state): (usize, &RuleState),
        claims: &[Claim],
        held: Option<Token>,
        request: &impl RequestView,
        now: u64,
    ) -> Option<HeaderValue> {
        let is_pass = |it: Token| matches!(it.kind, Kind::FreePass | Kind::EarnedPass);
        let is_fresh = |it: Token| {
            is_pass(it)
                && now.saturating_sub(it.issued) < state.spec.pass_for.as_millis() as u64 / 2
        };
        let is_half_full = |claim: &Claim| {
            let rule = &self.rules[rule];
            let left = rule.counters().quota(&claim.reading, Cost(0)).remaining;
            2 * left > rule.spec().algorithm.at_once()
        };
        let is_due = !held.is_some_and(is_fresh)
            && (state.pressure.onset(now).is_none()
                || held.is_none_or(|it| is_pass(it) && !state.is_current(&it, now))
                || claims
                    .iter()
                    .find(|it| it.rule == rule)
                    .is_some_and(is_half_full))
            && Format::of(request) == Format::Page
            && may_queue(request);
        is_due.then(|| self.set_cookie(Token::new(Kind::FreePass, now), state, request))
    }

    /// The refusing claim, if a pass would lift every refusal.
    fn challenging<'c>(&self, claims: &'c [Claim]) -> Option<(&'c Claim, &RuleState)> {
        let mut refused = claims.iter().filter(|it| it.verdict == Verdict::Refused);
        let claim = refused.clone().next()?;
        let lifts = |it: &Claim| self.state(it.rule).is_some() && it.reading.wait != Reading::NEVER;
        refused
            .all(lifts)
            .then_some((claim, self.state(claim.rule)?))
    }

    /// The challenge, if these claims refuse a page load and a pass would get it in.
    pub fn page(
        &self,
        claims: &[Claim],
        request: &impl RequestView,
        at: Moment,
    ) -> Option<Response<Bytes>> {
        let ((claim, state), now) = (self.challenging(claims)?, millis(at));
        state.pressure.refused(&self.rules[claim.rule], now);
        is_page_load(request).then(|| {
            let seconds = whole_seconds(claim.reading.wait.to_duration()).max(1);
            self.challenge((claim.rule, state), seconds, request, now)
        })
    }

    fn challenge(
        &self,
        (rule, state): (usize, &RuleState),
        retry_after: u64,
        request: &impl RequestView,
        now: u64,
    ) -> Response<Bytes> {
        let mut response = self.respond(rule, &state.pages.challenge, retry_after);
        let difficulty = state.spec.difficulty + state.pressure.extra_bits();
        let challenge = Token::new(Kind::Challenge { difficulty }, now);
        let cookie = self.set_cookie(challenge, state, request);
        response.headers_mut().insert(SET_COOKIE, cookie);
        response
    }

    fn respond(&self, rule: usize, page: &Bytes, retry_after: u64) -> Response<Bytes> {
        let status = self.rules[rule].notices.over_limit.status;
        respond(status, Format::Page, page.clone(), Some(retry_after.into()))
    }
}
