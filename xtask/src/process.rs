//! Running other programs, with errors that name them.

use std::env;
use std::path::PathBuf;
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

/// Where a program is installed. Debian leaves the `sbin` folders off a user's `PATH`.
pub fn which(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

pub fn is_root() -> bool {
    Command::new("id")
        .arg("-u")
        .read()
        .is_ok_and(|id| id == "0")
}

/// Runs a cargo command that compiles one executable, and returns that.
pub fn build(arguments: &str) -> Result<PathBuf> {
    let messages = cargo()
        .args(arguments.split(' '))
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    let built = messages.lines().rev().find_map(executable);
    built.with_context(|| format!("`cargo {arguments}` made no executable"))
}

/// The `limiter` to test and measure: a release build, unless `LIMITER_BINARY` names another.
pub fn limiter_binary() -> Result<PathBuf> {
    match env::var_os("LIMITER_BINARY") {
        Some(path) => std::fs::canonicalize(path).context("LIMITER_BINARY"),
        None => build("build --release --package=limiter-user"),
    }
}
