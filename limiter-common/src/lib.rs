//! The logic that the kernel programs and userspace share, so that both decide alike.

#![no_std]
#![forbid(unsafe_code)]

pub mod bucket;
pub mod rate;
pub mod traffic;
