//! The recommended rules, and the whole policy that holds them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use limiter_policy::http::{Algorithm, HttpRule, Matching};
use limiter_policy::text::{counted, format_addresses, format_count, format_rate};
use limiter_policy::{PacketRule, Per, Policy, Tier, edit, rate_in_words};
use serde::Serialize;

use super::analysis::{Analysis, SizedLimit};
use super::crawlers::Crawler;
use super::margin::Margin;
use super::scrape::Scrape;
use crate::document::wrapped;
use crate::survey::Stream;

#[derive(Clone, Serialize)]
pub struct Rule {
    pub name: String,
    pub tier: Tier,
    /// What it counts, in a few words.
    pub counts: String,
    #[serde(flatten)]
    pub sizing: SizedLimit,
    pub reason: String,
    /// Its other keys, as `limit set` takes them.
    #[serde(skip)]
    settings: Vec<(&'static str, String)>,
    #[serde(skip)]
    stream: Option<Stream>,
}

impl Rule {
    pub fn for_stream(analysis: &Analysis, static_paths: &[&str]) -> Self {
        let (stream, sizing) = (analysis.stream, analysis.recommended);
        let (name, counts) = match stream {
            Stream::Requests => ("site", "requests"),
            Stream::Pages => ("pages", "requests other than static files"),
            Stream::Connections => ("connections", "TCP connection attempts"),
            Stream::Udp => ("udp", "UDP packets"),
            Stream::Icmp => ("icmp", "ICMP packets"),
        };
        let mut settings: Vec<_> = stream
            .traffic()
            .map(|kind| ("traffic", kind.name().to_owned()))
            .into_iter()
            .collect();
        if stream == Stream::Pages {
            settings.push(("except_paths", static_paths.join(",")));
        }
        let who = match analysis.outlier_count {
            0 => "No caller".to_owned(),
            outliers => format!("Apart from {}, no caller", counted(outliers, "outlier")),
        };
        Self {
            name: name.to_owned(),
            tier: stream.tier(),
            counts: format!("each address's {counts}"),
            sizing,
            reason: format!(
                "{who} sent more than {} in a minute, and at {} none needed a burst above {}. For heavier callers than these, the rule allows at least {} times that rate and {} times that burst.",
                counted(sizing.busiest_minute, stream.event_name()),
                rate_in_words(sizing.rate),
                format_count(sizing.burst_needed),
                sizing.margin.rate,
                sizing.margin.burst,
            ),
            settings,
            stream: Some(stream),
        }
    }

    pub fn for_crawler(crawler: &Crawler) -> Self {
        let name = &crawler.name;
        Self {
            name: format!("crawler-{name}"),
            tier: Tier::Http,
            counts: format!("all of {name}'s addresses together"),
            sizing: crawler.recommended,
            reason: format!(
                "{name} sent {} from {}, and up to {} in a minute. The rule allows at least {} times that; lower it to slow {name} down.",
                counted(crawler.requests, "request"),
                counted(crawler.addresses, "address"),
                format_count(crawler.recommended.busiest_minute),
                crawler.recommended.margin.rate,
            ),
            settings: vec![
                ("user_agents", format!("*{name}*")),
                ("per", "total".to_owned()),
            ],
            stream: None,
        }
    }

