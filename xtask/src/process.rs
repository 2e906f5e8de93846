//! Running other programs, with errors that name them.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs it on this terminal, and fails unless it succeeds.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns what it printed, trimmed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit());
        self.read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let line = words.collect::<Vec<_>>().join(" ".as_ref());
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot start `{}`", line.display()))?;
        let status = output.status;
        ensure!(status.success(), "`{}` failed ({status})", line.display());
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

/// Cargo, at the top of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(crate::root());
    command
}
