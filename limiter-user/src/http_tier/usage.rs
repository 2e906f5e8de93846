//! Keeps what callers have used of the HTTP rules in the state folder.
//!
//! The HTTP process can open and rename nothing there. So the daemon hands it two files, which it
//! overwrites in turn: one is always whole, whenever a crash or a full disk interrupts the other.
//!
//! ```text
//! SHA-256 of the rest (32) | sequence number (8, LE) | Limiter::save_usage
//! ```

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use limiter_http::Limiter;
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;

use crate::state::PRIVATE;

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// Large tables are saved less often, so that saving takes no more than a tenth of a core and
/// this much of the disk's bandwidth.
const BYTES_A_SECOND: f64 = 2e6;

/// In the daemon.
pub(super) fn open(state_dir: &Path) -> Result<[File; 2]> {
    let open = |name| {
        let (path, mut options) = (state_dir.join(name), File::options());
        let options = options.read(true).write(true).create(true).mode(PRIVATE);
        (options.open(&path)).with_context(|| format!("opening {}", path.display()))
    };
    Ok([open("usage.0")?, open("usage.1")?])
}

struct UsageFiles {
    files: [File; 2],
    /// That of the last whole save. Its lowest bit says which file holds it.
    sequence: u64,
}

impl UsageFiles {
    /// Also gives the last whole save, if there is one.
    fn read(files: [File; 2]) -> (Self, Option<Vec<u8>>) {
        let read = |mut file: &File| {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).ok()?;
            let (digest, rest) = bytes.split_first_chunk::<32>()?;
            let (sequence, usage) = rest.split_first_chunk()?;
            (Sha256::digest(rest)[..] == *digest)
                .then(|| (u64::from_le_bytes(*sequence), usage.to_vec()))
        };
        let (sequence, usage) = files.iter().filter_map(read).max().unzip();
        let sequence = sequence.unwrap_or(0);
        (Self { files, sequence }, usage)
    }

    fn write(&mut self, usage: &[u8]) -> io::Result<()> {
        let sequence = self.sequence + 1;
        let (file, number) = (&self.files[sequence as usize % 2], sequence.to_le_bytes());
        let digest = Sha256::new_with_prefix(number).chain_update(usage);
        let head = [&digest.finalize()[..], &number].concat();
        file.write_all_at(usage, head.len() as u64)?;
        file.set_len((head.len() + usage.len()) as u64)?;
        file.write_all_at(&head, 0)?;
        file.sync_data()?;
        self.sequence = sequence;
        Ok(())
    }
}

/// In the HTTP process: the thread that saves.
pub(super) struct UsageSaver {
    stop: mpsc::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

impl UsageSaver {
    /// Restores the last save first, so `limiter` must have its policy and no traffic yet.
    pub fn start(limiter: &Limiter, files: [OwnedFd; 2]) -> io::Result<Self> {
        let (files, usage) = UsageFiles::read(files.map(File::from));
        if let Some(Err(error)) = usage.map(|usage| limiter.restore_usage(&usage)) {
            tracing::error!("HTTP rules start with full buckets, since {error}");
        }
        let ((stop, stopping), (done, stopped)) = (mpsc::channel(), oneshot::channel());
        let limiter = limiter.clone();
        let thread = std::thread::Builder::new().name("usage".into());
        thread.spawn(move || {
            keep_saving(&limiter, files, &stopping);
            done.send(())
        })?;
        Ok(Self { stop, stopped })
    }

    /// Saves a last time. After that the files are the next process's.
    pub async fn finish(self) {
        drop(self.stop);
        // It fails only if the thread has panicked.
        let _ = self.stopped.await;
    }
}

fn keep_saving(limiter: &Limiter, mut files: UsageFiles, stop: &mpsc::Receiver<()>) {
    let (mut interval, mut saved_at_count, mut is_failing) = (MIN_INTERVAL, 0, false);
    let mut is_last = false;
    while !is_last {
        is_last = stop.recv_timeout(interval) != Err(RecvTimeoutError::Timeout);
        let (start, engine) = (Instant::now(), limiter.engine());
        let admitted = engine.rules().iter().map(|it| it.counts().admitted).sum();
        drop(engine);
        let is_stale = limiter.take_corrected() || admitted != saved_at_count || is_failing;
        if !is_stale && !is_last {
            continue;
        }
        let usage = limiter.save_usage();
        let for_disk = Duration::from_secs_f64(usage.len() as f64 / BYTES_A_SECOND);
        interval = MIN_INTERVAL.max(start.elapsed() * 10).max(for_disk);
        match files.write(&usage) {
            Ok(()) => (saved_at_count, is_failing) = (admitted, false),
            Err(_) if is_failing => {}
            Err(error) => {
                tracing::error!("cannot save HTTP usage in the state folder: {error}");
                is_failing = true;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_save_leaves_the_one_before_it() {
        let folder = tempfile::tempdir().unwrap();
        let read = || UsageFiles::read(open(folder.path()).unwrap());
        let (mut files, none) = read();
        assert_eq!(none, None);
        for usage in ["the first and longest", "second", "third"] {
            files.write(usage.as_bytes()).unwrap();
            assert_eq!(read().1.unwrap(), usage.as_bytes());
        }
        files.files[1].write_all_at(b"x", 41).unwrap();
        let (mut files, usage) = read();
        assert_eq!(usage.unwrap(), b"second");
        files.write(b"fourth").unwrap();
        assert_eq!(read().1.unwrap(), b"fourth");
    }
}
