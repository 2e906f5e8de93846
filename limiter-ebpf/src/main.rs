//! limiter's kernel programs. They supply maps and packet access; limiter-common decides.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "BPF has atomic swaps only as intrinsics")]

mod frame;
mod kernel;
mod sockets;
mod subprogs;
mod transmit;

use aya_ebpf::bindings::TC_ACT_UNSPEC;
use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use limiter_common::packet::Packet;
use limiter_common::program;

use crate::frame::{Buffers, First, Whole};
use crate::kernel::Kernel;

#[xdp(frags)]
fn limiter_ingress(context: XdpContext) -> u32 {
    let Some(counters) = kernel::counters() else {
        return XDP_PASS;
    };
    // SAFETY: the counters are this CPU's own, and XDP does not nest on a CPU.
    let counters = unsafe { &mut *counters };
    let interface = || context.ingress_ifindex() as u32;
    let parse = |packet: &mut Packet| frame::parse(&context, packet);
    let kernel = &Kernel::new(context.ctx);
    let (whole, start) = (&Whole(&context), &First(context.first()));
    match program::ingress(kernel, counters, whole, start, parse, interface) {
        Some(verdict) if verdict.is_answered() => {
            transmit::limiter_transmit(context.ctx, &counters.reply)
        }
        Some(verdict) if !verdict.passes() => XDP_DROP,
        _ => XDP_PASS,
    }
}

/// Only watches: the verdict is left to the filters after it.
#[classifier]
fn limiter_egress(context: TcContext) -> i32 {
    program::egress(
        &Kernel::new(core::ptr::null_mut()),
        |packet| frame::parse(&context, packet),
        |packet| _ = subprogs::limiter_egress_tcp(context.skb.skb, packet),
        |packet| _ = subprogs::limiter_egress_datagram(context.skb.skb, packet),
    );
    TC_ACT_UNSPEC
}

/// The socket and cookie helpers are for GPL-compatible programs only.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects this loop, so a program that could panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
