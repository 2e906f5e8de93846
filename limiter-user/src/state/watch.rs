//! Follows files by polling, which sees renames, links and network file systems alike.

use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;

use super::{State, StateDir};

/// Changes when a file does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileStamp([i64; 4]);

impl FileStamp {
    pub fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self([
            file.ino() as i64,
            file.size() as i64,
            file.ctime(),
            file.ctime_nsec(),
        ]))
    }
}

/// The state as [`StateDir::read_recent`] last gave it.
pub struct StateWatch {
    folder: StateDir,
    stamp: Option<FileStamp>,
    state: State,
}

impl StateWatch {
    pub fn new(folder: &StateDir) -> Self {
        Self {
            folder: folder.clone(),
            stamp: None,
            state: State::default(),
        }
    }

    /// Reads the file if it has changed. Trials end and entries expire even if that fails.
    pub fn refresh(&mut self) -> Result<()> {
        if self.state.has_archive() && !self.state.expiry.are_dates_valid() {
            self.invalidate();
        }
        self.state.expire();
        let stamp = FileStamp::of(&self.folder.state_file());
        if stamp.is_none() || stamp != self.stamp {
            (self.state, self.stamp) = (self.folder.read_recent()?, stamp);
        }
        Ok(())
    }

    /// Has the next refresh read the file, whatever its stamp.
    pub fn invalidate(&mut self) {
        self.stamp = None;
    }
}

impl Deref for StateWatch {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}
