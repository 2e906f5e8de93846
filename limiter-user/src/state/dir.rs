//! The state folder.
//!
//! ```text
//! lock                 orders the commands that change something
//! state.json           a `State`, with the version of the whole folder
//! entries/DIGEST       most of its live entries, if they are many
//! policies/ID.toml     each policy that the state names,
//! policies/ID.lists    its lists as they were read, and
//! policies/ID.index    the same, for looking one address up
//! ```
//!
//! While its disk is full or read-only, a folder of the same layout under /run stands in for it,
//! so that a boot can attach and `detach` can detach.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use limiter_policy::{Lists, Policy};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Applied, PRIVATE, PolicyId, StagedFile, State, VERSION, list_index};

const STATE: &str = "state.json";
const POLICY_FILES: [&str; 3] = ["index", "lists", "toml"];

#[derive(Clone, Debug)]
pub struct StateDir {
    disk: PathBuf,
    volatile: PathBuf,
}

/// Held until dropped, or until the process dies.
pub struct Lock {
    _file: File,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// Fail unless it reaches the disk.
    Disk,
    /// If the disk takes no writes, keep it until the next reboot.
    BestEffort,
}

#[derive(Debug, thiserror::Error)]
pub enum DamagedState {
    #[error("{} is damaged: restore it, or move it away and run limiter apply", .0.display())]
    State(PathBuf),
    #[error(
        "{} is damaged: restore it, or do without its entries by restarting the daemon, or by \
         limiter detach and limiter apply",
        .0.display()
    )]
    Archive(PathBuf),
}

impl DamagedState {
    pub(super) fn file(&self) -> &Path {
        let (Self::State(file) | Self::Archive(file)) = self;
        file
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    state: T,
}

impl StateDir {
    pub fn new(path: &Path) -> Self {
        let absolute = path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let disk = PathBuf::from_iter(absolute.components());
        let digest = Sha256::digest(disk.as_os_str().as_encoded_bytes());
        let volatile = format!("/run/limiter/state-{}", hex::encode(&digest[..8])).into();
        Self { disk, volatile }
    }

    pub fn path(&self) -> &Path {
        &self.disk
    }

    /// Where a file of this folder is now.
    pub fn find(&self, name: &str) -> PathBuf {
        let volatile = Some(self.volatile.join(name)).filter(|it| it.exists());
        volatile.unwrap_or_else(|| self.disk.join(name))
    }

    /// Calls `write` with the folder on disk and, if the disk takes no writes, with its stand-in.
    pub fn write_in<T>(
        &self,
        durability: Durability,
        write: impl Fn(&Path) -> Result<T>,
    ) -> Result<T> {
        let created = fs::create_dir_all(&self.disk).map_err(Into::into);
        created.and_then(|()| write(&self.disk)).or_else(|error| {
            if durability == Durability::Disk || !is_disk_fault(&error) {
                return Err(error);
            }
            let created = DirBuilder::new().recursive(true).create("/run/limiter");
            let mut private = DirBuilder::new();
            let created =
                created.and_then(|()| private.recursive(true).mode(0o700).create(&self.volatile));
            created
                .map_err(Into::into)
                .and_then(|()| write(&self.volatile))
                .map_err(|_| error)
        })
    }

    /// Reading is enough for a lock, and works on a read-only disk.
    pub fn open_lock(&self, name: &str) -> Result<File> {
        let mut options = File::options();
        options.append(true).create(true).mode(PRIVATE);
        let create = |folder: &Path| Ok(options.open(folder.join(name))?);
        File::open(self.find(name))
            .or_else(|_| self.write_in(Durability::BestEffort, create))
            .map_err(|error| self.unusable(error))
    }

    pub fn lock(&self) -> Result<Lock> {
        let file = self.open_lock("lock")?;
        if file.try_lock().is_err() {
            if io::stderr().is_terminal() {
                let _ = writeln!(io::stderr(), "waiting for another limiter command to end");
            }
            file.lock()?;
        }
        Ok(Lock { _file: file })
    }

    pub fn state_file(&self) -> PathBuf {
        self.find(STATE)
    }

