//! Tells the programs of what the host was in the middle of before they were attached.
//!
//! The host's own TCP connections and connected UDP sockets need none of this: the programs find
//! their sockets. Forwarded flows have none, and a UDP server may speak before it is spoken to.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use limiter_common::address::Family;
use limiter_common::machine::Machine;
use limiter_common::memory::{self, Flow, Opener, Seconds};

use super::Kernel;
use crate::net::conntrack::{self, Direction, Tracked};
use crate::net::{route, sockets};

const TCP: u8 = libc::IPPROTO_TCP as u8;
const UDP: u8 = libc::IPPROTO_UDP as u8;

impl Kernel {
    pub fn learn_ephemeral_ports(&self) -> Result<()> {
        const RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";
        let range = fs::read_to_string(RANGE).context(RANGE)?;
        let (first, last) = range.trim().split_once('\t').context(RANGE)?;
        self.shared()
            .memory
            .set_ephemeral_ports(first.parse()?, last.parse()?);
        Ok(())
    }

    pub fn adopt_flows(&self) -> Result<()> {
        let (shared, now) = (self.shared(), Seconds::at(self.now()));
        shared.memory.note_attach(now);
        for port in sockets::udp_servers() {
            if !shared.memory.is_ephemeral(port) {
                shared.memory.datagrams.serve(UDP, port, now);
            }
        }

        let own = route::own_addresses()?;
        let is_own = |end: SocketAddr| own.contains(&end.ip());
        let adopt = |Tracked {
                         original,
                         reply,
                         is_assured,
                     }| {
            if original.protocol == TCP && !is_assured {
                return;
            }
            // A flow that is routed through without NAT could have begun on either side.
            let came_in = is_own(original.destination) && !is_own(original.source);
            let went_out = is_own(reply.destination);
            if came_in && is_assured {
                memory::make_known(shared, &flow(original), now);
            }
            if (came_in && is_assured) || (!went_out && original.protocol == TCP) {
                memory::adopt(shared, &flow(original), Opener::Remote, now);
            }
            if !came_in && !is_own(reply.source) {
                memory::adopt(shared, &flow(reply), Opener::Local, now);
            }
        };
        conntrack::for_each(adopt).context("reading the connection tracker")
    }
}

fn flow(arriving: Direction) -> Flow {
    Flow {
        family: Family::of(arriving.source.ip()),
        protocol: arriving.protocol,
        remote: arriving.source.ip().into(),
        remote_port: arriving.source.port(),
        local: arriving.destination.ip().into(),
        local_port: arriving.destination.port(),
    }
}
