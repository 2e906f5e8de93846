//! One rule, ready to be matched against requests.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use http::header::USER_AGENT;
use limiter_common::rate::Cost;
use limiter_policy::http::{HttpRule, normal};
use limiter_policy::{AddressSet, Lists, Mode, Prefix};

use super::keys::{Listed, Place};
use super::patterns::Patterns;
use super::subject::Subject;
use super::tally::{Counts, Tally};
use crate::escalation::Refusals;
use crate::refusal::RuleWords;
use crate::{Caller, Counters, RequestView};

/// A rule with its counters. What every request touches is kept small and together.
pub struct Rule {
    pub(super) enforced: bool,
    prefix: Option<Prefix>,
    /// `None` for a rule that goes by path and address alone.
    details: Option<Box<Details>>,
    counters: Arc<Counters>,
    pub(super) tally: Arc<Tally>,
    spec: Box<HttpRule>,
    pub(crate) words: Box<RuleWords>,
    pub(crate) refusals: Option<Arc<Refusals>>,
}

struct Details {
    hosts: Patterns,
    methods: Vec<String>,
    except_paths: Patterns,
    user_agents: Patterns,
    from: Option<AddressSet>,
    except: AddressSet,
    keys: Vec<Listed>,
    except_keys: Vec<Listed>,
    key: Option<Place>,
    costs: Patterns,
}

impl Rule {
    /// Keeps the counts of `earlier`, the rule that had this name, and its buckets if it was the same.
    pub(super) fn new(spec: &HttpRule, lists: &Lists, earlier: Option<&Self>) -> io::Result<Self> {
        let counters = match earlier {
            Some(earlier) if *earlier.spec == *spec => earlier.counters.clone(),
            _ => Arc::new(
                Counters::new(spec.algorithm, spec.room_for_callers())?.with_credit(spec.credit()),
            ),
        };
        Ok(Self {
            enforced: spec.mode == Mode::Enforce,
            prefix: spec.prefix(),
            details: Details::of(spec, lists).map(Box::new),
            counters,
            tally: earlier.map(|rule| rule.tally.clone()).unwrap_or_default(),
            words: Box::new(RuleWords::new(spec, lists.page(&spec.name))),
            spec: Box::new(spec.clone()),
            refusals: match earlier {
                Some(earlier) if *earlier.spec == *spec => earlier.refusals.clone(),
                _ => Refusals::of(spec)?,
            },
        })
    }

    /// The rule as the policy has it.
    pub fn spec(&self) -> &HttpRule {
        &self.spec
    }

    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn counts(&self) -> Counts {
        self.tally.counts()
    }

    /// Whether `from` and `except` leave this address to the rule.
    pub fn covers(&self, client: IpAddr) -> bool {
        self.details
            .as_ref()
            .is_none_or(|details| details.covers(client))
    }

    /// Whom the rule charges for a request from `client` that carries no key.
    #[inline]
    pub fn caller_at(&self, client: IpAddr) -> Caller {
        match self.prefix {
            Some(prefix) => Caller::of_address(client, prefix),
            None => Caller::EVERYONE,
        }
    }

    /// Who pays how much, if the rule matches a request that already matches its `paths`.
    #[inline]
    pub(super) fn bill(&self, subject: &Subject<impl RequestView>) -> Option<(Caller, Cost)> {
        let (by_key, cost) = match &self.details {
            None => (None, Cost::ONE),
            Some(details) => details.bill(subject, &self.spec)?,
        };
        Some((
            by_key.unwrap_or_else(|| self.caller_at(subject.request.client())),
            subject.request.cost().unwrap_or(cost),
        ))
    }
}

impl Details {
    fn of(spec: &HttpRule, lists: &Lists) -> Option<Self> {
        let matching = &spec.matching;
        let only_paths = limiter_policy::http::Matching {
            paths: matching.paths.clone(),
            ..Default::default()
        };
        if *matching == only_paths && spec.key.is_none() && spec.costs.is_empty() {
            return None;
        }
        let listed = |entries: &[_]| entries.iter().map(|e| Listed::new(e, lists)).collect();
        // Applications answer HEAD by doing all the work of GET.
        let head = matching
            .methods
            .iter()
            .any(|it| it == "GET")
            .then(|| "HEAD".to_owned());
        Some(Self {
            hosts: Patterns::of_texts(&matching.hosts),
            methods: matching.methods.iter().cloned().chain(head).collect(),
            except_paths: Patterns::of_paths(&matching.except_paths),
            user_agents: Patterns::of_texts(&matching.user_agents),
            from: matching.from.as_ref().map(|from| lists.resolve(from)),
            except: lists.resolve(&matching.except),
            keys: listed(&matching.keys),
            except_keys: listed(&matching.except_keys),
            key: spec.key.as_ref().map(Place::of),
            costs: Patterns::of_paths(spec.costs.iter().map(|(path, _)| path)),
        })
    }

    fn covers(&self, client: IpAddr) -> bool {
        self.from.as_ref().is_none_or(|from| from.contains(client)) && !self.except.contains(client)
    }

    fn matches(&self, subject: &Subject<impl RequestView>) -> bool {
        let request = subject.request;
        let is_method = |method: &String| method.as_bytes().eq_ignore_ascii_case(request.method());
        let is_agent = || {
            let agent = request.header(&USER_AGENT).next().unwrap_or_default();
            self.user_agents.matches(&normal::lower_case(agent))
        };
        (self.methods.is_empty() || self.methods.iter().any(is_method))
            && self.covers(request.client())
            && (self.hosts.is_empty() || self.hosts.matches(subject.host()))
            && (self.except_paths.is_empty() || !self.except_paths.matches(subject.path()))
            && (self.user_agents.is_empty() || is_agent())
            && self
                .except_keys
                .iter()
                .all(|keys| keys.member(request).is_none())
    }

    #[inline(never)]
    fn bill(
        &self,
        subject: &Subject<impl RequestView>,
        spec: &HttpRule,
    ) -> Option<(Option<Caller>, Cost)> {
        if !self.matches(subject) {
            return None;
        }
        let request = subject.request;
        let mut customer = None;
        if !self.keys.is_empty() {
            let mut memberships = self.keys.iter();
            let (listed, member) =
                memberships.find_map(|keys| Some((keys, keys.member(request)?)))?;
            customer = member
                .customer
                .filter(|_| self.key.as_ref() == Some(&listed.place));
        }
        let by_key = || {
            let place = self.key.as_ref()?;
            Some(place.caller(&place.find(request)?))
        };
        let priced = (!self.costs.is_empty()).then(|| self.costs.first_match(subject.path()));
        let cost = priced.flatten().map(|index| spec.costs[index as usize].1);
        Some((
            customer.map(Caller::of_customer).or_else(by_key),
            cost.unwrap_or(Cost::ONE),
        ))
    }
}
