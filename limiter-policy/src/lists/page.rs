//! The pages that HTTP rules give to refused browsers. They travel with the lists, which makes
//! those all of the files that a policy names.

use std::io;
use std::path::Path;

use super::{Content, List, ListError};
use crate::file;

/// Behind nginx a page travels in a header.
const LARGEST_PAGE: u64 = 32_000;

/// No list's name has a space in it.
pub(super) fn key(rule: &str) -> String {
    format!("page of {rule}")
}

pub(super) fn read_text(path: &Path, largest: u64) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(&file::read(path, largest)?) {
        (_, _, true) => Err(io::Error::other("it is not UTF-8 text: save it as that")),
        (text, ..) if text.trim().is_empty() => Err(io::Error::other("it is empty")),
        (text, ..) => Ok(text.into_owned()),
    }
}

pub(super) fn load(rule: &str, path: &Path) -> Result<List, ListError> {
    match read_text(path, LARGEST_PAGE) {
        Ok(text) => Ok(List {
            entries: 0,
            content: Content::Page(text),
        }),
        Err(source) => Err(ListError::Page {
            rule: rule.to_owned(),
            path: path.to_owned(),
            source,
        }),
    }
}
