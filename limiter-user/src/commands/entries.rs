//! `limiter allow` and `limiter deny`: the live entries.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use jiff::Timestamp;
use limiter_policy::text::{
    counted, format_addresses, format_duration, format_prefix, parse_duration, parse_prefixes,
    quoted, series,
};
use limiter_policy::{AddressSet, Mode, Policy};
use limiter_user::change::{Change, Options};
use limiter_user::hint;
use limiter_user::messages;
use limiter_user::paths::Paths;
use limiter_user::state::{Entry, EntryKind, MAX_ENTRIES, Setting, StateDir};

use super::report;

const MAX_NOTE_BYTES: usize = 1000;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add addresses; they stay across `apply` and reboot
    Add(Add),
    /// Remove entries, written as they were added
    Remove(Remove),
    /// Show the entries, or those that overlap the given addresses
    List {
        #[arg(value_name = "CIDR")]
        addresses: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct Add {
    /// An address, a prefix, or a range `first-last`
    #[arg(required = true, value_name = "CIDR")]
    addresses: Vec<String>,
    /// End by itself after this time, such as 1h
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Why, for `list` and `explain`
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Remove {
    #[arg(required_unless_present = "note", value_name = "CIDR")]
    addresses: Vec<String>,
    /// Only entries with this note, if there are any; with no address, all of them
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    #[command(flatten)]
    options: Options,
}

impl Command {
    pub fn run(self, paths: &Paths, treatment: EntryKind) -> Result<()> {
        match self {
            Self::Add(args) => add(paths, treatment, args),
            Self::Remove(args) => remove(paths, treatment, args),
            Self::List { addresses, json } => list(paths, treatment, &prefixes(&addresses)?, json),
        }
    }
}

fn prefixes(addresses: &[String]) -> Result<Vec<IpNet>> {
    let mut prefixes = Vec::new();
    for text in addresses {
        prefixes.extend(parse_prefixes(text)?);
    }
    prefixes.sort_unstable();
    prefixes.dedup();
    Ok(prefixes)
}

fn in_words(prefixes: &[IpNet]) -> String {
    match prefixes.len() {
        ..=5 => series(prefixes.iter().copied().map(format_prefix), "and"),
        count => counted(count as u64, "prefix"),
    }
}

fn add(paths: &Paths, treatment: EntryKind, args: Add) -> Result<()> {
    let Add { duration, note, .. } = args;
    let (options, prefixes) = (&args.options, &prefixes(&args.addresses)?);
    ensure!(
        note.as_ref()
            .is_none_or(|note| note.len() <= MAX_NOTE_BYTES),
        "the note is longer than the limit of {MAX_NOTE_BYTES} bytes"
    );
    let change = Change::begin_near(paths, options, prefixes)?;
    let expires = duration
        .map(|duration| Timestamp::now().checked_add(duration))
        .transpose()?;
    let entry = |&prefix| Entry {
        prefix,
        treatment,
        expires,
        note: note.clone(),
        ban: None,
    };
    let entries = Vec::from_iter(prefixes.iter().map(entry));

    let setting = change.state().in_force();
    let is_same_prefix =
        |old: &&Entry| old.treatment == treatment && prefixes.binary_search(&old.prefix).is_ok();
    let existing = Vec::from_iter(setting.live.iter().filter(is_same_prefix));
    let renewed = existing.iter().filter(|old| old.note == note).count();
    ensure!(
        setting.entry_count() - renewed + prefixes.len() <= MAX_ENTRIES,
        hint!(
            "there is room for {MAX_ENTRIES} live entries",
            "put long lists in a file, named under [lists]"
        )
    );
    let is_outlasted = existing
        .iter()
        .any(|old| expires.is_some_and(|end| old.end() > end));
    let folder = StateDir::new(&paths.state_dir);
    let policy = setting.policy.and_then(|id| folder.policy(id).ok());
    let policy = policy.map(|(_, policy)| policy).unwrap_or_default();
    let still_allowed = match treatment {
        EntryKind::Deny => allowed_among(prefixes, setting, &policy, &folder),
        _ => Vec::new(),
    };
    let outcome = change.amend(|setting| setting.add(&entries))?;

    let verb = match treatment {
        EntryKind::Allow => "Allowed",
        EntryKind::Deny | EntryKind::Ban => "Denied",
    };
    let time = duration.map_or(String::new(), |it| format!(" for {}", format_duration(it)));
    let mut words = match outcome.changed {
        true => format!("{verb} {}{time}.", in_words(prefixes)),
        false => format!(
            "{verb} {} already, for at least as long.",
            in_words(prefixes)
        ),
    };
    if outcome.changed && is_outlasted {
        words += " An earlier entry lasts longer, and stays.";
    }
    if !still_allowed.is_empty() {
        words += &format!(
            " Allow wins, so {} can still get in.",
            series(still_allowed, "and")
        );
    }
    if treatment == EntryKind::Deny && outcome.observes {
        words += &format!(" But {}", messages::PANIC_SWITCH);
    } else if treatment == EntryKind::Deny && policy.mode == Mode::Observe {
        words += " But the policy says `mode = \"observe\"`, so what is denied is only counted.";
    }
    if outcome.interfaces.is_empty() && !outcome.daemon {
        words += " It takes effect once limiter is attached or `limiter run` serves HTTP.";
    }
    report::changed(options, &outcome, &words)
}

/// The allowed prefixes and lists that have a part in `prefixes`, in words.
fn allowed_among(
    prefixes: &[IpNet],
    setting: &Setting,
    policy: &Policy,
    folder: &StateDir,
) -> Vec<String> {
    let denied: AddressSet = prefixes.iter().copied().collect();
    let live = setting
        .live
        .iter()
        .filter(|it| it.treatment == EntryKind::Allow);
    let written = live
        .map(|it| it.prefix)
        .chain(policy.allow.prefixes.iter().copied());
    let written = Vec::from_iter(written.filter(|&it| denied.overlaps(it)));
    let mut words = Vec::from_iter((!written.is_empty()).then(|| in_words(&written)));
    // A list is asked only about one address, so that its length costs nothing.
    if let (Some(id), [only]) = (setting.policy, prefixes) {
        let lists = folder.lists_holding(id, only.addr()).unwrap_or_default();
        let allowed = lists.iter().filter(|it| policy.allow.lists.contains(it));
        words.extend(allowed.map(|it| format!("@{it}")));
    }
    words
}

/// With a note, a missing entry is no error: a program removes what it added, which may have ended.
fn remove(paths: &Paths, treatment: EntryKind, args: Remove) -> Result<()> {
    let (prefixes, kind) = (prefixes(&args.addresses)?, treatment.name());
    let is_removed = |entry: &Entry| {
        entry.treatment.name() == kind
            && (args.note.is_none() || entry.note == args.note)
            && (prefixes.is_empty() || prefixes.binary_search(&entry.prefix).is_ok())
    };
    let change = match prefixes.is_empty() {
        true => Change::begin(paths, &args.options)?,
        false => Change::begin_near(paths, &args.options, &prefixes)?,
    };
    let live = &change.state().in_force().live;
    let removed = BTreeSet::from_iter(live.iter().filter(|it| is_removed(it)).map(|it| it.prefix));
    if let (None, Some(absent)) = (&args.note, prefixes.iter().find(|it| !removed.contains(it))) {
        let is_wider = |it: &&Entry| it.treatment.name() == kind && it.prefix.contains(absent);
        let help = match live.iter().find(is_wider) {
            Some(wider) => format!("it lies in the entry {}: remove that", wider.prefix),
            None => format!("limiter {kind} list; the policy's own entries are edited in its file"),
        };
        let prefix = format_prefix(*absent);
        bail!(hint!(
            "there is no live {kind} entry for {prefix}",
            "{help}"
        ));
    }
    let outcome = change.amend(|setting| setting.live.retain(|entry| !is_removed(entry)))?;
    let words = match args.note.filter(|_| removed.is_empty()) {
        Some(note) => format!("No such entry has the note {}.", quoted(&note)),
        None => format!("Removed {}.", in_words(&Vec::from_iter(removed))),
    };
    report::changed(&args.options, &outcome, &words)
}

fn list(paths: &Paths, treatment: EntryKind, within: &[IpNet], json: bool) -> Result<()> {
    let folder = StateDir::new(&paths.state_dir);
    let state = folder.read()?;
    let setting = state.in_force();
    let asked: AddressSet = within.iter().copied().collect();
    let is_asked = |entry: &&Entry| {
        entry.treatment.name() == treatment.name()
            && (within.is_empty() || asked.overlaps(entry.prefix))
    };
    let entries: Vec<&Entry> = setting.live.iter().filter(is_asked).collect();
    let mut in_policy = Vec::new();
    if let (Some(id), []) = (setting.policy, within) {
        let (_, policy) = folder.policy(id)?;
        in_policy = format_addresses(if treatment == EntryKind::Allow {
            &policy.allow
        } else {
            &policy.deny
        });
    }
    if json {
        return report::json(&serde_json::json!({ "entries": entries, "policy": in_policy }));
    }

    let mut out = io::BufWriter::new(io::stdout().lock());
    for entry in &entries {
        let left = report::time_left(entry);
        let note = entry.reason();
        let row = format!("{:<20}  {left:<16}  {note}", format_prefix(entry.prefix));
        writeln!(out, "{}", row.trim_end())?;
    }
    if entries.is_empty() {
        writeln!(out, "No live {} entries.", treatment.name())?;
    }
    if !in_policy.is_empty() {
        writeln!(out, "In the policy: {}", in_policy.join(", "))?;
    }
    Ok(out.flush()?)
}
