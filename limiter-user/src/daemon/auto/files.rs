//! Saves the baseline and the attacks, on a thread of its own, so that a slow disk delays no rule.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::{fs, io, mem};

use anyhow::{Context, Result, ensure};
use limiter_analysis::attacks::Capture;
use limiter_analysis::detect::{Attack, Baseline};
use sha2::{Digest, Sha256};

use crate::attack_log::AttackLog;
use crate::state::{PRIVATE, StagedFile};

/// Part of the checksum, so that a baseline in another format is not read.
const BASELINE_FORMAT: &str = "baseline 3";

/// A newer content replaces one that still waits.
type Pending = Arc<Mutex<BTreeMap<PathBuf, Vec<u8>>>>;

pub struct Files {
    baseline: PathBuf,
    pub log: AttackLog,
    pending: Pending,
    wake: SyncSender<()>,
    writer: JoinHandle<()>,
}

impl Files {
    pub fn start(state_dir: &Path) -> Self {
        let (log, pending) = (AttackLog::new(state_dir), Pending::default());
        let (wake, woken) = mpsc::sync_channel(1);
        let (old, waiting) = (log.clone(), Arc::clone(&pending));
        let writer = thread::spawn(move || {
            let mut was_failing = false;
            for () in woken {
                let files = mem::take(&mut *waiting.lock().unwrap_or_else(PoisonError::into_inner));
                // In this order a capture is there before its record.
                let written = files
                    .iter()
                    .rev()
                    .map(|(path, content)| StagedFile::write(path, content, PRIVATE)?.commit());
                let outcome = Vec::from_iter(written).into_iter().collect::<Result<()>>();
                let outcome = outcome.and(old.remove_oldest());
                if let (Err(error), false) = (&outcome, was_failing) {
                    tracing::error!("[auto] goes on, but cannot save: {error:#}");
                }
                was_failing = outcome.is_err();
            }
        });
        Self {
            baseline: state_dir.join("baseline"),
            log,
            pending,
            wake,
            writer,
        }
    }

    /// An empty one if there is none that can be used.
    pub fn read_baseline(&self) -> Baseline {
        let read = || {
            let bytes = match fs::read(&self.baseline) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Ok(Baseline::default());
                }
                bytes => bytes?,
            };
            let (sum, body) = bytes.split_first_chunk().context("it is cut short")?;
            ensure!(
                *sum == checksum(body),
                "it is damaged, or of another version"
            );
            Ok(postcard::from_bytes(body)?)
        };
        read().unwrap_or_else(|error| {
            let path = self.baseline.display();
            tracing::warn!("learning normal traffic anew, since {path} cannot be used: {error:#}");
            Baseline::default()
        })
    }

    pub fn save_baseline(&self, baseline: &Baseline) -> Result<()> {
        let body = postcard::to_allocvec(baseline)?;
        self.save([(
            self.baseline.clone(),
            [&checksum(&body), &body[..]].concat(),
        )]);
        Ok(())
    }

    pub fn save_attack(&self, attack: &Attack, capture: &mut Capture) -> Result<()> {
        self.save([
            (self.log.record_path(attack.id), serde_json::to_vec(attack)?),
            (self.log.capture_path(attack.id), capture.pcap()?),
        ]);
        Ok(())
    }

    fn save(&self, files: impl IntoIterator<Item = (PathBuf, Vec<u8>)>) {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        pending.extend(files);
        // If this fails, the writer is due to wake already.
        let _ = self.wake.try_send(());
    }

    /// Waits until all is written.
    pub fn finish(self) {
        drop(self.wake);
        let _ = self.writer.join();
    }
}

fn checksum(body: &[u8]) -> [u8; 32] {
    let digest = Sha256::new_with_prefix(BASELINE_FORMAT).chain_update(body);
    digest.finalize().into()
}
