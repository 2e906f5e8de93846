//! The programs that limiter's XDP program is measured with and against.
//!
//! All take multi-buffer frames, as limiter's does: a tail call cannot mix the two kinds.

#![no_std]
#![no_main]

mod terms;
mod textbook;

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS};
use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_redirect};
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::{Array, PerCpuArray, ProgramArray};
use aya_ebpf::programs::XdpContext;
use network_types::eth::{EthHdr, EtherType};
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

#[map]
static CONTENDER: ProgramArray = ProgramArray::with_max_entries(1, 0);
/// How many different sources the driver draws from.
#[map]
static SOURCES: Array<u32> = Array::with_max_entries(1, 0);
#[map]
static RANDOM: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
/// The index of the interface that `relay` sends out of.
#[map]
static EXIT: Array<u32> = Array::with_max_entries(1, 0);

#[xdp(frags)]
fn drop_all(_: XdpContext) -> u32 {
    XDP_DROP
}

#[xdp(frags)]
fn pass_all(_: XdpContext) -> u32 {
    XDP_PASS
}

/// Passes frames on without an skb, which is how they come from a NIC.
#[xdp(frags)]
fn relay(_: XdpContext) -> u32 {
    // SAFETY: the helper takes only numbers.
    EXIT.get(0)
        .map_or(XDP_ABORTED, |exit| unsafe { bpf_redirect(*exit, 0) as u32 })
}

/// Gives the frame a new source and hands it to the contender, since a test run repeats one frame.
#[xdp(frags)]
fn driver(context: XdpContext) -> u32 {
    if rewrite_source(&context).is_some() {
        // SAFETY: nothing here needs dropping if the call does not return.
        unsafe { CONTENDER.tail_call(&context, 0) };
    }
    XDP_ABORTED
}

#[inline(always)]
fn rewrite_source(context: &XdpContext) -> Option<()> {
    // SAFETY: the state is this CPU's own, and the helper takes no arguments.
    let (state, cpu) = unsafe { (&mut *RANDOM.get_ptr_mut(0)?, bpf_get_smp_processor_id()) };
    // Knuth's linear congruential generator, with a sequence for each CPU.
    let increment = u64::from(cpu) << 33 | 1_442_695_040_888_963_407;
    *state = state
        .wrapping_mul(6_364_136_223_846_793_005)
        .wrapping_add(increment << 1 | 1);
    let number = ((*state >> 32) * u64::from(*SOURCES.get(0)?)) >> 32;
    let source = terms::source(number as u32 + 1).to_be();

    let place = if header::<EthHdr>(context, 0)?.ether_type == EtherType::Ipv4 as u16 {
        pointer::<u32>(context, EthHdr::LEN + offset_of!(Ipv4Hdr, src_addr))?
    } else {
        pointer::<u32>(context, EthHdr::LEN + offset_of!(Ipv6Hdr, src_addr) + 2)?
    };
    // SAFETY: it lies in the frame, and BPF allows this store unaligned.
    unsafe { place.write_volatile(source) };
    Some(())
}

#[inline(always)]
fn pointer<T>(context: &XdpContext, offset: usize) -> Option<*mut T> {
    let start = context.data() + offset;
    (start + size_of::<T>() <= context.data_end()).then_some(start as *mut T)
}

#[inline(always)]
fn header<T>(context: &XdpContext, offset: usize) -> Option<&T> {
    // SAFETY: it lies in the frame, and the header types are plain bytes with no alignment.
    pointer(context, offset).map(|header| unsafe { &*header })
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
