//! The log of refusals: each second, a line of JSON for each of the most refused sources.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::{Context, Result};
use jiff::Timestamp;
use limiter_http::internal::Caller;
use limiter_policy::Tier;
use serde::Serialize;

use crate::sampled_event::{SampledEvent, Subject, Verdict};
use crate::state::is_disk_fault;
use crate::tally::{BySource, Tally};

/// For each rule, so that a flood under one hides nothing of another.
const LINES_A_SECOND: usize = 5;
/// A reader that falls this many seconds behind loses lines, and holds nothing up.
const BACKLOG: usize = 16;

type Cause = (Tier, Option<String>, Verdict);
/// Customers behind one address have a line each.
type Source = (IpAddr, Option<Caller>);

/// One cause's refusals in this second.
#[derive(Default)]
struct Pending {
    counts: BySource<Source>,
    first: HashMap<Source, SampledEvent>,
}

#[derive(Serialize)]
struct Line {
    time: Timestamp,
    tier: Tier,
    verdict: Verdict,
    rule: Option<String>,
    /// `None` on the line for all the sources that have none of their own.
    source: Option<IpAddr>,
    count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    sources_sampled: Option<usize>,
    #[serde(flatten)]
    subject: Subject,
}

impl Line {
    fn new(first: SampledEvent, tally: Tally) -> Self {
        Self {
            time: first.time,
            tier: first.tier,
            verdict: first.verdict,
            rule: first.rule,
            source: Some(first.source),
            count: tally.count,
            sources_sampled: None,
            subject: first.subject,
        }
    }
}

impl Pending {
    fn into_lines(mut self, decided: Tally) -> Vec<Line> {
        let mut named = Vec::from_iter(self.counts.notable(decided));
        let has_unnamed = named.len() < self.first.len();
        named.sort_unstable_by_key(|(_, it)| Reverse(it.count));
        named.truncate(LINES_A_SECOND - usize::from(has_unnamed));
        let line = |(source, tally)| Some(Line::new(self.first.remove(&source)?, tally));
        let mut lines = Vec::from_iter(named.into_iter().filter_map(line));

        let rest: Tally = self.first.keys().map(|it| self.counts.sources[it]).sum();
        let sources_sampled = Some(self.first.len());
        let first = self.first.into_values().min_by_key(|it| it.time);
        let first = first.filter(|_| has_unnamed && rest.is_reliable(decided));
        lines.extend(first.map(|first| Line {
            source: None,
            sources_sampled,
            ..Line::new(first, rest)
        }));
        lines
    }
}

pub struct RefusalLog {
    pending: HashMap<Cause, Pending>,
    /// Admissions too, which tell whether this second's samples are complete.
    decided: HashMap<Tier, Tally>,
    writer: SyncSender<String>,
}

impl RefusalLog {
    /// With no file it goes to standard output.
    pub fn open(file: Option<PathBuf>) -> Result<Self> {
        // A wrong path is an error. A full or read-only disk must not keep protection from starting.
        if let Some(path) = &file
            && let Err(error) = append(path, "").map_err(anyhow::Error::from)
            && !is_disk_fault(&error)
        {
            return Err(error).context(format!("cannot write the refusal log {}", path.display()));
        }
        let (writer, batches) = mpsc::sync_channel::<String>(BACKLOG);
        thread::spawn(move || {
            let mut was_failing = false;
            for lines in batches {
                let written = match &file {
                    Some(path) => append(path, &lines),
                    None => io::stdout().write_all(lines.as_bytes()),
                };
                if let (Err(error), false) = (&written, was_failing) {
                    tracing::error!("cannot write the refusal log: {error}");
                }
                was_failing = written.is_err();
            }
        });
        Ok(Self {
            pending: HashMap::new(),
            decided: HashMap::new(),
            writer,
        })
    }

    pub fn note(&mut self, event: &SampledEvent) {
        self.decided.entry(event.tier).or_default().add(event.count);
        if event.verdict != Verdict::Admitted {
            let cause = (event.tier, event.rule.clone(), event.verdict);
            let pending = self.pending.entry(cause).or_default();
            let source = (event.source, event.customer().map(Caller::of_customer));
            pending.counts.add(source, event.count);
            let first = pending.first.entry(source);
            first.or_insert_with(|| event.clone());
        }
    }

    pub fn flush(&mut self) {
        let decided = std::mem::take(&mut self.decided);
        let mut lines = String::new();
        for ((tier, ..), pending) in std::mem::take(&mut self.pending) {
            for line in pending.into_lines(decided[&tier]) {
                lines += &serde_json::to_string(&line).expect("it holds only text and numbers");
                lines.push('\n');
            }
        }
        if !lines.is_empty() {
            let _ = self.writer.try_send(lines);
        }
    }
}

/// Opening it each time lets it be rotated by a rename.
fn append(path: &Path, lines: &str) -> io::Result<()> {
    let mut file = File::options()
        .append(true)
        .create(true)
        .mode(0o640)
        .open(path)?;
    file.write_all(lines.as_bytes())
}
