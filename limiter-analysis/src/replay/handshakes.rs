//! The SYNs of a capture that came from real clients, who would connect through a SYN cookie too.

use std::hash::BuildHasher;

use anyhow::Result;
use foldhash::HashSet;
use foldhash::quality::FixedState;
use indicatif::ProgressBar;
use limiter_common::address::Address;
use limiter_common::packet::{Kind, Packet, TcpFlags};

use super::packets::ProtectedHost;
use crate::history::{History, SECOND, headers};

/// A SYN-ACK waits at least this long for its answer, and at most twice as long.
const PATIENCE: u64 = 2 * SECOND;

/// By a hash of each one's ends and first sequence number.
pub struct CompletedHandshakes(HashSet<u64>);

fn hash(of: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(of)
}

fn ends(packet: &Packet) -> [(Address, u16); 2] {
    [
        (packet.source, packet.source_port),
        (packet.destination, packet.destination_port),
    ]
}

impl CompletedHandshakes {
    /// Only an answer to the host's own SYN-ACK counts, since a forger never sees that.
    pub fn find(history: &History, host: &ProtectedHost) -> Result<Self> {
        let mut completed = HashSet::default();
        let (mut awaited, mut period) = ([HashSet::default(), HashSet::default()], 0);
        history.each_packet(&ProgressBar::hidden(), |time, frame, captured| {
            let is_ack = |it: &Packet| it.kind == Kind::Tcp && it.tcp_flags.any(TcpFlags::ACK);
            let Some(packet) = headers(frame).filter(is_ack) else {
                return Ok(());
            };
            if time.monotonic / PATIENCE != period {
                period = time.monotonic / PATIENCE;
                awaited.swap(0, 1);
                awaited[0].clear();
            }
            if !host.sent(&packet, captured.outbound) {
                let connection = hash((ends(&packet), packet.sequence));
                let answer = hash((connection, packet.acknowledged));
                if awaited.iter().any(|it| it.contains(&answer)) {
                    completed.insert(connection);
                }
            } else if packet.tcp_flags.any(TcpFlags::SYN) {
                let [local, remote] = ends(&packet);
                let connection = hash(([remote, local], packet.acknowledged));
                awaited[0].insert(hash((connection, packet.sequence.wrapping_add(1))));
            }
            Ok(())
        })?;
        Ok(Self(completed))
    }

    pub fn began_with(&self, syn: &Packet) -> bool {
        self.0
            .contains(&hash((ends(syn), syn.sequence.wrapping_add(1))))
    }
}