    /// `span` is that of the log.
    pub fn for_scrape(
        scrape: &Scrape,
        static_paths: &[&str],
        span: Duration,
        policy: &Policy,
    ) -> Self {
        let minute = span.as_secs_f64().min(60.0);
        let sizing = SizedLimit::admitting(&[&scrape.others], minute, Margin::for_crawler(span));
        let mut settings = vec![
            ("paths", scrape.groups.join(",")),
            // A form or a webhook cannot be challenged, only refused.
            ("methods", "GET,HEAD".to_owned()),
            ("per", "total".to_owned()),
            ("action", "challenge".to_owned()),
        ];
        // Whoever the policy's own challenges leave out, such as search engines.
        let challenges = policy.http.iter().filter(|it| it.challenge.is_some());
        let exempt =
            BTreeSet::from_iter(challenges.flat_map(|it| format_addresses(&it.matching.except)));
        if !exempt.is_empty() {
            settings.push(("except", Vec::from_iter(exempt).join(",")));
        }
        if !static_paths.is_empty() {
            settings.push(("except_paths", static_paths.join(",")));
        }
        Self {
            name: "scrape".to_owned(),
            tier: Tier::Http,
            counts: "all page requests for these paths together".to_owned(),
            sizing,
            reason: format!(
                "These paths are scraped from {}. Everyone else together sent up to {} in a minute, and the rule allows at least {} times that. Past it, browsers solve a challenge and scripts are refused. If these paths are not pages, but your pages fetch them, a customer's fetches can be refused too, until the next page load brings the challenge. A page that is served from a cache in front of limiter brings none. Add search engines and your own monitors under `except`.",
                counted(scrape.addresses, "address"),
                counted(sizing.busiest_minute, "request"),
                sizing.margin.rate,
            ),
            settings,
            stream: None,
        }
    }

    fn replaces_http(&self, old: &HttpRule) -> bool {
        let per_address = matches!(old.per, Per::Address(_));
        let is_plain = old.key.is_none()
            && old.costs.is_empty()
            && old.count_status.is_empty()
            && matches!(old.algorithm, Algorithm::Bucket(_));
        match self.stream {
            Some(Stream::Requests) => {
                is_plain && per_address && old.matching == Matching::default()
            }
            Some(Stream::Pages) => {
                let only_excepts = Matching {
                    except_paths: old.matching.except_paths.clone(),
                    ..Matching::default()
                };
                is_plain
                    && per_address
                    && old.name == self.name
                    && old.matching == only_excepts
                    && only_excepts != Matching::default()
            }
            Some(_) => false,
            None => is_plain && old.name == self.name && old.per == Per::Total,
        }
    }

    fn replaces_packet(&self, old: &PacketRule) -> bool {
        let traffic = self.stream.and_then(Stream::traffic);
        old.traffic.iter().copied().eq(traffic)
            && matches!(old.per, Per::Address(_))
            && old.limit.map(|it| it.rate.unit()) == Some(self.sizing.rate.unit())
            && old.is_plain()
    }
}

/// Puts `rules` into the user's policy, or an empty one. A rule that already counts the same
/// traffic keeps its name and its other keys, and takes the new numbers. The rest stay as they are.
pub fn with_rules(text: &str, policy: &Policy, rules: &mut [Rule]) -> Result<String> {
    let mut text = text.to_owned();
    let packet = policy.packet.iter().map(|it| &it.name);
    let (http, rooms) = (
        policy.http.iter().map(|it| &it.name),
        policy.rooms.iter().map(|it| &it.name),
    );
    let mut taken: Vec<String> = packet.chain(http).chain(rooms).cloned().collect();
    for rule in rules {
        let http = policy
            .http
            .iter()
            .filter(|old| rule.replaces_http(old))
            .map(|old| &old.name);
        let packet = policy
            .packet
            .iter()
            .filter(|old| rule.replaces_packet(old))
            .map(|old| &old.name);
        let replaced = http.chain(packet).next().cloned();
        let is_new = replaced.is_none();
        let numbered = (2..).map(|number| format!("{}-{number}", rule.name));
        let free = [rule.name.clone()]
            .into_iter()
            .chain(numbered)
            .find(|name| !taken.contains(name));
        rule.name = replaced.or(free).expect("the numbers never end");
        taken.push(rule.name.clone());

        let limit = [
            ("rate", format_rate(rule.sizing.rate)),
            ("burst", rule.sizing.burst.to_string()),
        ];
        let settings = [&rule.settings[..], &limit].concat();
        text = edit::set_rule(&text, &rule.name, Some(rule.tier), &settings)?;
        if is_new {
            let header = format!("[[{}]]\nname = \"{}\"\n", rule.tier.name(), rule.name);
            text = text.replacen(&header, &(wrapped(&rule.reason, "# ") + &header), 1);
        }
    }
    Ok(text)
}
