//! `limiter detach`.

use anyhow::Result;

use super::report;
use crate::change::{Change, Options};
use crate::paths::Paths;

#[derive(clap::Args)]
pub struct Args {
    /// With none named, detach from all and remove the pins
    #[arg(value_name = "IFACE")]
    interfaces: Vec<String>,
    #[command(flatten)]
    options: Options,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        crate::kernel::require_privileges()?;
        let outcome = Change::begin(paths, &self.options)?.detach(&self.interfaces)?;
        let words = format!(
            "{} The policy file is unchanged, so `limiter apply` attaches again.",
            report::attached(&outcome.interfaces)
        );
        report::changed(&self.options, &outcome, &words)
    }
}
