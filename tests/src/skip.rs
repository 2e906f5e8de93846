//! What a test does when this machine cannot run it.

use std::io::{Write, stderr};
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

/// Says that the calling test did not run, and why. Under CI that is a failure.
pub fn cannot_run(reason: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    assert!(!in_ci, "{test} must run in CI, but {reason}");
    // Not `eprintln!`: the harness hides what a passing test prints that way.
    let _ = writeln!(stderr(), "SKIPPED {test}: {reason}");
}

/// A file or folder of the corpus of real captures, lists and logs; without one, [`cannot_run`].
pub fn corpus(relative: &str) -> Option<PathBuf> {
    let Some(folder) = env::var_os("LIMITER_CORPUS") else {
        cannot_run("LIMITER_CORPUS is not set");
        return None;
    };
    let path = PathBuf::from(folder).join(relative);
    assert!(path.exists(), "the corpus has no {}", path.display());
    Some(path)
}

/// Whether a program is on `PATH`; if not, [`cannot_run`].
pub fn installed(program: &str) -> bool {
    let mut lookup = Command::new("sh");
    lookup.args(["-c", r#"command -v "$0""#, program]);
    let found = lookup.output().is_ok_and(|it| it.status.success());
    if !found {
        cannot_run(&format!(
            "{program} is missing; `cargo xtask test` installs it"
        ));
    }
    found
}

/// Whether this is root; if not, [`cannot_run`].
pub fn is_root() -> bool {
    let root = nix::unistd::geteuid().is_root();
    if !root {
        cannot_run("it needs root");
    }
    root
}

/// The last release's `limiter`.
pub fn released_binary() -> Option<PathBuf> {
    let binary = env::var_os("LIMITER_RELEASED").map(PathBuf::from);
    if binary.is_none() {
        cannot_run("LIMITER_RELEASED is not set");
    }
    binary
}
