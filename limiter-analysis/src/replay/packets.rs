//! Runs captured frames through the packet decision.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;
use indicatif::ProgressBar;
use limiter_common::action::Action;
use limiter_common::compile::Simulator;
use limiter_common::packet::{Kind, Packet};
use limiter_common::verdict::{Reason, Verdict};
use limiter_http::internal::Caller;
use limiter_policy::compile::compile;
use limiter_policy::text::series;
use limiter_policy::{AddressSet, Lists, Per, Policy, Tier};

use super::handshakes::CompletedHandshakes;
use super::tally::{Event, Outcome, RuleOutcome, Tally};
use super::{AutoMitigation, RefusedPcap};
use crate::document::none_or;
use crate::history::{Captured, History, Time, headers};

/// The addresses whose packets are the host's own, where the capture does not say.
#[derive(Default)]
pub struct ProtectedHost {
    addresses: AddressSet,
    all_inbound: bool,
    /// Those that were guessed.
    guessed: Vec<IpAddr>,
}

impl ProtectedHost {
    /// Without `--host`, takes for each family the address that most packets involve, if it both
    /// sends and receives. Of two that tie, the host is the one that received first.
    pub fn of(history: &History) -> Result<Self> {
        #[derive(Default)]
        struct Part {
            sent: u64,
            received: u64,
            first_called: Option<u64>,
        }

        let options = &history.options;
        if options.all_inbound || !options.host.is_empty() {
            let addresses = options.host.iter().copied().collect();
            return Ok(Self {
                addresses,
                all_inbound: options.all_inbound,
                guessed: Vec::new(),
            });
        }
        let (mut parts, mut number) = (HashMap::<IpAddr, Part>::default(), 0);
        history.each_packet(&ProgressBar::hidden(), |_, frame, captured| {
            if let Some(packet) = headers(frame).filter(|_| captured.outbound.is_none()) {
                number += 1;
                // Only destinations are stored, so a spoofed flood takes no memory.
                parts
                    .entry(packet.source.into())
                    .and_modify(|part| part.sent += 1);
                let called = parts.entry(packet.destination.into()).or_default();
                called.received += 1;
                called.first_called.get_or_insert(number);
            }
            Ok(())
        })?;
        let busiest = |v4: bool| {
            let family = parts.iter().filter(|(address, _)| address.is_ipv4() == v4);
            let (address, part) = family
                .max_by_key(|(_, part)| (part.sent + part.received, Reverse(part.first_called)))?;
            (part.sent > 0).then_some(*address)
        };
        let guessed: Vec<IpAddr> = [true, false].into_iter().filter_map(busiest).collect();
        Ok(Self {
            addresses: guessed.iter().map(|address| (*address).into()).collect(),
            all_inbound: false,
            guessed,
        })
    }

    pub(super) fn sent(&self, packet: &Packet, outbound: Option<bool>) -> bool {
        !self.all_inbound
            && (outbound == Some(true) || self.addresses.contains(packet.source.into()))
    }
}

/// Gives `visit` each IP packet that arrives, with its verdict. Observing rules refuse too.
pub fn each_verdict(
    history: &History,
    host: &ProtectedHost,
    (policy, lists): (&Policy, &Lists),
    mut auto: Option<&mut AutoMitigation>,
    progress: &ProgressBar,
    mut visit: impl FnMut(Time, &Captured, &Packet, Verdict) -> Result<()>,
) -> Result<Simulator> {
    let mut simulator = Simulator::new(compile(&policy.enforced(), lists)?);

    history.each_packet(progress, |time, frame, captured| {
        let Some(packet) = headers(frame) else {
            return Ok(());
        };
        let now = Duration::from_nanos(time.monotonic);
        if host.sent(&packet, captured.outbound) {
            simulator.egress(frame, now);
            return Ok(());
        }
        if let Some(auto) = &mut auto {
            auto.advance(&mut simulator, time)?;
        }
        if let Some(verdict) = simulator.ingress(frame, now) {
            visit(time, captured, &packet, verdict)?;
        }
        Ok(())
    })?;
    Ok(simulator)
}

pub fn replay(
    history: &History,
    host: &ProtectedHost,
    policy: &Policy,
    lists: &Lists,
    progress: &ProgressBar,
    mut refused: Option<&mut RefusedPcap>,
) -> Result<Outcome> {
    let mut tally = Tally::new(
        Tier::Packet,
        policy.packet.iter().map(|rule| &rule.name),
        history.span(),
    );
    let mut answered = vec![0; policy.packet.len()];
    let mut auto = policy.auto.as_ref().map(|it| AutoMitigation::new(it.floor));
    // Finding them takes a pass over the capture, so it waits for the first automatic SYN cookie.
    let mut handshakes = None;
    let simulator = each_verdict(
        history,
        host,
        (policy, lists),
        auto.as_mut(),
        progress,
        |time, captured, packet, mut verdict| {
            if verdict.action() == Action::Challenge && verdict.refuser().is_overlay() {
                let completed = match &mut handshakes {
                    Some(found) => found,
                    none => none.insert(CompletedHandshakes::find(history, host)?),
                };
                if completed.began_with(packet) {
                    verdict = verdict.because(Reason::Admitted).doing(Action::Drop);
                }
            }
            if let Some(pcap) = refused.as_mut().filter(|_| !verdict.passes()) {
                pcap.add(time.utc, captured)?;
            }
            let event = Event {
                utc: time.utc,
                client: packet.source.into(),
                agent: "",
                crawler: false,
            };
            if verdict.is(Reason::Refused)
                && !verdict.refuser().is_overlay()
                && let Some(rule) = verdict.refuser().index()
            {
                let caller = match policy.packet[rule].per {
                    Per::Address(prefix) | Per::Subnet(prefix) => {
                        Caller::of_address(event.client, prefix)
                    }
                    Per::Total => Caller::EVERYONE,
                };
                let kind = verdict.traffic().name();
                match packet.kind {
                    Kind::Tcp | Kind::Udp => tally.refuse(
                        rule,
                        event,
                        caller,
                        &format!("{kind} to port {}", packet.destination_port),
                    ),
                    _ => tally.refuse(rule, event, caller, kind),
                }
                answered[rule] += u64::from(verdict.is_answered());
            }
            tally.count(event, !verdict.passes(), verdict.is(Reason::Denied))
        },
    )?;
    let mut outcome = tally.finish();
    outcome.attacks = auto.map(AutoMitigation::finish).unwrap_or_default();
    for (slot, rule) in outcome.rules.iter_mut().enumerate() {
        rule.admitted = simulator.counters().rules[slot].admitted;
        rule.answered = answered[slot];
        outcome
            .notes
            .extend(answers_note(rule, policy.packet[slot].action));
    }
    if !host.guessed.is_empty() {
        outcome.notes.push(format!(
            "The protected host was assumed to be {}, and no rule counts its outbound packets. Set it with --host, or use --all-inbound.",
            series(&host.guessed, "and")
        ));
    }
    Ok(outcome)
}

fn answers_note(rule: &RuleOutcome, action: Action) -> Option<String> {
    let answer = match action {
        Action::Drop => return None,
        Action::Reject => "a reset",
        Action::Challenge => "a SYN cookie, with which a real client still connects",
        Action::Http429 => "a handshake, and then a 429",
    };
    (rule.refused > 0).then(|| {
        format!(
            "Of the packets that `{}` refused, {} would have got {answer}.",
            rule.name,
            none_or(rule.answered)
        )
    })
}
