//! Follows files by polling, which sees renames, links and network file systems alike.

use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;

use super::{Folder, State};

/// Changes when a file does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp([i64; 4]);

impl Stamp {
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

/// The state as it was last read.
pub struct StateWatch {
    folder: Folder,
    stamp: Option<Stamp>,
    state: State,
}

impl StateWatch {
    pub fn new(folder: &Folder) -> Self {
        Self {
            folder: folder.clone(),
            stamp: None,
            state: State::default(),
        }
    }

    /// Reads the file if it has changed. Trials end and entries expire even if that fails.
    pub fn refresh(&mut self) -> Result<()> {
        self.state.settle();
        let stamp = Stamp::of(&self.folder.state_file());
        if stamp.is_none() || stamp != self.stamp {
            (self.state, self.stamp) = (self.folder.read()?, stamp);
        }
        Ok(())
    }

    /// Has the next refresh read the file, whatever its stamp.
    pub fn doubt(&mut self) {
        self.stamp = None;
    }
}

impl Deref for StateWatch {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}
