//! The two programs, from a frame to its verdict.

use crate::flows::{self, CoarseTime, Sender, tcp};
use crate::packet::{Frame, Kind, Packet, TcpFlags};
use crate::rule_mask::RuleMask;
use crate::rules::MAX_POLICY_RULES;
use crate::verdict::{
    Counters, Datapath, PacketCtx, Reason, Scratch, Subprog, Verdict, repeat_refusal,
};

/// Decides on a frame that arrives on `interface`, and counts it. `None` if it holds no IP.
/// `start` is the frame's first buffer, and `parse` is [`packet::parse`](crate::packet::parse) on it all.
#[inline(always)]
pub fn ingress<D: Datapath, F: Frame + ?Sized>(
    datapath: &D,
    counters: &mut Counters,
    frame: &F,
    start: &(impl Frame + ?Sized),
    parse: impl FnOnce(&mut Packet) -> bool,
    interface: impl Fn() -> u32,
) -> Option<Verdict> {
    if let Some(verdict) = repeat_refusal(datapath, counters, start, &interface) {
        return Some(verdict);
    }
    datapath.with_scratch(
        #[inline(always)]
        |scratch| {
            if !parse(&mut scratch.packet) {
                return None;
            }
            let generation = &datapath.shared().generation;
            scratch.selection = generation.select(|| datapath.now(), interface);
            let mut context = PacketCtx {
                datapath,
                counters,
                frame,
                scratch,
            };
            let mut verdict = context.decide();
            if verdict.is_answered() {
                if !verdict.is(Reason::Intercepted) {
                    verdict = context.call(Subprog::Respond, verdict);
                }
                if verdict.is_answered() {
                    verdict = context.call(Subprog::BuildReply, verdict);
                }
            }
            context.record(verdict);
            Some(verdict)
        },
    )
}

/// Runs one step of [`ingress`].
#[inline(always)]
pub fn run<D: Datapath, F: Frame + ?Sized>(
    subprog: Subprog,
    context: &mut PacketCtx<'_, D, F>,
    verdict: Verdict,
) -> Verdict {
    let Some(rules) = context.rule_set() else {
        return verdict;
    };
    let (datapath, now) = (context.datapath, context.coarse_now());
    match subprog {
        Subprog::Control => return context.admit_control(verdict),
        Subprog::ClassifyTcp => {
            let traffic = flows::classify_tcp(datapath, context.packet(), now);
            return context.narrow(rules, verdict, traffic);
        }
        Subprog::ClassifyDatagram => {
            let traffic = flows::classify_datagram(datapath, context.frame, context.packet(), now);
            return context.narrow(rules, verdict, traffic);
        }
        Subprog::ClassifyFragment => return context.classify_fragment(rules, verdict),
        Subprog::Match => return context.apply_fields(rules, verdict),
        Subprog::Overlay => return context.check_automatic_rule(rules, verdict),
        Subprog::Ban => return context.apply_ban(rules, verdict),
        Subprog::CheckAll => return context.check_all(rules, verdict),
        Subprog::CheckRule => return context.check_rule(rules, verdict),
        Subprog::Intercept => return context.intercept(rules, verdict),
        Subprog::Respond => return context.respond(rules, verdict),
        Subprog::BuildReply => return context.build_reply(verdict),
        Subprog::ChargeAll => context.for_each_rule(Subprog::ChargeRule, verdict),
        Subprog::ChargeRule => context.charge_rule(context.refusing_rule(rules, verdict.refuser())),
        Subprog::ChargeDatagram => context.charge_datagram(rules.refuser(verdict.refuser())),
        Subprog::Fragment => context.record_first_fragment(verdict),
        Subprog::Sample => context.sample(rules, verdict),
        Subprog::Track => flows::note_admitted(
            datapath,
            &mut context.counters.tracker,
            context.frame,
            &context.scratch.packet,
            now,
        ),
    }
    verdict
}

/// Learns from a frame that the host sends. `tcp` and `datagram` are [`egress_tcp`] and
/// [`egress_datagram`], which in the kernel are subprograms.
#[inline(always)]
pub fn egress(
    datapath: &impl Datapath,
    parse: impl FnOnce(&mut Packet) -> bool,
    tcp: impl FnOnce(&Packet),
    datagram: impl FnOnce(&Packet),
) {
    datapath.with_scratch(
        #[inline(always)]
        |Scratch { packet, .. }| match parse(packet) {
            true if packet.kind == Kind::Tcp => tcp(packet),
            true => datagram(packet),
            false => {}
        },
    );
}

#[inline(always)]
pub fn egress_tcp<D: Datapath, F: Frame + ?Sized>(
    datapath: &D,
    frame: &F,
    packet: &Packet,
    sender: impl FnOnce() -> Sender,
) {
    let now = CoarseTime::at(datapath.now());
    let data_bytes = frame.bytes().saturating_sub(packet.payload_offset.into());
    tcp::note_sent(datapath, packet, data_bytes, sender, now);
    if packet.tcp_flags.any(TcpFlags::SYN) {
        flows::note_sent_before_nat(datapath, packet, now);
    }
}

#[inline(always)]
pub fn egress_datagram<D: Datapath, F: Frame + ?Sized>(
    datapath: &D,
    frame: &F,
    packet: &Packet,
    sender: impl FnOnce() -> Sender,
) {
    let (now, is_calm) = (CoarseTime::at(datapath.now()), || is_calm(datapath, packet));
    flows::note_datagram_sent(datapath, frame, packet, sender(), is_calm, now);
}

/// Whether each rule that limits all sources together, and counts what `answer` answers, is at least a quarter
/// full.
#[inline(always)]
fn is_calm(datapath: &impl Datapath, answer: &Packet) -> bool {
    let now = datapath.now();
    // Automatic rules are in force only during an attack.
    if datapath.shared().overlay_until.get() > now.0 {
        return false;
    }
    let selection = datapath.shared().generation.select(|| now, || u32::MAX);
    let Some(rules) = datapath.rule_set(selection.rules_or_none()) else {
        return true;
    };
    let request = Packet {
        source: answer.destination,
        destination: answer.source,
        source_port: answer.destination_port,
        destination_port: answer.source_port,
        ..*answer
    };
    let traffic = flows::apparent_traffic(&request);
    let mut rest = rules.totals & rules.matching(traffic, &request);
    for _ in 0..MAX_POLICY_RULES {
        if rest.is_empty() {
            break;
        }
        let rule = rules.rule(rest.take_first(RuleMask::NONE));
        let full_at = datapath.full_at(rule, &request);
        if full_at.after(now).0 > rule.gcra.capacity().0 / 4 * 3 {
            return false;
        }
    }
    true
}
