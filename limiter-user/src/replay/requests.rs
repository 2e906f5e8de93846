//! Runs logged requests through the HTTP engine.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use http::header::{HeaderName, USER_AGENT};
use indicatif::ProgressBar;
use limiter_common::bucket::Ticks;
use limiter_http::{Decision, Engine, Listing, Moment, Overrides, RequestView, Trust, Verdict};
use limiter_policy::http::{ClientAddress, HttpRule, KeySource, normal};
use limiter_policy::text::{counted, series};
use limiter_policy::{Lists, Mode, Policy, Tier};

use super::tally::{Event, Outcome, Tally};
use crate::document::percent;
use crate::history::{FORWARDED_FOR, History, Logged, Memo, SECOND, Time};
use crate::survey::kinds::crawler_name;

/// The headers that a log must give for `policy` to be replayed.
pub fn wanted_headers(policy: &Policy) -> Vec<String> {
    let mut wanted: Vec<String> = policy
        .http
        .iter()
        .flat_map(key_sources)
        .filter_map(header_of)
        .collect();
    match &policy.client_address {
        ClientAddress::Forwarded => wanted.push("forwarded".to_owned()),
        ClientAddress::Header(name) => wanted.push(name.clone()),
        ClientAddress::XForwardedFor | ClientAddress::ProxyProtocol => {}
    }
    wanted
}

fn key_sources(rule: &HttpRule) -> impl Iterator<Item = &KeySource> {
    let listed = rule.matching.keys.iter().chain(&rule.matching.except_keys);
    rule.key.iter().chain(listed.map(|keys| &keys.source))
}

fn header_of(source: &KeySource) -> Option<String> {
    match source {
        KeySource::Header(name) => Some(name.clone()),
        KeySource::Cookie(_) => Some("cookie".to_owned()),
        KeySource::Query(_) | KeySource::App => None,
    }
}

/// An engine in which observing rules refuse too.
pub fn enforcing(policy: &Policy, lists: &Lists) -> Result<Engine> {
    let overrides = Overrides {
        mode: Some(Mode::Enforce),
        ..Overrides::default()
    };
    Ok(Engine::new(policy, lists)?.with_overrides(overrides))
}

pub struct View<'a> {
    logged: &'a Logged<'a>,
    client: IpAddr,
}

impl<'a> View<'a> {
    #[inline]
    pub fn new(logged: &'a Logged<'a>, trust: &Trust) -> Self {
        let mut view = Self {
            logged,
            client: logged.peer,
        };
        if let Some(name) = trust.header().filter(|_| trust.trusts(logged.peer)) {
            let lines: Vec<&[u8]> = view.header(name).collect();
            view.client = trust.client_in(name, logged.peer, lines.into_iter());
        }
        view
    }
}

impl RequestView for View<'_> {
    fn client(&self) -> IpAddr {
        self.client
    }

    fn method(&self) -> &[u8] {
        self.logged.method
    }

    fn target(&self) -> &[u8] {
        self.logged.target
    }

    fn host(&self) -> &[u8] {
        self.logged.host
    }

    fn header(&self, name: &HeaderName) -> impl Iterator<Item = &[u8]> {
        let agent = (name == USER_AGENT).then_some(self.logged.agent.text);
        let others = self
            .logged
            .headers()
            .filter(move |(known, _)| *known == name.as_str());
        agent
            .into_iter()
            .chain(others.map(|(_, value)| value))
            .map(str::as_bytes)
    }
}

/// Whether a rule refuses this request, which is then charged or refunded as it would have been.
#[inline]
pub fn is_limited(engine: &Engine, view: &View, time: Time, decision: &mut Decision) -> bool {
    let mut limited = false;
    decide(engine, view, time, decision, |decision| {
        limited = decision.refusing().is_some()
    });
    limited
}

/// Decides on a request, shows the decision to `look`, and then refunds as its response would have.
#[inline]
fn decide(
    engine: &Engine,
    view: &View,
    time: Time,
    decision: &mut Decision,
    look: impl FnOnce(&Decision),
) {
    let now = Moment {
        ticks: Ticks::from_nanos(time.steady),
        utc_nanos: time.utc,
    };
    engine.claim(view, decision);
    engine.charge(&mut decision.claims, now);
    look(decision);
    for claim in &mut decision.claims {
        let counted = &engine.rules()[claim.rule].spec().count_status;
        if !counted.is_empty() && !counted.contains(&view.logged.status) {
            engine.refund(claim, now, now);
        }
    }
}

pub fn replay(
    history: &History,
    policy: &Policy,
    lists: &Lists,
    progress: &ProgressBar,
) -> Result<Outcome> {
    let engine = enforcing(policy, lists)?;
    let mut tally = Tally::new(
        Tier::Http,
        policy.http.iter().map(|rule| &rule.name),
        history.span(),
    );
    let (mut decision, mut crawlers, mut seen) =
        (Decision::default(), Memo::default(), Seen::default());
    history.each_request(progress, |time, logged| {
        let view = View::new(logged, engine.trust());
        let event = Event {
            utc: time.utc,
            client: view.client,
            agent: logged.agent.text,
            crawler: crawlers.get(logged.agent, |agent| crawler_name(agent).is_some()),
        };
        seen.add(&view, engine.trust());
        decide(&engine, &view, time, &mut decision, |decision| {
            tally.count(
                event,
                decision.is_refused(),
                decision.listing == Listing::Denied,
            );
            for claim in &decision.claims {
                if claim.caller.network().is_none()
                    && engine.rules()[claim.rule].spec().key.is_some()
                {
                    seen.keyed_rules.insert(claim.rule);
                }
                match claim.verdict {
                    Verdict::Admitted => tally.admit(claim.rule),
                    Verdict::Refused => {
                        let path = normal::path(view.target());
                        tally.refuse(
                            claim.rule,
                            event,
                            claim.caller,
                            &String::from_utf8_lossy(&path),
                        );
                    }
                    Verdict::WouldRefuse | Verdict::Uncharged => {}
                }
            }
        });
    })?;
    let mut outcome = tally.finish();
    outcome.notes = seen.proxy_note(&outcome).into_iter().collect();
    for (index, rule) in policy.http.iter().enumerate() {
        let matched = outcome.rules[index].admitted + outcome.rules[index].refused > 0;
        outcome
            .notes
            .extend(seen.missing_note(rule, matched && !seen.keyed_rules.contains(&index)));
    }
    Ok(outcome)
}

