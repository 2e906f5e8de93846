//! The keys that a rule may have. The parser, the editor and the flags of `limiter limit set` all
//! come from this table: a new key needs a row here, and the code that reads its value.

use crate::Tier;
use crate::parse::{Field, Parsed, Section};

/// One key of a rule, as a `--flag` offers it.
#[derive(Clone, Copy, Debug)]
pub struct RuleKey {
    /// As in the policy file. The flag has dashes for the underscores.
    pub name: &'static str,
    /// `None` if rules of both tiers have it.
    pub tier: Option<Tier>,
    pub help: &'static str,
    pub(crate) shape: Shape,
    /// An empty array is an error, since it could mean nothing or everything.
    non_empty: bool,
}

/// How the value is written on a command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Text,
    /// A number if it looks like one, or else text.
    Scalar,
    /// `a,b`
    Texts,
    Scalars,
    /// Like `Texts`, but a lone value is written as text.
    OneOrMore,
    /// `a=1,b=2`
    Table,
    /// `a=x,a=y,b=z`
    TableOfTexts,
}

const BOTH: Option<Tier> = None;
const PACKET: Option<Tier> = Some(Tier::Packet);
const HTTP: Option<Tier> = Some(Tier::Http);

const fn key(name: &'static str, tier: Option<Tier>, shape: Shape, help: &'static str) -> RuleKey {
    RuleKey {
        name,
        tier,
        help,
        shape,
        non_empty: false,
    }
}

impl RuleKey {
    const fn non_empty(mut self) -> Self {
        self.non_empty = true;
        self
    }

    pub(crate) fn applies_to(&self, tier: Tier) -> bool {
        self.tier.is_none_or(|only| only == tier)
    }
}

