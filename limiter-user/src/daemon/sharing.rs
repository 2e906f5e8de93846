//! Keeps the live entries in step with the other boxes, through `[store]`.
//!
//! It is a three-way merge. What differs here from the last agreement was done here, and goes to
//! the store; what then differs in the store was done elsewhere, and is applied as a command would.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use limiter_http::internal::{Edit, Store, StoreSettings};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::change::{Change, Options};
use crate::paths::Paths;
use crate::state::{Entry, FileStamp, PolicyId, StateDir, StateFile};

const TABLE: &str = "entries";
const EVERY: Duration = Duration::from_millis(500);

/// Whole entries as JSON, by prefix, treatment and note.
type Rows = BTreeMap<String, String>;

/// What this box and the store last had in common. It is kept across restarts, or an entry that was
/// removed meanwhile would come back.
#[derive(Default, Serialize, Deserialize)]
struct SyncBase {
    /// That of the state which it was reached with.
    began: u64,
    origin: String,
    rows: Rows,
    /// The table's, while `rows` is what it holds.
    #[serde(default)]
    stamp: String,
}

/// The receiver holds why entries are not being shared, if so. Dropping it ends the thread.
pub fn start(paths: &Paths) -> Result<watch::Receiver<Option<String>>> {
    let file = StateFile::open(&paths.state_dir, "shared.json")?;
    let mut sharing = Sharing {
        paths: paths.clone(),
        folder: StateDir::new(&paths.state_dir),
        agreed: serde_json::from_slice(file.content()).unwrap_or_default(),
        file,
        read: None,
        policy: None,
        store: None,
        here: Rows::new(),
        is_agreed: false,
    };
    let (report, fault) = watch::channel(None);
    thread::spawn(move || {
        let mut step = || sharing.step().err().map(|error| format!("{error:#}"));
        while report.send(step()).is_ok() {
            thread::sleep(EVERY);
        }
    });
    Ok(fault)
}

struct Sharing {
    paths: Paths,
    folder: StateDir,
    file: StateFile,
    agreed: SyncBase,
    /// Of the state file, when `policy` and `here` were read from it.
    read: Option<FileStamp>,
    policy: Option<PolicyId>,
    store: Option<Store>,
    here: Rows,
    /// Whether `here` has been found equal to `agreed` since it was read.
    is_agreed: bool,
}

impl Sharing {
    fn step(&mut self) -> Result<()> {
        let read = self.read_state();
        let Some(store) = &self.store else {
            // The daemon's main loop reports a state that cannot be read.
            return Ok(());
        };
        read?;
        let edit = |known: &str, edits: &[Edit]| {
            store.edit_table(TABLE, known, edits).map_err(|_| {
                let cause = store.fault().unwrap_or_default();
                anyhow::anyhow!("the store is unavailable: {cause}")
            })
        };
        let own = match self.is_agreed {
            true => Vec::new(),
            false => edits(&self.agreed.rows, &self.here),
        };
        self.is_agreed = own.is_empty();
        let mut table = edit(&self.agreed.stamp, &own)?;
        if table.origin != self.agreed.origin {
            // It is new to this box, or has lost its data. Either way nobody removed anything.
            if !table.is_whole {
                table = edit("", &[])?;
            }
            if !self.agreed.rows.is_empty() {
                tracing::warn!(
                    "the store lacks live entries that it had, so this host writes its own back; removed ones may return"
                );
            }
            let end = |row: &str| Some(serde_json::from_str::<Entry>(row).ok()?.end());
            let mut missing = self.here.clone();
            missing.retain(|key, ours| {
                table
                    .rows
                    .get(key)
                    .is_none_or(|it| end(it).is_some_and(|it| Some(it) < end(ours)))
            });
            table = edit("", &edits(&Rows::new(), &missing))?;
        }
        if table.stamp == self.agreed.stamp && table.origin == self.agreed.origin {
            return Ok(());
        }
        let mut there = table.rows;
        if !table.is_whole {
            let mut changes = std::mem::replace(&mut there, std::mem::take(&mut self.agreed.rows));
            there.append(&mut changes);
        }
        // If the rest fails, this box's own edits must not be sent again over newer ones.
        (self.agreed.origin, self.agreed.rows) = (table.origin, self.here.clone());
        self.agreed.stamp.clear();
        // A removed row is empty. One from a newer release is left to those that can read it.
        let entries = there
            .iter()
            .filter_map(|(key, row)| Some((key, serde_json::from_str(row).ok()?)));
        let there: BTreeMap<&String, Entry> = entries.collect();
        self.merge(&there)?;
        self.agreed.rows = rows(there.values());
        (self.here, self.read, self.agreed.stamp) = (self.agreed.rows.clone(), None, table.stamp);
        self.file.save(serde_json::to_vec(&self.agreed)?)
    }