/// How many would be refused if each second's requests were spread evenly through it, in the order
/// of the log. Whole-second times put them all at its start.
pub fn refused_if_spread(history: &History, policy: &Policy, lists: &Lists) -> Result<u64> {
    let engine = enforcing(policy, lists)?;
    let (mut decision, mut refused) = (Decision::default(), 0);
    let mut seconds = history.requests.seconds()?;
    let (mut place, mut crowd, mut outcome) = (0, 0, Ok(()));
    history.each_request(&ProgressBar::hidden(), |time, logged| {
        if place == crowd {
            place = 0;
            crowd = seconds.next_count().unwrap_or_else(|error| {
                outcome = Err(error);
                u64::MAX
            });
        }
        let shift = |nanos: u64| nanos.saturating_sub(time.utc % SECOND) + place * SECOND / crowd;
        let time = Time {
            utc: shift(time.utc),
            steady: shift(time.steady),
        };
        place += 1;
        let view = View::new(logged, engine.trust());
        decide(&engine, &view, time, &mut decision, |decision| {
            refused += u64::from(decision.is_refused())
        });
    })?;
    outcome.map(|()| refused)
}

/// What the log turned out to hold.
#[derive(Default)]
struct Seen {
    host: bool,
    agent: bool,
    status: bool,
    headers: BTreeSet<String>,
    keyed_rules: BTreeSet<usize>,
    /// Requests whose untrusted peer named another client.
    relayed: u64,
    /// Requests whose trusted peer named nobody.
    unnamed: u64,
}

impl Seen {
    #[inline]
    fn add(&mut self, view: &View, trust: &Trust) {
        let logged = view.logged;
        self.host |= !logged.host.is_empty();
        self.agent |= !logged.agent.text.is_empty();
        self.status |= logged.status != 0;
        self.unnamed += u64::from(trust.trusts(view.client));
        for (name, value) in logged.headers() {
            if !self.headers.contains(name) {
                self.headers.insert(name.to_owned());
            }
            if name == FORWARDED_FOR && !trust.trusts(logged.peer) {
                let named = value
                    .split(',')
                    .next()
                    .and_then(|first| first.trim().parse::<IpAddr>().ok());
                self.relayed += u64::from(named.is_some_and(|named| named != logged.peer));
            }
        }
    }

    fn proxy_note(&self, outcome: &Outcome) -> Option<String> {
        const FEW: usize = 4;
        let few = &outcome.heaviest[..FEW.min(outcome.heaviest.len())];
        let enough = |sum: u64| 10 * sum >= 9 * outcome.events;
        let mut sum = 0;
        let needed = few.iter().position(|heavy| {
            sum += heavy.events;
            enough(sum)
        });
        let share = |part| percent(part, outcome.events);
        if 2 * self.unnamed > outcome.events {
            Some(format!(
                "{} of requests come from a trusted proxy, and the log does not say for whom, so they count as the proxy's own. Log the header that `client_address` names.",
                share(self.unnamed)
            ))
        } else if 2 * self.relayed > outcome.events {
            Some(format!(
                "{} of requests come through a proxy that the policy does not trust, so all its clients count as one. Put the proxy in `trusted_proxies`.",
                share(self.relayed)
            ))
        } else {
            let names = few[..=needed?].iter().map(|heavy| &heavy.caller);
            Some(format!(
                "{} of requests come from {}: {}. If that is a proxy, all its clients count as one; log X-Forwarded-For, and put the proxy in `trusted_proxies`.",
                share(sum),
                counted(names.len() as u64, "address"),
                series(names, "and"),
            ))
        }
    }

    /// `keyless` says that the rule matched requests, and found no key in any.
    fn missing_note(&self, rule: &HttpRule, keyless: bool) -> Vec<String> {
        let (name, matching) = (&rule.name, &rule.matching);
        let mut notes = Vec::new();
        if let Some(key) = rule.key.as_ref().filter(|_| keyless) {
            notes.push(format!("The rule `{name}` counts by {key}, which is not in the log, so it was replayed by address."));
        }
        let lacks = |source: &&KeySource| {
            let logged_apart = |header: &str| matches!(header, "user-agent" | "host");
            header_of(source)
                .is_some_and(|header| !logged_apart(&header) && !self.headers.contains(&header))
        };
        let listed = key_sources(rule)
            .skip(rule.key.iter().len())
            .filter(lacks)
            .map(KeySource::to_string);
        let others = [
            ("the host", !matching.hosts.is_empty() && !self.host),
            (
                "the user agent",
                !matching.user_agents.is_empty() && !self.agent,
            ),
            (
                "the response's status",
                !rule.count_status.is_empty() && !self.status,
            ),
        ];
        let others = others
            .into_iter()
            .filter(|(_, lacking)| *lacking)
            .map(|(what, _)| what.to_owned());
        notes.extend(listed.chain(others).map(|what| {
            format!("The rule `{name}` depends on {what}, which is not in the log, so its counts do not show what it would really do.")
        }));
        notes
    }
}
