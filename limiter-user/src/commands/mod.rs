//! One module a command.

mod check;

use anyhow::Result;

use crate::paths::Paths;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Validate the policy, and say in words what each rule does
    Check(check::Args),
}

impl Command {
    pub fn run(self, paths: &Paths) -> Result<()> {
        match self {
            Self::Check(args) => args.run(paths),
        }
    }
}
