//! Asks the kernel about this host's sockets.

use aya_ebpf::bindings::{
    BPF_F_CURRENT_NETNS, BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN, BPF_TCP_NEW_SYN_RECV,
    BPF_TCP_TIME_WAIT, bpf_sock, xdp_md,
};
use aya_ebpf::helpers::{
    bpf_sk_lookup_udp, bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_check_syncookie,
    bpf_tcp_gen_syncookie,
};
use aya_ebpf::programs::TcContext;
use limiter_common::address::Family;
use limiter_common::flows::{Sender, Socket};
use limiter_common::packet::{Packet, Segment, ip_header};
use limiter_common::verdict::SynCookie;

const ENOENT: i64 = 2;
const EINVAL: i64 = 22;

/// A packet's headers, without its tags, options or extension headers.
#[repr(C, align(8))]
struct Headers {
    ip: [u8; 40],
    tcp: [u8; 24],
}

impl Headers {
    /// Always has the MSS option, so that its length is a constant.
    #[inline(always)]
    fn of(packet: &Packet, mss: u16) -> Self {
        // What TCP assumes of a peer that names none.
        const DEFAULT_MSS: u16 = 536;

        let mut headers = Self {
            ip: [0; _],
            tcp: [0; _],
        };
        ip_header(
            &mut headers.ip,
            packet.family,
            (packet.source, packet.destination),
            0,
        );
        Segment::of(packet, if mss == 0 { DEFAULT_MSS } else { mss }).write(&mut headers.tcp);
        headers
    }

    /// Zero if they return a cookie of `listener`, which the caller holds.
    #[inline(always)]
    fn check_cookie(&mut self, listener: *mut bpf_sock) -> i64 {
        let (ip, tcp) = (self.ip.as_mut_ptr().cast(), self.tcp.as_mut_ptr().cast());
        // SAFETY: the verifier checks that the socket is held, and the headers have these lengths.
        unsafe { bpf_tcp_check_syncookie(listener.cast(), ip, 40, tcp, 24) }
    }
}

#[inline(always)]
pub fn tcp_socket(context: *mut xdp_md, packet: &Packet) -> Socket {
    let found = with_socket(
        context,
        packet,
        Lookup::Tcp,
        #[inline(always)]
        |socket, state| match state {
            // A forged SYN is enough to make a half-open socket.
            BPF_TCP_NEW_SYN_RECV | BPF_TCP_TIME_WAIT => Socket::None,
            BPF_TCP_LISTEN => {
                if Headers::of(packet, 0).check_cookie(socket) == 0 {
                    Socket::OwedByCookie
                } else {
                    Socket::None
                }
            }
            _ => Socket::Connected,
        },
    );
    found.unwrap_or(Socket::None)
}

#[inline(always)]
pub fn syn_cookie(context: *mut xdp_md, packet: &Packet, mss: u16) -> SynCookie {
    let made = with_socket(
        context,
        packet,
        Lookup::Tcp,
        #[inline(always)]
        |socket, state| {
            // The host has this connection in hand already, and knows best what to say.
            if state != BPF_TCP_LISTEN {
                return -ENOENT;
            }
            let headers = &mut Headers::of(packet, mss);
            let (ip, tcp) = (
                headers.ip.as_mut_ptr().cast(),
                headers.tcp.as_mut_ptr().cast(),
            );
            // SAFETY: the socket is held, and the headers have the lengths given.
            let made = unsafe { bpf_tcp_gen_syncookie(socket.cast(), ip, 40, tcp, 24) };
            // It says ENOENT both while the queue has room and with `tcp_syncookies` off. The
            // check tells them apart: of a SYN it says ENOENT, but EINVAL with cookies off.
            if made == -ENOENT && headers.check_cookie(socket) != -ENOENT {
                return -EINVAL;
            }
            made
        },
    );
    match made {
        Some(made @ 0..) => SynCookie::Made {
            cookie: made as u32,
            mss: (made >> 32) as u16,
        },
        Some(error) if error == -ENOENT => SynCookie::NotNeeded,
        _ => SynCookie::Impossible,
    }
}

#[inline(always)]
pub fn has_udp_listener(context: *mut xdp_md, packet: &Packet) -> bool {
    with_socket(context, packet, Lookup::UdpListener, |_, _| ()).is_some()
}

#[inline(always)]
pub fn sender(context: &TcContext, packet: &Packet) -> Sender {
    // SAFETY: the verifier lets a classifier read these fields of its packet, and these of its
    // socket once the pointer is checked.
    unsafe {
        let skb = context.skb.skb;
        let socket = (*skb).__bindgen_anon_2.sk;
        if (*skb).ingress_ifindex != 0 {
            Sender::Forwarded
        } else if socket.is_null() || (*socket).src_port != packet.source_port.into() {
            Sender::Host
        } else if (*socket).state == BPF_TCP_ESTABLISHED {
            Sender::Connected
        } else {
            Sender::Unconnected
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Lookup {
    Tcp,
    /// As if from port zero, to which no socket is connected.
    UdpListener,
}

/// Calls `work` with the socket that `packet` would be delivered to, and its state.
#[inline(always)]
fn with_socket<R>(
    context: *mut xdp_md,
    packet: &Packet,
    lookup: Lookup,
    work: impl FnOnce(*mut bpf_sock, u32) -> R,
) -> Option<R> {
    let socket = find_socket(context, packet, lookup);
    if socket.is_null() {
        return None;
    }
    // SAFETY: the socket is held, and is released once.
    unsafe {
        let result = work(socket, (*socket).state);
        bpf_sk_release(socket.cast());
        Some(result)
    }
}

/// Null, or a socket that the caller must release. Apart from its use, so that both share stack.
#[inline(always)]
fn find_socket(context: *mut xdp_md, packet: &Packet, lookup: Lookup) -> *mut bpf_sock {
    // A `bpf_sock_tuple`: source, destination, then their ports, all in network order.
    let source_port = match lookup {
        Lookup::Tcp => packet.source_port,
        Lookup::UdpListener => 0,
    };
    let ports = (u32::from(source_port) << 16 | u32::from(packet.destination_port)).to_be();
    let (source, destination) = (packet.source, packet.destination);
    let (mut tuple, length) = match packet.family {
        Family::V4 => {
            let addresses = source.low << 32 | destination.low & 0xffff_ffff;
            ([addresses.to_be(), ports.into(), 0, 0, 0], 12)
        }
        Family::V6 => {
            let [a, b, c, d] =
                [source.high, source.low, destination.high, destination.low].map(u64::to_be);
            ([a, b, c, d, ports.into()], 36)
        }
    };
    // SAFETY: the context is the program's, and the tuple is at least `length` bytes long.
    unsafe {
        let here = BPF_F_CURRENT_NETNS as u64;
        let (context, tuple) = (context.cast(), tuple.as_mut_ptr().cast());
        match lookup {
            Lookup::Tcp => bpf_skc_lookup_tcp(context, tuple, length, here, 0),
            Lookup::UdpListener => bpf_sk_lookup_udp(context, tuple, length, here, 0),
        }
    }
}
