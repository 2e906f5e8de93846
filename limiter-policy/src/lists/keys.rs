//! Lists of API keys and the like. Only a digest of each key is kept.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use hex::FromHex;
use serde::{Deserialize, Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::{BadLine, Quota, misplaced_key};
use crate::http::fold;
use crate::text::{TextError, lines};

const SEPARATORS: [char; 4] = [' ', '\t', ',', ';'];
/// Sets the digest of a case-folded key apart, so that only a rule that folds can find it.
const FOLDED: &[u8] = b"\0folded\0";

#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyList {
    #[serde(serialize_with = "in_order")]
    customers: Customers,
}

type Customers = HashMap<[u8; 16], Option<Box<str>>>;

/// A policy's id is a digest of these bytes, so the same keys must always give the same ones.
fn in_order<S: Serializer>(customers: &Customers, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(BTreeMap::from_iter(customers))
}

/// A listed key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member<'a> {
    /// The name beside the key. Several keys may share one.
    pub customer: Option<&'a str>,
}

impl KeyList {
    pub fn get(&self, key: &[u8]) -> Option<Member<'_>> {
        let customer = self.customers.get(&digest(key))?.as_deref();
        Some(Member { customer })
    }

    /// Looks up a key that has been through [`fold`].
    pub fn get_folded(&self, key: &[u8]) -> Option<Member<'_>> {
        (self.get(key)).or_else(|| self.get(&[FOLDED, key].concat()))
    }

    /// Whether a key has this name beside it. It reads the whole list.
    pub fn has_customer(&self, name: &str) -> bool {
        self.customers().any(|it| it == name)
    }

    /// The name beside each key that has one, in no order.
    pub fn customers(&self) -> impl Iterator<Item = &str> {
        self.customers.values().flatten().map(|name| &**name)
    }

    /// The old and the new name of each key that `earlier` has under another name.
    pub fn renamed_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        earlier.customers.iter().filter_map(|(digest, old)| {
            let (old, new) = (old.as_deref()?, self.customers.get(digest)?.as_deref()?);
            (old != new).then_some((old, new))
        })
    }

    pub fn len(&self) -> usize {
        self.customers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.customers.is_empty()
    }

    /// Adds lines of `key [customer]`. No error quotes its line, which holds a secret.
    pub(super) fn read(
        &mut self,
        text: &str,
        folds: bool,
        quota: &mut Quota,
    ) -> Result<(), BadLine> {
        let (mut has_keys, mut has_header) = (false, false);
        // Set by a header with more columns than the key and the customer.
        let mut delimiter = None;
        for line in lines(text) {
            let entry = parse_line(line.text, delimiter).map_err(|error| line.error(error))?;
            let Some((key, customer)) = entry else {
                continue;
            };
            // No heading or title may become a key, which anyone could guess.
            let is_header = heads_keys(key) || key.eq_ignore_ascii_case("api");
            let heads_another_column = || {
                !key.contains(|c: char| c.is_ascii_digit())
                    && customer.is_some_and(|rest| rest.split(SEPARATORS).any(heads_keys))
            };
            let is_misplaced = match has_keys {
                true => is_header,
                false => !is_header && heads_another_column(),
            };
            if is_misplaced && !has_header {
                return Err(line.error(TextError::new(
                    "this looks like a header, and what stands before its keys would count as keys",
                    "put the keys in the first column, and start each line of a title with `#`",
                )));
            }
            if is_header {
                has_header = true;
                delimiter = [',', ';', '\t']
                    .into_iter()
                    .find(|it| line.text.matches(*it).count() > 1);
                continue;
            }
            has_keys = true;
            let words = customer
                .unwrap_or_default()
                .split(SEPARATORS)
                .map(|it| it.trim_matches('"'));
            misplaced_key::check(key, &Vec::from_iter(words.filter(|it| !it.is_empty())))
                .map_err(|error| line.error(error))?;
            self.insert(key, customer, folds)
                .map_err(|error| line.error(error))?;
            quota.take(1).map_err(|error| line.error(error))?;
        }
        Ok(())
    }

    /// 64 hex digits without `sha256:` may be a key or a digest, so they stand for both.
    fn insert(&mut self, key: &str, customer: Option<&str>, folds: bool) -> Result<(), TextError> {
        let labelled = key
            .split_once(':')
            .filter(|it| it.0.eq_ignore_ascii_case("sha256"));
        let given = <[u8; 32]>::from_hex(labelled.map_or(key, |(_, digits)| digits)).ok();
        if labelled.is_some() && given.is_none() {
            return Err(TextError::new(
                "`sha256:` is not followed by 64 hex digits",
                "make them with `printf %s KEY | sha256sum`",
            ));
        }
        // sha256sum writes `-` beside the digest of its standard input.
        let customer = customer.filter(|name| given.is_none() || !matches!(*name, "-" | "*-"));
        let own = labelled.is_none().then(|| digest(key.as_bytes()));
        for digest in own.into_iter().chain(given.map(shortened)) {
            let earlier = self.customers.insert(digest, customer.map(Box::from));
            if earlier.is_some_and(|earlier| earlier.as_deref() != customer) {
                return Err(TextError::new(
                    "this key is already listed for another customer",
                    "remove one of the two lines",
                ));
            }
        }
        if folds && labelled.is_none() {
            let folded = digest(&[FOLDED, &fold(key.as_bytes())].concat());
            (self.customers.entry(folded)).or_insert_with(|| customer.map(Box::from));
        }
        Ok(())
    }
}

