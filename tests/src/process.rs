//! Running other programs.

use std::fs;
use std::process::{Child, Command};

pub trait Outcome {
    /// Runs it, requires success, and returns its standard output.
    fn succeeds(&mut self) -> String;
    /// Runs it, requires this exit code, and returns its standard error.
    fn fails_with(&mut self, code: i32) -> String;
    /// Runs it, requires success, and returns standard output followed by standard error.
    fn says(&mut self) -> String;
    /// Starts it, to be killed when the guard is dropped.
    fn background(&mut self) -> Background;
}

#[track_caller]
fn finish(command: &mut Command, code: i32) -> [String; 2] {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let [out, err]: [String; 2] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
    let status = output.status;
    assert!(
        status.code() == Some(code),
        "{command:?} ended with {status}, not {code}:\n{}{}",
        end_of(&out),
        end_of(&err)
    );
    [out, err]
}

/// A long output takes minutes to cross a VM's serial console.
fn end_of(text: &str) -> &str {
    &text[text.floor_char_boundary(text.len().saturating_sub(6000))..]
}

impl Outcome for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let [out, _] = finish(self, 0);
        out
    }

    #[track_caller]
    fn fails_with(&mut self, code: i32) -> String {
        let [_, err] = finish(self, code);
        err
    }

    #[track_caller]
    fn says(&mut self) -> String {
        finish(self, 0).concat()
    }

    #[track_caller]
    fn background(&mut self) -> Background {
        let child = self.spawn();
        Background(child.unwrap_or_else(|error| panic!("cannot start {self:?}: {error}")))
    }
}

/// The ids of the processes that a process's main thread has started, oldest first.
pub fn children(process: u32) -> Vec<u32> {
    let ids = fs::read_to_string(format!("/proc/{process}/task/{process}/children"));
    let ids = ids.unwrap_or_default();
    ids.split_whitespace().flat_map(str::parse).collect()
}

/// `None` once it has ended.
pub fn resident_kilobytes(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let (_, rest) = status.split_once("VmRSS:")?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The CPU time of a process's threads, and of its children's.
pub fn cpu_nanos(process: u32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{process}/task")).expect("the server is running");
    let of_thread = |thread: fs::DirEntry| {
        let numbers = |file| -> Vec<u64> {
            let text = fs::read_to_string(thread.path().join(file)).unwrap_or_default();
            text.split_whitespace()
                .filter_map(|word| word.parse().ok())
                .collect()
        };
        let children = numbers("children")
            .into_iter()
            .map(|child| cpu_nanos(child as u32));
        numbers("schedstat").first().unwrap_or(&0) + children.sum::<u64>()
    };
    threads.flatten().map(of_thread).sum()
}

/// A running program, killed on drop.
pub struct Background(pub Child);

impl Background {
    /// Sends it a signal such as `HUP`.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.0.id());
        Command::new("sh").args(["-c", &kill]).succeeds();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
