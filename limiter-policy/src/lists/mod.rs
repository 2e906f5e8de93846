//! The content of the files that a policy names: its lists and its resources.

mod collector;
mod error_reply;
mod geo;
mod json;
#[cfg_attr(not(feature = "jwt"), path = "jws/disabled.rs")]
mod jws;
mod keys;
mod load;
mod misplaced_key;
mod paths;
mod record;
mod resource;
mod row;
mod selector;
mod snapshot;
mod source;
mod statements;
mod table;
#[cfg(feature = "tls")]
mod tls;
mod value;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use geo::GeoSource;
pub use jws::JwtKeys;
pub use keys::{KeyList, Member};
use load::{BadLine, Quota, Ranges, too_many_entries};
pub use resource::Resource;
pub use selector::Selector;
pub use snapshot::SnapshotError;
pub use source::ListSource;
#[cfg(feature = "tls")]
pub use tls::crypto_provider;

use crate::text::TextError;
use crate::{AddressSet, Addresses, Policy};

/// The most prefixes and keys that all of a policy's lists may hold together.
pub const MAX_LIST_ENTRIES: usize = 5_000_000;

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error("cannot read {}, of the list `{list}`", path.display())]
    Read {
        list: String,
        path: PathBuf,
        source: io::Error,
    },
    #[error("{}:{line}, in the list `{list}`: {error}", path.display())]
    Line {
        list: String,
        path: PathBuf,
        line: usize,
        error: TextError,
    },
    #[error(
        "{}, of the list `{list}`, has no entries: it is empty, or only comments\n  \
         try: download it again, or take it out of [lists]",
        path.display()
    )]
    Empty { list: String, path: PathBuf },
    #[error("in the list `{list}`: {error}")]
    NoMatch { list: String, error: TextError },
    #[error("cannot use {}, {resource}", path.display())]
    Resource {
        resource: Resource,
        path: PathBuf,
        source: io::Error,
    },
}

/// Every list and resource of a policy. Cloning shares the entries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lists {
    lists: BTreeMap<String, List>,
    resources: BTreeMap<Resource, String>,
    paths: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct List {
    /// Prefixes or keys as they were listed, before any were merged.
    entries: usize,
    content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Content {
    Addresses(AddressSet),
    Keys(Arc<KeyList>),
}

impl Lists {
    /// Reads every list. Relative paths start at `base_dir`, which is usually [`base_dir`].
    pub fn load(policy: &Policy, base_dir: &Path) -> Result<Self, ListError> {
        let (lists, errors) = Self::default().reload(policy, base_dir);
        errors.into_iter().next().map_or(Ok(lists), Err)
    }

    /// Reads the files again, for the policy that these lists were loaded for. A list or resource
    /// that no longer loads keeps its content, and its error is returned.
    pub fn reload(&self, policy: &Policy, base_dir: &Path) -> (Self, Vec<ListError>) {
        let (mut new, mut errors) = (Self::default(), Vec::new());
        for (name, source) in &policy.lists {
            let limit = MAX_LIST_ENTRIES.saturating_sub(new.total_entries());
            let list = List::load(name, source, base_dir, limit, policy.folds_list(name))
                .map_err(|error| errors.push(error));
            let list = list.ok().or_else(|| self.lists.get(name).cloned());
            new.lists.extend(list.map(|list| (name.clone(), list)));
            new.paths
                .extend(source.paths().map(|it| paths::root(base_dir, it)));
        }
        for (resource, file) in policy.resources() {
            let path = base_dir.join(file);
            let text = resource.load(&path).map_err(|source| {
                let (resource, path) = (resource.clone(), path.clone());
                errors.push(ListError::Resource {
                    resource,
                    path,
                    source,
                });
            });
            let text = text.ok().or_else(|| self.resources.get(&resource).cloned());
            new.resources.extend(text.map(|text| (resource, text)));
            new.paths.push(path);
        }
        #[cfg(feature = "tls")]
        errors.extend(new.check_key_pairs(self, policy, base_dir));
        (new, errors)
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
            .map(|(name, list)| (name.as_str(), list.entries))
    }

    pub fn total_entries(&self) -> usize {
        self.counts().map(|(_, entries)| entries).sum()
    }

    /// The files and folders that the lists come from.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}

impl Policy {
    /// Every file that [`Lists::load`] would read now. Watch these to know when to reload.
    pub fn files(&self, base_dir: &Path) -> Vec<PathBuf> {
        let entries = self.lists.values().flat_map(ListSource::paths);
        let expand = |it| paths::expand(base_dir, it).unwrap_or_else(|_| vec![base_dir.join(it)]);
        let resources = self.resources().map(|(_, file)| base_dir.join(file));
        entries.flat_map(expand).chain(resources).collect()
    }
}

/// The folder that a policy file's relative paths start at.
pub fn base_dir(policy_path: &Path) -> &Path {
    policy_path.parent().unwrap_or(Path::new(""))
}
