//! The maps and helpers that the decision runs on.

use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd};

use aya_ebpf::bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, xdp_md};
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, PerCpuArray};
use aya_ebpf::helpers::{bpf_jiffies64, bpf_ktime_get_ns};
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::XdpContext;
use limiter_common::address::Address;
use limiter_common::counters::Counters;
use limiter_common::decision::{Case, Errand, Notes, Step};
use limiter_common::generation::{SLOTS, TREE_SLOTS};
use limiter_common::machine::{Machine, Shared, Socket, SynCookie};
use limiter_common::packet::{Frame, Packet};
use limiter_common::rules::{RuleSet, TABLE_SLOTS};
use limiter_common::table::Set;
use limiter_common::tree::{Link, Node};

use crate::{apart, sockets};
use limiter_common::word::{Atomics, Word};

/// A mappable array starts on a page, so its 64-byte values each take one cache line.
const MAPPED: usize = BPF_F_MMAPABLE as usize;
const ANY_LENGTH: usize = MAPPED | BPF_F_INNER_MAP as usize;

#[btf_map]
static SHARED: Array<Shared, 1, MAPPED> = Array::new();
#[btf_map]
static RULES: Array<RuleSet, { SLOTS as usize + 1 }, MAPPED> = Array::new();
#[btf_map]
static TREES: ArrayOfMaps<Array<Node, 1, ANY_LENGTH>, { TREE_SLOTS as usize }> = ArrayOfMaps::new();
#[btf_map]
static TABLES: ArrayOfMaps<Array<Set, 1, ANY_LENGTH>, TABLE_SLOTS> = ArrayOfMaps::new();
#[btf_map]
static COUNTERS: PerCpuArray<Counters, 1> = PerCpuArray::new();

#[inline(always)]
pub fn counters() -> Option<*mut Counters> {
    COUNTERS.get_ptr_mut(0)
}

pub struct Kernel {
    /// Null where there is no arriving packet.
    context: *mut xdp_md,
    shared: &'static Shared,
}

impl Kernel {
    #[inline(always)]
    pub fn new(context: *mut xdp_md) -> Option<Self> {
        let shared = SHARED.get(0)?;
        Some(Self { context, shared })
    }

    /// Diagnostics are off unless `limiter kernel-log` is listening.
    #[inline(always)]
    pub fn is_logging(&self) -> bool {
        self.shared.log_until.get() > self.now().0
    }
}

impl Atomics for Kernel {
    #[inline(always)]
    fn fetch_add(word: &Word, amount: u64) -> u64 {
        // SAFETY: the pointer comes from a live atomic.
        unsafe { atomic_xadd::<u64, u64, { SeqCst }>(word.0.as_ptr(), amount) }
    }

    #[inline(always)]
    fn compare_swap(word: &Word, expected: u64, new: u64) -> u64 {
        // SAFETY: the pointer comes from a live atomic.
        unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(word.0.as_ptr(), expected, new).0 }
    }
}

impl Machine for Kernel {
    #[inline(always)]
    fn shared(&self) -> &Shared {
        self.shared
    }

    #[inline(always)]
    fn rule_set(&self, slot: u32) -> Option<&RuleSet> {
        RULES.get(slot)
    }

    #[inline(always)]
    fn node(&self, tree_slot: u32, index: u32) -> Option<&Node> {
        TREES.get_value(tree_slot, &index)
    }

    #[inline(always)]
    fn set(&self, table_slot: u32, index: u32) -> Option<&Set> {
        TABLES.get_value(table_slot, &index)
    }

    #[inline(always)]
    fn monotonic_nanos(&self) -> u64 {
        // SAFETY: the helper takes no arguments.
        unsafe { bpf_ktime_get_ns() }
    }

    #[inline(always)]
    fn scheduler_tick(&self) -> u64 {
        // SAFETY: the helper takes no arguments. The verifier turns it into one load.
        unsafe { bpf_jiffies64() }
    }

    #[inline(always)]
    fn with_notes<R>(&self, work: impl FnOnce(&mut Notes) -> R) -> R {
        // The verifier follows known zeros byte by byte, and would check the whole decision again
        // for each kind of packet that the parser can leave here.
        const { assert!(size_of::<Notes>().is_multiple_of(8) && align_of::<Notes>() <= 8) };
        let mut words = [self.shared.zero.get(); size_of::<Notes>() / 8];
        // SAFETY: the assembly moves a register to itself. `Notes` is `Zeroable`, the words are
        // zero, and they have its size and alignment.
        unsafe {
            core::arch::asm!("{0} = {0}", in(reg) &raw mut words, options(nostack));
            work(&mut *words.as_mut_ptr().cast())
        }
    }

    #[inline(always)]
    fn run_apart<F: Frame + ?Sized>(errand: Errand, case: &mut Case<'_, Self, F>) -> Step {
        apart::run(errand, case.machine.context, case.counters, case.notes)
    }

    #[inline(always)]
    fn descend_apart(&self, slot: u32, link: Link, rest: Address) -> Link {
        Link(apart::limiter_descend(slot, link.0, rest.high, rest.low))
    }

    #[inline(always)]
    fn note_unreadable(&self, packet: &Packet, bytes: u32) {
        if self.is_logging() {
            let (context, protocol) = (XdpContext::new(self.context), packet.protocol);
            aya_log_ebpf::info!(
                &context,
                "counted as `other`: {} bytes, unreadable at protocol {}",
                bytes,
                protocol
            );
        }
    }

    #[inline(always)]
    fn socket_for(&self, packet: &Packet) -> Socket {
        sockets::socket_for(self.context, packet)
    }

    #[inline(always)]
    fn syn_cookie(&self, syn: &Packet, mss: u16) -> SynCookie {
        sockets::syn_cookie(self.context, syn, mss)
    }
}
