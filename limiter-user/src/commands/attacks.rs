//! `limiter attacks`: the floods that `[auto]` has found.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use limiter_analysis::attacks;
use limiter_user::attack_log::AttackLog;
use limiter_user::control::{self, Report, Request};
use limiter_user::hint;
use limiter_user::paths::Paths;
use serde_json::json;

use super::report;

#[derive(clap::Args)]
pub struct Args {
    /// Report on this attack [default: list them all, or with --html or --pcap take the latest]
    id: Option<u64>,
    /// Write the report as a web page with plots, to send to a provider
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write up to 1,000 of its packets, rebuilt from their sampled headers
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        const NONE: &str = "No attack has been recorded.";
        let log = AttackLog::new(&paths.state_dir);
        // A daemon that does not answer hides no record.
        let daemon: Option<Report> =
            control::ask(&paths.state_dir, &Request::Report).unwrap_or(None);
        let under_way = daemon.and_then(|it| it.auto?.attack);
        let under_way = under_way.as_ref();
        let ids = log.ids()?;
        let out = &mut io::stdout().lock();

        if self.id.is_none() && self.html.is_none() && self.pcap.is_none() {
            let read = |&id| {
                let attack = log.read(id, under_way);
                attack
                    .inspect_err(|error| eprintln!("warning: left out: {error:#}"))
                    .ok()
            };
            let all = Vec::from_iter(ids.iter().filter_map(read));
            if self.json {
                return report::json(&json!({ "attacks": all }));
            }
            let mut list = attacks::list(&all);
            list.text(match all.is_empty() {
                true => NONE,
                false => "`limiter attacks ID` reports on one.",
            });
            return Ok(list.print(out)?);
        }

        let id = self.id.or(ids.last().copied()).context(NONE)?;
        ensure!(
            ids.contains(&id),
            hint!(
                "there is no attack {id}",
                "limiter attacks, which lists those that are kept"
            )
        );
        let attack = log.read(id, under_way)?;
        let document = attacks::report(&attack)?;
        if let Some(path) = &self.html {
            let page = document.html(&format!("DDoS attack report {id}"))?;
            report::write(path, report::HTML, page)?;
        }
        if let Some(path) = &self.pcap {
            let kept = log.capture_path(id);
            let capture = fs::read(&kept).with_context(|| format!("reading {}", kept.display()))?;
            report::write(path, &["pcap"], capture)?;
        }
        match self.json {
            true => report::json(&json!({ "attacks": [attack] })),
            false => Ok(document.print(out)?),
        }
    }
}
