//! Reads and checks `[[packet]]` rules.

use std::collections::{BTreeSet, HashSet};

use limiter_common::action::Action;
use limiter_common::compile::{Condition, Conditions, Ports};
use limiter_common::packet::{ICMP, ICMPV6, TCP, UDP};
use limiter_common::rules::MAX_POLICY_RULES;
use limiter_common::rules::fields::MAX_PATTERNS;
use limiter_common::traffic::Traffic;

use super::conditions;
use crate::parse::rule::{self, Scope};
use crate::parse::{Field, Parsed, Section};
use crate::{PacketRule, Per, Prefix, Tier};

pub(crate) fn rules(root: &Section, scope: &mut Scope) -> Parsed<Vec<PacketRule>> {
    let help = "merge rules that differ only in their ports or addresses";
    root.at_most("packet", MAX_POLICY_RULES, help)?;
    let mut patterns = HashSet::new();
    root.each("packet", |table| {
        let rule = packet_rule(table, scope)?;
        let Condition { only, except } = &rule.conditions.payload;
        patterns.extend(only.iter().chain(except).copied());
        match patterns.len() > MAX_PATTERNS {
            true => Err(table.problem(
                format!("the rules pass the limit of {MAX_PATTERNS} different payloads here"),
                "cover several with one `mask`",
            )),
            false => Ok(rule),
        }
    })
}

fn packet_rule(table: &Field, scope: &mut Scope) -> Parsed<PacketRule> {
    let rule = table.rule(Tier::Packet)?;
    let (name, mode) = (scope.name(&rule)?, scope.mode(&rule)?);
    let conditions = conditions::read(&rule)?;
    let (per, per_destination, per_port) = per(&rule)?;
    let blocks = rule::blocks(&rule, "packet", &["burst", "callers"])?;
    let mut parsed = PacketRule {
        name,
        mode,
        traffic: traffic(&rule, &conditions)?,
        conditions,
        from: scope.from(&rule)?,
        except: scope.addresses(&rule, "except")?,
        to: rule.optional("to", |_| scope.addresses(&rule, "to"))?,
        except_to: scope.addresses(&rule, "except_to")?,
        per,
        per_destination,
        per_port,
        callers: rule::callers(&rule)?,
        limit: blocks.is_none().then(|| rule::limit(&rule)).transpose()?,
        action: Action::Drop,
    };
    let fits = |kind: &Traffic| fits_protocols(*kind, &parsed.conditions);
    if let Some(field) = rule.get("protocols")
        && !parsed.traffic.iter().any(fits)
    {
        return Err(field.problem(
            "no packet of these protocols can match the rule's other keys",
            "remove `protocols`, or give them a rule of their own",
        ));
    }
    if let Some(field) = rule.get("action") {
        parsed.action = action(field, &parsed)?;
    }
    Ok(parsed)
}

/// The parts of a bucket's key: the source, the destination and the port.
fn per(rule: &Section) -> Parsed<(Per, Option<Prefix>, bool)> {
    let Some(field) = rule.get("per") else {
        return Ok((
            Per::Address(rule::prefix(rule, Prefix::ADDRESS)?),
            None,
            false,
        ));
    };
    let names = ["address", "subnet", "total", "destination", "port"].map(|it| (it, it));
    let parts = BTreeSet::from_iter(field.not_empty()?.each(|it| it.choice(&names))?);
    let has = |name| parts.contains(name);
    let (per_destination, per_port) = (has("destination"), has("port"));
    if (has("total") && parts.len() > 1) || (has("address") && has("subnet")) {
        return Err(field.problem(
            "`per` takes `total` alone, and only one of `address` and `subnet`",
            "write it as in per = [\"address\", \"destination\", \"port\"]",
        ));
    }
    // `prefix` is of the source if that is in the key, and otherwise of the destination.
    let (per, destination) = match () {
        () if has("address") => (Per::Address(rule::prefix(rule, Prefix::ADDRESS)?), None),
        () if has("subnet") => (Per::Subnet(rule::prefix(rule, Prefix::SUBNET)?), None),
        () if per_destination => (Per::Total, Some(rule::prefix(rule, Prefix::WHOLE)?)),
        () if per_port => (rule::total(rule, &["prefix"])?, None),
        () => (rule::total(rule, &["prefix", "callers"])?, None),
    };
    let destination = per_destination.then(|| destination.unwrap_or(Prefix::WHOLE));
    Ok((per, destination, per_port))
}

