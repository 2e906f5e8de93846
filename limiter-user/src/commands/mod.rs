//! One module a command.

mod advise;
mod apply;
mod attach;
mod check;
mod confirm;
mod detach;
mod entries;
mod limit;
mod mode;
mod replay;
mod report;
mod status;

use anyhow::Result;

use crate::paths::Paths;
use crate::state::Treatment;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Protect interfaces: add them, and a rate if given, to the policy, and apply it
    Attach(attach::Args),
    /// Take the programs off, leaving the policy file as it is
    Detach(detach::Args),
    /// Put the policy file in force, all or nothing
    Apply(apply::Args),
    /// Keep a change that was made with --confirm-within
    Confirm(confirm::Args),
    /// Edit or list the policy's rules
    #[command(subcommand)]
    Limit(limit::Command),
    /// Addresses that are never limited
    #[command(subcommand)]
    Allow(entries::Command),
    /// Addresses that are always refused
    #[command(subcommand)]
    Deny(entries::Command),
    /// The panic switch: refuse nothing until told otherwise
    Mode(mode::Args),
    /// Show what is attached, and the counters
    Status(status::Args),
    /// Validate the policy, and say in words what each rule does
    Check(check::Args),
    /// Apply the policy, then serve its HTTP tier until stopped
    Run,
    /// The unprivileged process that `run` starts
    #[command(hide = true)]
    ServeHttp,
    /// Show who the policy would have refused, in access logs or packet captures
    Replay(replay::Args),
    /// Recommend rates and bursts from past traffic
    Advise(advise::Args),
}

impl Command {
    pub fn run(self, paths: &Paths) -> Result<()> {
        match self {
            Self::Attach(args) => args.run(paths),
            Self::Detach(args) => args.run(paths),
            Self::Apply(args) => args.run(paths),
            Self::Confirm(args) => args.run(paths),
            Self::Limit(command) => command.run(paths),
            Self::Allow(command) => command.run(paths, Treatment::Allow),
            Self::Deny(command) => command.run(paths, Treatment::Deny),
            Self::Mode(args) => args.run(paths),
            Self::Status(args) => args.run(paths),
            Self::Check(args) => args.run(paths),
            Self::Run => crate::daemon::run(paths),
            Self::ServeHttp => crate::http_tier::child::run(),
            Self::Replay(args) => args.run(paths),
            Self::Advise(args) => args.run(paths),
        }
    }
}
