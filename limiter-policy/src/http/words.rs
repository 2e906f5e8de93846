//! HTTP rules in words, and what is valid in them but probably not meant.

use super::{
    Algorithm, ClientAddress, Escalation, HttpRule, Jwt, KeyLists, KeySource, ListenAddress, Queue,
    Room, Shed, Store, ValueMatch,
};
use crate::describe::{per_in_words, sources_in_words, worst_instant};
use crate::text::{MONTH, counted, printable, series};
use crate::{Mode, Policy, Warning, rate_in_words};

impl HttpRule {
    /// Who may send how many of which requests, and what happens to the rest.
    pub fn in_words(&self) -> String {
        let who = match &self.key {
            Some(key) => self.key_in_words(key),
            None => per_in_words(self.per),
        };
        let rate = rate_in_words(self.algorithm.rate());
        let amount = match self.algorithm {
            Algorithm::Bucket(limit) => {
                format!(
                    "{} at once, then {rate}",
                    counted(limit.burst.get(), "request")
                )
            }
            Algorithm::FixedWindow(window) if window.period() == MONTH => {
                format!("{rate}, in calendar months of UTC")
            }
            Algorithm::FixedWindow(_) => format!("{rate}, in windows aligned to UTC"),
            Algorithm::SlidingWindow(_) => format!("about {rate}, in a sliding window"),
            Algorithm::SlidingLog(_) => format!("exactly {rate}, in a sliding window"),
        };
        let allowance = match (self.concurrent_in_words(), self.has_rate) {
            (None, _) => format!("send {amount}"),
            (Some(in_flight), true) => format!("have {in_flight} and send {amount}"),
            (Some(in_flight), false) => format!("have {in_flight}"),
        };
        let excess = match self.mode {
            Mode::Enforce => {
                let waits = self.queue.map(Queue::in_words).unwrap_or_default();
                format!("{waits}gets a {}", self.wording.status)
            }
            Mode::Observe => "is only counted".to_owned(),
        };
        let costs = self.costs.iter();
        let costs = costs.map(|(path, cost)| format!("; {} costs {}", printable(path), cost.0));
        let (requests, costs) = (self.requests_in_words(), costs.collect::<String>());
        let bans = self
            .escalate
            .as_ref()
            .filter(|_| self.mode == Mode::Enforce);
        let limit = match self.blocks {
            true => format!("Blocks {requests}; each {excess}."),
            false => {
                format!("{who} may {allowance}, counting {requests}{costs}; the excess {excess}.")
            }
        };
        let limit = limit + &self.key_notes() + &self.cost_header_in_words().unwrap_or_default();
        let challenge = (self.challenge.as_ref()).filter(|_| self.mode == Mode::Enforce);
        let limit = limit + &challenge.map(|it| it.in_words()).unwrap_or_default();
        limit + &bans.map(Escalation::in_words).unwrap_or_default()
    }

    fn requests_in_words(&self) -> String {
        let clause = |lead: &str, items: &[String]| match items {
            [] => String::new(),
            _ => format!(
                "{lead} {}",
                series(items.iter().map(|item| printable(item)), "or")
            ),
        };
        let keys = |entries: &[KeyLists]| Vec::from_iter(entries.iter().map(KeyLists::in_words));
        let values = |lead: &str, entries: &[ValueMatch], joint| match entries {
            [] => String::new(),
            _ => format!(
                "{lead} {}",
                series(entries.iter().map(ValueMatch::in_words), joint)
            ),
        };
        let matching = &self.matching;
        let statuses: Vec<String> = self.count_status.iter().map(u16::to_string).collect();
        [
            match &matching.methods[..] {
                [] => "all requests".to_owned(),
                methods => format!("{} requests", series(methods, "and")),
            },
            clause(" for", &matching.paths),
            clause(" on", &matching.hosts),
            clause(" by the user agent", &matching.user_agents),
            clause(" with", &keys(&matching.keys)),
            values(" where", &matching.values, "and"),
            clause(" that are answered", &statuses),
            clause(", but not", &matching.except_methods),
            values(", but not where", &matching.except_values, "or"),
            clause(", but not for", &matching.except_paths),
            clause(", but not with", &keys(&matching.except_keys)),
            sources_in_words(matching.from.as_ref(), &matching.except),
        ]
        .concat()
    }

    /// The burst when `callers` callers with full buckets arrive together.
    pub fn worst_instant(&self, callers: u64) -> String {
        if self.blocks {
            return "It admits nothing.".to_owned();
        }
        let owner = self.key.as_ref().map(|_| "key").or(self.per.owner());
        if let (Some(each), false) = (self.concurrent, self.has_rate) {
            let (count, who) = match owner {
                Some(owner) => (callers, format!("from {}", counted(callers, owner))),
                None => (1, "however many callers there are".to_owned()),
            };
            let most = counted(u128::from(each) * u128::from(count), "request");
            return format!("{most} in flight, {who}, at any rate.");
        }
        let (windows, when) = match self.algorithm {
            Algorithm::FixedWindow(_) => (2, " as one window turns into the next"),
            _ => (1, ""),
        };
        let each = self.algorithm.at_once() * windows;
        let buckets = owner.map(|owner| (callers, owner));
        worst_instant((each, "request", when), self.algorithm.rate(), buckets)
    }
}

