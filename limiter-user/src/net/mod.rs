//! What the host's network looks like, asked over netlink.

pub mod conntrack;
mod interface;
mod netlink;
pub mod route;
pub mod tc;

pub use interface::{Device, devices};
