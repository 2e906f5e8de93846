//! Matches requests against a policy's lists and rules.

mod decision;
pub(crate) mod keys;
pub(crate) mod patterns;
mod rule;
pub(crate) mod subject;
mod tally;
mod trie;

use std::net::IpAddr;
use std::sync::Arc;
use std::{fmt, io};

pub(crate) use decision::longest_refusal;
pub use decision::{Claim, Decision, Listing, Verdict};
pub use keys::KeyFault;
use keys::{Rejection, TYPED_SEPARATOR, Verifier};
use limiter_policy::http::KeySource;
use limiter_policy::{Access, AddressSet, Lists, Mode, Policy};
use patterns::Patterns;
pub use rule::Rule;
use subject::Subject;
pub use tally::Counts;
use tally::Tally;

use crate::backend::memory;
use crate::{Bans, Caller, Clock, Cost, Moment, RequestView, Trust};

/// The system would not set aside the memory for a rule's counters.
#[derive(Debug, thiserror::Error)]
#[error(
    "there is no memory for the table of the rule `{rule}`: {cause}\n  try: lower its `callers`"
)]
pub struct TableError {
    rule: String,
    cause: io::Error,
}

/// What an operator sets beside the policy.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct Overrides {
    pub allow: AddressSet,
    pub deny: AddressSet,
    pub bans: Bans,
    /// Replaces the mode of the policy and of every rule.
    pub mode: Option<Mode>,
}

/// A policy's HTTP rules and their counters. A clone shares them.
#[derive(Clone, Default)]
pub struct Engine {
    /// The policy's rules, then the counters of their challenges.
    pub(crate) rules: Arc<[Rule]>,
    policy_rules: usize,
    index: Arc<Index>,
    verifier: Option<Arc<Verifier>>,
    reads_bodies: bool,
    trust: Trust,
    allow: AddressSet,
    deny: AddressSet,
    mode: Mode,
    overrides: Overrides,
    has_lists: bool,
    listings: Arc<Tally>,
}

/// Finds the few rules that may match a request: by path, or else by host, or else always.
#[derive(Default)]
struct Index {
    by_path: Patterns,
    by_host: Patterns,
    always: Vec<usize>,
}

impl Engine {
    /// The rules, in the policy's order.
    pub fn rules(&self) -> &[Rule] {
        &self.rules[..self.policy_rules]
    }

    /// How many requests `allow` admitted, and `deny` refused or would have.
    pub fn listed(&self) -> Counts {
        self.listings.counts()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.rules()).finish()
    }
}

/// These belong to [`internal`](crate::internal).
#[doc(hidden)]
impl Engine {
    pub fn new(policy: &Policy, lists: &Lists) -> Result<Self, TableError> {
        Self::default().reloaded(policy, lists, &Clock::system())
    }

    /// The engine for a new policy, with this one's counters and overrides.
    pub(crate) fn reloaded(
        &self,
        policy: &Policy,
        lists: &Lists,
        clock: &Clock,
    ) -> Result<Self, TableError> {
        let mut index = Index::default();
        for (number, spec) in (0..).zip(&policy.http) {
            match (&spec.matching.paths[..], &spec.matching.hosts[..]) {
                ([], []) => index.always.push(number as usize),
                ([], hosts) => hosts.iter().for_each(|h| index.by_host.insert(h, number)),
                (paths, _) => paths
                    .iter()
                    .for_each(|p| index.by_path.insert_path(p, number)),
            }
        }
        let counters = policy.http.iter().flat_map(|it| it.challenge_counters());
        let specs = Vec::from_iter(policy.http.iter().cloned().chain(counters));
        let engine = Self {
            rules: Rule::compile(&specs, lists, &self.rules, clock.now())?,
            policy_rules: policy.http.len(),
            index: Arc::new(index),
            verifier: Verifier::new(policy, lists, clock).map(Arc::new),
            reads_bodies: policy.http.iter().any(|rule| rule.reads_body()),
            trust: Trust::new(
                lists.resolve(&policy.trusted_proxies),
                &policy.client_address,
            ),
            allow: lists.resolve(&policy.allow),
            deny: lists.resolve(&policy.deny),
            mode: policy.mode,
            overrides: Overrides::default(),
            has_lists: false,
            listings: self.listings.clone(),
        };
        Ok(engine.with_overrides(self.overrides.clone()))
    }

