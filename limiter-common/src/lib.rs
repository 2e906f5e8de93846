//! The logic that the kernel programs and userspace share, so that both decide alike.
//!
//! Start at [`decision::ingress`]. Nearly everything is `#[inline(always)]`: a BPF call takes at
//! most five registers, and costs several nanoseconds where returns are hardened.

#![no_std]
#![forbid(unsafe_code)]

pub mod address;
pub mod bucket;
pub mod counters;
pub mod decision;
pub mod flood_clock;
pub mod generation;
pub mod hash;
pub mod machine;
pub mod memory;
pub mod packet;
pub mod rate;
pub mod reply;
pub mod rules;
pub mod samples;
pub mod standing;
pub mod table;
pub mod traffic;
pub mod tree;
pub mod word;
