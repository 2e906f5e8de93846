//! The flows that netfilter tracks.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Status, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netlink::ask;

/// The ends of a flow, as the packets of one direction name them on arrival.
#[derive(Clone, Copy, Debug)]
pub struct Direction {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

#[derive(Clone, Copy, Debug)]
pub struct Tracked {
    pub original: Direction,
    pub reply: Direction,
    /// For TCP, whether the handshake was finished.
    pub is_assured: bool,
}

pub fn for_each(mut each: impl FnMut(Tracked)) -> io::Result<()> {
    // Asking would load the module on a host that does without it.
    if !std::fs::exists("/proc/sys/net/netfilter/nf_conntrack_count")? {
        return Ok(());
    }
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let request = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
    ask(NETLINK_NETFILTER, NLM_F_DUMP, request, |answer| {
        let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = answer.inner
        else {
            return;
        };
        let (mut original, mut reply, mut is_assured) = (None, None, false);
        for attribute in &attributes {
            match attribute {
                ConntrackAttribute::CtaTupleOrig(tuple) => original = direction(tuple),
                ConntrackAttribute::CtaTupleReply(tuple) => reply = direction(tuple),
                ConntrackAttribute::CtaStatus(status) => {
                    is_assured = status.contains(Status::Assured)
                }
                _ => {}
            }
        }
        if let (Some(original), Some(reply)) = (original, reply) {
            each(Tracked {
                original,
                reply,
                is_assured,
            });
        }
    })
}

fn direction(tuple: &[Tuple]) -> Option<Direction> {
    let (mut source, mut destination): (Option<IpAddr>, Option<IpAddr>) = (None, None);
    let (mut protocol, mut source_port, mut destination_port) = (None, 0, 0);
    for part in tuple {
        match part {
            Tuple::Ip(addresses) => addresses.iter().for_each(|address| match *address {
                IPTuple::SourceAddress(address) => source = Some(address),
                IPTuple::DestinationAddress(address) => destination = Some(address),
                _ => {}
            }),
            Tuple::Proto(details) => details.iter().for_each(|detail| match *detail {
                ProtoTuple::Protocol(number) => protocol = Some(number.into()),
                ProtoTuple::SourcePort(port) => source_port = port,
                ProtoTuple::DestinationPort(port) => destination_port = port,
                _ => {}
            }),
            _ => {}
        }
    }
    Some(Direction {
        protocol: protocol?,
        source: SocketAddr::new(source?, source_port),
        destination: SocketAddr::new(destination?, destination_port),
    })
}
