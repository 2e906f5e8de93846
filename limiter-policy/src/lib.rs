//! The policy file and list files: parse, validate, compile.

#![forbid(unsafe_code)]

mod address_set;
mod model;

pub use address_set::AddressSet;
pub use model::*;
