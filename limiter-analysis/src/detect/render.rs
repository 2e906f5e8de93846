//! A matcher in words, as a tcpdump filter, and as a packet rule.

use ipnet::IpNet;
use limiter_common::action::Action;
use limiter_common::packet::{Fragment, TCP};
use limiter_common::traffic::Traffic;
use limiter_policy::text::{format_prefix, series};

use super::matcher::{Matcher, Pattern, Ranges};
use super::record::{Field, Kind, TCP_FLAG_MASK, TCP_FLAGS};

impl Field {
    /// Its key in a rule, and its name in a sentence.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Port => ("ports", "port"),
            Self::SourcePort => ("source_ports", "source port"),
            Self::Fragment => ("fragment", "fragment"),
            Self::TcpFlags => ("tcp_flags", "flags"),
            Self::TcpHeader => ("tcp_header", "TCP header length"),
            Self::TcpWindow => ("tcp_window", "window"),
            Self::Length => ("length", "length"),
            Self::Ttl => ("ttl", "TTL"),
            Self::Protocol => ("protocols", "protocol"),
        }
    }

    fn texts(self, ranges: &Ranges) -> Vec<String> {
        let values = ranges.iter().flat_map(|&(low, high)| low..=high);
        let range = |&(low, high): &(u16, u16)| match low == high {
            true => low.to_string(),
            false => format!("{low}-{high}"),
        };
        match self {
            Self::TcpFlags => values.map(flag_names).collect(),
            Self::Protocol => values.map(|it| it.to_string()).collect(),
            Self::Fragment => vec![Fragment::First.name().to_owned()],
            _ => ranges.iter().map(range).collect(),
        }
    }
}

fn flag_names(flags: u16) -> String {
    let set = (0..TCP_FLAGS.len()).filter(|bit| flags >> bit & 1 == 1);
    match flags {
        0 => "none".to_owned(),
        _ => Vec::from_iter(set.map(|bit| TCP_FLAGS[bit])).join("+"),
    }
}

fn addresses(nets: &[IpNet]) -> Vec<String> {
    nets.iter().copied().map(format_prefix).collect()
}

impl Pattern {
    /// Its offset, its bytes, and its mask unless that is all ones.
    fn parts(&self) -> (usize, String, Option<String>) {
        let span = self.start()..self.end();
        let mask = &self.mask[span.clone()];
        let mask = (mask.iter().any(|byte| *byte != 0xff)).then(|| hex::encode(mask));
        (span.start, hex::encode(&self.bytes[span]), mask)
    }

    fn words(&self) -> String {
        let (at, hex, mask) = self.parts();
        let mask = mask.map_or(String::new(), |mask| format!(" (mask {mask})"));
        format!("{hex}{mask} at byte {at}")
    }

    fn toml(&self) -> String {
        match self.parts() {
            (0, hex, None) => format!("\"{hex}\""),
            (at, hex, None) => format!("{{ at = {at}, hex = \"{hex}\" }}"),
            (at, hex, Some(mask)) => format!("{{ at = {at}, hex = \"{hex}\", mask = \"{mask}\" }}"),
        }
    }
}

impl Matcher {
    /// Each field's test, and whether it is negated.
    fn tests(&self) -> impl Iterator<Item = (Field, &Ranges, bool)> {
        let within = self.within.iter().map(|(field, set)| (*field, set, false));
        within.chain(self.outside.iter().map(|(field, set)| (*field, set, true)))
    }

    pub fn words(&self) -> String {
        let protocol = self.kind.protocol;
        let is_rare = protocol == Kind::RARE_PROTOCOL;
        let kind = match self.kind.traffic() {
            _ if is_rare && self.kind.is_later_fragment => "Later fragments".to_owned(),
            _ if is_rare => "IP packets".to_owned(),
            _ if self.kind.is_later_fragment => {
                format!("Later fragments of IP protocol {protocol}")
            }
            Traffic::TcpSyn => "TCP SYNs".to_owned(),
            Traffic::TcpStray => "TCP packets of no connection".to_owned(),
            Traffic::Udp => "UDP".to_owned(),
            Traffic::Icmp => "ICMP".to_owned(),
            _ => format!("IP protocol {protocol}"),
        };
        let mut parts = vec![format!("{kind} to {}", series(addresses(&self.to), "or"))];
        for (field, ranges, is_negated) in self.tests() {
            let not = if is_negated { " other than" } else { "" };
            let values = series(field.texts(ranges), "or");
            parts.push(format!("{}{not} {values}", field.names().1));
        }
        if !self.payload.is_empty() {
            parts.push(format!("payload {}", self.payload.words()));
        }
        if !self.except_payload.is_empty() {
            let patterns = Vec::from_iter(self.except_payload.iter().map(Pattern::words));
            parts.push(format!("payload other than {}", series(&patterns, "or")));
        }
        parts.join("; ")
    }

    pub fn rule(&self, name: &str, per_second: u64, action: Action) -> String {
        let mut rule = format!("[[packet]]\nname = \"{name}\"\n");
        let mut list = |key: &str, items: Vec<String>| {
            if !items.is_empty() {
                rule += &format!("{key} = [{}]\n", items.join(", "));
            }
        };
        let literal = |text: String| match text.parse::<u16>() {
            Ok(_) => text,
            Err(_) => format!("\"{text}\""),
        };
        let literals = |texts: Vec<String>| Vec::from_iter(texts.into_iter().map(literal));
        match self.kind.is_later_fragment {
            true => list("fragment", vec![literal(Fragment::Later.name().into())]),
            false => list("traffic", vec![literal(self.kind.traffic().name().into())]),
        }
        if !self.kind.has_ports() && self.kind.protocol != Kind::RARE_PROTOCOL {
            list("protocols", vec![self.kind.protocol.to_string()]);
        }
        list("to", literals(addresses(&self.to)));
        for (field, ranges, is_negated) in self.tests() {
            let except = if is_negated { "except_" } else { "" };
            let key = format!("{except}{}", field.names().0);
            list(&key, literals(field.texts(ranges)));
        }
        if !self.payload.is_empty() {
            list("payload", vec![self.payload.toml()]);
        }
        let excepted = self.except_payload.iter().map(Pattern::toml);
        list("except_payload", excepted.collect());
        rule += &format!("per = \"total\"\nrate = \"{per_second}/s\"\nburst = {per_second}\n");
        if action != Action::Drop {
            rule += &format!("action = \"{}\"\n", action.name());
        }
        rule
    }

