//! The HTTP tier's process, and the daemon's end of it.
//!
//! The process that parses HTTP is not root and holds no capabilities. The daemon binds its sockets
//! and reads its files, and hands over the results; it trusts nothing that comes back.

mod callers;
pub mod child;
mod customers;
mod handover;
pub mod message;
mod parent;
mod sockets;
mod usage;

pub use parent::HttpTier;
pub use sockets::{Sockets, listen};
