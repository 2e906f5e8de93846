//! What is kept of a packet once it is settled.

use core::hint::cold_path;

use super::{Case, Errand};
use crate::machine::Machine;
use crate::memory::FirstFragment;
use crate::packet::{Frame, Housekeeping, Kind};
use crate::samples::Sample;

impl<M: Machine, F: Frame + ?Sized> Case<'_, M, F> {
    /// The one place that counts packets by their reason, and that samples them.
    #[inline(always)]
    pub(super) fn record(&mut self) {
        let (packet, reason, shared) =
            (&self.notes.packet, self.notes.reason, self.machine.shared());
        *self.counters.packets.of(reason) += 1;
        if packet.housekeeping != Housekeeping::None && !reason.passes() {
            cold_path();
            self.counters.packets.housekeeping_refused += 1;
        }
        if packet.is_fragment && packet.kind != Kind::LaterFragment {
            cold_path();
            let first = match reason.passes() {
                true => FirstFragment::Passed(self.notes.rules),
                false => FirstFragment::Refused,
            };
            shared.memory.fragments.note(shared, packet, first);
        }
        if self.counters.sampler.is_due(self.notes.now) {
            cold_path();
            let _ = M::run_apart(Errand::Sample, self);
        }
    }

    #[inline(always)]
    pub(super) fn sample(&mut self) {
        let (at, bytes, verdict) = (self.machine.now(), self.frame.bytes(), self.verdict());
        let packet = &self.notes.packet;
        if matches!(packet.kind, Kind::Unreadable | Kind::Concealed) {
            self.machine.note_unreadable(packet, bytes);
        }
        self.machine.shared().samples.push::<M>(Sample {
            at,
            source: packet.source,
            weight: self.counters.sampler.take(at),
            bytes,
            source_port: packet.source_port,
            destination_port: packet.destination_port,
            protocol: packet.protocol,
            traffic: verdict.traffic as u8,
            reason: verdict.reason as u8,
            table_slot: verdict.table_slot,
        });
    }
}