    /// Changes only the entries that differ from `here`, since a command may have run meanwhile.
    fn merge(&self, there: &BTreeMap<&String, Entry>) -> Result<()> {
        let is_new = |key: &String, entry: &Entry| self.here.get(key) != Some(&value(entry));
        let is_stale = |key: &String| match there.get(key) {
            Some(entry) => is_new(key, entry),
            None => self.here.contains_key(key),
        };
        let now = Timestamp::now();
        let arrived = there.iter().filter(|(key, entry)| is_new(key, entry));
        let arrived = arrived.map(|(_, entry)| entry).filter(|it| it.end() > now);
        let arrived: Vec<Entry> = arrived.cloned().collect();
        if arrived.is_empty() && !self.here.keys().any(is_stale) {
            return Ok(());
        }
        let options = Options::default();
        let amended = Change::begin(&self.paths, &options)?.amend(|setting| {
            setting.live.retain(|entry| !is_stale(&key(entry)));
            setting.live.extend(arrived.iter().cloned());
        });
        amended.map(drop)
    }

    /// A change that is on trial is shared when it is confirmed.
    fn read_state(&mut self) -> Result<()> {
        let stamp = FileStamp::of(&self.folder.state_file());
        if stamp == self.read {
            return Ok(());
        }
        self.is_agreed = false;
        let state = match self.store {
            Some(_) => self.folder.read()?,
            None => self.folder.read_recent()?,
        };
        if state.began != self.agreed.began {
            // The state was lost. Its entries were not removed, and must not be on the other boxes.
            self.agreed = SyncBase {
                began: state.began,
                ..SyncBase::default()
            };
        }
        let setting = state.confirmed;
        self.store.take_if(|_| setting.policy.is_none());
        if let Some(id) = setting.policy.filter(|_| setting.policy != self.policy) {
            let mut wanted = None;
            if let Some(spec) = self.folder.policy(id)?.1.store.clone() {
                wanted = Some(StoreSettings::new(&spec, &self.folder.applied(id)?.lists));
            }
            if wanted.as_ref() != self.store.as_ref().map(Store::settings) {
                self.store = wanted.map(Store::open).transpose()?;
            }
        }
        self.policy = setting.policy;
        self.here = match self.store {
            // The store is new, and needs the archived entries too.
            Some(_) if setting.archive.is_some() => return self.read_state(),
            Some(_) => rows(setting.live.iter()),
            None => Rows::new(),
        };
        self.read = stamp;
        Ok(())
    }
}

fn key(entry: &Entry) -> String {
    serde_json::json!([entry.prefix, entry.treatment, entry.note]).to_string()
}

fn value(entry: &Entry) -> String {
    serde_json::json!(entry).to_string()
}

fn rows<'e>(entries: impl Iterator<Item = &'e Entry>) -> Rows {
    entries.map(|it| (key(it), value(it))).collect()
}

fn edits(before: &Rows, after: &Rows) -> Vec<Edit> {
    let owned = |(key, value): (&String, &String)| (key.clone(), value.clone());
    let set = after
        .iter()
        .filter(|(key, value)| before.get(*key) != Some(value));
    let removed = before.iter().filter(|(key, _)| !after.contains_key(*key));
    let set = set.map(owned).map(|(key, value)| Edit::Set { key, value });
    let removed = removed
        .map(owned)
        .map(|(key, value)| Edit::Remove { key, value });
    set.chain(removed).collect()
}
