//! Loads one list from its files, whole or not at all.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::collector::Collector;
use super::{
    Content, KeyList, List, ListError, ListSource, MAX_LIST_ENTRIES, Selector, json, paths,
    statements, table,
};
use crate::text::{AddressRange, Line, TextError, format_count, lines, quoted, series};
use crate::{AddressSet, file};

/// Enough for the most entries in the wordiest published JSON.
const MAX_FILE_BYTES: u64 = 1_000_000_000;

/// An error in a list file.
pub(super) struct BadLine {
    /// Its distance in bytes from the end of the file, which a reader knows without counting lines.
    from_end: usize,
    pub error: TextError,
}

impl BadLine {
    pub fn new(from_end: usize, error: TextError) -> Self {
        Self { from_end, error }
    }
}

impl Line<'_> {
    pub(super) fn error(&self, error: TextError) -> BadLine {
        BadLine::new(self.onward.len(), error)
    }
}

impl List {
    /// `limit` is what the earlier lists left of [`MAX_LIST_ENTRIES`].
    pub(super) fn load(
        name: &str,
        source: &ListSource,
        base_dir: &Path,
        limit: usize,
        folds_keys: bool,
    ) -> Result<Self, ListError> {
        let (loader, mut quota) = (Loader { name, base_dir }, Quota { used: 0, limit });
        let content = match source {
            ListSource::Addresses {
                prefixes,
                files,
                selector,
                geo,
            } => {
                let mut ranges = loader.address_files(files, selector, &mut quota)?;
                if let Some(geo) = geo {
                    let path = base_dir.join(&geo.mmdb);
                    let loaded = geo.load(&loader.read(&path)?, &mut ranges, &mut quota);
                    loaded.map_err(|error| loader.cannot_read(&path, error))?;
                }
                quota.used += prefixes.len();
                prefixes
                    .iter()
                    .for_each(|it| ranges.push(AddressRange::of_prefix(*it)));
                Content::Addresses(ranges.into_set())
            }
            // A plan with no customers is normal, so these files may be empty.
            ListSource::Keys { files } => {
                let mut keys = KeyList::default();
                for entry in files {
                    for path in loader.expand(entry)? {
                        loader.parse(&path, |text| keys.read(text, folds_keys, &mut quota))?;
                    }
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

struct Loader<'a> {
    name: &'a str,
    base_dir: &'a Path,
}

impl Loader<'_> {
    fn cannot_read(&self, path: &Path, source: io::Error) -> ListError {
        let (list, path) = (self.name.to_owned(), path.to_owned());
        ListError::Read { list, path, source }
    }

    fn expand(&self, entry: &Path) -> Result<Vec<PathBuf>, ListError> {
        let paths = paths::expand(self.base_dir, entry);
        paths.map_err(|error| self.cannot_read(&self.base_dir.join(entry), error))
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>, ListError> {
        let bytes = file::open(path).and_then(|it| file::read(it, MAX_FILE_BYTES));
        bytes.map_err(|error| self.cannot_read(path, error))
    }

    fn parse<T>(
        &self,
        path: &Path,
        parse: impl FnOnce(&str) -> Result<T, BadLine>,
    ) -> Result<T, ListError> {
        let bytes = self.read(path)?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        parse(&text).map_err(|BadLine { from_end, error }| ListError::Line {
            list: self.name.to_owned(),
            path: path.to_owned(),
            line: lines(&text)
                .take_while(|it| it.onward.len() >= from_end)
                .count()
                .max(1),
            error,
        })
    }

    fn address_files(
        &self,
        files: &[PathBuf],
        selector: &Selector,
        quota: &mut Quota,
    ) -> Result<Ranges, ListError> {
        let (mut ranges, list) = (Ranges::default(), self.name.to_owned());
        let mut values_seen = vec![BTreeSet::new(); selector.conditions.len()];
        for entry in files {
            let paths = self.expand(entry)?;
            if paths.is_empty() {
                let error = io::Error::new(io::ErrorKind::NotFound, "no file matches it");
                return Err(self.cannot_read(&self.base_dir.join(entry), error));
            }
            for path in paths {
                let has_entries = self.parse(&path, |text| {
                    let mut collector = Collector::new(selector, quota);
                    if is_json(text) {
                        json::read(text, &mut collector)?;
                    } else if selector.conditions.is_empty() && statements::detect(text) {
                        statements::read(text, &mut collector)?;
                    } else {
                        table::read(text, &mut collector)?;
                    }
                    for (all, seen) in values_seen.iter_mut().zip(&collector.values_seen) {
                        all.extend(seen.iter().cloned());
                    }
                    collector.finish(&mut ranges)
                })?;
                if !has_entries {
                    return Err(ListError::Empty { list, path });
                }
            }
        }
        if quota.used == 0 && !selector.conditions.is_empty() {
            let wanted = series(selector.conditions.iter().map(|it| it.in_words()), "and");
            let choices = selector
                .conditions
                .iter()
                .zip(values_seen)
                .map(|(condition, seen)| {
                    let values = series(seen.iter().take(40).map(|it| quoted(it)), "and");
                    format!("values of {} include {values}", quoted(&condition.field))
                });
            let help = format!("check `where`: {}", Vec::from_iter(choices).join("; "));
            let error = TextError::new(format!("there is no entry where {wanted}"), help);
            return Err(ListError::NoMatch { list, error });
        }
        Ok(ranges)
    }
}

/// A text list may start with a bracket too, as in `[2001:db8::1]:443`.
fn is_json(text: &str) -> bool {
    let text = text.trim_start();
    let is_peer = || {
        text.split_once(']')
            .is_some_and(|it| it.0[1..].parse::<std::net::Ipv6Addr>().is_ok())
    };
    text.starts_with('{') || (text.starts_with('[') && !is_peer())
}

/// Counts one list's entries.
pub(super) struct Quota {
    pub used: usize,
    limit: usize,
}

impl Quota {
    #[inline]
    pub fn take(&mut self, entries: usize) -> Result<(), TextError> {
        self.used += entries;
        if self.used > self.limit {
            Err(too_many_entries())
        } else {
            Ok(())
        }
    }
}

pub(super) fn too_many_entries() -> TextError {
    let limit = format_count(MAX_LIST_ENTRIES as u64);
    TextError::new(
        format!("the lists pass the limit of {limit} entries here"),
        "drop a list, or merge neighbouring addresses into wider prefixes",
    )
}

#[derive(Clone, Default)]
pub(super) struct Ranges {
    pub v4: Vec<(u32, u32)>,
    pub v6: Vec<(u128, u128)>,
}

impl Ranges {
    #[inline]
    pub fn push(&mut self, range: AddressRange) {
        match range {
            AddressRange::V4(first, last) => self.v4.push((first, last)),
            AddressRange::V6(first, last) => self.v6.push((first, last)),
        }
    }

    pub fn append(&mut self, mut other: Self) {
        // Keeps the larger buffer, so that a single large file is not copied.
        if other.v4.len() + other.v6.len() > self.v4.len() + self.v6.len() {
            std::mem::swap(self, &mut other);
        }
        self.v4.append(&mut other.v4);
        self.v6.append(&mut other.v6);
    }

    pub fn into_set(self) -> AddressSet {
        AddressSet::from_ranges(self.v4, self.v6)
    }
}
