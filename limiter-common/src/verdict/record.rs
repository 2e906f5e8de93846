//! What is kept of a packet once it is settled.

use core::hint::cold_path;

use super::context::{Datapath, PacketCtx, Subprog};
use super::outcome::{Reason, Verdict};
use super::samples::Sample;
use crate::flows::fragments::{self, FirstFragment};
use crate::flows::{CoarseTime, Flow, known};
use crate::packet::{Control, Fields, Frame, Kind, Payload};
use crate::rate::Cost;
use crate::rules::{Rule, RuleSet};

impl<'a, D: Datapath, F: Frame + ?Sized> PacketCtx<'a, D, F> {
    /// Counts a packet by its reason, and samples it. Only a repeated refusal does not come here.
    #[inline(always)]
    pub fn record(&mut self, verdict: Verdict) {
        *self.counters.packets.of(verdict) += 1;
        if self.packet().control != Control::None {
            cold_path();
            self.counters.packets.control_refused += u64::from(!verdict.passes());
        }
        if self.packet().is_fragment && self.packet().kind != Kind::LaterFragment {
            cold_path();
            self.call(Subprog::Fragment, verdict);
        }
        if !self.counters.sampler.skips(self.scratch.now) {
            cold_path();
            self.call(Subprog::Sample, verdict);
        }
    }

    /// Keeps a first fragment's verdict for the later ones. If some came before it, the byte rules
    /// that could not count them are charged for the whole datagram.
    #[inline(always)]
    pub(crate) fn record_first_fragment(&mut self, verdict: Verdict) {
        let (datapath, packet) = (self.datapath, self.packet());
        if !verdict.passes() {
            fragments::note_first(datapath, packet, FirstFragment::Refused);
            return;
        }
        let is_of_flow = verdict.is(Reason::Reply) || verdict.is_established();
        if is_of_flow {
            fragments::expect(datapath, &Flow::arriving(packet), self.coarse_now());
        }
        let first = match is_of_flow || verdict.is_exempt() {
            true => FirstFragment::Exempt(verdict.rules()),
            false => FirstFragment::Passed(verdict.rules()),
        };
        let Some(charged) = fragments::note_first(datapath, packet, first) else {
            return;
        };
        let uncharged = verdict.under(verdict.rules() & !charged);
        self.for_each_rule(Subprog::ChargeDatagram, uncharged);
    }

    /// Charges a byte rule for the rest of a first fragment's datagram.
    #[inline(always)]
    pub(crate) fn charge_datagram(&self, rule: &Rule) {
        let end = u32::from(self.packet().payload_offset) + u32::from(self.packet().udp_bytes());
        let later = Cost(end.saturating_sub(self.frame.bytes()).into());
        if rule.has(Rule::COUNTS_BYTES) {
            let bucket = self.datapath.bucket(rule, self.packet());
            self.add_debt(bucket, rule.gcra.price(later));
        }
    }

    #[inline(always)]
    pub(crate) fn sample(&mut self, rules: &'a RuleSet, verdict: Verdict) {
        let (at, bytes) = (self.datapath.now(), self.frame.bytes());
        let weight = self.counters.sampler.take(at);
        let packet = self.packet();
        if matches!(packet.kind, Kind::Unreadable | Kind::HiddenL4) {
            self.datapath.note_unreadable(packet, bytes);
        }
        let fields = Fields::read(self.frame, packet);
        let payload = Payload::read(self.frame, packet, &fields);
        let caller = known::key(self.datapath, packet.family, packet.source);
        let rank = known::rank(self.datapath, caller, CoarseTime::at(at));
        self.datapath.samples().push::<D>(Sample {
            destination: packet.destination,
            payload: payload.bytes,
            payload_bytes: payload.length,
            length: fields.length,
            tcp_window: fields.tcp_window,
            fragment: fields.fragment as u8,
            tcp_flags: packet.tcp_flags.0,
            tcp_header_bytes: packet.tcp_header_bytes,
            ttl: packet.ttl,
            rank: rank.map_or(0, |rank| rank as u8 + 1),
            is_exempt: verdict.is_exempt().into(),
            unused: [0; _],
            at,
            source: packet.source,
            weight,
            bytes,
            source_port: packet.source_port,
            destination_port: packet.destination_port,
            protocol: packet.protocol,
            traffic: verdict.with_traffic_of(packet).traffic_index(),
            reason: verdict.reason_index(),
            table_slot: self.refusing_rule(rules, verdict.refuser()).table_slot as u8,
        });
    }
}
