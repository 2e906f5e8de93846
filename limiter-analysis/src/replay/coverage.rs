//! What a policy needs of a log, and notes on whatever the log could not give.

use std::collections::BTreeSet;
use std::net::IpAddr;

use limiter_http::internal::Trust;
use limiter_policy::http::{ClientAddress, HttpRule, KeySource, Matching, WithoutKey};
use limiter_policy::text::{counted, series};
use limiter_policy::{Per, Policy};

use super::Outcome;
use crate::document::percent;
use crate::history::{FORWARDED_FOR, LoggedRequest, Needs};

/// What a log must give for `policy` to be replayed.
pub fn needs(policy: &Policy) -> Needs {
    let rule_that = |test: fn(&HttpRule) -> bool| {
        let rule = policy.http.iter().find(|rule| test(rule));
        rule.map(|rule| rule.name.clone())
    };
    let by_address = rule_that(|rule| {
        let Matching { from, except, .. } = &rule.matching;
        rule.per != Per::Total || rule.escalate.is_some() || from.is_some() || !except.is_empty()
    });
    let mut headers: Vec<String> = policy
        .http
        .iter()
        .flat_map(|rule| rule.key_sources().chain(rule.matching.value_sources()))
        .filter_map(|source| header_of(policy, source))
        .collect();
    match &policy.client_address {
        ClientAddress::Forwarded => headers.push("forwarded".to_owned()),
        ClientAddress::Header(name) => headers.push(name.clone()),
        ClientAddress::XForwardedFor | ClientAddress::ProxyProtocol => {}
    }
    Needs {
        client: by_address.is_some() || !policy.allow.is_empty() || !policy.deny.is_empty(),
        path: rule_that(|rule| {
            let Matching {
                paths,
                except_paths,
                ..
            } = &rule.matching;
            !(paths.is_empty() && except_paths.is_empty() && rule.costs.is_empty())
                || rule.key_sources().any(|source| *source == KeySource::Path)
        }),
        method: rule_that(|rule| rule.matching.has_methods()),
        headers,
        payloads: false,
    }
}

fn header_of(policy: &Policy, source: &KeySource) -> Option<String> {
    match source {
        KeySource::Header(name) => Some(name.clone()),
        KeySource::Cookie(_) => Some("cookie".to_owned()),
        KeySource::Jwt(_) => header_of(policy, &policy.jwt.as_ref()?.token),
        _ => None,
    }
}

/// What the log turned out to hold.
#[derive(Default)]
pub struct Coverage {
    host: bool,
    agent: bool,
    status: bool,
    headers: BTreeSet<String>,
    pub keyed_rules: BTreeSet<usize>,
    /// Requests whose untrusted peer named another client.
    relayed: u64,
    /// Requests whose trusted peer named nobody.
    unnamed: u64,
}

impl Coverage {
    #[inline]
    pub fn add(&mut self, logged: &LoggedRequest, client: IpAddr, trust: &Trust) {
        self.host |= !logged.host.is_empty();
        self.agent |= !logged.agent.text.is_empty();
        self.status |= logged.status != 0;
        self.unnamed += u64::from(trust.trusts(client));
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

    pub fn notes(&self, policy: &Policy, outcome: &Outcome) -> Vec<String> {
        let mut notes = Vec::from_iter(self.proxy_note(outcome));
        for (index, (rule, counts)) in policy.http.iter().zip(&outcome.rules).enumerate() {
            let skips = (rule.key.as_ref()).is_some_and(|key| key.without == WithoutKey::Skip);
            let matched = skips || counts.admitted + counts.refused > 0;
            let keyless = matched && !self.keyed_rules.contains(&index);
            notes.extend(self.missing_note(policy, rule, keyless));
        }
        let challenging = policy.http.iter().filter(|rule| rule.challenge.is_some());
        notes.extend(challenging.map(|rule| {
            format!("A log cannot show who would have had a pass, so all whom `{}` would challenge are counted as refused.", rule.name)
        }));
        for rule in &policy.http {
            let name = &rule.name;
            notes.extend(rule.concurrent.map(|_| {
                format!("A log does not show which requests were in flight together, so the `concurrent` of `{name}` refuses none here.")
            }));
            notes.extend(rule.cost_header.as_ref().map(|_| {
                format!("A log does not show the cost that a response named, so `{name}` charges only the cost on arrival here.")
            }));
        }
        notes.extend(policy.rooms.iter().map(|room| {
            format!("The room `{}` is left out, since a log cannot show who would have waited. The rules count its requests as if everyone had a pass.", room.name)
        }));
        notes.extend(policy.shed.as_ref().map(|_| {
            "[shed] is left out, since a log cannot show how the application would have coped."
                .to_owned()
        }));
        notes.extend(policy.store.as_ref().map(|_| {
            "The store was not contacted. All of the files share one set of counters, as the hosts would, so give the logs of every host.".to_owned()
        }));
        notes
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
    fn missing_note(&self, policy: &Policy, rule: &HttpRule, keyless: bool) -> Vec<String> {
        let (name, matching) = (&rule.name, &rule.matching);
        let mut notes = Vec::new();
        if let Some(key) = rule.key.as_ref().filter(|_| keyless) {
            let effect = match key.without {
                _ if key.sources.iter().any(KeySource::is_in_body) => "was replayed by address",
                WithoutKey::Address => "was replayed by address",
                WithoutKey::Skip => "counted nothing",
                WithoutKey::Refuse => "refused all that it matched",
            };
            notes.push(format!(
                "The rule `{name}` counts by {}, which is not in the log, so it {effect}.",
                rule.counted_per()
            ));
        }
        let lacks = |source: &&KeySource| {
            let logged_apart = |header: &str| matches!(header, "user-agent" | "host");
            let is_missing = |it: String| !logged_apart(&it) && !self.headers.contains(&it);
            source.is_in_body() || header_of(policy, source).is_some_and(is_missing)
        };
        let listed = (matching.key_sources().chain(matching.value_sources()))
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
