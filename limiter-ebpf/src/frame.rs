//! Bounds-checked access to packet bytes.

use aya_ebpf::helpers::bpf_xdp_get_buff_len;
use aya_ebpf::programs::{TcContext, XdpContext};
use limiter_common::packet::Frame;

pub struct Arriving<'a> {
    context: &'a XdpContext,
    start: usize,
    end: usize,
}

impl<'a> Arriving<'a> {
    #[inline(always)]
    pub fn new(context: &'a XdpContext) -> Self {
        Self {
            context,
            start: context.data(),
            end: context.data_end(),
        }
    }
}

impl Frame for Arriving<'_> {
    #[inline(always)]
    fn load<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        // SAFETY: these are the kernel's bounds, and nothing resizes the frame while `self` lives.
        unsafe { within(self.start + offset, self.end) }
    }

    #[inline(always)]
    fn bytes(&self) -> u32 {
        // SAFETY: the context is the one that this program was called with.
        unsafe { bpf_xdp_get_buff_len(self.context.ctx) as u32 }
    }
}

pub struct Leaving<'a>(pub &'a TcContext);

impl Frame for Leaving<'_> {
    #[inline(always)]
    fn load<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        // SAFETY: these are the kernel's bounds, and this program never resizes a frame.
        unsafe { within(self.0.data() + offset, self.0.data_end()) }
    }

    #[inline(always)]
    fn bytes(&self) -> u32 {
        self.0.len()
    }
}

/// # Safety
///
/// `at` is not before the start of a packet buffer that ends at `end` and lives for `'a`.
#[inline(always)]
unsafe fn within<'a, const N: usize>(at: usize, end: usize) -> Option<&'a [u8; N]> {
    let at = opaque(at);
    if at + N > end {
        core::hint::cold_path();
        return None;
    }
    // SAFETY: the bytes lie in the buffer, and an array of bytes needs no alignment.
    unsafe {
        core::hint::assert_unchecked(at != 0);
        Some(&*(at as *const [u8; N]))
    }
}

/// The verifier ties a bounds check to one register. Hiding where a value came from keeps the
/// compiler from checking one sum and then using another.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: the assembly moves a register to itself. (An empty one repeats a BTF line record.)
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(pure, nomem, nostack)) };
    value
}