    pub(crate) fn with_overrides(mut self, overrides: Overrides) -> Self {
        let sets = [&self.allow, &self.deny, &overrides.allow, &overrides.deny];
        self.has_lists = !sets.iter().all(|set| set.is_empty()) || !overrides.bans.is_empty();
        Self { overrides, ..self }
    }

    pub fn trust(&self) -> &Trust {
        &self.trust
    }

    pub fn bans(&self) -> &Bans {
        &self.overrides.bans
    }

    pub(crate) fn edit_bans(&mut self, edit: impl FnOnce(&mut Bans)) {
        edit(&mut self.overrides.bans);
        self.has_lists = true;
    }

    /// Whether a section with this `mode` refuses now.
    pub(crate) fn is_enforced(&self, mode: Mode) -> bool {
        self.overrides.mode.unwrap_or(mode) == Mode::Enforce
    }

    /// Whether `rule` refuses now, rather than only observing.
    #[inline]
    pub fn enforces(&self, rule: &Rule) -> bool {
        let overridden = self.overrides.mode;
        overridden.map_or(rule.enforced, |mode| mode == Mode::Enforce)
    }

    #[inline(always)]
    pub fn listing(&self, client: IpAddr) -> Listing {
        match self.has_lists {
            true => self.look_up(client),
            false => Listing::Unlisted,
        }
    }

    #[inline(never)]
    fn look_up(&self, client: IpAddr) -> Listing {
        let refused = match Access::resolve(
            self.allow.contains(client) || self.overrides.allow.contains(client),
            || self.deny.contains(client) || self.overrides.deny.contains(client),
            || self.bans().on(client).is_some(),
            || self.trust.trusts(client),
        ) {
            Access::Allowed => return Listing::Allowed,
            Access::Unlisted => return Listing::Unlisted,
            Access::Denied => Listing::Denied,
            Access::Banned => Listing::Banned,
        };
        match self.overrides.mode.unwrap_or(self.mode) {
            Mode::Enforce => refused,
            Mode::Observe => Listing::WouldDeny,
        }
    }

    /// Matches, charges and counts in memory, and writes over `decision`. For benchmarks and tests
    /// of the counters: requests go through a [`Pipeline`](crate::Pipeline).
    #[inline]
    pub fn decide(&self, request: &impl RequestView, now: Moment, decision: &mut Decision) {
        self.claim(&self.subject(request), decision);
        memory::charge(&self.rules, &mut decision.claims, now);
        self.count(&self.rules, decision);
    }

    /// Each rule's bucket for what an operator has typed. A JWT stands for its claims under the rules
    /// that count by claims, and for nobody there unless it verifies.
    pub fn callers_named(&self, text: &str) -> Vec<Option<Caller>> {
        let word = text.split_whitespace().last().unwrap_or_default();
        let is_token = word.starts_with("eyJ") && word.matches('.').count() == 2;
        let token = (self.verifier.as_ref().filter(|_| is_token))
            .and_then(|it| it.verify(word.as_bytes()).ok());
        let claim = |source: &KeySource| match source {
            KeySource::Jwt(name) => str::from_utf8(token.as_ref()?.claim(name).next()?).ok(),
            _ => None,
        };
        let named = |rule: &Rule| match &rule.spec().key {
            Some(key) if is_token && key.sources.iter().any(KeySource::is_claim) => {
                let parts = Option::<Vec<_>>::from_iter(key.sources.iter().map(claim))?;
                let (keys, token) = (rule.keys.as_ref()?, token.as_ref()?);
                keys.may_take(token).then_some(())?;
                keys.caller_named(&parts.join(TYPED_SEPARATOR), |_| None)
            }
            _ => rule.caller_named(text),
        };
        self.rules.iter().map(named).collect()
    }

    #[inline]
    pub(crate) fn subject<'r, R: RequestView>(&'r self, request: &'r R) -> Subject<'r, R> {
        Subject::new(request, self.verifier.as_deref())
    }