impl fmt::Debug for KeyList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyList({} digests)", self.len())
    }
}

fn digest(key: &[u8]) -> [u8; 16] {
    shortened(Sha256::digest(key).into())
}

fn shortened(whole: [u8; 32]) -> [u8; 16] {
    std::array::from_fn(|index| whole[index])
}

/// Whether `word` is a usual name for a column of keys.
fn heads_keys(word: &str) -> bool {
    const NAMES: [&str; 14] = [
        "key",
        "keys",
        "token",
        "tokens",
        "apikey",
        "api_key",
        "api-key",
        "x-api-key",
        "api_token",
        "access_token",
        "sha256",
        "digest",
        "hash",
        "key_hash",
    ];
    let word = word.trim_matches('"');
    NAMES.iter().any(|name| name.eq_ignore_ascii_case(word))
}

fn parse_line(
    line: &str,
    delimiter: Option<char>,
) -> Result<Option<(&str, Option<&str>)>, TextError> {
    let line = line.trim();
    // Spreadsheets name their separator in a line of `sep=;`.
    if line.starts_with(['#', ';']) || line.starts_with("sep=") {
        return Ok(None);
    }
    if line.starts_with(['<', '{', '[', '`']) || line.contains(['\0', char::REPLACEMENT_CHARACTER])
    {
        return Err(TextError::new(
            "this is not a line of `key [customer]`",
            "save the file as plain UTF-8 text, with one key a line",
        ));
    }
    let (key, rest) = match line.strip_prefix('"') {
        Some(rest) => rest
            .split_once('"')
            .ok_or_else(|| TextError::new("the key's quote is never closed", "close it"))?,
        None => line.split_once(SEPARATORS).unwrap_or((line, "")),
    };
    if key.is_empty() {
        return Ok(None);
    }
    if ["bearer", "basic"]
        .iter()
        .any(|it| it.eq_ignore_ascii_case(key))
    {
        return Err(TextError::new(
            "this key has a space in it",
            "put the whole key in double quotes",
        ));
    }
    let comment = rest
        .match_indices('#')
        .find(|(at, _)| *at == 0 || rest[..*at].ends_with([' ', '\t']));
    let rest = &rest[..comment.map_or(rest.len(), |(at, _)| at)];
    let cell =
        rest.trim_start_matches(|c| c == ' ' || (line.starts_with('"') && Some(c) == delimiter));
    let quoted = cell.trim_start_matches(SEPARATORS).strip_prefix('"');
    // The rest of a name that runs over two lines would become a key.
    if quoted.is_some_and(|it| !it.contains('"')) {
        return Err(TextError::new(
            "the name's quote is never closed",
            "keep each key and its name on one line",
        ));
    }
    let customer = match (delimiter, cell.strip_prefix('"')) {
        (None, _) => rest,
        (Some(_), Some(quoted)) => quoted.split('"').next().unwrap_or(quoted),
        (Some(delimiter), None) => cell.split(delimiter).next().unwrap_or(cell),
    };
    let customer =
        customer.trim_matches(|c: char| c == '"' || c.is_whitespace() || SEPARATORS.contains(&c));
    Ok(Some((key, Some(customer).filter(|name| !name.is_empty()))))
}
