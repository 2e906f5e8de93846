//! The files that `[store]` names. Like pages they travel with the lists, so the unprivileged
//! process needs no right to read them.

use std::io;
use std::path::Path;

use url::Url;

use super::{List, ListError, Lists};
use crate::http::Store;
use crate::http::store::parse_url;
use crate::{file, text};

/// No list's name has a space in it.
const URLS: &str = "url of the store";
const AUTHORITIES: &str = "authorities of the store";
/// Room for a system's whole bundle of authorities.
const LARGEST_FILE: u64 = 1_000_000;

/// Each file's key among the lists, and its path as the policy has it.
pub(super) fn files(store: &Store) -> impl Iterator<Item = (&'static str, &Path)> {
    let named = [(URLS, &store.url_file), (AUTHORITIES, &store.ca_file)];
    named
        .into_iter()
        .filter_map(|(key, file)| Some((key, file.as_deref()?)))
}

pub(super) fn load(key: &str, path: &Path) -> Result<List, ListError> {
    let vet = |text: String| {
        if key == URLS {
            urls_in(&text)?;
        } else if !text.contains("-----BEGIN CERTIFICATE-----") {
            return Err(io::Error::other("it holds no certificate in PEM form"));
        }
        Ok(List::of_text(text))
    };
    let loaded = file::read_text(path, LARGEST_FILE).and_then(vet);
    loaded.map_err(|source| ListError::Store {
        path: path.to_owned(),
        source,
    })
}

fn urls_in(text: &str) -> io::Result<Vec<Url>> {
    let is_url = |line: &text::Line| !line.text.trim().is_empty() && !line.text.starts_with('#');
    let parse = |line: text::Line| {
        parse_url(line.text)
            .map_err(|fault| io::Error::other(format!("line {}: {fault}", line.number)))
    };
    let urls = text::lines(text).filter(is_url).map(parse);
    match urls.collect::<io::Result<Vec<_>>>()? {
        urls if urls.is_empty() => Err(io::Error::other("it holds no URL")),
        urls => Ok(urls),
    }
}

impl Lists {
    /// The store's `url`, or what its `url_file` holds.
    pub fn store_urls(&self, store: &Store) -> Vec<Url> {
        let from_file = self.text(URLS).and_then(|text| urls_in(text).ok());
        from_file.unwrap_or_else(|| store.urls.clone())
    }

    /// What the store's `ca_file` holds.
    pub fn store_authorities(&self) -> Option<&str> {
        self.text(AUTHORITIES)
    }
}
