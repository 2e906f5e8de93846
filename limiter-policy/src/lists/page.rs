//! The pages that HTTP rules give to refused browsers. They travel with the lists, which makes
//! those all of the files that a policy names.

use std::io;
use std::path::Path;

use super::{List, ListError};
use crate::file;

/// Behind nginx a page travels in a header.
const LARGEST_PAGE: u64 = 32_000;

/// No list's name has a space in it.
pub(super) fn key(rule: &str) -> String {
    format!("page of {rule}")
}

pub(super) fn load(rule: &str, path: &Path) -> Result<List, ListError> {
    let loaded = file::read_text(path, LARGEST_PAGE).and_then(|text| match text.trim() {
        "" => Err(io::Error::other("it is empty")),
        _ => Ok(List::of_text(text)),
    });
    loaded.map_err(|source| ListError::Page {
        rule: rule.to_owned(),
        path: path.to_owned(),
        source,
    })
}
