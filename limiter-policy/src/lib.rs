//! The policy file and list files: parse, validate, compile.

#![forbid(unsafe_code)]

mod address_set;
mod file;
mod model;
mod parse;
pub mod text;

pub use address_set::AddressSet;
pub use model::*;
pub use parse::PolicyError;
