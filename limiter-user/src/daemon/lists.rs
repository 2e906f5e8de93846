//! Reloads the list files of the policy in force when they change.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use limiter_policy::{ListError, Policy, base_dir};

use crate::change::{Change, Options};
use crate::paths::Paths;
use crate::state::{Applied, FileStamp, PolicyId, State, StateDir};

const RETRY_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct ListWatch {
    policy: Option<PolicyId>,
    parsed: Policy,
    files: Vec<PathBuf>,
    stamps: Vec<Option<FileStamp>>,
    /// Set while the files may differ from what is in force.
    reload_at: Option<Instant>,
    /// Why some list in force is not what its files hold.
    pub faults: Vec<String>,
}

impl ListWatch {
    /// Reloads once the files are the same at two looks in a row, so not in mid-download.
    pub fn poll(&mut self, paths: &Paths, state: &State) -> Result<()> {
        // A trial is left as it is, and its lists may be what it tries.
        let (Some(id), None) = (state.confirmed.policy, &state.trial) else {
            return Ok(());
        };
        let (folder, config) = (
            StateDir::new(&paths.state_dir),
            std::path::absolute(&paths.config)?,
        );
        let is_new = self.policy != Some(id);
        if is_new {
            *self = Self {
                policy: Some(id),
                parsed: folder.policy(id)?.1,
                ..Self::default()
            };
        }
        self.files = self.parsed.files(base_dir(&config));
        let stamps: Vec<_> = self.files.iter().map(|file| FileStamp::of(file)).collect();
        if stamps != self.stamps {
            // They may have changed since a command read them, unless that is what was undone.
            self.reload_at = (!is_new || state.undone.is_none()).then(Instant::now);
            self.stamps = stamps;
        } else if self.reload_at.take_if(|at| *at <= Instant::now()).is_some() {
            let reloaded = self.reload(paths, state, &folder.applied(id)?, base_dir(&config));
            if let Err(error) = &reloaded {
                self.faults = vec![format!("the changed lists are not in force: {error:#}")];
            }
            return reloaded;
        }
        Ok(())
    }

    fn reload(&mut self, paths: &Paths, state: &State, old: &Applied, base: &Path) -> Result<()> {
        let (lists, errors) = old.lists.reload(&old.policy, base);
        let same_file =
            |(a, b): (&PathBuf, &PathBuf)| a == b || FileStamp::of(a) == FileStamp::of(b);
        let is_same_place = lists.paths().iter().zip(old.lists.paths()).all(same_file);
        ensure!(
            is_same_place,
            "the policy in force came from another folder than {}",
            base.display()
        );
        if self
            .files
            .iter()
            .map(|file| FileStamp::of(file))
            .ne(self.stamps.iter().copied())
        {
            return Ok(());
        }
        let fault = |error| {
            let outcome = match error {
                ListError::Resource { .. } => "a file's last good content stays in use",
                _ => "a list keeps its last good entries",
            };
            format!("{outcome}: {:#}", anyhow::Error::from(error))
        };
        self.faults = errors.into_iter().map(fault).collect();
        self.faults
            .iter()
            .for_each(|fault| tracing::error!("{fault}"));

        let new = Applied::new(old.text.clone(), old.policy.clone(), lists);
        if new.id == old.id || state.undone.as_ref().is_some_and(|it| it.is(&new)) {
            return Ok(());
        }
        // If this fails, as on a full disk, it is tried again.
        self.reload_at = Some(Instant::now() + RETRY_AFTER);
        if Change::begin(paths, &Options::default())?
            .renew_lists(old, &new)?
            .is_some()
        {
            (self.policy, self.reload_at) = (Some(new.id), None);
            tracing::info!(
                "reloaded the lists, with {} entries in all",
                new.lists.total_entries()
            );
        }
        Ok(())
    }
}
