//! The baseline: an LPM trie for the deny list, an LRU hash of token buckets, and the fine clock.
//!
//! Every choice favours it. It reads no ports, takes no lock, and its limit is a constant.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{LpmTrie, LruHashMap, PerCpuArray};
use aya_ebpf::programs::XdpContext;
use network_types::eth::{EthHdr, EtherType};
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use crate::header;
use crate::terms::{BURST, CALLERS, RATE};

/// Tokens are counted in billionths, so that refilling needs no division.
const TOKEN: u64 = 1_000_000_000;
const MOST_PREFIXES: u32 = 1 << 20;

#[repr(C)]
struct Bucket {
    tokens: u64,
    refilled_at: u64,
}

/// Puts the address on eight bytes: the verifier allows no misaligned store to the stack.
#[repr(C, align(8))]
struct AlignedKey(u32, Key<[u8; 16]>);

#[map]
static DENIED_V4: LpmTrie<[u8; 4], u8> = LpmTrie::with_max_entries(MOST_PREFIXES, 0);
#[map]
static DENIED_V6: LpmTrie<[u8; 16], u8> = LpmTrie::with_max_entries(MOST_PREFIXES, 0);
/// By IPv4 address, or IPv6 /64.
#[map]
static BUCKETS: LruHashMap<u64, Bucket> = LruHashMap::with_max_entries(CALLERS, 0);
#[map]
static VERDICTS: PerCpuArray<u64> = PerCpuArray::with_max_entries(XDP_PASS + 1, 0);

#[xdp(frags)]
fn textbook(context: XdpContext) -> u32 {
    let verdict = decide(&context).unwrap_or(XDP_PASS);
    if let Some(count) = VERDICTS.get_ptr_mut(verdict) {
        // SAFETY: the counter is this CPU's own.
        unsafe { *count += 1 };
    }
    verdict
}

#[inline(always)]
fn decide(context: &XdpContext) -> Option<u32> {
    let ether_type = header::<EthHdr>(context, 0)?.ether_type;
    let (is_denied, caller) = if ether_type == EtherType::Ipv4 as u16 {
        let source = header::<Ipv4Hdr>(context, EthHdr::LEN)?.src_addr;
        let listed = DENIED_V4.get(Key::new(32, source));
        (listed.is_some(), u32::from_ne_bytes(source).into())
    } else if ether_type == EtherType::Ipv6 as u16 {
        let source = header::<Ipv6Hdr>(context, EthHdr::LEN)?.src_addr;
        let listed = DENIED_V6.get(&AlignedKey(0, Key::new(128, source)).1);
        (listed.is_some(), u64::from_ne_bytes(*source.first_chunk()?))
    } else {
        return None;
    };
    (is_denied || !take_token(caller)).then_some(XDP_DROP)
}

#[inline(always)]
fn take_token(caller: u64) -> bool {
    // SAFETY: the helper takes no arguments.
    let now = unsafe { bpf_ktime_get_ns() };
    let Some(bucket) = BUCKETS.get_ptr_mut(caller) else {
        let fresh = Bucket {
            tokens: (BURST - 1) * TOKEN,
            refilled_at: now,
        };
        // If there is no room, the packet passes unrecorded.
        let _ = BUCKETS.insert(caller, fresh, 0);
        return true;
    };
    // SAFETY: an LRU map's values are preallocated, so a race can only miscount.
    let bucket = unsafe { &mut *bucket };
    let earned = now.saturating_sub(bucket.refilled_at) * RATE;
    let tokens = (bucket.tokens + earned).min(BURST * TOKEN);
    bucket.refilled_at = now;
    bucket.tokens = tokens.checked_sub(TOKEN).unwrap_or(tokens);
    tokens >= TOKEN
}
