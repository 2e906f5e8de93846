//! One rule, ready to be matched against requests.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::{fmt, io};

use http::header::USER_AGENT;
use limiter_common::rate::Cost;
use limiter_policy::http::{ChallengeCounter, HttpRule, normal};
use limiter_policy::{AddressSet, Lists, Mode, Prefix};

use super::keys::{RuleKeys, ValueFilter};
use super::patterns::Patterns;
use super::subject::{Exceptions, Subject};
use super::tally::{Counts, Tally};
use crate::escalation::RefusalLog;
use crate::refusal::RuleNotices;
use crate::{Caller, Counters, Moment, RequestView, TableError};

/// One of the policy's `[[http]]` rules, with its counters.
pub struct Rule {
    pub(super) enforced: bool,
    /// What every request costs, if the rule blocks or has no rate.
    fixed_cost: Option<Cost>,
    prefix: Option<Prefix>,
    /// `None` for a rule that matches by path and keys alone.
    details: Option<Box<Details>>,
    pub(super) keys: Option<Box<RuleKeys>>,
    counters: Arc<Counters>,
    pub(super) tally: Arc<Tally>,
    spec: Box<HttpRule>,
    pub(crate) notices: Box<RuleNotices>,
    pub(crate) refusals: Option<Arc<RefusalLog>>,
}

struct Details {
    hosts: Patterns,
    methods: Methods,
    except_methods: Methods,
    except_paths: Exceptions,
    user_agents: Patterns,
    from: Option<AddressSet>,
    except: AddressSet,
    values: Vec<ValueFilter>,
    except_values: Vec<ValueFilter>,
    costs: Patterns,
}

struct Methods(Vec<String>);

impl Methods {
    /// Applications answer HEAD by doing all the work of GET.
    fn new(names: &[String]) -> Self {
        let head = (names.iter().any(|it| it == "GET")).then(|| "HEAD".to_owned());
        Self(names.iter().cloned().chain(head).collect())
    }

    fn contains(&self, sent: &[u8]) -> bool {
        (self.0.iter()).any(|method| method.as_bytes().eq_ignore_ascii_case(sent))
    }
}

impl Rule {
    /// The rule's name in the policy.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// How many requests it has admitted and refused. The counts outlast reloads.
    pub fn counts(&self) -> Counts {
        self.tally.counts()
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rule").field(&self.name()).finish()
    }
}

/// These belong to [`internal`](crate::internal).
#[doc(hidden)]
impl Rule {
    /// Each rule takes over from the one of its name among `last`.
    pub(crate) fn compile(
        specs: &[HttpRule],
        lists: &Lists,
        last: &[Self],
        now: Moment,
    ) -> Result<Arc<[Self]>, TableError> {
        let last: HashMap<_, _> = last.iter().map(|rule| (rule.name(), rule)).collect();
        let compile = |spec: &HttpRule| {
            Self::new(spec, lists, last.get(&*spec.name).copied(), now).map_err(|cause| {
                TableError {
                    rule: spec.name.clone(),
                    cause,
                }
            })
        };
        let mut rules = specs.iter().map(compile).collect::<Result<Vec<_>, _>>()?;
        // Requests with an earned pass show in the counts of the rule that challenged.
        let challenging = rules.iter().filter(|rule| rule.spec.challenge.is_some());
        let tallies = Vec::from_iter(challenging.map(|rule| rule.tally.clone()));
        let counters = rules.rchunks_mut(ChallengeCounter::ALL.len());
        for (counters, tally) in counters.zip(tallies.into_iter().rev()) {
            counters[ChallengeCounter::EarnedPass as usize].tally = tally.clone();
            counters[ChallengeCounter::NoScript as usize].tally = tally;
        }
        Ok(rules.into())
    }

