//! The HTTP tier of limiter.

#![forbid(unsafe_code)]
