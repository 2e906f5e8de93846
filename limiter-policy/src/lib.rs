//! The policy file and list files: parse, validate, compile.

#![forbid(unsafe_code)]

mod address_set;
pub mod edit;
mod file;
mod lists;
mod model;
mod parse;
pub mod text;

pub use address_set::AddressSet;
pub use lists::{KeyList, ListError, Lists, MAX_LIST_ENTRIES, Member, SnapshotError, base_dir};
pub use model::*;
pub use parse::PolicyError;
