//! A policy's named lists, read from their files.

mod json;
mod keys;
mod lines;
mod page;
mod record;
mod snapshot;
mod store;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use keys::{KeyList, Member};
use serde::{Deserialize, Serialize};
pub use snapshot::SnapshotError;

use crate::text::{AddressRange, TextError, format_count};
use crate::{AddressSet, Addresses, ListSource, Policy, file};

/// The most prefixes and keys that all of a policy's lists may hold together.
pub const MAX_LIST_ENTRIES: usize = 5_000_000;
/// Room for that many prefixes in the wordiest published JSON.
const LARGEST_FILE: u64 = 1_000_000_000;

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error("cannot read {}, of the list `{list}`", path.display())]
    Read {
        list: String,
        path: PathBuf,
        source: io::Error,
    },
    #[error("{}:{line}, in the list `{list}`: {fault}", path.display())]
    Line {
        list: String,
        path: PathBuf,
        line: usize,
        fault: TextError,
    },
    #[error(
        "{}, of the list `{list}`, has no entries: it is empty, or only comments\n  \
         try: download it again, or take it out of [lists]",
        path.display()
    )]
    Empty { list: String, path: PathBuf },
    #[error("cannot read {}, the page of the rule `{rule}`", path.display())]
    Page {
        rule: String,
        path: PathBuf,
        source: io::Error,
    },
    #[error("cannot use {}, which [store] names", path.display())]
    Store { path: PathBuf, source: io::Error },
}

/// A fault on one line of a list file, counted from 1.
struct BadLine {
    line: usize,
    fault: TextError,
}

