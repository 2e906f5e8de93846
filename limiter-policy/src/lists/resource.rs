//! The files other than lists that a policy names. They are loaded, watched and saved with the
//! lists, so the unprivileged process needs no permission to read them.

use std::path::Path;
use std::{fmt, io};

use url::Url;

use super::{JwtKeys, Lists};
use crate::auto::parse_webhook;
use crate::http::Store;
use crate::http::store::parse_url;
use crate::text::TextError;
use crate::{Auto, Policy, file, text};

/// Behind nginx a page is sent in a header.
const MAX_PAGE_BYTES: u64 = 32_000;
/// Enough for a system's whole CA bundle.
const MAX_FILE_BYTES: u64 = 1_000_000;

/// A text file that a policy names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Resource {
    /// The `page` of the rule or waiting room with this name.
    Page(String),
    StoreUrls,
    StoreCa,
    Webhook,
    Jwks,
    JwtKey,
    /// The files of the entry of `[proxy]`'s `tls` with this index.
    TlsCert(usize),
    TlsKey(usize),
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Page(owner) => write!(f, "the `page` of `{owner}`"),
            Self::StoreUrls => f.write_str("the `url_file` of [store]"),
            Self::StoreCa => f.write_str("the `ca_file` of [store]"),
            Self::Webhook => f.write_str("the `webhook_file` of [auto]"),
            Self::Jwks => f.write_str("the `jwks_file` of [jwt]"),
            Self::JwtKey => f.write_str("the `key_file` of [jwt]"),
            Self::TlsCert(_) => f.write_str("a `cert_file` of [proxy]"),
            Self::TlsKey(_) => f.write_str("a `key_file` of [proxy]"),
        }
    }
}

impl Resource {
    /// Reads and validates the file.
    pub(super) fn load(&self, path: &Path) -> io::Result<String> {
        let limit = match self {
            Self::Page(_) => MAX_PAGE_BYTES,
            _ => MAX_FILE_BYTES,
        };
        let text = file::read_text(file::open(path)?, limit)?;
        match self {
            Self::Page(_) if text.trim().is_empty() => Err(io::Error::other("it is empty")),
            Self::StoreUrls => urls_in(&text, parse_url).map(|_| text),
            Self::Webhook => match urls_in(&text, parse_webhook)?.len() {
                1 => Ok(text),
                _ => Err(io::Error::other("it holds more than one URL")),
            },
            Self::Jwks => JwtKeys::from_jwks(&text).map(|_| text),
            Self::JwtKey => JwtKeys::from_key_file(&text).map(|_| text),
            Self::StoreCa if !text.contains("-----BEGIN CERTIFICATE-----") => {
                Err(io::Error::other("it holds no certificate in PEM form"))
            }
            _ => Ok(text),
        }
    }
}

impl Policy {
    /// Each resource, and its path as the policy has it.
    pub(super) fn resources(&self) -> impl Iterator<Item = (Resource, &Path)> {
        let pages = self
            .http
            .iter()
            .map(|rule| (&rule.name, &rule.wording.page));
        let pages = pages.chain(self.rooms.iter().map(|room| (&room.name, &room.page)));
        let pages = pages.map(|(name, page)| (Resource::Page(name.clone()), page));
        let store = self.store.iter().flat_map(|it| {
            [
                (Resource::StoreUrls, &it.url_file),
                (Resource::StoreCa, &it.ca_file),
            ]
        });
        let tls = self.proxy.iter().flat_map(|it| it.tls.iter().enumerate());
        let tls = tls.flat_map(|(index, files)| {
            [
                (Resource::TlsCert(index), &*files.cert_file),
                (Resource::TlsKey(index), &*files.key_file),
            ]
        });
        let webhook = (self.auto.iter()).map(|it| (Resource::Webhook, &it.webhook_file));
        (pages.chain(store).chain(webhook))
            .filter_map(|(resource, path)| Some((resource, path.as_deref()?)))
            .chain(tls)
            .chain(self.jwt.iter().map(|it| (it.resource.clone(), &*it.file)))
    }
}

fn urls_in(text: &str, parse_url: fn(&str) -> Result<Url, TextError>) -> io::Result<Vec<Url>> {
    let is_url = |line: &text::Line| !line.text.trim().is_empty() && !line.text.starts_with('#');
    let parse = |line: text::Line| {
        parse_url(line.text)
            .map_err(|error| io::Error::other(format!("line {}: {error}", line.number)))
    };
    let urls = text::lines(text).filter(is_url).map(parse);
    match urls.collect::<io::Result<Vec<_>>>()? {
        urls if urls.is_empty() => Err(io::Error::other("it holds no URL")),
        urls => Ok(urls),
    }
}

impl Lists {
    /// The file's content, if the policy names one.
    pub fn resource(&self, resource: &Resource) -> Option<&str> {
        self.resources.get(resource).map(String::as_str)
    }

    /// The `page` of the rule or waiting room with this name.
    pub fn page(&self, owner: &str) -> Option<&str> {
        self.resource(&Resource::Page(owner.to_owned()))
    }

    /// The store's `url`, or what its `url_file` holds.
    pub fn store_urls(&self, store: &Store) -> Vec<Url> {
        let text = self.resource(&Resource::StoreUrls);
        let from_file = text.and_then(|text| urls_in(text, parse_url).ok());
        from_file.unwrap_or_else(|| store.urls.clone())
    }

    /// The `webhook` of `[auto]`, or what its `webhook_file` holds.
    pub fn webhook(&self, auto: &Auto) -> Option<Url> {
        let text = self.resource(&Resource::Webhook);
        let from_file = text.and_then(|text| urls_in(text, parse_webhook).ok()?.pop());
        from_file.or_else(|| auto.webhook.clone())
    }

    /// What the `jwks_file` or `key_file` of `[jwt]` holds.
    pub fn jwt_keys(&self) -> Option<JwtKeys> {
        match self.resource(&Resource::Jwks) {
            Some(text) => JwtKeys::from_jwks(text).ok(),
            None => JwtKeys::from_key_file(self.resource(&Resource::JwtKey)?).ok(),
        }
    }

    /// What the store's `ca_file` holds.
    pub fn store_authorities(&self) -> Option<&str> {
        self.resource(&Resource::StoreCa)
    }
}
