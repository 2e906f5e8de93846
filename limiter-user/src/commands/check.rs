//! `limiter check`: validates the policy and says what it does.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use limiter_policy::text::{counted, series};
use limiter_policy::{Lists, Policy, RuleSummary, Warning, base_dir, compile};
use limiter_user::paths::Paths;
use limiter_user::state::require_not_empty;
use serde::Serialize;

#[derive(clap::Args)]
pub struct Args {
    /// Where the policy's relative paths start [default: the policy file's folder]
    #[arg(long, value_name = "DIR")]
    base_dir: Option<PathBuf>,
    /// How many callers arrive together in each rule's worst instant
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    callers: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    valid: bool,
    interfaces: Vec<&'a str>,
    rules: Vec<RuleSummary>,
    /// Automatic mitigation, the rooms, the shedder and the store, in words.
    sections: Vec<String>,
    lists: Vec<ListReport<'a>>,
    warnings: Vec<Warning>,
}

#[derive(Serialize)]
struct ListReport<'a> {
    name: &'a str,
    /// `prefix` or `key`.
    holds: &'static str,
    entries: u64,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        let mut out = io::stdout().lock();
        let (policy, lists) = match self.load(&paths.config) {
            Ok(loaded) => loaded,
            Err(error) => {
                if self.json {
                    let verdict =
                        serde_json::json!({"valid": false, "error": format!("{error:#}")});
                    writeln!(out, "{verdict:#}")?;
                }
                return Err(error);
            }
        };
        let list_report = |(name, entries)| ListReport {
            name,
            holds: lists.keys(name).map_or("prefix", |_| "key"),
            entries: entries as u64,
        };
        let report = Report {
            valid: true,
            interfaces: policy
                .interfaces
                .iter()
                .map(|interface| interface.name.as_str())
                .collect(),
            rules: policy.summaries(self.callers.into()),
            sections: policy.sections_in_words(),
            lists: lists.counts().map(list_report).collect(),
            warnings: policy.warnings(&lists),
        };
        if self.json {
            super::report::json(&report)?;
        } else {
            report.print(&mut out, &paths.config, &policy)?;
        }
        Ok(())
    }

    fn load(&self, config: &Path) -> Result<(Policy, Lists)> {
        let text = Policy::read_text(config)?;
        require_not_empty(&text, config)?;
        let policy = Policy::parse(&text, config)?;
        let lists = Lists::load(
            &policy,
            self.base_dir.as_deref().unwrap_or(base_dir(config)),
        )?;
        compile::check(&policy, &lists)?;
        Ok((policy, lists))
    }
}

impl Report<'_> {
    fn print(&self, out: &mut impl Write, config: &Path, policy: &Policy) -> io::Result<()> {
        let rules = counted(self.rules.len() as u64, "rule");
        write!(out, "{} is valid: {rules}", config.display())?;
        if !self.interfaces.is_empty() {
            write!(out, ", on {}", series(&self.interfaces, "and"))?;
        }
        writeln!(out, ".")?;
        for (what, addresses) in [
            ("Never limited", &policy.allow),
            ("Denied", &policy.deny),
            ("Trusted to name the client", &policy.trusted_proxies),
        ] {
            if !addresses.is_empty() {
                writeln!(out, "{what}: {}.", addresses.in_words())?;
            }
        }
        for list in &self.lists {
            writeln!(
                out,
                "@{} holds {}.",
                list.name,
                counted(list.entries, list.holds)
            )?;
        }
        for rule in &self.rules {
            writeln!(out, "\n{} ({})", rule.name, rule.tier.name())?;
            writeln!(
                out,
                "  {}\n  Worst instant: {}",
                rule.words, rule.worst_instant
            )?;
        }
        for words in &self.sections {
            writeln!(out, "\n{words}")?;
        }
        self.warnings
            .iter()
            .try_for_each(|warning| writeln!(out, "\nwarning: {warning}"))
    }
}