impl Policy {
    /// A sentence or two for each section that is not a rule.
    pub fn sections_in_words(&self) -> Vec<String> {
        let rooms = self.rooms.iter().map(Room::in_words);
        let shed = self.shed.iter().map(Shed::in_words);
        let store = self.store.iter().map(Store::in_words);
        let auto = self.auto.iter().map(crate::Auto::in_words);
        let jwt = self.jwt.iter().map(Jwt::in_words);
        auto.chain(jwt)
            .chain(rooms)
            .chain(shed)
            .chain(store)
            .collect()
    }

    pub(crate) fn http_warnings(&self) -> Vec<Warning> {
        let served = self.proxy.is_some() || self.decide.is_some();
        let behind_a_proxy = self.decide.is_some()
            || self.client_address != ClientAddress::default()
            || self.proxy.as_ref().is_some_and(|proxy| {
                let is_edge = |it: &ListenAddress| {
                    !it.is_local() || (!proxy.tls.is_empty() && it.tcp().is_some())
                };
                !proxy.listen.iter().all(is_edge)
            });
        let mut warnings = Vec::new();
        let has_rules = !self.http.is_empty() || !self.rooms.is_empty() || self.shed.is_some();
        if has_rules && !served {
            warnings.push(Warning::new(
                "no-way-in",
                "`limiter run` will not enforce the HTTP rules: there is no [proxy] or [decide]",
                "add one of them, unless an application loads this policy into the tower layer",
            ));
        }
        if behind_a_proxy && self.trusted_proxies.is_empty() {
            warnings.push(Warning::new(
                "no-trusted-proxy",
                "no proxy is trusted to name the client, so all who come through one share a bucket",
                "add its address at the top, as in trusted_proxies = [\"127.0.0.1\"]",
            ));
        }
        let mut sources = self.http.iter().flat_map(HttpRule::key_sources);
        if self.jwt.is_some() && !sources.any(KeySource::is_claim) {
            warnings.push(Warning::new(
                "unused-jwt",
                "no rule reads a claim, so [jwt] does nothing",
                "count by one, as in per = \"jwt:sub\", or remove [jwt]",
            ));
        }
        for rule in &self.http {
            warnings.extend(self.key_warning(rule, served));
            warnings.extend(self.body_warnings(rule));
            if self.decide.is_some() && rule.queue.is_some() {
                warnings.push(Warning::new(
                    "max-wait-unseen",
                    format!(
                        "[decide] holds no request back, so there the rule `{}` admits at once what would have waited",
                        rule.name
                    ),
                    "send this rule's paths through [proxy]",
                ));
            }
            if self.decide.is_some() {
                warnings.extend(rule.unseen_by_decide());
            }
        }
        warnings
    }

    fn key_warning(&self, rule: &HttpRule, served: bool) -> Option<Warning> {
        if rule.key.as_ref()?.sources.contains(&KeySource::App) {
            return served.then(|| Warning::new(
                "app-key-unseen",
                format!("only the tower layer has the application's key, so to [proxy] and [decide] every request lacks the key of the rule `{}`", rule.name),
                "use per = \"header:NAME\" or \"cookie:NAME\"",
            ));
        }
        let is_identity = |it: &&KeySource| !matches!(it, KeySource::Path | KeySource::Host);
        let key = rule.forgeable_sources().find(is_identity)?;
        self.http.iter().all(|other| other.key.is_some()).then(|| Warning::new(
            "made-up-keys",
            format!("a caller gets a fresh bucket from the rule `{}` for each {key} that it makes up", rule.name),
            "list the real keys under `keys`, or add a rule by address beside it",
        ))
    }

    fn body_warnings(&self, rule: &HttpRule) -> impl Iterator<Item = Warning> {
        let (name, reads) = (&rule.name, rule.reads_body());
        let keys = &rule.matching.keys;
        let outcome = match !keys.is_empty() && keys.iter().all(|it| it.source.is_in_body()) {
            true => "does not apply",
            false => "counts by address",
        };
        let unseen = (reads && self.decide.is_some()).then(|| Warning::new(
            "body-unseen",
            format!("[decide] sees no request's body, so there the rule `{name}` finds no key in one, and {outcome}"),
            "send this rule's paths through [proxy]",
        ));
        let everywhere = (reads && rule.matching.paths.is_empty()).then(|| Warning::new(
            "reads-every-body",
            format!("the rule `{name}` reads bodies on every path, and refuses those that it cannot read, such as large uploads"),
            "add the `paths` that take this form or JSON",
        ));
        unseen.into_iter().chain(everywhere)
    }
}