/// Every list of a policy. Cloning shares the entries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lists {
    lists: BTreeMap<String, List>,
    paths: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct List {
    /// Prefixes or keys as they were listed, before any were merged.
    entries: usize,
    content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Content {
    Addresses(AddressSet),
    Keys(Arc<KeyList>),
    /// A page, or a file of the store's.
    Text(String),
}

impl Lists {
    /// Reads every list. Relative paths start at `base_dir`, which is usually [`base_dir`].
    pub fn load(policy: &Policy, base_dir: &Path) -> Result<Self, ListError> {
        Self::load_with(policy, base_dir, |_, error| Err(error))
    }

    /// Reads the files again, for the policy that these lists were loaded for. A list that no
    /// longer loads keeps its entries, and its error is returned.
    pub fn reload(&self, policy: &Policy, base_dir: &Path) -> (Self, Vec<ListError>) {
        let mut errors = Vec::new();
        let loaded = Self::load_with(policy, base_dir, |name, error| match self.lists.get(name) {
            Some(last_good) => {
                errors.push(error);
                Ok(last_good.clone())
            }
            None => Err(error),
        });
        let lists = loaded.unwrap_or_else(|error| {
            errors.push(error);
            self.clone()
        });
        (lists, errors)
    }

    fn load_with(
        policy: &Policy,
        base_dir: &Path,
        mut recover: impl FnMut(&str, ListError) -> Result<List, ListError>,
    ) -> Result<Self, ListError> {
        let mut loaded = Self::default();
        for (name, source) in &policy.lists {
            let (ListSource::Addresses { files, .. } | ListSource::Keys { files }) = source;
            let paths: Vec<PathBuf> = files.iter().map(|file| base_dir.join(file)).collect();
            let room = MAX_LIST_ENTRIES.saturating_sub(loaded.total_entries());
            let list = List::load(name, source, &paths, room).or_else(|e| recover(name, e))?;
            loaded.lists.insert(name.clone(), list);
            loaded.paths.extend(paths);
        }
        for rule in &policy.http {
            let Some(file) = &rule.wording.page else {
                continue;
            };
            let (key, path) = (page::key(&rule.name), base_dir.join(file));
            let page = page::load(&rule.name, &path).or_else(|e| recover(&key, e))?;
            loaded.lists.insert(key, page);
            loaded.paths.push(path);
        }
        for (key, file) in policy.store.iter().flat_map(store::files) {
            let path = base_dir.join(file);
            let text = store::load(key, &path).or_else(|e| recover(key, e))?;
            loaded.lists.insert(key.to_owned(), text);
            loaded.paths.push(path);
        }
        Ok(loaded)
    }

    /// The list of addresses with this name (without the `@`).
    pub fn get(&self, name: &str) -> Option<&AddressSet> {
        match &self.lists.get(name)?.content {
            Content::Addresses(set) => Some(set),
            _ => None,
        }
    }

    /// The list of keys with this name.
    pub fn keys(&self, name: &str) -> Option<&Arc<KeyList>> {
        match &self.lists.get(name)?.content {
            Content::Keys(keys) => Some(keys),
            _ => None,
        }
    }

    /// The `page` of the HTTP rule with this name.
    pub fn page(&self, rule: &str) -> Option<&str> {
        self.text(&page::key(rule))
    }

    fn text(&self, key: &str) -> Option<&str> {
        match &self.lists.get(key)?.content {
            Content::Text(text) => Some(text),
            _ => None,
        }
    }

    /// All that `addresses` names. A single list is shared, not copied.
    pub fn resolve(&self, addresses: &Addresses) -> AddressSet {
        let written: AddressSet = addresses.prefixes.iter().copied().collect();
        let named = addresses.lists.iter().filter_map(|name| self.get(name));
        AddressSet::union(named.chain([&written]))
    }

    /// Each list's name, and how many prefixes or keys it was given.
    pub fn counts(&self) -> impl Iterator<Item = (&str, usize)> {
        self.lists
            .iter()
            .filter(|(_, list)| !matches!(list.content, Content::Text(_)))
            .map(|(name, list)| (name.as_str(), list.entries))
    }

    pub fn total_entries(&self) -> usize {
        self.counts().map(|(_, entries)| entries).sum()
    }

    /// The files that the lists come from.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}

/// The folder that a policy file's relative paths start at.
pub fn base_dir(policy_path: &Path) -> &Path {
    policy_path.parent().unwrap_or(Path::new(""))
}

impl List {
    fn of_text(text: String) -> Self {
        Self {
            entries: 0,
            content: Content::Text(text),
        }
    }

    fn load(
        name: &str,
        source: &ListSource,
        paths: &[PathBuf],
        room: usize,
    ) -> Result<Self, ListError> {
        let mut quota = Quota { used: 0, room };
        let content = match source {
            ListSource::Addresses { prefixes, .. } => {
                let mut ranges = Ranges::default();
                for path in paths {
                    read_file(name, path, &mut quota, |text, quota| {
                        let sink = &mut Sink {
                            ranges: &mut ranges,
                            quota,
                        };
                        if text.trim_start().starts_with(['{', '[']) {
                            json::read(text, sink)
                        } else {
                            lines::read(text, sink)
                        }
                    })?;
                }
                quota.used += prefixes.len();
                for prefix in prefixes {
                    ranges.push(AddressRange::of_prefix(*prefix));
                }
                Content::Addresses(AddressSet::from_ranges(ranges.v4, ranges.v6))
            }
            ListSource::Keys { .. } => {
                let mut keys = KeyList::default();
                for path in paths {
                    read_file(name, path, &mut quota, |text, quota| keys.read(text, quota))?;
                }
                Content::Keys(Arc::new(keys))
            }
        };
        Ok(Self {
            entries: quota.used,
            content,
        })
    }
}

fn read_file(
    list: &str,
    path: &Path,
    quota: &mut Quota,
    read: impl FnOnce(&str, &mut Quota) -> Result<(), BadLine>,
) -> Result<(), ListError> {
    let (list, path) = (list.to_owned(), path.to_owned());
    let bytes = match file::read(&path, LARGEST_FILE) {
        Ok(bytes) => bytes,
        Err(source) => return Err(ListError::Read { list, path, source }),
    };
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let before = quota.used;
    match read(&text, quota) {
        Err(BadLine { line, fault }) => Err(ListError::Line {
            list,
            path,
            line,
            fault,
        }),
        Ok(()) if quota.used == before => Err(ListError::Empty { list, path }),
        Ok(()) => Ok(()),
    }
}

/// Counts one list's entries against what the earlier lists left of the limit.
struct Quota {
    used: usize,
    room: usize,
}

impl Quota {
    #[inline]
    fn take(&mut self, entries: usize) -> Result<(), TextError> {
        self.used += entries;
        if self.used > self.room {
            let limit = format_count(MAX_LIST_ENTRIES as u64);
            return Err(TextError::new(
                format!("the lists pass the limit of {limit} entries here"),
                "drop a list, or merge neighbouring addresses into wider prefixes",
            ));
        }
        Ok(())
    }
}

#[derive(Default)]
struct Ranges {
    v4: Vec<(u32, u32)>,
    v6: Vec<(u128, u128)>,
}

impl Ranges {
    #[inline]
    fn push(&mut self, range: AddressRange) {
        match range {
            AddressRange::V4(first, last) => self.v4.push((first, last)),
            AddressRange::V6(first, last) => self.v6.push((first, last)),
        }
    }
}

/// Where the readers put what they find.
struct Sink<'a> {
    ranges: &'a mut Ranges,
    quota: &'a mut Quota,
}

impl Sink<'_> {
    #[inline]
    fn add(&mut self, range: AddressRange) -> Result<(), TextError> {
        self.ranges.push(range);
        self.quota.take(range.prefix_count())
    }
}
