//! What the benchmark and its eBPF programs agree on. Both crates compile this file.

/// Every limiter in the benchmark gets this rate a second, this burst and room for this many callers.
pub const RATE: u64 = 100;
pub const BURST: u64 = 20;
pub const CALLERS: u32 = 1 << 20;

/// Source number `n`, spread over all 32 bits by MurmurHash3's finalizer. In IPv6 these are the
/// bits from 16 to 48.
#[inline(always)]
pub const fn source(mut n: u32) -> u32 {
    n = (n ^ n >> 16).wrapping_mul(0x85eb_ca6b);
    n = (n ^ n >> 13).wrapping_mul(0xc2b2_ae35);
    n ^ n >> 16
}
