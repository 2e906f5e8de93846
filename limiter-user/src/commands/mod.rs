//! One module a command.

mod advise;
mod apply;
mod attach;
mod attacks;
mod caller;
mod check;
mod confirm;
mod detach;
mod doctor;
mod entries;
mod explain;
mod kernel_log;
mod limit;
mod manual;
mod mode;
mod replay;
mod report;
mod reset;
mod room;
mod status;
mod top;
mod usage;

use std::path::PathBuf;

use anyhow::Result;
use limiter_user::paths::Paths;
use limiter_user::state::EntryKind;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Protect interfaces: add them, and a rate if given, to the policy, and apply it
    Attach(attach::Args),
    /// Detach from interfaces, leaving the policy file unchanged
    Detach(detach::Args),
    /// Apply the policy file, atomically
    Apply(apply::Args),
    /// Keep a change that was made with --confirm-within
    Confirm(confirm::Args),
    /// Edit or list the policy's rules
    #[command(subcommand)]
    Limit(limit::Command),
    /// The allowlist: addresses that are never limited
    #[command(subcommand)]
    Allow(entries::Command),
    /// The denylist: addresses that are always blocked
    #[command(subcommand)]
    Deny(entries::Command),
    /// The panic switch: refuse nothing until told otherwise
    Mode(mode::Args),
    /// Open, close or reset a waiting room
    #[command(subcommand)]
    Room(room::Command),
    /// Show what is attached, and the counters
    Status(status::Args),
    /// Watch the rates by rule, and the busiest and most refused sources
    Top(top::Args),
    /// List the floods that automatic mitigation has found, or report on one
    Attacks(attacks::Args),
    /// Say why an address, customer or key is refused, or is not
    Explain(explain::Args),
    /// Give an address, customer or key full buckets under the HTTP rules, on every host
    Reset(reset::Args),
    /// Show what each named customer has used of each HTTP rule
    Usage(usage::Args),
    /// Check this host and its interfaces, and suggest fixes
    Doctor(doctor::Args),
    /// Print the frames that XDP cannot read and the replies that it cannot send
    KernelLog(kernel_log::Args),
    /// Validate the policy, and say in words what each rule does
    Check(check::Args),
    /// The daemon: apply the policy, serve the HTTP tier and metrics, and follow lists and interfaces
    Run(limiter_user::daemon::Options),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    /// The unprivileged process that answers Prometheus
    #[command(hide = true)]
    ServeMetrics,
    /// The unprivileged process that `run` starts
    #[command(hide = true)]
    ServeHttp,
    /// The unprivileged process that posts an alert
    #[command(hide = true)]
    PostWebhook,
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
            Self::Allow(command) => command.run(paths, EntryKind::Allow),
            Self::Deny(command) => command.run(paths, EntryKind::Deny),
            Self::Mode(args) => args.run(paths),
            Self::Room(command) => command.run(paths),
            Self::Status(args) => args.run(paths),
            Self::KernelLog(args) => args.run(paths),
            Self::Check(args) => args.run(paths),
            Self::Top(args) => args.run(paths),
            Self::Attacks(args) => args.run(paths),
            Self::Explain(args) => args.run(paths),
            Self::Reset(args) => args.run(paths),
            Self::Usage(args) => args.run(paths),
            Self::Doctor(args) => args.run(paths),
            Self::Run(options) => limiter_user::daemon::run(paths, options),
            Self::Completions { shell } => manual::completions(shell),
            Self::ManPages { folder } => manual::man_pages(&folder),
            Self::ServeMetrics => limiter_user::daemon::metrics::child::run(),
            Self::ServeHttp => limiter_user::http_tier::child::run(),
            Self::PostWebhook => limiter_user::daemon::auto::webhook::run_child(),
            Self::Replay(args) => args.run(paths),
            Self::Advise(args) => args.run(paths),
        }
    }
}
