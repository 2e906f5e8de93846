//! One module a command.

use anyhow::Result;

use crate::paths::Paths;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _paths: &Paths) -> Result<()> {
        match self {}
    }
}
