//! The UDP ports on which the host listens or answers, which an automatic rule must not block whole.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use limiter_common::flows::{FlowMaps, Port};
use limiter_common::packet::UDP;

use crate::kernel::{Flows, Pins};
use crate::net::sockets;

const READ_SOCKETS_EVERY: Duration = Duration::from_secs(1);

pub struct OpenPorts {
    read: Instant,
    bound: BTreeSet<u16>,
    listeners: BTreeSet<u16>,
    /// `None` while the programs are being replaced.
    flows: Option<Flows>,
}

impl OpenPorts {
    pub fn read(pins: &Pins) -> Self {
        let sockets = sockets::udp().filter(|it| !it.has_peer && !it.is_loopback);
        let bound = BTreeSet::from_iter(sockets.map(|it| it.port));
        Self {
            read: Instant::now(),
            listeners: bound.clone(),
            bound,
            flows: Flows::open(pins).ok(),
        }
    }

    /// With rules in force, a new socket counts once it has lasted. Otherwise each query of a
    /// resolver would replace a rule that spans many ports.
    pub fn refresh(&mut self, pins: &Pins, has_rules: bool) {
        if self.read.elapsed() >= READ_SOCKETS_EVERY {
            let before = std::mem::replace(self, Self::read(pins));
            if has_rules {
                self.listeners = &self.bound & &before.bound;
            }
        }
    }

    /// A forwarded port has no socket here, but the kernel has seen its answers.
    pub fn all(&self) -> impl Iterator<Item = u16> {
        let answering = self.flows.iter().flat_map(|flows| {
            let (ports, now) = (flows.ports(), flows.now());
            (0..=u16::MAX).filter(move |number| {
                let port = ports.get(UDP, *number);
                port.is_served(now) || port.has(Port::SESSIONS) && !port.has(Port::CLIENT)
            })
        });
        answering.chain(self.listeners.iter().copied())
    }
}
