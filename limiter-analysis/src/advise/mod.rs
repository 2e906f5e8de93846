//! Rates and bursts, worked out from what callers really did.

mod analysis;
mod attacks;
mod crawlers;
mod margin;
mod naive;
mod plots;
mod policy;
mod report;
mod scrape;

use std::path::Path;
use std::time::Duration;

use analysis::Analysis;
use anyhow::{Context, Result, ensure};
use attacks::Attacks;
use jiff::Timestamp;
use limiter_http::internal::{Caller, Listing, RequestView};
use limiter_policy::text::counted;
use limiter_policy::{Lists, Policy, Prefix};
use margin::Margin;
use naive::NaiveLimit;
use scrape::{Profiler, Scrape};
use serde::Serialize;

use crate::document::percent;
use crate::history::{History, LoggedRequest, SECOND, TextCache, both, progress, timestamp};
use crate::rank::top;
use crate::replay::packets::{ProtectedHost, each_verdict};
use crate::replay::pipeline::LogPipeline;
use crate::replay::{Input, Replay};
use crate::survey::classify::static_kind;
use crate::survey::{Stream, StreamStats, Survey, SurveyBuilder};

const DAY: Duration = Duration::from_secs(86_400);
/// Each takes most of a kilobyte, and a spoofed flood has millions.
const MAX_CALLERS: usize = 250_000;

/// The user's policy, or an empty one. It says who the client is, and who is never limited.
#[derive(Default)]
pub struct BasePolicy {
    pub text: String,
    pub policy: Policy,
    pub lists: Lists,
}

#[derive(Serialize)]
pub struct Advice {
    /// `None` for what `run` observed.
    #[serde(flatten)]
    pub input: Option<Input>,
    pub span: [Timestamp; 2],
    pub recommended: Vec<policy::Rule>,
    /// The whole recommended policy.
    pub toml: String,
    /// That policy, replayed over the same files.
    pub outcome: Option<Replay>,
    pub usual_guess: Option<NaiveLimit>,
    pub streams: Vec<Analysis>,
    pub static_paths: Vec<StaticPath>,
    pub crawlers: Vec<crawlers::Crawler>,
    pub crawling_subnets: Vec<crawlers::Subnet>,
    /// Its requests are left out of `streams`, and so of the limits. Only files can show one.
    pub scrape: Option<Scrape>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct StaticPath {
    pub pattern: String,
    pub requests: u64,
}

impl Advice {
    pub fn from_history(history: &History, base: &BasePolicy) -> Result<Self> {
        let host = ProtectedHost::of(history)?;
        let attacks = Attacks::find(history, &host, base)?;
        let (usual_guess, (survey, mut scrape)) = both(
            || NaiveLimit::on(history, base),
            || survey(history, &host, base, &attacks),
        )?;
        ensure!(
            survey.span.is_some() || attacks.summary().is_none(),
            "all of this traffic is from during an attack, so it shows nothing of your customers\n  \
             try: a capture from a calm time, or `limiter replay` with [auto] for the attack's signature"
        );
        let mut advice = Self::from_survey(&survey, base)?;
        advice.notes.splice(..0, attacks.summary());
        let recommended = Policy::parse(&advice.toml, Path::new("the recommended policy"))?;
        let outcome = Replay::as_written(history, &host, &recommended, &base.lists, None)?;
        // Added after the replay, which would count everyone who is challenged as refused.
        if let (Some(scrape), Some((first, last))) = (&mut scrape, survey.span) {
            let span = Duration::from_nanos(last.saturating_sub(first) + SECOND);
            let static_paths = Vec::from_iter(advice.static_paths.iter().map(|it| &*it.pattern));
            let mut rule = [policy::Rule::for_scrape(
                scrape,
                &static_paths,
                span,
                &base.policy,
            )];
            advice.toml = policy::with_rules(&advice.toml, &recommended, &mut rule)?;
            scrape.recommended = rule.into_iter().next();
        }
        advice
            .notes
            .splice(..0, scrape.as_ref().map(Scrape::summary));
        advice.notes.extend(outcome.notes.iter().cloned());
        if history.requests.has_whole_seconds() {
            advice.notes.push(
                "The log's times are whole seconds, so each burst may be off by up to one second of its rate, and is more likely too high than too low.".to_owned(),
            );
        }
        Ok(Self {
            input: Some(Input::of(history)),
            outcome: Some(outcome),
            usual_guess,
            scrape,
            ..advice
        })
    }

