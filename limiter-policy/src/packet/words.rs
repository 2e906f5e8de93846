//! A packet rule in words.

use limiter_common::action::Action;
use limiter_common::compile::{Condition, Numbers, Pattern, Ports};
use limiter_common::packet::TCP;
use limiter_common::traffic::Traffic;

use super::conditions::{PROTOCOLS, TCP_FLAGS};
use super::rules::{carries, fits_protocols};
use crate::describe::{amount_in_words, per_in_words, sources_in_words, worst_instant};
use crate::text::{format_ports, series};
use crate::{Limit, Mode, PacketRule, Per, Prefix, rate_in_words};

impl PacketRule {
    /// One sentence: who may send how much of what, and what happens to the rest.
    pub fn in_words(&self) -> String {
        let kinds = self.traffic.iter().copied();
        let kinds = kinds.filter(|kind| fits_protocols(*kind, &self.conditions));
        let kinds_count = kinds.clone().count();
        let has_protocols = !self.conditions.protocols.only.is_empty();
        let kinds = kinds.map(|kind| match kind {
            Traffic::Other if has_protocols && kinds_count == 1 => "packets",
            _ => traffic_in_words(kind),
        });
        let packets = series(kinds, "and") + &self.conditions_in_words();
        let Some(Limit { rate, burst, .. }) = self.limit else {
            let fate = match (self.mode, self.action) {
                (Mode::Observe, _) => "each is only counted",
                (_, Action::Reject) => "each gets a reset if it is TCP, or is dropped",
                (_, Action::Challenge) => {
                    "connection attempts get a SYN cookie, and the rest is dropped"
                }
                _ => "each is dropped",
            };
            return format!("Blocks {packets}; {fate}.");
        };
        let excess = match (self.mode, self.action) {
            (Mode::Observe, _) => "the excess is only counted",
            (_, Action::Drop) => "the excess is dropped",
            (_, Action::Reject) => "the excess gets a reset if it is TCP, or is dropped",
            (_, Action::Challenge) => {
                "excess connection attempts get a SYN cookie, and the rest is dropped"
            }
            (_, Action::Http429) => {
                "excess connections get a 429 from XDP, and the rest is dropped"
            }
        };
        format!(
            "{} may send{} {} at once, then {}, counting {packets}; {excess}.",
            per_in_words(self.per),
            self.target()
                .map(|it| format!(" each {it}"))
                .unwrap_or_default(),
            amount_in_words(burst.get().into(), rate.unit(), "packet"),
            rate_in_words(rate),
        )
    }

    /// What has buckets of its own, beside the source.
    fn target(&self) -> Option<String> {
        let destination = self.per_destination.map(|prefix| match prefix {
            Prefix::WHOLE => "destination".to_owned(),
            Prefix { v4, v6 } => format!("destination /{v4} or /{v6}"),
        });
        match (destination, self.per_port) {
            (Some(destination), true) => Some(format!("port of each {destination}")),
            (None, true) => Some("port".to_owned()),
            (destination, false) => destination,
        }
    }

    fn conditions_in_words(&self) -> String {
        let it = &self.conditions;
        let to = self.to.as_ref().map(|it| format!(" at {}", it.in_words()));
        let but_to = (!self.except_to.is_empty()).then(|| self.except_to.in_words());
        let but_to = but_to.map(|addresses| format!(", but not at {addresses}"));
        let port = |ports: &Ports| {
            let is_implied = |protocol| self.traffic.iter().all(|it| carries(*it, protocol));
            let protocol = match ports.protocol.filter(|it| !is_implied(*it)) {
                None => "",
                Some(TCP) => " (TCP)",
                Some(_) => " (UDP)",
            };
            format_ports(&ports.numbers) + protocol
        };
        let clauses = [
            [to, but_to],
            clauses("to port", &it.ports, port),
            clauses("from port", &it.source_ports, port),
            clauses("of protocol", &it.protocols, protocol),
            clauses("of length", &it.length, format_ports),
            clauses("with TTL", &it.ttl, format_ports),
            clauses("as", &it.fragment, fragment),
            clauses("with TCP flags", &it.tcp_flags, tcp_flags),
            clauses("with TCP window", &it.tcp_window, format_ports),
            clauses("with a TCP header of length", &it.tcp_header, format_ports),
            clauses("with payload", &it.payload, pattern),
        ];
        let side = |side: usize| clauses.iter().filter_map(move |it| it[side].as_deref());
        String::from_iter(side(0).chain(side(1)))
            + &sources_in_words(self.from.as_ref(), &self.except)
    }

    pub fn worst_instant(&self, callers: u64) -> String {
        let Some(Limit { rate, burst, .. }) = self.limit else {
            return "It admits nothing.".to_owned();
        };
        let buckets = self.per.owner().map(|owner| (callers, owner));
        let when = self.target().map(|it| format!(" at each {it}"));
        let each = (burst.get(), "packet", when.as_deref().unwrap_or_default());
        let words = worst_instant(each, rate, buckets);
        match self.per {
            // Known callers may overdraw an empty bucket by one more burst.
            Per::Total => words + " Known callers may add as much again.",
            _ => words,
        }
    }
}

/// What must hold, and what must not.
fn clauses<T>(
    lead: &str,
    condition: &Condition<T>,
    say: impl Fn(&T) -> String,
) -> [Option<String>; 2] {
    [(" ", &condition.only), (", but not ", &condition.except)].map(|(start, values)| {
        let values = (!values.is_empty()).then(|| series(values.iter().map(&say), "or"));
        values.map(|values| format!("{start}{lead} {values}"))
    })
}

fn protocol(numbers: &Numbers) -> String {
    let named = PROTOCOLS.iter().find(|it| *numbers == (it.1..=it.1));
    named.map_or_else(|| format_ports(numbers), |it| it.0.to_owned())
}

fn fragment(kind: &Numbers) -> String {
    ["whole packets", "first fragments", "later fragments"][usize::from(*kind.start())].to_owned()
}

fn tcp_flags(flags: &Numbers) -> String {
    let set = TCP_FLAGS.iter().filter(|it| flags.start() & it.1 != 0);
    match Vec::from_iter(set.map(|it| it.0)).join("+") {
        names if names.is_empty() => "none".to_owned(),
        names => names,
    }
}

fn pattern(pattern: &Pattern) -> String {
    let at = pattern.mask.iter().position(|&mask| mask != 0).unwrap_or(0);
    let [bytes, mask] = [&pattern.bytes, &pattern.mask].map(|it| &it[at..pattern.length]);
    let mut words = hex::encode(bytes);
    if mask.iter().any(|&mask| mask != 0xff) {
        words += &format!(" under mask {}", hex::encode(mask));
    }
    if at > 0 {
        words += &format!(" at byte {at}");
    }
    words
}

fn traffic_in_words(kind: Traffic) -> &'static str {
    match kind {
        Traffic::TcpSyn => "TCP connection attempts",
        Traffic::TcpStray => "stray TCP segments",
        Traffic::Tcp => "segments of inbound TCP connections",
        Traffic::Udp => "UDP",
        Traffic::Icmp => "ICMP",
        Traffic::Other => "other protocols",
        Traffic::Session => "packets of sessions and tunnels",
    }
}
