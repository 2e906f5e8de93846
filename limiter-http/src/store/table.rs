//! A table of texts that all hosts edit, for the live `allow` and `deny` entries.

use std::collections::BTreeMap;
use std::sync::{LazyLock, mpsc};

use redis::Script;
use tokio::time::Instant;

use super::{BACKGROUND_TIMEOUT, Store, Unavailable};

static EDIT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("table.lua")));

pub enum Edit {
    Set {
        key: String,
        value: String,
    },
    /// Leaves the row if another host has given it a new value.
    Remove {
        key: String,
        value: String,
    },
}

pub struct Snapshot {
    /// Changes when the store loses the table, or its latest edits.
    pub origin: String,
    /// Changes with each edit.
    pub stamp: String,
    /// Whether `rows` is the whole table. Otherwise it has those that changed since the known stamp,
    /// and a removed one is empty.
    pub is_whole: bool,
    pub rows: BTreeMap<String, String>,
}

impl Store {
    /// Makes the edits as one step, and reads what has changed. Keys hold no line break. This blocks.
    pub fn edit_table(
        &self,
        name: &str,
        known: &str,
        edits: &[Edit],
    ) -> Result<Snapshot, Unavailable> {
        let mut call = EDIT.key(self.client.key(name));
        call.arg(known).arg(fastrand::u64(..));
        for edit in edits {
            match edit {
                Edit::Set { key, value } => call.arg("set").arg(key).arg(value),
                Edit::Remove { key, value } => call.arg("remove").arg(key).arg(value),
            };
        }
        let (client, (reply, replied)) = (self.client.clone(), mpsc::channel());
        self.spawn(async move {
            drop(
                reply.send(
                    client
                        .call(&call, Instant::now() + BACKGROUND_TIMEOUT)
                        .await,
                ),
            )
        });
        let (origin, stamp, is_whole, mut rows): (_, _, _, BTreeMap<String, String>) =
            replied.recv().unwrap_or(Err(Unavailable))?;
        rows.retain(|key, _| !key.starts_with('#'));
        Ok(Snapshot {
            is_whole,
            rows,
            origin,
            stamp,
        })
    }
}
