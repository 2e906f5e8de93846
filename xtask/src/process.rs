//! Running other programs, with errors that name them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::ScopedJoinHandle;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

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

/// Makes a folder, or removes all that is in it.
pub fn empty(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}

/// What a thread returned. Its panic is passed on.
pub fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn is_root() -> bool {
    Command::new("id")
        .arg("-u")
        .read()
        .is_ok_and(|id| id == "0")
}

/// The same command, which leaves the CPU to any other that wants it.
pub fn at_low_priority(command: &Command) -> Command {
    let mut nice = Command::new("nice");
    nice.arg("-n19").arg(command.get_program());
    nice.args(command.get_args()).current_dir(crate::root());
    nice.envs(command.get_envs().filter_map(|it| Some((it.0, it.1?))));
    nice
}

/// Runs a cargo command, and returns the executables of the targets with these names.
pub fn executables<const N: usize>(cargo: &mut Command, names: [&str; N]) -> Result<[PathBuf; N]> {
    let format = "--message-format=json-render-diagnostics";
    let messages = cargo.arg(format).read()?;
    let messages: Vec<Value> = messages.lines().flat_map(serde_json::from_str).collect();
    let find = |name| {
        let mut own = messages.iter().filter(|it| it["target"]["name"] == name);
        let path = own.find_map(|it| it["executable"].as_str());
        path.map(PathBuf::from)
            .with_context(|| format!("cargo made no executable for {name}"))
    };
    let found: Vec<_> = names.into_iter().map(find).collect::<Result<_>>()?;
    Ok(found.try_into().expect("one for each name"))
}

/// Runs `cargo ARGUMENTS`, and returns the executable of the target with this name.
pub fn build(arguments: &str, name: &str) -> Result<PathBuf> {
    let [built] = executables(cargo().args(arguments.split(' ')), [name])?;
    Ok(built)
}

pub const RELEASE: &str = "build --release --package=limiter-user";

/// What `LIMITER_BINARY` names.
pub fn given_limiter() -> Result<Option<PathBuf>> {
    let given = env::var_os("LIMITER_BINARY").map(fs::canonicalize);
    given.transpose().context("LIMITER_BINARY")
}

/// The `limiter` to test and measure: a release build, unless another is given.
pub fn limiter_binary() -> Result<PathBuf> {
    given_limiter()?.map_or_else(|| build(RELEASE, "limiter"), Ok)
}
