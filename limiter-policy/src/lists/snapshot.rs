//! Loaded lists as bytes, so that they outlive the files they came from.
//!
//! ```text
//! magic (8) | version (4, LE) | CRC-32 of the body (4, LE) | body (postcard)
//! ```

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Content, KeyList, List, Lists, Resource};
use crate::AddressSet;

const MAGIC: &[u8; 8] = b"LIMLISTS";
const VERSION: u32 = 1;
const HEADER: usize = 16;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SnapshotError {
    #[error("the saved lists are damaged")]
    Damaged,
    #[error("the saved lists have layout version {0}, and this build reads version {VERSION}")]
    Version(u32),
}

/// The body maps each name to a count of entries and one of these.
#[derive(Serialize, Deserialize)]
enum Stored {
    Addresses(AddressSet),
    Keys(Arc<KeyList>),
    Resource(String),
}

impl Resource {
    /// No list's name has a space in it.
    fn stored_name(&self) -> String {
        match self {
            Self::Page(owner) => format!("page of {owner}"),
            Self::StoreUrls => "url of the store".to_owned(),
            Self::StoreCa => "authorities of the store".to_owned(),
            Self::Webhook => "url of the webhook".to_owned(),
            Self::Jwks => "key set of the tokens".to_owned(),
            Self::JwtKey => "key of the tokens".to_owned(),
            Self::TlsCert(index) => format!("certificate {index}"),
            Self::TlsKey(index) => format!("private key {index}"),
        }
    }

    fn from_stored_name(name: &str) -> Option<Self> {
        let last = name.rsplit(' ').next()?;
        let (page, index) = (Self::Page(last.to_owned()), last.parse().unwrap_or(0));
        let mut candidates = [
            page,
            Self::StoreUrls,
            Self::StoreCa,
            Self::Webhook,
            Self::Jwks,
            Self::JwtKey,
            Self::TlsCert(index),
            Self::TlsKey(index),
        ]
        .into_iter();
        candidates.find(|it| it.stored_name() == name)
    }
}

impl Lists {
    /// Holds each key only as a digest.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut stored = BTreeMap::new();
        for (name, list) in &self.lists {
            let content = match list.content.clone() {
                Content::Addresses(set) => Stored::Addresses(set),
                Content::Keys(keys) => Stored::Keys(keys),
            };
            stored.insert(name.clone(), (list.entries, content));
        }
        for (resource, text) in &self.resources {
            stored.insert(resource.stored_name(), (0, Stored::Resource(text.clone())));
        }
        let paths: Vec<&OsStr> = self.paths.iter().map(|path| path.as_os_str()).collect();
        let header = [&MAGIC[..], &VERSION.to_le_bytes(), &[0; 4]].concat();
        let mut bytes = postcard::to_extend(&(stored, paths), header)
            .expect("a vector always has room, and every collection knows its length");
        let checksum = crc32fast::hash(&bytes[HEADER..]);
        bytes[HEADER - 4..HEADER].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SnapshotError> {
        let parts = || {
            let (version, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            let (checksum, body) = rest.split_first_chunk()?;
            Some((
                u32::from_le_bytes(*version),
                u32::from_le_bytes(*checksum),
                body,
            ))
        };
        let (version, checksum, body) = parts().ok_or(SnapshotError::Damaged)?;
        if version != VERSION {
            return Err(SnapshotError::Version(version));
        }
        if checksum != crc32fast::hash(body) {
            return Err(SnapshotError::Damaged);
        }
        let (stored, paths): (BTreeMap<String, (usize, Stored)>, Vec<OsString>) =
            postcard::from_bytes(body).map_err(|_| SnapshotError::Damaged)?;
        let mut lists = Self::default();
        lists.paths.extend(paths.into_iter().map(Into::into));
        for (name, (entries, content)) in stored {
            let content = match content {
                Stored::Addresses(set) => Content::Addresses(set),
                Stored::Keys(keys) => Content::Keys(keys),
                Stored::Resource(text) => {
                    let resource = Resource::from_stored_name(&name);
                    lists
                        .resources
                        .insert(resource.ok_or(SnapshotError::Damaged)?, text);
                    continue;
                }
            };
            lists.lists.insert(name, List { entries, content });
        }
        Ok(lists)
    }
}
