//! Reads Ethernet, IP and transport headers.

use core::hint::cold_path;
use core::mem::offset_of;

use network_types::eth::{EthHdr, EtherType};
use network_types::ip::{IpProto, Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;
use network_types::udp::UdpHdr;
use network_types::vlan::VlanHdr;

use super::headers::{
    Control, Frame, ICMP, ICMPV6, Kind, MAX_VLAN_TAGS, Packet, TCP, TcpFlags, UDP,
};
use crate::address::{Address, Family};

const MAX_EXTENSION_HEADERS: usize = 8;

// In network byte order, as `EtherType` has them.
const IPV4: u16 = EtherType::Ipv4 as u16;
const IPV6: u16 = EtherType::Ipv6 as u16;
const VLAN: u16 = EtherType::Ieee8021q as u16;
const QINQ: u16 = EtherType::Ieee8021ad as u16;
const OLD_QINQ: u16 = EtherType::Ieee8021QinQ1 as u16;

const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
const ROUTING: u8 = IpProto::Ipv6Route as u8;
const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
const DESTINATION_OPTIONS: u8 = IpProto::Ipv6Opts as u8;

const IGMP: u8 = IpProto::Igmp as u8;
const AH: u8 = IpProto::Ah as u8;
const EIGRP: u8 = IpProto::Eigrp as u8;
const OSPF: u8 = IpProto::Ospfigp as u8;
const PIM: u8 = IpProto::Pim as u8;
const VRRP: u8 = IpProto::Vrrp as u8;

const DHCP_V4: [u16; 2] = [67, 68];
const DHCP_V6: [u16; 2] = [546, 547];
// The ports of RFC 5881 and RFC 7130.
const BFD: u16 = 3784;
const BFD_ECHO: u16 = 3785;
const BFD_LAG: u16 = 6784;

const ICMP_HEADER: usize = 8;
const TCP_LENGTH_AND_FLAGS: usize = offset_of!(TcpHdr, _bitfield_1);

/// Reads an Ethernet frame into `packet`, which is [`Packet::UNREAD`]; false if it holds no IP.
/// What might be IP but cannot be read stays [`Kind::Unreadable`], with a source of zero if even
/// that is out of reach.
#[inline(always)]
pub fn parse<F: Frame + ?Sized>(frame: &F, packet: &mut Packet) -> bool {
    parse_start(frame, packet).unwrap_or(true)
}

/// [`parse`] on the start of a frame; `None` if more of it might have shown more.
#[inline(always)]
pub fn parse_start<F: Frame + ?Sized>(frame: &F, packet: &mut Packet) -> Option<bool> {
    match link(frame, packet) {
        (IPV4, offset) => ipv4(frame, offset, packet)?,
        (IPV6, offset) => ipv6(frame, offset, packet)?,
        (next, _) => return (!matches!(next, VLAN | QINQ | OLD_QINQ)).then_some(false),
    }
    Some(true)
}

/// [`parse`] of unfragmented UDP, TCP and ICMP with no IPv6 extension header, and of nothing else. It
/// is short enough for the fields to stay in registers, and for those that nobody reads to cost nothing.
#[inline(always)]
pub fn parse_plain<F: Frame + ?Sized>(frame: &F) -> Option<Packet> {
    let mut packet = Packet::UNREAD;
    let (offset, dhcp_ports) = match link(frame, &mut packet) {
        (IPV4, offset) => {
            let header = &frame.load(offset).filter(|it| fragment_bits(it) == 0)?;
            (offset + ipv4_header(header, &mut packet)?, DHCP_V4)
        }
        (IPV6, offset) => {
            let header = &frame.load(offset)?;
            (offset + ipv6_header(header, &mut packet)?, DHCP_V6)
        }
        _ => return None,
    };
    match (packet.protocol, packet.family) {
        (UDP | TCP, _) => transport(frame, offset, &mut packet, dhcp_ports)?,
        (ICMP, Family::V4) => icmp(frame, offset, &mut packet)?,
        (ICMPV6, Family::V6) => icmpv6(frame, offset, &mut packet)?,
        _ => return None,
    }
    Some(packet)
}

/// The type and offset of what follows the VLAN tags.
#[inline(always)]
fn link<F: Frame + ?Sized>(frame: &F, packet: &mut Packet) -> (u16, usize) {
    let mut offset = EthHdr::LEN;
    let mut next = ether_type(frame, offset);
    if !matches!(next, IPV4 | IPV6) {
        cold_path();
        for _ in 0..MAX_VLAN_TAGS {
            if matches!(next, VLAN | QINQ | OLD_QINQ) {
                offset += VlanHdr::LEN;
                packet.vlan_tags += 1;
                next = ether_type(frame, offset);
            }
        }
    }
    (next, offset)
}

/// The type of what starts at `offset`. A frame that ends before it counts as one more tag.
#[inline(always)]
fn ether_type<F: Frame + ?Sized>(frame: &F, offset: usize) -> u16 {
    frame
        .load(offset - size_of::<EtherType>())
        .map_or(VLAN, u16::from_ne_bytes)
}

/// Reads the packet that the ICMP error `error` quotes, of which only eight transport bytes are
/// sure to be there. Its `kind` is not set.
#[inline(always)]
pub fn parse_quoted<F: Frame + ?Sized>(frame: &F, error: &Packet) -> Option<Packet> {
    let mut quoted = Packet::UNREAD;
    let offset = error.payload_start();
    let length = match error.family {
        Family::V4 => ipv4_header(&frame.load(offset)?, &mut quoted)?,
        Family::V6 => ipv6_header(&frame.load(offset)?, &mut quoted)?,
    };
    let header = &frame.load::<8>(offset + length)?;
    match quoted.protocol {
        TCP | UDP => ports(header, &mut quoted),
        ICMP | ICMPV6 => echo_identifier(header, &mut quoted),
        _ => {}
    }
    quoted.sequence = u32::from_be_bytes(field(header, offset_of!(TcpHdr, seq)));
    Some(quoted)
}

#[inline(always)]
pub(crate) fn field<const N: usize, const OF: usize>(header: &[u8; OF], offset: usize) -> [u8; N] {
    *header[offset..].first_chunk().unwrap_or(&[0; N])
}

/// Gives the header's length.
#[inline(always)]
fn ipv4_header(header: &[u8; Ipv4Hdr::LEN], packet: &mut Packet) -> Option<usize> {
    // The family and the high halves are zero already.
    let low = |offset| Address::v4(u32::from_be_bytes(field(header, offset))).low;
    packet.source.low = low(offset_of!(Ipv4Hdr, src_addr));
    packet.destination.low = low(offset_of!(Ipv4Hdr, dst_addr));
    packet.protocol = header[offset_of!(Ipv4Hdr, proto)];
    packet.ttl = header[offset_of!(Ipv4Hdr, ttl)];
    let version_and_length = header[offset_of!(Ipv4Hdr, vihl)];
    matches!(version_and_length, 0x45..=0x4f).then_some(usize::from(version_and_length & 0xf) * 4)
}

#[inline(always)]
fn ipv6_header(header: &[u8; Ipv6Hdr::LEN], packet: &mut Packet) -> Option<usize> {
    let address = |offset| Address {
        high: u64::from_be_bytes(field(header, offset)),
        low: u64::from_be_bytes(field(header, offset + 8)),
    };
    packet.family = Family::V6;
    packet.source = address(offset_of!(Ipv6Hdr, src_addr));
    packet.destination = address(offset_of!(Ipv6Hdr, dst_addr));
    packet.protocol = header[offset_of!(Ipv6Hdr, next_hdr)];
    packet.ttl = header[offset_of!(Ipv6Hdr, hop_limit)];
    (header[offset_of!(Ipv6Hdr, vcf)] >> 4 == 6).then_some(Ipv6Hdr::LEN)
}

/// The flag for more fragments, and the offset.
#[inline(always)]
fn fragment_bits(header: &[u8; Ipv4Hdr::LEN]) -> u16 {
    u16::from_be_bytes(field(header, offset_of!(Ipv4Hdr, frags))) & 0x3fff
}

#[inline(always)]
fn ipv4<F: Frame + ?Sized>(frame: &F, offset: usize, packet: &mut Packet) -> Option<()> {
    const FRAGMENT_OFFSET: u16 = 0x1fff;

    let header = &frame.load(offset)?;
    let length = ipv4_header(header, packet)?;
    let fragment = fragment_bits(header);
    if fragment != 0 {
        cold_path();
        let identifier = u16::from_be_bytes(field(header, offset_of!(Ipv4Hdr, id)));
        // IPv4 numbers the datagrams of each protocol apart.
        packet.datagram = u32::from(packet.protocol) << 16 | u32::from(identifier);
        packet.is_fragment = true;
        if fragment & FRAGMENT_OFFSET != 0 {
            packet.kind = Kind::LaterFragment;
            return Some(());
        }
        // What follows a short one in its frame is padding.
        let total = u16::from_be_bytes(field(header, offset_of!(Ipv4Hdr, tot_len)));
        if packet.protocol == TCP && usize::from(total) < length + TcpHdr::LEN {
            packet.kind = Kind::HiddenL4;
            return None;
        }
    }
    match packet.protocol {
        ICMP => icmp(frame, offset + length, packet),
        _ => transport(frame, offset + length, packet, DHCP_V4),
    }
}

#[inline(always)]
fn ipv6<F: Frame + ?Sized>(frame: &F, offset: usize, packet: &mut Packet) -> Option<()> {
    const FRAGMENT_OFFSET: u16 = 0xfff8;

    let header = &frame.load(offset)?;
    let mut offset = offset + ipv6_header(header, packet)?;
    let mut followed = 0;
    while matches!(
        packet.protocol,
        HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS
    ) {
        cold_path();
        if followed == MAX_EXTENSION_HEADERS {
            packet.kind = Kind::HiddenL4;
            return None;
        }
        followed += 1;
        let extension = &frame.load::<8>(offset)?;
        let is_fragment = packet.protocol == FRAGMENT;
        packet.protocol = extension[0];
        offset += 8;
        if !is_fragment {
            offset += usize::from(extension[1]) * 8;
            continue;
        }
        packet.datagram = u32::from_be_bytes(field(extension, 4));
        packet.is_fragment = true;
        if u16::from_be_bytes(field(extension, 2)) & FRAGMENT_OFFSET != 0 {
            packet.kind = Kind::LaterFragment;
            return Some(());
        }
        // Unless the rest of its headers are in this fragment, as they must be (RFC 7112).
        packet.kind = Kind::HiddenL4;
    }
    match packet.protocol {
        ICMPV6 => icmpv6(frame, offset, packet),
        _ => transport(frame, offset, packet, DHCP_V6),
    }
}

#[inline(always)]
fn transport<F: Frame + ?Sized>(
    frame: &F,
    offset: usize,
    packet: &mut Packet,
    dhcp_ports: [u16; 2],
) -> Option<()> {
    match packet.protocol {
        UDP => {
            let header = &frame.load::<{ UdpHdr::LEN }>(offset)?;
            ports(header, packet);
            packet.kind = Kind::Udp;
            packet.payload_offset = (offset + UdpHdr::LEN) as u16;
            packet.udp_length = field(header, offset_of!(UdpHdr, len));
            let is_dhcp = |port: u16| port.wrapping_sub(dhcp_ports[0]) < 2;
            let port = packet.destination_port;
            if is_dhcp(port) || matches!(port, BFD | BFD_ECHO | BFD_LAG) {
                cold_path();
                packet.control = match (is_dhcp(port), is_dhcp(packet.source_port)) {
                    (false, _) => Control::Bfd,
                    (true, true) => Control::Dhcp,
                    (true, false) => Control::None,
                };
            }
        }
        TCP => {
            let header = &frame.load::<{ TcpHdr::LEN }>(offset)?;
            ports(header, packet);
            packet.kind = Kind::Tcp;
            packet.sequence = u32::from_be_bytes(field(header, offset_of!(TcpHdr, seq)));
            packet.acknowledged = u32::from_be_bytes(field(header, offset_of!(TcpHdr, ack_seq)));
            packet.tcp_flags = TcpFlags(header[TCP_LENGTH_AND_FLAGS + 1]);
            packet.tcp_header_bytes = (header[TCP_LENGTH_AND_FLAGS] >> 4) * 4;
            packet.payload_offset = offset as u16 + u16::from(packet.tcp_header_bytes);
        }
        protocol => {
            cold_path();
            packet.kind = Kind::Other;
            packet.control = match protocol {
                IGMP => Control::Multicast,
                // VRRP 2 and OSPF 3 may be wrapped in AH.
                VRRP | AH => Control::Vrrp,
                EIGRP | OSPF | PIM => Control::Routing,
                _ => Control::None,
            };
        }
    }
    Some(())
}

/// TCP and UDP keep their ports in the same place.
#[inline(always)]
fn ports<const N: usize>(header: &[u8; N], packet: &mut Packet) {
    packet.source_port = u16::from_be_bytes(field(header, offset_of!(UdpHdr, src)));
    packet.destination_port = u16::from_be_bytes(field(header, offset_of!(UdpHdr, dst)));
}

#[inline(always)]
fn echo_identifier(header: &[u8; ICMP_HEADER], packet: &mut Packet) {
    packet.source_port = u16::from_be_bytes(field(header, 4));
    packet.destination_port = packet.source_port;
}

/// Types and codes are those of RFC 792 and RFC 1191.
#[inline(always)]
fn icmp<F: Frame + ?Sized>(frame: &F, offset: usize, packet: &mut Packet) -> Option<()> {
    cold_path();
    let header = &frame.load::<ICMP_HEADER>(offset)?;
    let kind = match header[0] {
        0 => Kind::EchoReply,
        8 => Kind::EchoRequest,
        3 | 11 | 12 => Kind::IcmpError,
        _ => Kind::Icmp,
    };
    let control = match header {
        [3, 4, ..] => Control::PathMtu,
        _ => Control::None,
    };
    icmp_message(header, offset, packet, kind, control);
    Some(())
}

/// Types are those of RFC 4443, RFC 4861 and RFC 3810.
#[inline(always)]
fn icmpv6<F: Frame + ?Sized>(frame: &F, offset: usize, packet: &mut Packet) -> Option<()> {
    let header = &frame.load::<ICMP_HEADER>(offset)?;
    let kind = match header[0] {
        1..=4 => Kind::IcmpError,
        128 => Kind::EchoRequest,
        129 => Kind::EchoReply,
        _ => Kind::Icmp,
    };
    let control = match header[0] {
        2 => Control::PathMtu,
        133..=137 => Control::NeighbourDiscovery,
        // A snooping switch stops passing solicitations to a host that misses listener queries.
        130..=132 | 143 => Control::Multicast,
        _ => Control::None,
    };
    icmp_message(header, offset, packet, kind, control);
    Some(())
}

#[inline(always)]
fn icmp_message(
    header: &[u8; ICMP_HEADER],
    offset: usize,
    packet: &mut Packet,
    kind: Kind,
    control: Control,
) {
    if matches!(kind, Kind::EchoRequest | Kind::EchoReply) {
        echo_identifier(header, packet);
    }
    packet.kind = kind;
    packet.control = control;
    packet.payload_offset = (offset + ICMP_HEADER) as u16;
}
