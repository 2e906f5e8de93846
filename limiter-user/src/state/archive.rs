//! Keeps most live entries out of `state.json`, so that adding one costs the same however many
//! there are.
//!
//! An archive is an immutable file, `entries/DIGEST`, with an entry on each line, as JSON, in the
//! order of their prefixes. A change that reads only the lines near its own addresses, and leaves
//! those as they are, rewrites neither the file nor its table in the kernel. Any other change works
//! on all entries, and archives them anew. Bans are short-lived, and are never archived.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::net::IpAddr;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use jiff::Timestamp;
use limiter_policy::AddressSet;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{DamagedState, Entry, EntryKind, PRIVATE, Setting, StagedFile, State, StateDir};

/// How many allow and deny entries a setting holds outside an archive.
pub const MAX_RECENT: usize = 500;
const FOLDER: &str = "entries";
const CHANGED: &str = "the file has changed";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Archive {
    #[serde(with = "hex")]
    pub digest: [u8; 32],
    bytes: u64,
    /// Some may have expired since.
    entries: usize,
    /// The lengths of its prefixes, so that a search tries no others.
    lengths: BTreeSet<u8>,
    /// Those of its entries that have been copied into the setting.
    #[serde(skip)]
    loaded: HashSet<Entry>,
}

fn order(prefix: IpNet) -> (IpAddr, u8) {
    (prefix.network(), prefix.prefix_len())
}

impl Setting {
    /// Archived ones included, of which some may have expired.
    pub fn entry_count(&self) -> usize {
        let archive = self.archive.as_ref();
        self.live.len() + archive.map_or(0, |it| it.entries - it.loaded.len())
    }

    /// The entries that are in no archive.
    fn recent(&self) -> impl Iterator<Item = &Entry> {
        let is_archived = |entry| (self.archive.iter()).any(|it| it.loaded.contains(entry));
        self.live.iter().filter(move |it| !is_archived(*it))
    }

    fn has_too_many_recent(&self) -> bool {
        self.recent().filter(|it| it.ban.is_none()).count() > MAX_RECENT
    }

    /// Whether it can no longer be saved beside the archive that it has.
    pub fn has_outgrown_archive(&self) -> bool {
        self.archive.as_ref().is_some_and(|archive| {
            let kept = self.live.len() - self.recent().count();
            kept != archive.loaded.len() || self.has_too_many_recent()
        })
    }
}

impl StateDir {
    fn archive_file(&self, digest: &[u8; 32]) -> PathBuf {
        self.path().join(FOLDER).join(hex::encode(digest))
    }

    fn in_archive<T>(&self, archive: &Archive, read: impl FnOnce(File) -> Result<T>) -> Result<T> {
        let path = self.archive_file(&archive.digest);
        let read = || {
            let file = File::open(&path)?;
            ensure!(file.metadata()?.len() == archive.bytes, CHANGED);
            read(file)
        };
        read().map_err(
            |error| match error.downcast_ref().and_then(io::Error::raw_os_error) {
                None | Some(libc::ENOENT | libc::EIO) => error.context(DamagedState::Archive(path)),
                Some(_) => error.context(format!("reading {}", path.display())),
            },
        )
    }

    /// All of an archive's entries, expired or not.
    pub fn read_archive(&self, archive: &Archive) -> Result<Vec<Entry>> {
        self.in_archive(archive, |file| {
            let text = io::read_to_string(file)?;
            ensure!(Sha256::digest(&text)[..] == archive.digest, CHANGED);
            Ok((text.lines().map(serde_json::from_str)).collect::<Result<_, _>>()?)
        })
    }

    /// Moves all archived entries back into their settings.
    pub(super) fn unarchive(&self, state: &mut State) -> Result<()> {
        for setting in state.settings_mut() {
            if let Some(archive) = &setting.archive {
                let recent = std::mem::replace(&mut setting.live, self.read_archive(archive)?);
                setting.live.extend(recent);
                setting.archive = None;
            }
        }
        Ok(())
    }

    /// The same, but goes on without an archive that is damaged, and keeps a copy of that.
    pub(super) fn unarchive_intact(&self, state: &mut State) -> Result<()> {
        while let Err(error) = self.unarchive(state) {
            let damage: DamagedState = error.downcast()?;
            let _ = fs::copy(damage.file(), self.path().join("entries.damaged"));
            state.settings_mut().find_map(|it| it.archive.take());
            // Other hosts must not take the lost entries for removed ones.
            state.began += 1;
            state.expiry.is_dirty = true;
        }
        Ok(())
    }

    /// Keeps the archives of a state that was lost, which a new one would delete.
    pub fn set_archives_aside(&self) {
        let kept = format!("{FOLDER}.{}", Timestamp::now().strftime("%Y%m%dT%H%M%S"));
        let _ = fs::rename(self.path().join(FOLDER), self.path().join(kept));
    }

    /// Copies into `setting` the archived entries that overlap any of `prefixes`.
    pub fn load_near(&self, setting: &mut Setting, prefixes: &[IpNet]) -> Result<()> {
        let Some(archive) = &mut setting.archive else {
            return Ok(());
        };
        archive.loaded = self.in_archive(archive, |file| {
            let (mut lines, mut found) = (Lines::new(file)?, HashSet::new());
            for prefix in prefixes {
                for &length in archive.lengths.range(..prefix.prefix_len()) {
                    let wider = IpNet::new(prefix.addr(), length)?;
                    lines.find(wider, |it| order(it) == order(wider), &mut found)?;
                }
                lines.find(*prefix, |it| prefix.contains(&it), &mut found)?;
            }
            let now = Timestamp::now();
            found.retain(|it| it.end() > now);
            Ok(found)
        })?;
        setting.live.extend(archive.loaded.iter().cloned());
        Ok(())
    }

