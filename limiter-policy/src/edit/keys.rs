//! The keys that a rule may have, and how each is written on a command line.

use toml_edit::{Array, InlineTable, Value};

use crate::Tier;
use crate::text::{TextError, quoted, suggest};

/// One key of a rule, as a `--flag` offers it.
#[derive(Clone, Copy, Debug)]
pub struct RuleKey {
    /// As in the policy file. The flag has dashes for the underscores.
    pub name: &'static str,
    /// `None` if rules of both tiers have it.
    pub tier: Option<Tier>,
    pub help: &'static str,
    shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Text,
    /// A number if it looks like one, or else text.
    Scalar,
    /// `a,b`
    Texts,
    Scalars,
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
    }
}

/// Every key but `name`.
#[rustfmt::skip]
pub const RULE_KEYS: &[RuleKey] = &[
    key("rate", BOTH, Shape::Text, "The sustained rate, such as 10/s, 5/min or 100Mbit/s"),
    key("burst", BOTH, Shape::Scalar, "How much may arrive at once, such as 20 or 1MB"),
    key("per", BOTH, Shape::Text, "Who shares a bucket: address, subnet, total, header:NAME, cookie:NAME or query:NAME"),
    key("prefix", BOTH, Shape::Table, "The widths of an address or subnet, such as v4=32,v6=56"),
    key("callers", BOTH, Shape::Scalar, "How many callers the rule's table has room for"),
    key("from", BOTH, Shape::Texts, "Only these addresses and @lists"),
    key("except", BOTH, Shape::Texts, "Not these addresses and @lists"),
    key("mode", BOTH, Shape::Text, "enforce, or observe to count without refusing"),
    key("traffic", PACKET, Shape::Texts, "Any of tcp-syn, tcp-stray, tcp, udp, icmp and other"),
    key("ports", PACKET, Shape::Scalars, "Only these destination ports, such as 80,443,8000-8099"),
    key("except_ports", PACKET, Shape::Scalars, "Not these destination ports"),
    key("source_ports", PACKET, Shape::Scalars, "Only these source ports"),
    key("action", PACKET, Shape::Text, "What an over-limit packet gets"),
    key("hosts", HTTP, Shape::Texts, "Only these hosts"),
    key("methods", HTTP, Shape::Texts, "Only these methods"),
    key("paths", HTTP, Shape::Texts, "Only these paths, such as /login,/api/*"),
    key("except_paths", HTTP, Shape::Texts, "Not these paths"),
    key("user_agents", HTTP, Shape::Texts, "Only these user agents"),
    key("keys", HTTP, Shape::TableOfTexts, "Only listed keys, such as header:x-api-key=@pro"),
    key("except_keys", HTTP, Shape::TableOfTexts, "Not these listed keys"),
    key("costs", HTTP, Shape::Table, "Tokens that a path takes, such as /api/search=30"),
    key("algorithm", HTTP, Shape::Text, "bucket, fixed-window, sliding-window or sliding-log"),
    key("count_status", HTTP, Shape::Scalars, "Count only these responses, such as 401,403"),
    key("message", HTTP, Shape::Text, "The sentence that a refusal carries"),
    key("page", HTTP, Shape::Text, "The HTML file that refused browsers get"),
    key("status", HTTP, Shape::Scalar, "The refusal's status code"),
    key("quota_headers", HTTP, Shape::Text, "ietf, x-ratelimit or off"),
    key("max_wait", HTTP, Shape::Text, "How long a request may queue before it is refused"),
    key("max_waiting", HTTP, Shape::Scalar, "How many requests may queue"),
    key("escalate", HTTP, Shape::Table, "When to hand a caller down to XDP, such as after=100,within=10s,for=10min"),
];

impl RuleKey {
    /// Takes the key's name or its flag's.
    pub(super) fn named(name: &str) -> Result<Self, TextError> {
        let wanted = name.replace('-', "_");
        RULE_KEYS
            .iter()
            .copied()
            .find(|key| key.name == wanted)
            .ok_or_else(|| {
                let names = RULE_KEYS.iter().map(|key| key.name);
                TextError::new(
                    format!("rules have no key {}", quoted(name)),
                    suggest(&wanted, names),
                )
            })
    }

    /// The TOML for this key's flags, which add up if it holds many values. Empty text is `None`.
    pub(super) fn value(self, flags: &[&str]) -> Result<Option<Value>, TextError> {
        let Some(last) = flags.last().filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let parts = || {
            flags
                .iter()
                .flat_map(|text| text.split(','))
                .map(str::trim)
                .filter(|part| !part.is_empty())
        };
        Ok(Some(match self.shape {
            Shape::Text => (*last).into(),
            Shape::Scalar => scalar(last),
            // For what commas and equals signs cannot say.
            _ if last.starts_with(['[', '{']) => {
                last.parse().map_err(|error: toml_edit::TomlError| {
                    let cause = format!("{} is not valid TOML: {}", quoted(last), error.message());
                    TextError::new(cause, "write it as the policy file would have it")
                })?
            }
            Shape::Texts => parts().collect(),
            Shape::Scalars => parts().map(scalar).collect(),
            Shape::Table | Shape::TableOfTexts => self.table(parts())?.into(),
        }))
    }

    fn table<'a>(self, pairs: impl Iterator<Item = &'a str>) -> Result<InlineTable, TextError> {
        let mut table = InlineTable::new();
        let mut last_name = None;
        for pair in pairs {
            // A value with no name of its own continues a list: `ports=80,443`.
            let (name, text, continues) = match (pair.rsplit_once('='), last_name) {
                (Some((name, text)), _) => (name.trim(), text.trim(), false),
                (None, Some(name)) => (name, pair, true),
                (None, None) => {
                    let cause = format!("`{}` takes NAME=VALUE, not {}", self.name, quoted(pair));
                    return Err(TextError::new(cause, self.help));
                }
            };
            last_name = Some(name);
            if continues || self.shape == Shape::TableOfTexts {
                let slot = table.get_or_insert(name, Array::new());
                super::as_array(slot).push(scalar(text));
            } else {
                table.insert(name, scalar(text));
            }
        }
        Ok(table)
    }
}

fn scalar(text: &str) -> Value {
    text.parse::<i64>()
        .map_or_else(|_| text.into(), Value::from)
}
