//! A device's ingress-side qdisc and its egress filters.

use std::io;

use netlink_packet_route::RouteNetlinkMessage::{
    GetQueueDiscipline, GetTrafficFilter, NewQueueDiscipline, NewTrafficFilter,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};

use super::netlink::dump_route;

/// `clsact` or `ingress`, which share one place.
pub fn hook_qdisc(device: u32) -> io::Result<Option<String>> {
    let qdiscs = dump_route(GetQueueDiscipline(TcMessage::default()))?;
    Ok(qdiscs.into_iter().find_map(|answer| match answer {
        NewQueueDiscipline(qdisc)
            if qdisc.header.index as u32 == device && qdisc.header.parent == TcHandle::CLSACT =>
        {
            kind(&qdisc).map(str::to_owned)
        }
        _ => None,
    }))
}

/// The priority of the BPF egress filter with this handle.
pub fn egress_filter_priority(device: u32, handle: u32) -> io::Result<Option<u16>> {
    let mut request = TcMessage::with_index(device as i32);
    request.header.parent = TcHandle {
        major: TcHandle::CLSACT.major,
        minor: TcHandle::MIN_EGRESS,
    };
    Ok(dump_route(GetTrafficFilter(request))?
        .into_iter()
        .find_map(|answer| match answer {
            NewTrafficFilter(filter)
                if u32::from(filter.header.handle) == handle && kind(&filter) == Some("bpf") =>
            {
                Some((filter.header.info >> 16) as u16)
            }
            _ => None,
        }))
}

fn kind(message: &TcMessage) -> Option<&str> {
    message
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            TcAttribute::Kind(kind) => Some(kind.as_str()),
            _ => None,
        })
}