    /// Keeps the counts of `earlier`, and what callers have used of it unless `per` has changed.
    fn new(
        spec: &HttpRule,
        lists: &Lists,
        earlier: Option<&Self>,
        now: Moment,
    ) -> io::Result<Self> {
        let table = |spec: &HttpRule| {
            (
                spec.algorithm,
                spec.room_for_callers(),
                spec.credit(),
                spec.max_overdraft(),
            )
        };
        let counters = match earlier.filter(|it| it.spec.counted_per() == spec.counted_per()) {
            Some(earlier) if table(&earlier.spec) == table(spec) => earlier.counters.clone(),
            earlier => {
                let (algorithm, callers, credit, overdraft) = table(spec);
                let counters = Counters::new(algorithm, callers)?
                    .with_credit(credit)
                    .with_max_overdraft(overdraft);
                if let Some(usage) = earlier.and_then(|it| it.counters.export(now)) {
                    counters.import(&usage, now).map_err(io::Error::other)?;
                }
                earlier.inspect(|it| counters.take_over_resets(&it.counters));
                Arc::new(counters)
            }
        };
        let threshold =
            |it: &HttpRule| (it.escalate.as_ref().map(|it| it.threshold), it.ban_prefix());
        Ok(Self {
            enforced: spec.mode == Mode::Enforce,
            fixed_cost: spec.fixed_cost(),
            prefix: spec.prefix(),
            details: Details::of(spec, lists).map(Box::new),
            keys: RuleKeys::of(spec, lists).map(Box::new),
            counters,
            tally: earlier.map(|rule| rule.tally.clone()).unwrap_or_default(),
            notices: Box::new(RuleNotices::new(spec, lists.page(spec.owner()))),
            spec: Box::new(spec.clone()),
            refusals: match earlier {
                Some(earlier) if threshold(&earlier.spec) == threshold(spec) => {
                    earlier.refusals.clone()
                }
                _ => RefusalLog::of(spec)?,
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

    /// The bucket of the address, customer or key that an operator has typed. `None` if the rule
    /// never charges it, or has one bucket for everyone.
    pub fn caller_named(&self, text: &str) -> Option<Caller> {
        let of_address = |text: &str| {
            let address = text.parse().ok().filter(|&address| self.covers(address))?;
            Some(Caller::of_address(address, self.prefix?))
        };
        let text = text.trim();
        match &self.keys {
            Some(keys) if text.parse::<IpAddr>().is_err() => keys.caller_named(text, of_address),
            Some(keys) if !keys.falls_back_to_address() => None,
            _ => of_address(text),
        }
    }

    /// Whether `from` and `except` leave this address to the rule.
    pub(super) fn covers(&self, client: IpAddr) -> bool {
        self.details
            .as_ref()
            .is_none_or(|details| details.covers(client))
    }

    /// Whether the rule may match other requests of this client to this host.
    pub(crate) fn covers_site(&self, subject: &Subject<impl RequestView>) -> bool {
        (self.details.as_ref()).is_none_or(|details| details.covers_site(subject))
    }

    /// Whom the rule charges for a request from `client` that carries no key.
    #[inline]
    pub(crate) fn caller_at(&self, client: IpAddr) -> Caller {
        match self.prefix {
            Some(prefix) => Caller::of_address(client, prefix),
            None => Caller::EVERYONE,
        }
    }

    /// What the rule charges, if it matches a reading that already matches its `paths`.
    #[inline]
    pub(super) fn cost(&self, subject: &Subject<impl RequestView>) -> Option<Cost> {
        let cost = match &self.details {
            None => Cost::ONE,
            Some(details) => details.cost(subject, &self.spec)?,
        };
        Some((self.fixed_cost.or_else(|| subject.request.cost())).unwrap_or(cost))
    }
}

impl Details {
    fn of(spec: &HttpRule, lists: &Lists) -> Option<Self> {
        let matching = &spec.matching;
        let only_paths = limiter_policy::http::Matching {
            paths: matching.paths.clone(),
            keys: matching.keys.clone(),
            except_keys: matching.except_keys.clone(),
            ..Default::default()
        };
        if *matching == only_paths && spec.costs.is_empty() {
            return None;
        }
        Some(Self {
            hosts: Patterns::of_texts(&matching.hosts),
            methods: Methods::new(&matching.methods),
            except_methods: Methods::new(&matching.except_methods),
            except_paths: Exceptions::new(&matching.except_paths),
            user_agents: Patterns::of_texts(&matching.user_agents),
            from: matching.from.as_ref().map(|from| lists.resolve(from)),
            except: lists.resolve(&matching.except),
            values: matching.values.iter().map(ValueFilter::new).collect(),
            except_values: matching
                .except_values
                .iter()
                .map(ValueFilter::new)
                .collect(),
            costs: Patterns::of_paths(spec.costs.iter().map(|(path, _)| path)),
        })
    }

    fn covers(&self, client: IpAddr) -> bool {
        self.from.as_ref().is_none_or(|from| from.contains(client)) && !self.except.contains(client)
    }

    #[inline]
    fn covers_site(&self, subject: &Subject<impl RequestView>) -> bool {
        self.covers(subject.request.client())
            && (self.hosts.is_empty() || self.hosts.matches(subject.host()))
    }

    fn matches(&self, subject: &Subject<impl RequestView>) -> bool {
        let request = subject.request;
        let (only, except) = (&self.methods, &self.except_methods);
        let is_method =
            |it: &[u8]| (only.0.is_empty() || only.contains(it)) && !except.contains(it);
        let is_agent = || {
            let agent = request.header(&USER_AGENT).next().unwrap_or_default();
            self.user_agents.matches(&normal::lower_case(agent))
        };
        ((only.0.is_empty() && except.0.is_empty()) || subject.any_method(is_method))
            && self.covers_site(subject)
            && !self.except_paths.cover(subject)
            && (self.user_agents.is_empty() || is_agent())
            && self.values.iter().all(|it| it.matches(request).any)
            && !self.except_values.iter().any(|it| it.matches(request).all)
    }

    #[inline(never)]
    fn cost(&self, subject: &Subject<impl RequestView>, spec: &HttpRule) -> Option<Cost> {
        self.matches(subject).then(|| {
            let priced = (!self.costs.is_empty()).then(|| subject.first_match(&self.costs));
            (priced.flatten()).map_or(Cost::ONE, |index| spec.costs[index as usize].1)
        })
    }
}
