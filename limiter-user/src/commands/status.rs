//! `limiter status`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use limiter_policy::text::{format_count, format_size};

use super::report;
use crate::paths::Paths;
use crate::state::{Applied, Folder};
use crate::status::Status;

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 if an interface is detached, or what is in force differs from the policy file
    #[arg(long)]
    check: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        let mut status = Status::gather(paths)?;
        if self.check {
            status.drift.extend(drift_from_file(paths)?);
        }
        match self.json {
            true => report::json(&status)?,
            false => print(&status, &mut io::stdout().lock())?,
        }
        ensure!(
            !self.check || status.drift.is_empty(),
            "{}\n  try: limiter apply",
            status.drift.join("; ")
        );
        Ok(())
    }
}

/// This reads the list files, so only `--check` does it.
fn drift_from_file(paths: &Paths) -> Result<Vec<String>> {
    let state = Folder::new(&paths.state_dir).read()?;
    let setting = state.in_force();
    let file = match Applied::from_file(&paths.config) {
        Ok(file) => file,
        Err(error) => return Ok(vec![format!("the policy file would not apply: {error:#}")]),
    };
    let awaits_saving = state
        .trial
        .as_ref()
        .is_some_and(|it| it.edited_from.as_ref() == Some(&file.text));
    if setting.policy != Some(file.id) && !awaits_saving {
        return Ok(vec![format!(
            "{} or its lists differ from what is in force",
            paths.config.display()
        )]);
    }
    let is_wanted = |name: &String| setting.interfaces.iter().any(|wanted| wanted.name == *name);
    let detached = file
        .policy
        .interfaces
        .iter()
        .filter(|it| !is_wanted(&it.name));
    Ok(detached
        .map(|it| format!("{} is detached", it.name))
        .collect())
}

fn print(status: &Status, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}", report::attached(&status.interfaces))?;
    if status.observes {
        writeln!(out, "{}", report::PANIC_SWITCH)?;
    }
    if let Some(seconds) = status.undone_in_seconds {
        writeln!(out, "{}", report::on_trial(seconds))?;
    }

    let width = status
        .rules
        .iter()
        .map(|rule| rule.name.len())
        .fold(4, usize::max);
    let mut row = |name: &str, tier: &str, mode: &str, [admitted, refused, would]: [&str; 3]| {
        writeln!(
            out,
            "{name:width$}  {tier:6}  {mode:7}  {admitted:>14}  {refused:>14}  {would:>14}"
        )
    };
    if !status.rules.is_empty() {
        row(
            &format!("\n{:width$}", "RULE"),
            "TIER",
            "MODE",
            ["ADMITTED", "REFUSED", "WOULD REFUSE"],
        )?;
    }
    for rule in &status.rules {
        let counts = [rule.admitted, rule.refused, rule.would_refuse].map(format_count);
        row(
            &rule.name,
            rule.tier.name(),
            rule.mode.name(),
            counts.each_ref().map(String::as_str),
        )?;
    }

    if status.memory_bytes > 0 {
        let packets = status.packets;
        let counts = [
            (packets.denied, "denied"),
            (packets.would_deny, "would be denied"),
            (packets.allowed, "allowed"),
            (packets.replies, "replies"),
            (
                packets.housekeeping,
                "neighbour discovery, DHCP or path MTU",
            ),
            (
                packets.fragments_refused,
                "refused with their first fragment",
            ),
            (packets.unmatched, "under no rule"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        let counts: Vec<_> = counts
            .map(|(count, what)| format!("{} {what}", format_count(*count)))
            .collect();
        writeln!(out)?;
        if !counts.is_empty() {
            writeln!(out, "Other packets: {}.", counts.join("; "))?;
        }
        let megabytes = status.memory_bytes.next_multiple_of(1_000_000);
        writeln!(
            out,
            "Kernel memory: {}, fixed until the next change.",
            format_size(megabytes)
        )?;
    }
    for rule in status
        .rules
        .iter()
        .filter(|rule| rule.crowded > rule.admitted / 100)
    {
        writeln!(
            out,
            "The table of `{}` has been crowded, which lets callers exceed it: raise its `callers`.",
            rule.name
        )?;
    }
    status
        .drift
        .iter()
        .try_for_each(|drift| writeln!(out, "Drift: {drift}."))
}
