//! The policy file and list files: parse, validate, compile.

#![forbid(unsafe_code)]

mod access;
mod address_set;
mod auto;
pub mod compile;
mod describe;
pub mod edit;
mod file;
pub mod http;
mod lists;
mod model;
mod packet;
mod parse;
mod rule_keys;
pub mod text;
mod warnings;

pub use access::Access;
pub use address_set::AddressSet;
pub use auto::Auto;
pub use describe::{RuleSummary, rate_in_words};
pub use file::decompress;
#[cfg(feature = "tls")]
pub use lists::crypto_provider;
pub use lists::{
    GeoSource, JwtKeys, KeyList, ListError, ListSource, Lists, MAX_LIST_ENTRIES, Member, Resource,
    Selector, SnapshotError, base_dir,
};
pub use model::*;
pub use parse::PolicyError;
pub use warnings::Warning;
