//! limiter's kernel programs. They supply maps and packet access; limiter-common decides.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "BPF has atomic swaps only as intrinsics")]

mod apart;
mod frame;
mod kernel;
mod sockets;
mod transmit;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::{BPF_TCP_ESTABLISHED, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use limiter_common::decision;

use crate::frame::{Arriving, Leaving};
use crate::kernel::Kernel;

#[xdp(frags)]
fn limiter_ingress(context: XdpContext) -> u32 {
    let (Some(kernel), Some(counters)) = (Kernel::new(context.ctx), kernel::counters()) else {
        return XDP_PASS;
    };
    // SAFETY: the counters are this CPU's own, and XDP does not nest on a CPU.
    let counters = unsafe { &mut *counters };
    let interface = || context.ingress_ifindex() as u32;
    match decision::ingress(&kernel, counters, &Arriving::new(&context), interface) {
        Some(verdict) if verdict.is_answered => {
            transmit::limiter_transmit(context.ctx, &counters.reply)
        }
        Some(verdict) if !verdict.reason.passes() => XDP_DROP,
        _ => XDP_PASS,
    }
}

/// Only watches: the verdict is left to the filters after it.
#[classifier]
fn limiter_egress(context: TcContext) -> i32 {
    let is_connected = || {
        // SAFETY: the verifier lets a classifier read its packet's socket, and a socket's state
        // once the pointer is checked.
        unsafe {
            let socket = (*context.skb.skb).__bindgen_anon_2.sk;
            !socket.is_null() && (*socket).state == BPF_TCP_ESTABLISHED
        }
    };
    if let Some(kernel) = Kernel::new(core::ptr::null_mut()) {
        decision::egress(&kernel, &Leaving(&context), is_connected);
    }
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