/// Every key but `name`.
#[rustfmt::skip]
pub const RULE_KEYS: &[RuleKey] = &[
    key("rate", BOTH, Shape::Text, "The sustained rate, such as 10/s, 5/min or 100Mbit/s; 0/s blocks"),
    key("burst", BOTH, Shape::Scalar, "How much may arrive at once, such as 20 or 1MB"),
    key("per", BOTH, Shape::OneOrMore, "Who shares a bucket: address, subnet, total, destination, port, header:NAME, cookie:NAME, query:NAME, form:NAME, json:/POINTER, jwt:CLAIM, path, host, or several"),
    key("prefix", BOTH, Shape::Table, "The widths of an address or subnet, such as v4=32,v6=56"),
    key("callers", BOTH, Shape::Scalar, "How many callers the rule's table holds"),
    key("from", BOTH, Shape::Texts, "Only these addresses and @lists").non_empty(),
    key("except", BOTH, Shape::Texts, "Not these addresses and @lists"),
    key("mode", BOTH, Shape::Text, "enforce, or observe to count without refusing"),
    key("traffic", PACKET, Shape::Texts, "Any of tcp-syn, tcp-stray, tcp, udp, icmp, other and session").non_empty(),
    key("ports", PACKET, Shape::Scalars, "Only these destination ports, such as 80,udp/443,8000-8099").non_empty(),
    key("except_ports", PACKET, Shape::Scalars, "Not these destination ports"),
    key("source_ports", PACKET, Shape::Scalars, "Only these source ports").non_empty(),
    key("except_source_ports", PACKET, Shape::Scalars, "Not these source ports"),
    key("to", PACKET, Shape::Texts, "Only these destination addresses and @lists").non_empty(),
    key("except_to", PACKET, Shape::Texts, "Not these destinations"),
    key("protocols", PACKET, Shape::Scalars, "Only these IP protocols, such as gre,112").non_empty(),
    key("except_protocols", PACKET, Shape::Scalars, "Not these IP protocols"),
    key("length", PACKET, Shape::Scalars, "Only IP packets of these lengths, such as 40,1400-1500").non_empty(),
    key("except_length", PACKET, Shape::Scalars, "Not these lengths"),
    key("ttl", PACKET, Shape::Scalars, "Only these TTLs or hop limits").non_empty(),
    key("except_ttl", PACKET, Shape::Scalars, "Not these TTLs"),
    key("fragment", PACKET, Shape::Texts, "Only these of first, later and none").non_empty(),
    key("except_fragment", PACKET, Shape::Texts, "Not these fragments"),
    key("tcp_flags", PACKET, Shape::Texts, "Only exactly these TCP flags, such as syn+ack,none").non_empty(),
    key("except_tcp_flags", PACKET, Shape::Texts, "Not these TCP flags"),
    key("tcp_window", PACKET, Shape::Scalars, "Only these TCP windows").non_empty(),
    key("except_tcp_window", PACKET, Shape::Scalars, "Not these TCP windows"),
    key("tcp_header", PACKET, Shape::Scalars, "Only TCP headers of these lengths").non_empty(),
    key("except_tcp_header", PACKET, Shape::Scalars, "Not these TCP header lengths"),
    key("payload", PACKET, Shape::Texts, "Only payloads that start with these bytes, in hex").non_empty(),
    key("except_payload", PACKET, Shape::Texts, "Not these payloads"),
    key("action", BOTH, Shape::Text, "What an over-limit packet gets; for requests, refuse or challenge"),
    key("hosts", HTTP, Shape::Texts, "Only these hosts").non_empty(),
    key("methods", HTTP, Shape::Texts, "Only these methods").non_empty(),
    key("except_methods", HTTP, Shape::Texts, "Not these methods"),
    key("paths", HTTP, Shape::Texts, "Only these paths, such as /login,/api/*").non_empty(),
    key("except_paths", HTTP, Shape::Texts, "Not these paths"),
    key("user_agents", HTTP, Shape::Texts, "Only these user agents").non_empty(),
    key("query", HTTP, Shape::TableOfTexts, "Only these query parameters, such as action=login").non_empty(),
    key("except_query", HTTP, Shape::TableOfTexts, "Not these query parameters"),
    key("headers", HTTP, Shape::TableOfTexts, "Only these headers, such as x-client=mobile*").non_empty(),
    key("except_headers", HTTP, Shape::TableOfTexts, "Not these headers"),
    key("keys", HTTP, Shape::TableOfTexts, "Only listed keys, such as header:x-api-key=@pro").non_empty(),
    key("except_keys", HTTP, Shape::TableOfTexts, "Not these listed keys"),
    key("without_key", HTTP, Shape::Text, "For a request that lacks the key: address, skip or refuse"),
    key("fold_case", HTTP, Shape::Scalar, "true to trim keys and ignore their case"),
    key("max_key_body", HTTP, Shape::Text, "The largest body that is read for a key, such as 64kB"),
    key("costs", HTTP, Shape::Table, "Tokens that a path takes, such as /api/search=30"),
    key("algorithm", HTTP, Shape::Text, "bucket, fixed-window, sliding-window or sliding-log"),
    key("count_status", HTTP, Shape::Scalars, "Count only these responses, such as 401,403").non_empty(),
    key("cost_header", HTTP, Shape::Text, "The response header or trailer that gives a request's real cost"),
    key("concurrent", HTTP, Shape::Scalar, "How many requests each caller may have in flight"),
    key("message", HTTP, Shape::Text, "The message in a refusal"),
    key("page", HTTP, Shape::Text, "The HTML file that refused browsers get"),
    key("status", HTTP, Shape::Scalar, "The refusal's status code"),
    key("quota_headers", HTTP, Shape::Text, "ietf, x-ratelimit or off"),
    key("max_wait", HTTP, Shape::Text, "How long a request may queue before it is refused"),
    key("max_waiting", HTTP, Shape::Scalar, "How many requests may queue"),
    key("pass_rate", HTTP, Shape::Text, "The rate of each challenge pass's own bucket"),
    key("pass_burst", HTTP, Shape::Scalar, "The burst of each challenge pass's own bucket"),
    key("pass_for", HTTP, Shape::Text, "How long a challenge pass lasts"),
    key("difficulty", HTTP, Shape::Scalar, "The challenge's least proof of work, in bits"),
    key("passes_per_address", HTTP, Shape::Text, "How fast an address earns passes, such as 60/h"),
    key("passes_per_subnet", HTTP, Shape::Text, "How fast a subnet earns passes, such as 600/h"),
    key("no_script_rate", HTTP, Shape::Text, "The rate that challenged browsers without JavaScript share"),
    key("escalate", HTTP, Shape::Table, "When to ban a caller in XDP, such as after=100,within=10s,for=10min"),
];

impl<'a> Field<'a> {
    /// A rule's table, which may hold only the keys of its tier.
    pub(crate) fn rule(&self, tier: Tier) -> Parsed<Section<'a>> {
        let keys = || RULE_KEYS.iter().filter(|key| key.applies_to(tier));
        let known = ["name"].into_iter().chain(keys().map(|key| key.name));
        let rule = self.section(&Vec::from_iter(known))?;
        let non_empty = keys().filter(|key| key.non_empty).map(|key| key.name);
        rule.not_empty(&Vec::from_iter(non_empty))?;
        Ok(rule)
    }
}
