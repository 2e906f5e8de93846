//! Advice, in words, tables and plots.

use anyhow::Result;
use limiter_policy::Policy;
use limiter_policy::text::{counted, format_count, format_rate, series};

use super::analysis::{Analysis, Spread};
use super::policy::with_rules;
use super::scrape::{Requested, Scrape};
use super::{Advice, plots};
use crate::document::{Document, format_span, none_or, percent};
use crate::replay::short_agent;
use crate::survey::Stream;

impl Advice {
    pub fn document(&self) -> Result<Document> {
        let mut document = Document::default();
        document.text(match &self.input {
            Some(input) => input.summary(),
            None => format!(
                "`limiter run` observed {}.",
                format_span(self.span[0], self.span[1])
            ),
        });
        self.describe_recommendation(&mut document);
        if let Some(scrape) = &self.scrape {
            scrape.describe(&mut document)?;
        }
        self.describe_naive_limit(&mut document);
        for (analysis, rule) in self.streams.iter().zip(&self.recommended) {
            document.heading(format!(
                "Why `{}` is {} with a burst of {}",
                rule.name,
                format_rate(rule.sizing.rate),
                rule.sizing.burst
            ));
            let (events, callers) = (
                format_count(analysis.events),
                counted(analysis.callers, "caller"),
            );
            document.text(format!(
                "It counts {}: {events} from {callers}. {}",
                rule.counts, rule.reason
            ));
            document.plots(vec![
                plots::callers(analysis)?,
                plots::bursts_by_rate(analysis)?,
            ]);
            describe_callers(analysis, &mut document);
        }
        self.describe_static_paths(&mut document);
        self.describe_crawlers(&mut document);
        if let Some(input) = &self.input {
            input.describe_skipped(&mut document);
        }
        Ok(document)
    }

    /// The page ends in the rules, but not in the rest of the user's policy: pages get passed on.
    pub fn html(&self) -> Result<String> {
        let mut document = self.document()?;
        document.heading("The rules");
        document.code(with_rules(
            "",
            &Policy::default(),
            &mut self.recommended.clone(),
        )?);
        Ok(document.html("Rate limits for this traffic")?)
    }

    fn requests(&self) -> u64 {
        let all = self
            .streams
            .iter()
            .find(|analysis| analysis.stream == Stream::Requests);
        all.map_or(0, |analysis| analysis.events)
    }

    fn describe_recommendation(&self, document: &mut Document) {
        document.heading("Recommended limits");
        let outcome = match &self.outcome {
            Some(outcome) => outcome
                .tiers
                .iter()
                .map(|tier| tier.summary())
                .collect::<Vec<_>>()
                .join(" "),
            None => "They admit every caller that was seen, but for any outliers named below."
                .to_owned(),
        };
        document.text(format!(
            "{outcome} `limiter advise --toml` prints these rules as a policy."
        ));
        let rows = self.recommended.iter().map(|rule| {
            vec![
                rule.name.clone(),
                format_rate(rule.sizing.rate),
                format_count(rule.sizing.burst),
                rule.counts.clone(),
            ]
        });
        document.table(&["Rule", "Rate", "Burst", "Counts"], rows);
        if let Some(outcome) = self.outcome.as_ref().filter(|outcome| outcome.refused > 0) {
            outcome.describe_rules(document, |rule| rule.refused > 0);
        }
        self.notes.iter().for_each(|note| document.note(note));
    }

    fn describe_naive_limit(&self, document: &mut Document) {
        let Some(guess) = self.usual_guess.as_ref().filter(|guess| guess.refused > 0) else {
            return;
        };
        document.heading("For comparison: 10/s with a burst of 10");
        let mut words = format!(
            "This common per-address limit would have refused {} from {}.",
            counted(guess.refused, "request"),
            counted(guess.callers_refused, "caller"),
        );
        if guess.crawler_requests > 0 {
            let (sent, refused) = (
                format_count(guess.crawler_requests),
                none_or(guess.crawler_requests_refused),
            );
            words += &format!(" Of the crawlers' {sent} requests it would have refused {refused}.");
        }
        words += &match guess
            .refused
            .saturating_sub(guess.refused_without_static_paths)
        {
            0 => String::new(),
            all if all == guess.refused => format!(
                " Images and static files cause all {} refusals.",
                format_count(all)
            ),
            some => format!(
                " Images and static files cause {} of the refusals.",
                format_count(some)
            ),
        };
        document.text(words);
    }

    fn describe_static_paths(&self, document: &mut Document) {
        if self
            .streams
            .iter()
            .all(|analysis| analysis.stream != Stream::Pages)
        {
            return;
        }
        let total = self.static_paths.iter().map(|path| path.requests).sum();
        document.heading("Static files");
        document.text(format!(
            "Images and static files are {} of requests. A browser fetches dozens for one page, so a rule that counts them needs a burst too large to protect the pages.",
            percent(total, self.requests())
        ));
        let rows = self.static_paths.iter().map(|path| {
            vec![
                path.pattern.clone(),
                format_count(path.requests),
                percent(path.requests, self.requests()),
            ]
        });
        document.table(&["Path", "Requests", "Share"], rows);
    }

