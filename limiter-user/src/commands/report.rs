//! The output that commands share: the result of a change, JSON, and files.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use limiter_policy::{Mode, Policy};
use limiter_user::change::{Options, Outcome};
use limiter_user::hint;
use limiter_user::messages::{NOT_MITIGATING, NOT_RUNNING, PANIC_SWITCH, attached, on_trial};
use limiter_user::state::Entry;

pub const HTML: &[&str] = &["html", "htm"];

/// Prints `words`, or the outcome as JSON.
pub fn changed(options: &Options, outcome: &Outcome, words: &str) -> Result<()> {
    if options.json {
        return json(outcome);
    }
    let mut out = io::stdout().lock();
    writeln!(out, "{words}")?;
    if let Some(seconds) = outcome.undone_in_seconds {
        writeln!(out, "{}", on_trial(seconds))?;
    }
    Ok(())
}

pub fn json(report: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(
        io::stdout(),
        "{}",
        serde_json::to_string_pretty(report)?
    )?)
}

/// A file is replaced only if its name says that it is of this kind: `advise --html *.log` would
/// otherwise write the page over the first log.
pub fn check_output(path: &Path, endings: &[&str]) -> Result<()> {
    let is_of_kind = endings
        .iter()
        .any(|it| path.extension() == Some(it.as_ref()));
    let has_content = path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
    let (name, ending) = (path.display(), endings[0]);
    ensure!(
        is_of_kind || !has_content,
        hint!(
            "this would overwrite {name}",
            "a new file, such as report.{ending}"
        )
    );
    Ok(())
}

pub fn write(path: &Path, endings: &[&str], content: impl AsRef<[u8]>) -> Result<()> {
    check_output(path, endings)?;
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}

pub fn time_left(entry: &Entry) -> String {
    entry.expires.map_or("no end".to_owned(), |expires| {
        let seconds = expires.duration_since(Timestamp::now()).as_secs() + 1;
        format!("{:#} left", SignedDuration::from_secs(seconds))
    })
}

/// What is limited now, in words.
fn in_force(policy: &Policy, outcome: &Outcome) -> String {
    let serves_http = policy.proxy.is_some() || policy.decide.is_some();
    let mut lines = Vec::new();
    if !serves_http || !policy.interfaces.is_empty() {
        lines.push(attached(&outcome.interfaces));
    }
    if serves_http {
        lines.push(match outcome.daemon {
            true => "`limiter run` serves the HTTP tier.".to_owned(),
            false => format!("{NOT_RUNNING}."),
        });
    }
    let rules = policy.summaries(1);
    lines.extend(
        rules
            .iter()
            .map(|rule| format!("  {}: {}", rule.name, rule.words)),
    );
    let sections = policy.sections_in_words();
    lines.extend(sections.iter().map(|words| format!("  {words}")));
    if rules.is_empty() && sections.is_empty() {
        lines.push("There are no rules, so no rate is limited.".to_owned());
    }
    if !policy.deny.is_empty() {
        let verb = if policy.mode == Mode::Observe {
            "Counted as denied, but let in"
        } else {
            "Denied"
        };
        lines.push(format!("{verb}: {}.", policy.deny.in_words()));
    }
    if !policy.allow.is_empty() {
        lines.push(format!("Never limited: {}.", policy.allow.in_words()));
    }
    if outcome.observes {
        lines.push(PANIC_SWITCH.to_owned());
    }
    if policy.auto.is_some() && !outcome.daemon {
        lines.push(format!("{NOT_MITIGATING}.\n  try: systemctl start limiter"));
    }
    lines.join("\n")
}

/// Reports a policy that has just been applied.
pub fn applied(options: &Options, policy: &Policy, outcome: &Outcome) -> Result<()> {
    changed(options, outcome, &in_force(policy, outcome))
}