fn action(field: &Field, rule: &PacketRule) -> Parsed<Action> {
    let action = field.choice(&Action::ALL.map(|action| (action.name(), action)))?;
    let counts = |kind| rule.traffic.contains(&kind);
    let (cause, help) = match action {
        Action::Challenge | Action::Http429 if !counts(Traffic::TcpSyn) => (
            "answers connection attempts, which this rule does not count",
            "add \"tcp-syn\" to `traffic`",
        ),
        Action::Reject if !rule.traffic.iter().any(|kind| carries(*kind, TCP)) => (
            "answers only TCP, which this rule does not count",
            "remove `action`: other protocols are dropped",
        ),
        Action::Challenge if matches!(rule.per, Per::Address(_)) && rule.limit.is_some() => (
            "lets in every real client, so it would not limit an address",
            "set per = \"total\" or \"subnet\", or choose another action",
        ),
        Action::Http429 if rule.conditions.ports.only.is_empty() => (
            "needs `ports`, or it would answer SSH and TLS in HTTP",
            "name the plain-HTTP ports, as in ports = [80]",
        ),
        Action::Http429 if rule.limit.is_none() => (
            "tells a client when to come back, which takes a rate above zero",
            "choose another action",
        ),
        _ => return Ok(action),
    };
    Err(field.problem(format!("`{}` {cause}", action.name()), help))
}

pub(super) fn carries(kind: Traffic, protocol: u8) -> bool {
    match kind {
        Traffic::TcpSyn | Traffic::TcpStray | Traffic::Tcp => protocol == TCP,
        Traffic::Udp | Traffic::Session => protocol == UDP,
        Traffic::Icmp | Traffic::Other => false,
    }
}

/// The key of the rule that packets of this kind can never satisfy.
fn unsatisfiable(kind: Traffic, conditions: &Conditions) -> Option<&'static str> {
    let has_port = |ports: &Condition<Ports>| {
        let fits = |it: &Ports| it.protocol.map_or(kind.has_ports(), |it| carries(kind, it));
        ports.only.is_empty() || ports.only.iter().any(fits)
    };
    let [flags, window, header] = conditions
        .of_tcp()
        .map(|it| it.only.is_empty() || carries(kind, TCP));
    let keys = [
        ("ports", has_port(&conditions.ports)),
        ("source_ports", has_port(&conditions.source_ports)),
        (
            "payload",
            conditions.payload.only.is_empty() || kind.has_ports(),
        ),
        ("tcp_flags", flags),
        ("tcp_window", window),
        ("tcp_header", header),
    ];
    keys.into_iter().find(|it| !it.1).map(|it| it.0)
}

/// Whether packets of this kind can be of one of the rule's `protocols`.
pub(super) fn fits_protocols(kind: Traffic, conditions: &Conditions) -> bool {
    let only = &conditions.protocols.only;
    let has = |number: u8| only.is_empty() || only.iter().any(|it| it.contains(&number.into()));
    match kind {
        Traffic::TcpSyn | Traffic::TcpStray | Traffic::Tcp => has(TCP),
        Traffic::Udp => has(UDP),
        Traffic::Icmp => has(ICMP) || has(ICMPV6),
        // Fragments and tunnels may be of any protocol.
        Traffic::Other | Traffic::Session => true,
    }
}

fn traffic(rule: &Section, conditions: &Conditions) -> Parsed<BTreeSet<Traffic>> {
    let choices = Traffic::ALL.map(|kind| (kind.name(), kind));
    let named = rule.each("traffic", |field| {
        let kind = field.choice(&choices)?;
        let Some(key) = unsatisfiable(kind, conditions) else {
            return Ok(kind);
        };
        let name = kind.name();
        let cause = match key.ends_with("ports") && !kind.has_ports() {
            true => format!("`{name}` traffic has no ports, but the rule has `{key}`"),
            false => format!("`{name}` traffic can never match the rule's `{key}`"),
        };
        Err(field.problem(cause, format!("give `{name}` a rule of its own")))
    })?;
    if named.is_empty() {
        let usual = |it: &Traffic| !it.is_established() && unsatisfiable(*it, conditions).is_none();
        let usual = BTreeSet::from_iter(Traffic::ALL.into_iter().filter(usual));
        return match usual.is_empty() {
            true => Err(rule.problem(
                "this rule names UDP's ports and TCP's fields, which no packet has together",
                "give each protocol a rule of its own",
            )),
            false => Ok(usual),
        };
    }
    let exceptions = ["except_ports", "except_source_ports"];
    match exceptions.into_iter().find_map(|key| rule.get(key)) {
        Some(field) if !named.iter().any(|kind| kind.has_ports()) => Err(field.key_problem(
            "this rule's traffic has no ports to leave out",
            format!("remove `{}`", field.key),
        )),
        _ => Ok(named.into_iter().collect()),
    }
}
