//! `limiter advise`: rates and bursts from past traffic.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use limiter_analysis::advise::{Advice, BasePolicy};
use limiter_analysis::history::{History, Needs, Options};
use limiter_analysis::replay::{load_lists, needs};
use limiter_policy::text::{counted, format_duration, parse_duration};
use limiter_policy::{Policy, PolicyError};
use limiter_user::control::{self, Request};
use limiter_user::observations::Archive;
use limiter_user::paths::Paths;

use super::report;

#[derive(clap::Args)]
pub struct Args {
    /// Access logs or packet captures, plain, gzip or zstd; `-` is standard input [default: what `limiter run` observed]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Use only this much of the latest traffic, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print only the recommended policy
    #[arg(long, conflicts_with = "json")]
    toml: bool,
    /// Also write a self-contained page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: Options,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        // Before the files are read, which may take minutes.
        if let Some(path) = &self.html {
            report::check_output(path, report::HTML)?;
        }
        let base = base(&paths.config)?;
        let advice = if self.files.is_empty() {
            from_observations(paths, self.since, &base)?
        } else {
            let needs = Needs {
                client: true,
                ..needs(&base.policy)
            };
            let mut history = History::read(&self.files, self.reading, needs)?;
            self.since
                .map(|since| history.keep_last(since))
                .transpose()?;
            Advice::from_history(&history, &base)?
        };
        if let Some(path) = &self.html {
            report::write(path, report::HTML, advice.html()?)?;
        }
        let mut out = io::stdout().lock();
        if self.json {
            report::json(&advice)?;
        } else if self.toml {
            write!(out, "{}", advice.toml)?;
            advice
                .notes
                .iter()
                .for_each(|note| eprintln!("note: {note}"));
        } else {
            advice.document()?.print(&mut out)?;
        }
        Ok(())
    }
}

fn from_observations(paths: &Paths, since: Option<Duration>, base: &BasePolicy) -> Result<Advice> {
    control::ask::<()>(&paths.state_dir, &Request::SaveObservations)?;
    let (mut survey, unusable) =
        Archive::in_state(&paths.state_dir).read(Timestamp::now(), since)?;
    ensure!(
        survey.span.is_some(),
        "`limiter run` has observed no traffic{} in {}\n  \
         try: let it run for a while, or name access logs: limiter advise access.log",
        since.map_or_else(String::new, |since| format!(
            " in the last {}",
            format_duration(since)
        )),
        paths.state_dir.display(),
    );
    // The policy may have come to allow or deny them since.
    let listed =
        [&base.policy.allow, &base.policy.deny].map(|addresses| base.lists.resolve(addresses));
    survey.forget(|address| listed.iter().any(|set| set.contains(address)));
    let mut advice = Advice::from_survey(&survey, base)?;
    if unusable > 0 {
        let hours = counted(unusable, "hour");
        advice.notes.push(format!(
            "The observations of {hours} are damaged or of another version, and were left out."
        ));
    }
    Ok(advice)
}

fn base(config: &Path) -> Result<BasePolicy> {
    let text = match Policy::read_text(config) {
        Err(PolicyError::Read { source, .. }) if source.kind() == io::ErrorKind::NotFound => {
            return Ok(BasePolicy::default());
        }
        text => text?,
    };
    let policy = Policy::parse(&text, config)?;
    let lists = load_lists(&policy, config)?;
    Ok(BasePolicy {
        text,
        policy,
        lists,
    })
}
