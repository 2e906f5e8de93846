//! How each local address and port has been seen to answer a SYN.

use super::flow::{Flow, Sender};
use super::maps::FlowMaps;
use super::records::CoarseTime;
use crate::address::Address;
use crate::hash::Hash;

/// About five days.
const SERVICE_FOR: u32 = 400_000;
/// A port scan makes many of these, which must be the first to go.
const CLOSED_FOR: u32 = 120;
/// In place of a port, for the address as a whole.
const ANY_PORT: u16 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// By a listener of this host, or with a reset.
    Local,
    /// By a container or a guest, whose cookies this host cannot make.
    Forwarded,
    /// Its answers take another way, as behind a load balancer with direct server return.
    OneWay,
}

#[inline(always)]
pub(super) fn key(maps: &impl FlowMaps, address: Address, port: u16) -> Hash {
    maps.keys().secret.address(address).with(port.into())
}

#[inline(always)]
fn note(maps: &impl FlowMaps, key: Hash, service: Service, until: CoarseTime) {
    maps.put(&maps.connections().services, key, service as u32, until);
}

#[inline(always)]
pub fn get(maps: &impl FlowMaps, flow: &Flow, now: CoarseTime) -> Option<Service> {
    let key = key(maps, flow.local, flow.local_port);
    Some(match maps.connections().services.get(key, now)?.state() {
        0 => Service::Local,
        1 => Service::Forwarded,
        _ => Service::OneWay,
    })
}

#[inline(always)]
pub fn is_two_way(maps: &impl FlowMaps, address: Address, now: CoarseTime) -> bool {
    let key = key(maps, address, ANY_PORT);
    let tables = maps.connections();
    tables.is_director.get() == 0 && tables.services.get(key, now).is_some()
}

/// Whether nothing shows that the answers to this flow would pass the egress program.
#[inline(always)]
pub fn may_be_one_way(maps: &impl FlowMaps, flow: &Flow, now: CoarseTime) -> bool {
    !is_two_way(maps, flow.local, now)
        && matches!(get(maps, flow, now), None | Some(Service::OneWay))
}

#[inline(always)]
pub fn note_one_way(maps: &impl FlowMaps, flow: &Flow, now: CoarseTime) {
    let key = key(maps, flow.local, flow.local_port);
    note(maps, key, Service::OneWay, now.plus(SERVICE_FOR));
}

/// Records that what `address` sends passes the egress program.
#[inline(always)]
pub fn note_two_way(maps: &impl FlowMaps, address: Address, now: CoarseTime) {
    let key = key(maps, address, ANY_PORT);
    note(maps, key, Service::Local, now.plus(SERVICE_FOR));
}

#[inline(always)]
pub fn note_syn_ack(maps: &impl FlowMaps, flow: &Flow, sender: Sender, now: CoarseTime) {
    let service = match sender {
        Sender::Forwarded => Service::Forwarded,
        _ => Service::Local,
    };
    let key = key(maps, flow.local, flow.local_port);
    note(maps, key, service, now.plus(SERVICE_FOR));
    note_two_way(maps, flow.local, now);
}

/// It speaks for the port alone: a load balancer itself refuses the ports that it does not forward.
#[inline(always)]
pub fn note_closed(maps: &impl FlowMaps, flow: &Flow, now: CoarseTime) {
    if get(maps, flow, now).is_none() {
        let key = key(maps, flow.local, flow.local_port);
        note(maps, key, Service::Local, now.plus(CLOSED_FOR));
    }
}