    /// Gives `state` the form in which it is saved. If the disk takes no archive, the entries stay
    /// where they are.
    pub fn archive_entries(&self, state: &mut State) {
        for setting in state.settings_mut() {
            if let Some(archive) = &mut setting.archive {
                setting.live.retain(|it| !archive.loaded.remove(it));
            } else if setting.has_too_many_recent()
                && let Ok(archive) = self.write_archive(&setting.live)
            {
                setting.archive = Some(archive);
                setting.live.retain(|it| it.ban.is_some());
            }
        }
    }

    fn write_archive(&self, live: &[Entry]) -> Result<Archive> {
        let mut entries = Vec::from_iter(live.iter().filter(|it| it.ban.is_none()));
        entries.sort_by_key(|it| order(it.prefix));
        let mut text = Vec::new();
        for entry in &entries {
            serde_json::to_writer(&mut text, entry)?;
            text.push(b'\n');
        }
        let digest = Sha256::digest(&text).into();
        let path = self.archive_file(&digest);
        if !fs::read(&path).is_ok_and(|stored| stored == text) {
            StagedFile::write(&path, &text, PRIVATE)?.commit()?;
            let folder = self.path().join(FOLDER);
            // The daemon may be unprivileged, though this command is root's.
            if let Ok(state) = fs::metadata(self.state_file()) {
                for path in [&folder, &path] {
                    let _ = lchown(path, Some(state.uid()), Some(state.gid()));
                }
            }
            File::open(folder)?.sync_all()?;
        }
        Ok(Archive {
            digest,
            bytes: text.len() as u64,
            entries: entries.len(),
            lengths: entries.iter().map(|it| it.prefix.prefix_len()).collect(),
            loaded: HashSet::new(),
        })
    }

    /// Deletes the archives that the state on the disk does not name.
    pub fn remove_unused_archives(&self) {
        let Ok(files) = fs::read_dir(self.path().join(FOLDER)) else {
            return;
        };
        let saved = self.read_file().ok().filter(|it| it.serial != 0);
        let Some(saved) = saved.filter(|_| !self.is_volatile()) else {
            return;
        };
        let named = saved.settings().filter_map(|it| it.archive.as_ref());
        let named = Vec::from_iter(named.map(|it| self.archive_file(&it.digest)));
        for path in files.flatten().map(|it| it.path()) {
            if !named.contains(&path) {
                let _ = fs::remove_file(path);
            }
        }
    }
}

/// An archive's file, for binary search.
struct Lines {
    file: BufReader<File>,
    bytes: u64,
}

impl Lines {
    fn new(file: File) -> io::Result<Self> {
        let bytes = file.metadata()?.len();
        let file = BufReader::with_capacity(512, file);
        Ok(Self { file, bytes })
    }

    /// Goes to the first line that starts at `offset` or after it.
    fn seek(&mut self, offset: u64) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(offset.saturating_sub(1)))?;
        if offset > 0 {
            self.file.skip_until(b'\n')?;
        }
        Ok(())
    }

    fn next(&mut self) -> Result<Option<Entry>> {
        let line = (&mut self.file).lines().next().transpose()?;
        Ok(line.map(|it| serde_json::from_str(&it)).transpose()?)
    }

    /// Takes the entries from `first` on, for as long as their prefixes are wanted.
    fn find(
        &mut self,
        first: IpNet,
        is_wanted: impl Fn(IpNet) -> bool,
        found: &mut HashSet<Entry>,
    ) -> Result<()> {
        let (mut low, mut high) = (0, self.bytes);
        while low < high {
            let middle = low.midpoint(high);
            self.seek(middle)?;
            match self.next()? {
                Some(entry) if order(entry.prefix) < order(first) => low = middle + 1,
                _ => high = middle,
            }
        }
        self.seek(low)?;
        while let Some(entry) = self.next()?.filter(|it| is_wanted(it.prefix)) {
            found.insert(entry);
        }
        Ok(())
    }
}

/// What the live entries allow and deny now, for the HTTP tier. An archive's file is read once.
#[derive(Default)]
pub struct LiveAddresses {
    digest: Option<[u8; 32]>,
    entries: Vec<Entry>,
    archived: [AddressSet; 2],
    recent: [AddressSet; 2],
    /// When the first of the archived entries ends.
    pub until: Option<Timestamp>,
}

impl LiveAddresses {
    /// Changes nothing if it fails, since recent entries go only with their own archive.
    pub fn refresh(&mut self, folder: &StateDir, setting: &Setting) -> Result<()> {
        let archive = setting.archive.as_ref().filter(|_| setting.serves_http);
        let (digest, now) = (archive.map(|it| it.digest), Timestamp::now());
        let is_new = digest != self.digest;
        if is_new {
            self.entries = archive.map_or(Ok(Vec::new()), |it| folder.read_archive(it))?;
            self.digest = digest;
        }
        if is_new || self.until.is_some_and(|until| until <= now) {
            self.entries.retain(|it| it.end() > now);
            self.archived = addresses(&self.entries);
            self.until = self.entries.iter().filter_map(|it| it.expires).min();
        }
        self.recent = addresses(&setting.live);
        Ok(())
    }

    pub fn allowed_and_denied(&self) -> [AddressSet; 2] {
        [0, 1].map(|kind| AddressSet::union([&self.archived[kind], &self.recent[kind]]))
    }
}

fn addresses(entries: &[Entry]) -> [AddressSet; 2] {
    [EntryKind::Allow, EntryKind::Deny].map(|kind| {
        let of_kind = entries.iter().filter(|it| it.treatment == kind);
        of_kind.map(|it| it.prefix).collect()
    })
}
