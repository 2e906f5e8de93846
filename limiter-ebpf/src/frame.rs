//! Bounds-checked access to packet bytes.

use core::hint::cold_path;

use aya_ebpf::helpers::{bpf_skb_load_bytes, bpf_xdp_get_buff_len, bpf_xdp_load_bytes};
use aya_ebpf::programs::{TcContext, XdpContext};
use limiter_common::packet::{Frame, Packet, parse_start};

use crate::subprogs::{limiter_parse_arriving, limiter_parse_leaving};

/// A frame in one or more buffers. A driver may leave the first short, or even empty.
pub trait Buffers {
    /// Where the first buffer starts and ends.
    fn first(&self) -> (usize, usize);
    fn length(&self) -> u32;
    fn parse_copied(&self, packet: &mut Packet) -> bool;

    /// Zero if the frame has those bytes.
    ///
    /// # Safety
    ///
    /// `to` has room for `length` bytes.
    unsafe fn copy(&self, offset: u32, to: *mut u8, length: u32) -> i64;
}

impl Buffers for XdpContext {
    #[inline(always)]
    fn first(&self) -> (usize, usize) {
        (self.data(), self.data_end())
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        // SAFETY: the context is the one that this program was called with.
        unsafe { bpf_xdp_get_buff_len(self.ctx) as u32 }
    }

    #[inline(always)]
    fn parse_copied(&self, packet: &mut Packet) -> bool {
        limiter_parse_arriving(self.ctx, packet) != 0
    }

    #[inline(always)]
    unsafe fn copy(&self, offset: u32, to: *mut u8, length: u32) -> i64 {
        // SAFETY: the context is the program's, and the caller vouches for the rest.
        unsafe { bpf_xdp_load_bytes(self.ctx, offset, to.cast(), length) }
    }
}

impl Buffers for TcContext {
    #[inline(always)]
    fn first(&self) -> (usize, usize) {
        (self.data(), self.data_end())
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        self.len()
    }

    #[inline(always)]
    fn parse_copied(&self, packet: &mut Packet) -> bool {
        limiter_parse_leaving(self.skb.skb, packet) != 0
    }

    #[inline(always)]
    unsafe fn copy(&self, offset: u32, to: *mut u8, length: u32) -> i64 {
        // SAFETY: the context is the program's, and the caller vouches for the rest.
        unsafe { bpf_skb_load_bytes(self.skb.skb.cast(), offset, to.cast(), length) }
    }
}

/// Parses the first buffer in place, which is nearly always enough, and otherwise the whole frame.
#[inline(always)]
pub fn parse(buffers: &impl Buffers, packet: &mut Packet) -> bool {
    if let Some(holds_ip) = parse_start(&First(buffers.first()), packet) {
        return holds_ip;
    }
    cold_path();
    buffers.parse_copied(packet)
}

/// Reads only the first buffer, in place.
pub struct First(pub (usize, usize));

impl Frame for First {
    #[inline(always)]
    fn load<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let (at, end) = (opaque(self.0.0 + offset), self.0.1);
        if at + N > end {
            cold_path();
            return None;
        }
        // SAFETY: the bytes lie within the kernel's bounds for the buffer, which nothing resizes
        // before the verdict, and an array of bytes needs no alignment.
        Some(unsafe { *(at as *const [u8; N]) })
    }

    #[inline(always)]
    fn load_some<const N: usize>(&self, offset: usize, to: &mut [u8; N], length: usize) -> bool {
        length == N && self.load(offset).map(|bytes| *to = bytes).is_some()
    }

    #[inline(always)]
    fn bytes(&self) -> u32 {
        (self.0.1 - self.0.0) as u32
    }
}

/// Reads any buffer, through the kernel's helper.
pub struct Copied<'a, B>(pub &'a B);

impl<B: Buffers> Copied<'_, B> {
    #[inline(always)]
    fn load_or_zeros<const N: usize>(&self, offset: usize) -> ([u8; N], bool) {
        #[repr(C, align(8))]
        struct Aligned<const N: usize>([u8; N]);

        let mut bytes = Aligned([0; N]);
        // SAFETY: there is room for `N` bytes.
        let status = unsafe { self.0.copy(offset as u32, bytes.0.as_mut_ptr(), N as u32) };
        (bytes.0, status == 0)
    }
}

impl<B: Buffers> Frame for Copied<'_, B> {
    #[inline(always)]
    fn load<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let (bytes, is_there) = self.load_or_zeros(offset);
        is_there.then_some(bytes)
    }

    #[inline(always)]
    fn load_some<const N: usize>(&self, offset: usize, to: &mut [u8; N], length: usize) -> bool {
        // SAFETY: `to` has room for any length up to `N`.
        let copy = |length| unsafe { self.0.copy(offset as u32, to.as_mut_ptr(), length) };
        up_to::<N>(length as u32).map(copy) == Some(0)
    }

    #[inline(always)]
    fn bytes(&self) -> u32 {
        self.0.length()
    }
}

/// Reads in place where it can, and otherwise through the helper.
pub struct Whole<'a, B>(pub &'a B);

impl<B: Buffers> Frame for Whole<'_, B> {
    #[inline(always)]
    fn load<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        // Zeros stand for bytes that are not there: the verifier rejects an undefined register.
        let (bytes, is_there) = match First(self.0.first()).load(offset) {
            Some(bytes) => (bytes, true),
            None => Copied(self.0).load_or_zeros(offset),
        };
        is_there.then_some(bytes)
    }

    #[inline(always)]
    fn load_some<const N: usize>(&self, offset: usize, to: &mut [u8; N], length: usize) -> bool {
        First(self.0.first()).load_some(offset, to, length)
            || Copied(self.0).load_some(offset, to, length)
    }

    #[inline(always)]
    fn bytes(&self) -> u32 {
        self.0.length()
    }
}

/// `length`, in a form in which the verifier sees both bounds: from 1 to `N`.
#[inline(always)]
pub fn up_to<const N: usize>(length: u32) -> Option<u32> {
    let less_one = opaque(length.wrapping_sub(1) as usize);
    (less_one < N).then(|| (opaque(less_one) + 1) as u32)
}

/// The verifier ties a bounds check to one register. Hiding where a value came from keeps the
/// compiler from checking one sum and then using another.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: the assembly moves a register to itself. (An empty one repeats a BTF line record.)
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(pure, nomem, nostack)) };
    value
}