    fn describe_crawlers(&self, document: &mut Document) {
        let share = |requests| percent(requests, self.requests());
        if !self.crawlers.is_empty() {
            document.heading("Crawlers that use many addresses");
            document.text(
                "Each spreads over many addresses, so it gets one bucket for all of them, by its user agent. Lower a rule's rate to slow its crawler down. Anyone can claim a crawler's name and spend its tokens, so where its owner publishes addresses, put that list in the rule's `from`.",
            );
            let rows = self.crawlers.iter().map(|crawler| {
                let [requests, addresses, minute] = [
                    crawler.requests,
                    crawler.addresses,
                    crawler.recommended.busiest_minute.into(),
                ]
                .map(format_count);
                vec![
                    crawler.name.clone(),
                    requests,
                    share(crawler.requests),
                    addresses,
                    minute,
                ]
            });
            document.table(
                &[
                    "Crawler",
                    "Requests",
                    "Share",
                    "Addresses",
                    "Busiest minute",
                ],
                rows,
            );
        }
        if let Some(first) = self.crawling_subnets.first() {
            document.heading("Subnets that behave like crawlers");
            document.text("These do not call themselves crawlers, but fetch pages and hardly any images. Find out who they are; a rule like the one below counts each as one caller.");
            let rows = self.crawling_subnets.iter().map(|subnet| {
                vec![
                    subnet.subnet.clone(),
                    format_count(subnet.requests),
                    share(subnet.requests),
                    format_count(subnet.addresses),
                ]
            });
            document.table(&["Subnet", "Requests", "Share", "Addresses"], rows);
            let (subnet, most) = (&first.subnet, first.busiest_minute);
            document.code(format!(
                "[[http]]\nname = \"undeclared-crawler\"\nfrom = [\"{subnet}\"]\nper = \"subnet\"\nrate = \"{most}/min\"\nburst = {most}"
            ));
        }
    }
}

impl Scrape {
    pub(super) fn summary(&self) -> String {
        let paths = match self.paths.is_empty() {
            true => "many paths".to_owned(),
            false => series(self.paths.iter().map(|path| &path.name), "and"),
        };
        format!(
            "This traffic holds a likely distributed scrape of {paths}: {} from {}. The per-address limits were chosen without it, and will not stop it: the proposed browser challenge will. The count of refusals leaves that rule out.",
            counted(self.requests, "request"),
            counted(self.addresses, "address"),
        )
    }

    fn describe(&self, document: &mut Document) -> Result<()> {
        document.heading("Distributed scrape");
        document.text(format!(
            "{} fetched pages as scripts do, during {}. They sent {:.1} requests each on average, so a per-address limit that stopped them would refuse customers first.",
            counted(self.addresses, "address"),
            format_span(self.first, self.last),
            self.requests as f64 / self.addresses as f64,
        ));
        let rows = |counts: &[Requested], name: fn(&str) -> String| -> Vec<_> {
            let row = |it: &Requested| {
                vec![
                    format_count(it.requests),
                    percent(it.requests, self.requests),
                    name(&it.name),
                ]
            };
            counts.iter().map(row).collect()
        };
        document.table(
            &["Requests", "Share", "Path"],
            rows(&self.paths, str::to_owned),
        );
        document.table(
            &["Requests", "Share", "User agent"],
            rows(&self.user_agents, short_agent),
        );
        document.text("This rule challenges browsers while the scrape lasts, and refuses scripts. It is in `limiter advise --toml` too.");
        let mut rule = Vec::from_iter(self.recommended.clone());
        document.code(with_rules("", &Policy::default(), &mut rule)?);
        Ok(())
    }
}

fn describe_callers(analysis: &Analysis, document: &mut Document) {
    let row = |name: &str, spread: &Spread| {
        let figures =
            [spread.p50, spread.p90, spread.p99, spread.p999, spread.max].map(
                |figure| match figure {
                    ..10.0 if figure.fract() != 0.0 => format!("{figure:.2}"),
                    _ => format_count(figure.round() as u64),
                },
            );
        [name.to_owned()].into_iter().chain(figures).collect()
    };
    document.table(
        &["Percentile of callers", "p50", "p90", "p99", "p99.9", "max"],
        [
            row(
                "Average per second in the busiest minute",
                &analysis.sustained_rate,
            ),
            row("Most in one second", &analysis.worst_second),
        ],
    );
    document.text("The smallest burst at each rate, by who would have been refused:");
    let rows = analysis.nearby_rates().iter().map(|row| {
        let only_outliers = (analysis.outlier_count > 0).then(|| format_count(row.only_outliers));
        let [nobody, few, some] = [row.nobody, row.one_in_1000, row.one_in_100].map(format_count);
        vec![
            format_rate(row.rate),
            nobody,
            only_outliers.unwrap_or_default(),
            few,
            some,
        ]
    });
    document.table(
        &[
            "Rate",
            "Nobody",
            "Only outliers",
            "0.1% of callers",
            "1% of callers",
        ],
        rows,
    );
    if analysis.outlier_count > 0 {
        document.text("Outliers are far from everyone else, and do not set the limit. If one is yours, or is many customers behind one address, put it in `allow` or give it a rule of its own.");
        let rows = analysis.outliers.iter().map(|outlier| {
            let figures = [
                outlier.events,
                outlier.worst_second.into(),
                outlier.busiest_minute.into(),
                outlier.burst_needed.into(),
            ]
            .map(format_count);
            let result = if outlier.refused {
                "refused at times"
            } else {
                "admitted"
            };
            [outlier.caller.clone()]
                .into_iter()
                .chain(figures)
                .chain([result.to_owned()])
                .collect()
        });
        document.table(
            &[
                "Outlier",
                "Sent",
                "Busiest second",
                "Busiest minute",
                "Burst needed",
                "Result",
            ],
            rows,
        );
    }
}