    /// Whether the state in force would be lost at a reboot.
    pub fn is_volatile(&self) -> bool {
        self.volatile.join(STATE).exists()
    }

    /// Whether a command is in the middle of a change.
    pub fn is_changing(&self) -> bool {
        File::open(self.find("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// The state as it stands now: empty if none was ever saved.
    pub fn read(&self) -> Result<State> {
        self.read_with_archives_if(|_| true)
    }

    /// The same, but archived entries may be left out.
    pub fn read_recent(&self) -> Result<State> {
        self.read_with_archives_if(|it| it.has_archive() && !it.expiry.are_dates_valid())
    }

    fn read_with_archives_if(&self, needs_them: fn(&State) -> bool) -> Result<State> {
        loop {
            let mut state = self.read_file()?;
            match needs_them(&state).then(|| self.unarchive(&mut state)) {
                // A command has replaced the archive meanwhile.
                Some(Err(_)) if self.read_file()?.serial != state.serial => continue,
                loaded => loaded.transpose()?,
            };
            state.expire();
            return Ok(state);
        }
    }

    pub(super) fn read_file(&self) -> Result<State> {
        let path = self.state_file();
        let damaged = || DamagedState::State(path.clone());
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(State::default()),
            Err(error) if error.raw_os_error() == Some(libc::EIO) => {
                return Err(error).with_context(damaged);
            }
            bytes => bytes.map_err(|error| self.unusable(error.into()))?,
        };
        let read = serde_json::from_slice::<Versioned<State>>(&bytes);
        let version = match &read {
            Ok(read) => read.version,
            Err(_) => {
                serde_json::from_slice::<Versioned<IgnoredAny>>(&bytes)
                    .with_context(damaged)?
                    .version
            }
        };
        let file = path.display();
        ensure!(
            (1..=VERSION).contains(&version),
            hint!(
                "{file} has format version {version}, and this build reads up to version {VERSION}",
                "the newer limiter that wrote it"
            )
        );
        Ok(read.with_context(damaged)?.state)
    }

    /// [`Self::read`], but a damaged file is copied aside and counts as empty.
    pub fn read_or_reset(&self) -> Result<State> {
        let mut state = self.read_file().or_else(|error| {
            let damage: DamagedState = error.downcast()?;
            let _ = fs::copy(damage.file(), damage.file().with_added_extension("damaged"));
            anyhow::Ok(State::default())
        })?;
        self.unarchive_intact(&mut state)?;
        state.expire();
        Ok(state)
    }

    /// The files that save `state`, and whether they are on the disk. Once those are committed,
    /// call [`Self::clear_volatile`].
    pub fn stage(&self, state: &State, durability: Durability) -> Result<(Vec<StagedFile>, bool)> {
        let json = serde_json::to_vec(&Versioned {
            version: if state.has_archive() { VERSION } else { 1 },
            state,
        })?;
        self.write_in(durability, |folder| {
            let (mut files, is_on_disk) = (Vec::new(), folder == self.disk);
            let ids = state.settings().filter_map(|it| it.policy);
            let names =
                BTreeSet::from_iter(ids.flat_map(|id| POLICY_FILES.map(|it| policy_file(id, it))));
            for name in names.iter().filter(|_| is_on_disk) {
                if let Ok(content) = fs::read(self.volatile.join(name)) {
                    files.push(StagedFile::write(&folder.join(name), &content, PRIVATE)?);
                }
            }
            files.push(StagedFile::write(&folder.join(STATE), &json, PRIVATE)?);
            // It is read in preference, and a kill may keep it from being cleared.
            if is_on_disk && self.is_volatile() {
                files.push(StagedFile::write(&self.state_file(), &json, PRIVATE)?);
            }
            Ok((files, is_on_disk))
        })
    }

    pub fn clear_volatile(&self) {
        let _ = fs::remove_file(self.volatile.join(STATE));
        let _ = fs::remove_dir_all(self.volatile.join("policies"));
    }

    /// Writes those of a policy's files that are missing or damaged.
    pub fn store(&self, applied: &Applied, durability: Durability) -> Result<()> {
        let index = list_index::to_bytes(&applied.lists);
        let contents = [&index, &applied.saved_lists, applied.text.as_bytes()];
        for (extension, content) in POLICY_FILES.into_iter().zip(contents) {
            let name = policy_file(applied.id, extension);
            if !fs::read(self.find(&name)).is_ok_and(|stored| stored == content) {
                self.write_in(durability, |folder| {
                    StagedFile::write(&folder.join(&name), content, PRIVATE)?.commit()?;
                    Ok(File::open(folder.join("policies"))?.sync_all()?)
                })?;
            }
        }
        Ok(())
    }

    /// The names of a stored policy's lists that hold `address`.
    pub fn lists_holding(&self, id: PolicyId, address: IpAddr) -> Result<Vec<String>> {
        let path = self.find(&policy_file(id, "index"));
        File::open(&path)
            .and_then(|index| list_index::holding(&index, address))
            .with_context(|| format!("reading {}", path.display()))
    }

    /// A stored policy's text, and what it says, without the cost of its lists.
    pub fn policy(&self, id: PolicyId) -> Result<(String, Policy)> {
        let path = self.find(&policy_file(id, "toml"));
        let text = Policy::read_text(&path)?;
        let policy = Policy::parse(&text, &path)?;
        Ok((text, policy))
    }

    /// A stored policy, checked against its digest: one that is cut short may still parse.
    pub fn applied(&self, id: PolicyId) -> Result<Applied> {
        let (text, policy) = self.policy(id)?;
        let path = self.find(&policy_file(id, "lists"));
        let context = || format!("reading {}", path.display());
        let saved_lists = fs::read(&path).with_context(context)?;
        let copy = path.with_extension("*");
        let copy = copy.display();
        ensure!(
            PolicyId::of(&text, &saved_lists) == id,
            hint!(
                "the stored policy {copy} is damaged",
                "limiter apply, which stores it again"
            )
        );
        let lists = Lists::from_bytes(&saved_lists).with_context(context)?;
        Ok(Applied {
            id,
            text,
            policy,
            lists,
            saved_lists,
        })
    }

    /// For when the state is lost: the oldest intact policy, since a newer one was on trial.
    pub fn oldest_policy(&self) -> Option<Applied> {
        let files = fs::read_dir(self.disk.join("policies")).ok()?.flatten();
        let mut files = Vec::from_iter(files.map(|it| it.path()));
        files.sort_by_key(|it| it.metadata().and_then(|it| it.modified()).ok());
        files.iter().find_map(|file| {
            let id = hex::FromHex::from_hex(file.file_stem()?.to_str()?).ok()?;
            self.applied(PolicyId(id)).ok()
        })
    }

    /// Deletes the policies that `state` no longer names. What it misses goes next time.
    pub fn remove_unused_policies(&self, state: &State) {
        // A lost state names none, and the state on disk may name others than a volatile one.
        if state.serial == 0 || self.is_volatile() {
            return;
        }
        let named = Vec::from_iter(
            state
                .settings()
                .filter_map(|it| Some(it.policy?.to_string())),
        );
        let files = fs::read_dir(self.disk.join("policies"));
        for path in files.into_iter().flatten().flatten().map(|it| it.path()) {
            if !named.iter().any(|id| path.file_stem() == Some(id.as_ref())) {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn unusable(&self, error: anyhow::Error) -> anyhow::Error {
        let problem = format!(
            "cannot use the state folder {}: {error}",
            self.disk.display()
        );
        match error.downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::PermissionDenied) => anyhow!(hint!(
                "{problem}",
                "run as root (the packet tier needs CAP_NET_ADMIN and CAP_SYS_ADMIN), or name your \
                 own with --state-dir"
            )),
            _ => anyhow!(problem),
        }
    }
}

fn policy_file(id: PolicyId, extension: &str) -> String {
    format!("policies/{id}.{extension}")
}

/// Whether a write failed because the disk is full, read-only or broken.
pub fn is_disk_fault(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| {
        use ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        matches!(
            error.kind(),
            QuotaExceeded | ReadOnlyFilesystem | StorageFull
        ) || error.raw_os_error() == Some(libc::EIO)
    })
}
