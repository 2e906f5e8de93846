//! Reads a user's file whole, up to a limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::text::format_size;

pub(crate) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let stated = file.metadata()?.len();
    let mut bytes = Vec::new();
    if stated <= limit {
        bytes.reserve_exact(stated as usize + 1);
        // A pipe or a device states no size.
        file.take(limit + 1).read_to_end(&mut bytes)?;
    }
    if stated.max(bytes.len() as u64) > limit {
        let cause = format!("it is larger than the limit of {}", format_size(limit));
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

/// UTF-8, or UTF-16 with a byte order mark.
pub(crate) fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(&read(path, limit)?) {
        (_, _, true) => Err(io::Error::other("it is not UTF-8 text: save it as that")),
        (text, ..) => Ok(text.into_owned()),
    }
}
