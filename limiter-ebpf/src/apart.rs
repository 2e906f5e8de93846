//! The steps that are BPF global functions. The verifier checks each once, by its signature.

use core::ops::ControlFlow::{Break, Continue};

use aya_ebpf::bindings::xdp_md;
use aya_ebpf::programs::XdpContext;
use limiter_common::address::Address;
use limiter_common::counters::Counters;
use limiter_common::decision::{Case, Errand, Notes, Step};
use limiter_common::tree::{self, Link};

use crate::frame::Arriving;
use crate::kernel::Kernel;

macro_rules! errands {
    ($($errand:ident => $function:ident,)*) => {
        #[inline(always)]
        pub fn run(errand: Errand, context: *mut xdp_md, counters: &mut Counters, notes: &mut Notes) -> Step {
            let goes_on = match errand {
                $(Errand::$errand => $function(context, counters, notes),)*
            };
            if goes_on != 0 { Continue(()) } else { Break(()) }
        }

        $(
            #[unsafe(no_mangle)]
            #[inline(never)]
            #[expect(clippy::pointers_in_nomem_asm_block, reason = "the pointer is not followed")]
            extern "C" fn $function(context: *mut xdp_md, counters: *mut Counters, notes: *mut Notes) -> u32 {
                // The verifier wants a context here even if the errand has no use for one.
                // SAFETY: the assembly moves a register to itself.
                unsafe { core::arch::asm!("{0} = {0}", in(reg) context, options(nomem, nostack)) };
                let context = XdpContext::new(context);
                // SAFETY: `run` made both pointers from exclusive references.
                let (counters, notes) = unsafe { (counters.as_mut(), notes.as_mut()) };
                let (Some(machine), Some(counters), Some(notes)) = (&Kernel::new(context.ctx), counters, notes) else {
                    return 0;
                };
                let frame = &Arriving::new(&context);
                Case { machine, counters, frame, notes }.run(Errand::$errand).is_continue().into()
            }
        )*
    };
}

errands! {
    Classify => limiter_classify,
    CheckOtherRules => limiter_check,
    ChargeOtherRules => limiter_charge,
    Sample => limiter_sample,
    ApplyBan => limiter_ban,
    Answer => limiter_answer,
    TurnAway => limiter_turn_away,
    BuildReply => limiter_build_reply,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn limiter_descend(slot: u32, link: u32, high: u64, low: u64) -> u32 {
    let descend = |kernel| tree::descend(&kernel, slot, Link(link), Address { high, low }).0;
    Kernel::new(core::ptr::null_mut()).map_or(link, descend)
}
