//! Loaded lists as bytes, so that they outlive the files they came from.
//!
//! ```text
//! magic (8) | version (4, LE) | CRC-32 of the body (4, LE) | body (postcard)
//! ```

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use super::{List, Lists};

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

impl Lists {
    /// Holds each key only as a digest.
    pub fn to_bytes(&self) -> Vec<u8> {
        let paths: Vec<&OsStr> = self.paths.iter().map(|path| path.as_os_str()).collect();
        let header = [&MAGIC[..], &VERSION.to_le_bytes(), &[0; 4]].concat();
        let mut bytes = postcard::to_extend(&(&self.lists, paths), header)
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
        let (lists, paths): (BTreeMap<String, List>, Vec<OsString>) =
            postcard::from_bytes(body).map_err(|_| SnapshotError::Damaged)?;
        let paths = paths.into_iter().map(Into::into).collect();
        Ok(Self { lists, paths })
    }
}