    pub fn from_survey(survey: &Survey, base: &BasePolicy) -> Result<Self> {
        let (first, last) = survey.span.context(
            "none of this traffic is of a kind that a per-address rule would count\n  \
             try: traffic with requests, TCP connection attempts, UDP or ICMP, from callers outside `allow` and `deny`",
        )?;
        let span = Duration::from_nanos(last.saturating_sub(first) + SECOND);
        let minute = span.as_secs_f64().min(60.0);

        let static_requests: u64 = survey.static_paths.values().sum();
        // A rule of their own is worth having only where static files change the numbers.
        let splits = 20 * static_requests >= survey.requests();
        let streams = survey
            .streams
            .iter()
            .filter(|(stream, _)| splits || **stream != Stream::Pages);
        let analysis = |(stream, stats): (&Stream, &StreamStats)| {
            // A caller of any request is evidence for the rule on pages too.
            let all = survey
                .streams
                .get(&Stream::Requests)
                .filter(|_| *stream == Stream::Pages);
            let margin = Margin::per_address(all.unwrap_or(stats), span);
            Analysis::of(*stream, stats, minute, margin)
        };
        let streams: Vec<_> = streams.map(analysis).collect();
        let static_paths = top(&survey.static_paths, usize::MAX, |requests| *requests);
        let patterns: Vec<&str> = static_paths
            .iter()
            .map(|(pattern, _)| pattern.as_str())
            .collect();

        let crawlers = crawlers::named(survey, minute, Margin::for_crawler(span));
        let by_address = streams
            .iter()
            .map(|analysis| policy::Rule::for_stream(analysis, &patterns));
        let mut recommended: Vec<_> = by_address
            .chain(crawlers.iter().map(policy::Rule::for_crawler))
            .collect();
        let static_path = |(pattern, &requests): (&String, &u64)| StaticPath {
            pattern: pattern.clone(),
            requests,
        };
        Ok(Self {
            input: None,
            span: [first, last].map(timestamp),
            toml: policy::with_rules(&base.text, &base.policy, &mut recommended)?,
            recommended,
            outcome: None,
            usual_guess: None,
            scrape: None,
            notes: caveats(survey, &streams, span),
            streams,
            static_paths: static_paths.into_iter().map(static_path).collect(),
            crawlers,
            crawling_subnets: crawlers::undeclared(survey),
        })
    }
}

fn caveats(survey: &Survey, streams: &[Analysis], span: Duration) -> Vec<String> {
    const ENOUGH_CALLERS: u64 = 100;
    let mut notes = Vec::new();
    let callers = streams
        .iter()
        .map(|analysis| analysis.callers)
        .max()
        .unwrap_or(0);
    if span < DAY || callers < ENOUGH_CALLERS {
        let lack = if span < DAY {
            "less than a day".to_owned()
        } else {
            format!("only {}", counted(callers, "caller"))
        };
        notes.push(format!(
            "This covers {lack}, so heavier customers will come, and the limits have wider margins for them. More traffic gives tighter limits. Run the rules with `mode = \"observe\"` for a week before enforcing them."
        ));
    }
    let sum = |count: fn(&StreamStats) -> u64| survey.streams.values().map(count).sum::<u64>();
    let (inferred, events) = (sum(|stats| stats.inferred), sum(|stats| stats.events));
    if 100 * inferred > events {
        notes.push(format!(
            "At busy times only a sample was kept, and {} of the traffic is inferred from it. The figures are estimates.",
            percent(inferred, events)
        ));
    }
    notes
}

fn survey(
    history: &History,
    host: &ProtectedHost,
    base: &BasePolicy,
    attacks: &Attacks,
) -> Result<(Survey, Option<Scrape>)> {
    let progress = progress(
        "measuring callers",
        Some(history.records() + history.requests.len()),
    );
    let no_rules = base.policy.with_rules("")?;
    let pipeline = LogPipeline::new(&no_rules, &base.lists)?;
    let unlisted_client = |logged: &LoggedRequest| {
        let client = pipeline.view(logged).client();
        let is_unlisted = pipeline.engine().listing(client) == Listing::Unlisted;
        is_unlisted.then(|| (client, Caller::of_address(client, Prefix::ADDRESS)))
    };
    let mut profiler = Profiler::default();
    history.each_request(&progress, |_, logged| {
        if let Some((_, caller)) = unlisted_client(logged) {
            profiler.add(caller, logged);
        }
        Ok(())
    })?;
    let (first, last) = history.span();
    let mut scrapers = profiler.scrapers(last - first);
    let (mut builder, mut agents) = (SurveyBuilder::default(), TextCache::default());
    let mut survey = Survey::default();
    history.each_request(&progress, |time, logged| {
        if let Some((client, caller)) = unlisted_client(logged)
            && !scrapers.count(caller, time.utc, logged)
        {
            let crawler = agents.get(logged.agent, |agent| builder.crawler(agent));
            builder.request(time, client, 1, static_kind(logged.target), crawler);
        }
        if builder.compact(&mut survey, MAX_CALLERS) {
            agents = TextCache::default();
        }
        Ok(())
    })?;
    survey.merge(builder.take(0));
    if !history.packets.is_empty() {
        each_verdict(
            history,
            host,
            (&no_rules, &base.lists),
            None,
            &progress,
            |time, _, packet, verdict| {
                if attacks.cover(time) {
                    return Ok(());
                }
                builder.packet(
                    time,
                    packet.source.into(),
                    1,
                    verdict.traffic(),
                    verdict.reason(),
                );
                builder.compact(&mut survey, MAX_CALLERS);
                Ok(())
            },
        )?;
        survey.merge(builder.take(0));
    }
    Ok((survey, scrapers.finish()))
}
