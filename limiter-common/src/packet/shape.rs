//! Recognises the protocols that have sessions, by their first bytes.
//!
//! A caller chooses the first two bytes of a DNS answer, and the third has its top bit set. No
//! pattern that counts as evidence can be drawn from a DNS server: the third byte rules it out, or for DTLS would
//! take an authoritative answer to an opcode that does not exist.

use network_types::ip::IpProto;

use super::headers::{Frame, Kind, Packet};

const IPIP: u8 = IpProto::Ipv4 as u8;
const SIT: u8 = IpProto::Ipv6 as u8;
const GRE: u8 = IpProto::Gre as u8;
const ESP: u8 = IpProto::Esp as u8;
const AH: u8 = IpProto::Ah as u8;

/// No packet of these protocols is shorter: it is OpenVPN's first.
const SHORTEST: u16 = 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    None,
    /// ESP, AH, GRE or IP in IP.
    IpTunnel,
    /// VXLAN or Geneve.
    Overlay,
    WireGuard,
    Dtls,
    /// A QUIC packet of the handshake, which names its version.
    QuicLong,
    /// It may be OpenVPN's, as one in 64 random datagrams seems to be.
    OpenVpn,
    /// Any other datagram. QUIC's data, OpenVPN and ESP in UDP show only over several packets.
    Opaque,
}

impl Shape {
    #[inline(always)]
    pub fn of<F: Frame + ?Sized>(frame: &F, packet: &Packet) -> Self {
        match packet.kind {
            Kind::Udp if packet.udp_bytes() >= SHORTEST => frame
                .load(packet.payload_start())
                .map_or(Self::None, Self::of_payload),
            Kind::Other if matches!(packet.protocol, IPIP | SIT | GRE | ESP | AH) => Self::IpTunnel,
            _ => Self::None,
        }
    }

    #[inline(always)]
    fn of_payload(start: [u8; 8]) -> Self {
        match start {
            // Initiation, response and transport data. A cookie reply (3) goes to anyone.
            [1 | 2 | 4, 0, 0, 0, ..] => Self::WireGuard,
            // Versions 1.0 and 1.2: change of cipher, handshake and application data.
            [20 | 22 | 23, 0xfe, 0xff | 0xfd, ..] => Self::Dtls,
            // Versions 1 and 2.
            [0x80..=0xff, 0, 0, 0, 1, ..] | [0x80..=0xff, 0x6b, 0x33, 0x43, 0xcf, ..] => {
                Self::QuicLong
            }
            // QUIC's version negotiation goes to anyone, and repeats what its request chose.
            [0x80..=0xff, 0, 0, 0, 0, ..] => Self::None,
            // VXLAN: plain, with a next protocol (GPE), and with a group policy (GBP).
            [0x08 | 0x0c, 0, 0, _, _, _, _, 0] => Self::Overlay,
            [0x88, flags, ..0x80, _, _, _, _, 0] if flags & !0x48 == 0 => Self::Overlay,
            // Geneve that carries Ethernet.
            [..0x40, flags, 0x65, 0x58, _, _, _, 0] if flags & !0xc0 == 0 => Self::Overlay,
            // A control packet, an acknowledgement, and the two kinds of client reset.
            [0x20 | 0x28 | 0x38 | 0x50, ..] => Self::OpenVpn,
            // The two kinds of data, with the top byte of their packet counts.
            [0x30..=0x37, 0, ..] | [0x48..=0x4f, _, _, _, 0, ..] => Self::OpenVpn,
            _ => Self::Opaque,
        }
    }
}