    /// Why `rule` could not count the request by its key, if it could not.
    pub(crate) fn key_failure(
        &self,
        rule: &Rule,
        claim: &Claim,
        request: &impl RequestView,
    ) -> Option<&'static str> {
        let reads_token = rule.spec().key_sources().any(KeySource::is_claim);
        let verifier = (self.verifier.as_ref())
            .filter(|_| reads_token && matches!(claim.fault, None | Some(KeyFault::NoValidToken)));
        let of_token = verifier.and_then(|it| it.rejection(request));
        (of_token.map(Rejection::cause)).or(claim.fault.map(KeyFault::cause))
    }

    #[inline]
    pub(crate) fn reads_bodies(&self) -> bool {
        self.reads_bodies
    }

    /// The most bytes that a rule would read of a body that is [unread](KeyFault::Unread).
    pub(crate) fn body_needed(&self, request: &impl RequestView) -> Option<u64> {
        let mut decision = Decision::default();
        self.claim(&self.subject(request), &mut decision);
        let waiting = (decision.claims.iter()).filter(|it| it.fault == Some(KeyFault::Unread));
        (waiting.map(|it| self.rules[it.rule].spec().key_options.max_body)).max()
    }

    /// Finds the rules that match, and whom each would charge. Touches no counter.
    #[inline]
    pub(crate) fn claim(&self, subject: &Subject<impl RequestView>, decision: &mut Decision) {
        let claims = &mut decision.claims;
        claims.clear();
        decision.listing = self.listing(subject.request.client());
        if decision.listing.is_final() {
            return;
        }
        self.match_rules(subject, claims);
        subject.each_other_reading(|reading| self.match_again(reading, claims));
        if claims.len() > 1 {
            claims.sort_unstable_by_key(|claim| claim.rule);
        }
    }

    #[inline(always)]
    fn match_rules(&self, subject: &Subject<impl RequestView>, claims: &mut Vec<Claim>) {
        for &rule in &self.index.always {
            self.consider(rule, subject, claims);
        }
        let mut found = |rule: u32| self.consider(rule as usize, subject, claims);
        if !self.index.by_path.is_empty() {
            subject.each_match(&self.index.by_path, &mut found);
        }
        if !self.index.by_host.is_empty() {
            self.index.by_host.each_match(subject.host(), &mut found);
        }
    }

    #[inline(never)]
    fn match_again(&self, reading: &Subject<impl RequestView>, claims: &mut Vec<Claim>) {
        self.match_rules(reading, claims);
    }

    /// What each rule that covers `client` would ask of a request that carries no key.
    pub(crate) fn claims_by_address(&self, client: IpAddr) -> Vec<Claim> {
        let rules = self.rules().iter().enumerate();
        let covering = rules.filter(|(_, rule)| rule.covers(client));
        covering
            .map(|(index, rule)| self.claim_of(index, rule.caller_at(client), Cost::ONE))
            .collect()
    }

    #[inline(always)]
    fn consider(&self, index: usize, subject: &Subject<impl RequestView>, claims: &mut Vec<Claim>) {
        let rule = &self.rules[index];
        let Some(cost) = rule.cost(subject) else {
            return;
        };
        // Several patterns or readings may match. The highest cost counts.
        let mut is_claimed = false;
        for claim in claims.iter_mut().filter(|claim| claim.rule == index) {
            (claim.cost, is_claimed) = (Cost(claim.cost.0.max(cost.0)), true);
        }
        if is_claimed {
            return;
        }
        let address = rule.caller_at(subject.request.client());
        let claim = || Claim::new(index, address, cost, self.enforces(rule));
        match &rule.keys {
            None => claims.push(claim()),
            Some(keys) => keys.claim(subject, claim(), claims),
        }
    }

    #[inline(always)]
    fn claim_of(&self, rule: usize, caller: Caller, cost: Cost) -> Claim {
        Claim::new(rule, caller, cost, self.enforces(&self.rules[rule]))
    }

    /// Adds the verdicts to each rule's counts.
    #[inline(always)]
    pub(crate) fn count(&self, rules: &[Rule], decision: &Decision) {
        match (decision.listing, &decision.claims[..]) {
            (Listing::Unlisted, [only]) => rules[only.rule].tally.add(only.verdict),
            _ => self.count_several(rules, decision),
        }
    }

    #[inline(never)]
    fn count_several(&self, rules: &[Rule], decision: &Decision) {
        match decision.listing {
            Listing::Unlisted => {}
            Listing::Allowed => self.listings.add(Verdict::Admitted),
            Listing::Denied | Listing::Banned => self.listings.add(Verdict::Refused),
            Listing::WouldDeny => self.listings.add(Verdict::WouldRefuse),
        }
        for claim in decision.by_rule() {
            rules[claim.rule].tally.add(claim.verdict);
        }
    }
}
