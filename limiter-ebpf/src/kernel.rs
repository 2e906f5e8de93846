//! The maps and helpers that the decision runs on.

use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd};

use aya_ebpf::bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, xdp_md};
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, PerCpuArray};
use aya_ebpf::helpers::{bpf_jiffies64, bpf_ktime_get_ns};
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::XdpContext;
use limiter_common::address::{Address, Family};
use limiter_common::flows::{
    Callers, Connections, Conversations, FlowMaps, Ports, Recent, Record, RecordSet, Sessions,
    Socket,
};
use limiter_common::hash::Keys;
use limiter_common::packet::{Frame, Packet};
use limiter_common::rules::acl::Held;
use limiter_common::rules::generation::{RULE_SETS, TREE_SLOTS};
use limiter_common::rules::table::Set;
use limiter_common::rules::tree::{Link, Node, Trees};
use limiter_common::rules::{Maps, RuleSet, Shared, TABLE_SLOTS};
use limiter_common::verdict::samples::SampleRing;
use limiter_common::verdict::{
    Counters, Datapath, PacketCtx, Scratch, Subprog, SynCookie, Verdict,
};
use limiter_common::word::{Atomics, Word};

use crate::{sockets, subprogs};

/// A mappable array starts on a page, so its 64-byte values each take one cache line.
const MAPPED: usize = BPF_F_MMAPABLE as usize;
const ANY_LENGTH: usize = MAPPED | BPF_F_INNER_MAP as usize;

#[btf_map]
static SHARED: Array<Shared, 1, MAPPED> = Array::new();
#[btf_map]
static RULES: Array<RuleSet, { RULE_SETS as usize }, MAPPED> = Array::new();
#[btf_map]
static TREES: ArrayOfMaps<Array<Node, 1, ANY_LENGTH>, { TREE_SLOTS as usize }> = ArrayOfMaps::new();
#[btf_map]
static TABLES: ArrayOfMaps<Array<Set, 1, ANY_LENGTH>, TABLE_SLOTS> = ArrayOfMaps::new();
#[btf_map]
static COUNTERS: PerCpuArray<Counters, 1> = PerCpuArray::new();
#[btf_map]
static SAMPLES: Array<SampleRing, 1, MAPPED> = Array::new();
#[btf_map]
static PORTS: Array<Ports, 1, MAPPED> = Array::new();
#[btf_map]
static CONNECTIONS: Array<Connections, 1, MAPPED> = Array::new();
#[btf_map]
static CONVERSATIONS: Array<Conversations, 1, MAPPED> = Array::new();
#[btf_map]
static SESSIONS: Array<Sessions, 1, MAPPED> = Array::new();
#[btf_map]
static CALLERS: Array<Callers, 1, MAPPED> = Array::new();
#[btf_map]
static RECENT: Array<Recent, 1, MAPPED> = Array::new();

#[inline(always)]
pub fn counters() -> Option<*mut Counters> {
    COUNTERS.get_ptr_mut(0)
}

/// The value of a map that has just one. The lookup cannot fail, though the verifier must see it
/// checked.
#[inline(always)]
fn only<T>(map: &'static Array<T, 1, MAPPED>) -> &'static T {
    match map.get(0) {
        Some(value) => value,
        // SAFETY: it is never reached, and to the verifier it is a function's ordinary return.
        None => unsafe { core::arch::asm!("r0 = 0", "exit", options(noreturn, nostack)) },
    }
}

pub struct Kernel {
    /// Null where there is no arriving packet.
    context: *mut xdp_md,
    shared: &'static Shared,
}

impl Kernel {
    #[inline(always)]
    pub fn new(context: *mut xdp_md) -> Self {
        let shared = only(&SHARED);
        Self { context, shared }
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

impl Trees for Kernel {
    #[inline(always)]
    fn node(&self, slot: u32, index: u32) -> Option<&Node> {
        TREES.get_value(slot, &index)
    }

    #[inline(always)]
    fn descend(&self, slot: u32, link: Link, rest: Address) -> Link {
        Link(subprogs::limiter_descend(slot, link.0, rest.high, rest.low))
    }
}

impl Maps for Kernel {
    #[inline(always)]
    fn shared(&self) -> &Shared {
        self.shared
    }

    #[inline(always)]
    fn rule_set(&self, slot: u32) -> Option<&RuleSet> {
        RULES.get(slot)
    }

    #[inline(always)]
    fn set(&self, table_slot: u32, index: u32) -> Option<&Set> {
        TABLES.get_value(table_slot, &index)
    }

    #[inline(always)]
    fn held(&self, slot: u32, family: Family, source: Address) -> Held {
        let Address { high, low } = source;
        Held(subprogs::limiter_held(slot, family as u32, high, low))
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
}

impl FlowMaps for Kernel {
    #[inline(always)]
    fn keys(&self) -> &Keys {
        &self.shared.keys
    }

    #[inline(always)]
    fn ports(&self) -> &Ports {
        only(&PORTS)
    }

    #[inline(always)]
    fn connections(&self) -> &Connections {
        only(&CONNECTIONS)
    }

    #[inline(always)]
    fn conversations(&self) -> &Conversations {
        only(&CONVERSATIONS)
    }

    #[inline(always)]
    fn sessions(&self) -> &Sessions {
        only(&SESSIONS)
    }

    #[inline(always)]
    fn callers(&self) -> &Callers {
        only(&CALLERS)
    }

    #[inline(always)]
    fn recent(&self) -> &Recent {
        only(&RECENT)
    }

    #[inline(always)]
    fn tcp_socket(&self, packet: &Packet) -> Socket {
        sockets::tcp_socket(self.context, packet)
    }

    #[inline(always)]
    fn has_udp_listener(&self, packet: &Packet) -> bool {
        sockets::has_udp_listener(self.context, packet)
    }

    #[inline(always)]
    fn store(&self, set: &RecordSet, record: Record) {
        subprogs::limiter_store(set, record.0);
    }
}

impl Datapath for Kernel {
    #[inline(always)]
    fn samples(&self) -> &SampleRing {
        only(&SAMPLES)
    }

    #[inline(always)]
    fn with_scratch<R>(&self, work: impl FnOnce(&mut Scratch) -> R) -> R {
        // The verifier follows known zeros byte by byte, and would check the whole decision again
        // for each kind of packet that the parser can leave here.
        const { assert!(size_of::<Scratch>().is_multiple_of(8) && align_of::<Scratch>() <= 8) };
        let mut words = [self.shared.zero.get(); size_of::<Scratch>() / 8];
        // SAFETY: the assembly moves a register to itself. `Scratch` is `Zeroable`, the words are
        // zero, and they have its size and alignment.
        unsafe {
            core::arch::asm!("{0} = {0}", in(reg) &raw mut words, options(nostack));
            work(&mut *words.as_mut_ptr().cast())
        }
    }

    #[inline(always)]
    fn call<F: Frame + ?Sized>(
        subprog: Subprog,
        context: &mut PacketCtx<'_, Self, F>,
        verdict: Verdict,
    ) -> Verdict {
        let raw = context.datapath.context;
        subprogs::call(subprog, raw, context.counters, context.scratch, verdict)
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
    fn syn_cookie(&self, syn: &Packet, mss: u16) -> SynCookie {
        sockets::syn_cookie(self.context, syn, mss)
    }
}
