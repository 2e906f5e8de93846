//! Replaces a file in one step, so that a kill or a full disk leaves the old one whole.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

pub struct StagedFile {
    file: NamedTempFile,
    target: PathBuf,
}

impl StagedFile {
    /// Does all that can fail for want of space. A file that exists keeps its owner and mode, and
    /// any link to it; a new one gets `mode`. The caller holds the state's lock.
    pub fn write(path: &Path, content: &[u8], mode: u32) -> Result<Self> {
        let stage = || -> io::Result<Self> {
            let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let folder = target.with_file_name("");
            fs::create_dir_all(&folder)?;
            // One fixed name, so that killed commands leave no more than one behind.
            let name = format!(".{}.new", target.file_name().unwrap_or_default().display());
            let _ = fs::remove_file(folder.join(&name));
            let mut file = tempfile::Builder::new()
                .prefix(&name)
                .rand_bytes(0)
                .tempfile_in(folder)?;
            let mut permissions = Permissions::from_mode(mode);
            if let Ok(old) = fs::metadata(&target) {
                // Only root may give a file away.
                let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
                permissions = old.permissions();
            }
            file.as_file().set_permissions(permissions)?;
            file.as_file_mut().write_all(content)?;
            file.as_file().sync_all()?;
            Ok(Self { file, target })
        };
        stage().with_context(|| format!("writing {}", path.display()))
    }

    /// Gives the folder, whose `sync_all` makes the step outlast a power cut.
    pub fn commit(self) -> Result<File> {
        let Self { file, target } = self;
        let folder = File::open(target.with_file_name(""))?;
        file.persist(&target)
            .with_context(|| format!("replacing {}", target.display()))?;
        Ok(folder)
    }
}
