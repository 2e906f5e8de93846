//! A compiled policy: its rules, their token buckets, and the address lists.

pub mod acl;
pub mod fields;
pub mod generation;
mod maps;
pub mod refusal_cache;
mod rule;
pub mod table;
pub mod tree;

pub use maps::{LAYOUT_VERSION, Maps, Shared};
pub use rule::*;
