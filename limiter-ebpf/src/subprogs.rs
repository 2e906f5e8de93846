//! The steps that are BPF global functions. The verifier checks each once, by its signature.

use core::ptr::null_mut;

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use aya_ebpf::programs::{TcContext, XdpContext};
use limiter_common::address::{Address, Family};
use limiter_common::flows::{Record, RecordSet};
use limiter_common::packet::{Packet, parse};
use limiter_common::program;
use limiter_common::rule_mask::RuleMask;
use limiter_common::rules::acl::Held;
use limiter_common::rules::tree::{self, Link};
use limiter_common::verdict::{Counters, PacketCtx, Scratch, Subprog, Verdict};

use crate::frame::{Copied, Whole, opaque};
use crate::kernel::Kernel;
use crate::sockets::sender;

macro_rules! subprogs {
    ($($subprog:ident => $function:ident,)*) => {
        #[inline(always)]
        pub fn call(subprog: Subprog, context: *mut xdp_md, counters: &mut Counters, scratch: &mut Scratch, verdict: Verdict) -> Verdict {
            let bits = match subprog {
                $(Subprog::$subprog => $function(context, counters, scratch, verdict.0, verdict.1.0),)*
            };
            Verdict(bits, counters.returned)
        }

        $(
            #[unsafe(no_mangle)]
            #[inline(never)]
            #[expect(clippy::pointers_in_nomem_asm_block, reason = "the pointer is not followed")]
            extern "C" fn $function(context: *mut xdp_md, counters: *mut Counters, scratch: *mut Scratch, verdict: u64, rules: u64) -> u64 {
                // The verifier wants every argument here, even one that the step has no use for.
                // SAFETY: the assembly moves registers to themselves.
                unsafe { core::arch::asm!("{0} = {0}; {1} = {1}", in(reg) context, in(reg) counters, options(nomem, nostack)) };
                // SAFETY: `call` made both pointers from exclusive references.
                let (Some(counters), Some(scratch)) = (unsafe { (counters.as_mut(), scratch.as_mut()) }) else {
                    return verdict;
                };
                let (datapath, frame) = (&Kernel::new(context), &Whole(&XdpContext::new(context)));
                let context = &mut PacketCtx { datapath, counters, frame, scratch };
                let verdict = program::run(Subprog::$subprog, context, Verdict(verdict, RuleMask(rules)));
                context.counters.returned = verdict.1;
                opaque(verdict.0 as usize) as u64
            }
        )*
    };
}

subprogs! {
    Control => limiter_control,
    ClassifyTcp => limiter_classify_tcp,
    ClassifyDatagram => limiter_classify_datagram,
    ClassifyFragment => limiter_classify_fragment,
    Match => limiter_match,
    Overlay => limiter_overlay,
    Ban => limiter_ban,
    CheckAll => limiter_check_all,
    CheckRule => limiter_check_rule,
    ChargeAll => limiter_charge_all,
    ChargeRule => limiter_charge_rule,
    ChargeDatagram => limiter_charge_datagram,
    Track => limiter_track,
    Fragment => limiter_fragment,
    Sample => limiter_sample,
    Intercept => limiter_intercept,
    Respond => limiter_respond,
    BuildReply => limiter_build_reply,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn limiter_descend(slot: u32, link: u32, high: u64, low: u64) -> u32 {
    let kernel = &Kernel::new(null_mut());
    tree::descend(kernel, slot, Link(link), Address { high, low }).0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn limiter_held(slot: u32, family: u32, high: u64, low: u64) -> u32 {
    let family = if family == 0 { Family::V4 } else { Family::V6 };
    let kernel = &Kernel::new(null_mut());
    opaque(Held::find(kernel, slot, family, Address { high, low }).0 as usize) as u32
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn limiter_store(set: *const RecordSet, record: u64) -> u32 {
    // SAFETY: the caller made the pointer from a reference.
    if let Some(set) = unsafe { set.as_ref() } {
        set.store(Record(record));
    }
    // The verifier wants a result, which the compiler would drop if it knew it.
    opaque(0) as u32
}

macro_rules! egress_steps {
    ($($step:ident => $function:ident,)*) => {$(
        #[unsafe(no_mangle)]
        #[inline(never)]
        pub extern "C" fn $function(context: *mut __sk_buff, packet: *const Packet) -> u32 {
            // SAFETY: the caller made the pointer from a reference.
            if let Some(packet) = unsafe { packet.as_ref() } {
                let (kernel, context) = (&Kernel::new(null_mut()), &TcContext::new(context));
                program::$step(kernel, &Whole(context), packet, || sender(context, packet));
            }
            opaque(0) as u32
        }
    )*};
}

egress_steps! {
    egress_tcp => limiter_egress_tcp,
    egress_datagram => limiter_egress_datagram,
}

macro_rules! parsers {
    ($($function:ident($raw:ty => $context:ident),)*) => {$(
        /// Parses again, from the start, a frame whose headers run past its first buffer.
        #[unsafe(no_mangle)]
        #[inline(never)]
        pub extern "C" fn $function(context: *mut $raw, packet: *mut Packet) -> u32 {
            // SAFETY: the caller made the pointer from an exclusive reference.
            let Some(packet) = (unsafe { packet.as_mut() }) else { return 0 };
            *packet = Packet::UNREAD;
            parse(&Copied(&$context::new(context)), packet).into()
        }
    )*};
}

parsers! {
    limiter_parse_arriving(xdp_md => XdpContext),
    limiter_parse_leaving(__sk_buff => TcContext),
}