    /// tcpdump knows nothing of connections, so this also matches what the rule would exempt.
    pub fn tcpdump(&self) -> String {
        let layout = Layout::of(self);
        let mut terms = vec![layout.protocol()];
        if !self.to.is_empty() {
            terms.push(any(self.to.iter().map(|net| format!("dst net {net}"))));
        }
        if self.kind.has_ports() && self.kind.protocol == TCP {
            let is = if self.kind.traffic() == Traffic::TcpSyn {
                "="
            } else {
                "!="
            };
            terms.push(format!("{} & 0x16 {is} 2", layout.transport("13")));
        }
        for (field, ranges, is_negated) in self.tests() {
            let not = if is_negated { "not " } else { "" };
            terms.push(format!("{not}{}", layout.test(field, ranges)));
        }
        if !self.payload.is_empty() {
            terms.push(layout.pattern(&self.payload));
        }
        let excepted = self.except_payload.iter();
        terms.extend(excepted.map(|pattern| format!("not {}", layout.pattern(pattern))));
        terms.join(" and ")
    }
}

fn any(terms: impl Iterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(terms).join(" or "))
}

/// Where a filter finds each field. libpcap's `tcp[]` and `udp[]` read only IPv4.
struct Layout<'a> {
    matcher: &'a Matcher,
    is_fragment: bool,
}

impl<'a> Layout<'a> {
    fn of(matcher: &'a Matcher) -> Self {
        let is_first = matcher.within.contains_key(&Field::Fragment);
        let is_fragment = is_first || matcher.kind.is_later_fragment;
        Self {
            matcher,
            is_fragment,
        }
    }

    fn protocol(&self) -> String {
        let kind = self.matcher.kind;
        let is = if kind.is_later_fragment { "!=" } else { "=" };
        let family = match (self.matcher.is_ipv6, self.is_fragment) {
            (false, _) => format!("ip[6:2] & 0x1fff {is} 0"),
            (true, false) => "ip6".to_owned(),
            (true, true) => format!("ip6[6] = 44 and ip6[42:2] & 0xfff8 {is} 0"),
        };
        match kind.protocol {
            Kind::RARE_PROTOCOL => family,
            number => format!("{family} and {} = {number}", self.value(Field::Protocol)),
        }
    }

    fn ipv6_headers(&self) -> u8 {
        if self.is_fragment { 48 } else { 40 }
    }

    fn transport(&self, index: &str) -> String {
        match (self.matcher.is_ipv6, self.matcher.kind.protocol) {
            (true, _) => format!("ip6[{} + {index}]", self.ipv6_headers()),
            (false, TCP) => format!("tcp[{index}]"),
            (false, _) => format!("udp[{index}]"),
        }
    }

    fn value(&self, field: Field) -> String {
        let by_family = |v4: &str, v6: &str| if self.matcher.is_ipv6 { v6 } else { v4 }.to_owned();
        match field {
            Field::SourcePort => self.transport("0:2"),
            Field::Port => self.transport("2:2"),
            Field::Fragment => by_family("(ip[6] >> 5 & 1)", "(ip6[43] & 1)"),
            Field::TcpFlags => format!("{} & {TCP_FLAG_MASK:#x}", self.transport("13")),
            Field::TcpHeader => format!("(({} & 0xf0) >> 2)", self.transport("12")),
            Field::TcpWindow => self.transport("14:2"),
            Field::Length => by_family("ip[2:2]", "ip6[4:2] + 40"),
            Field::Ttl => by_family("ip[8]", "ip6[7]"),
            Field::Protocol if self.is_fragment => by_family("ip[9]", "ip6[40]"),
            Field::Protocol => by_family("ip[9]", "ip6[6]"),
        }
    }

    fn test(&self, field: Field, ranges: &Ranges) -> String {
        let value = self.value(field);
        any(ranges.iter().map(|(low, high)| match low == high {
            true => format!("{value} = {low}"),
            false => format!("({value} >= {low} and {value} <= {high})"),
        }))
    }

    /// The length comes first: a load past the end would fail the whole filter, even under `not`.
    fn pattern(&self, pattern: &Pattern) -> String {
        let header = match self.matcher.kind.protocol {
            TCP => self.value(Field::TcpHeader),
            _ => "8".to_owned(),
        };
        let ip_header = match self.matcher.is_ipv6 {
            true => self.ipv6_headers().to_string(),
            false => "((ip[0] & 0xf) << 2)".to_owned(),
        };
        let (length, end) = (self.value(Field::Length), pattern.end());
        let mut terms = vec![format!("{length} >= {ip_header} + {header} + {end}")];
        for at in (pattern.start()..end).filter(|at| pattern.mask[*at] != 0) {
            let byte = self.transport(&format!("{header} + {at}"));
            terms.push(match (pattern.bytes[at], pattern.mask[at]) {
                (value, 0xff) => format!("{byte} = {value:#04x}"),
                (value, mask) => format!("{byte} & {mask:#04x} = {value:#04x}"),
            });
        }
        format!("({})", terms.join(" and "))
    }
}
