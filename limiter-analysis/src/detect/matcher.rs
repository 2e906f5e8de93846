//! A conjunction of tests on a packet, each of which a packet rule can express.
//!
//! None is on the source address, which the kernel does not look up for automatic rules.

use std::collections::BTreeMap;

use ipnet::IpNet;
use limiter_common::packet::PAYLOAD_BYTES;

use super::record::{Field, Kind, Observed, Record};

/// Inclusive, and in order.
pub type Ranges = Vec<(u16, u16)>;

/// Bits of the payload. A packet that is too short to have them does not match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pattern {
    pub bytes: [u8; PAYLOAD_BYTES],
    pub mask: [u8; PAYLOAD_BYTES],
}

impl Pattern {
    pub fn with(mut self, at: usize, byte: u8, mask: u8) -> Self {
        self.bytes[at] = self.bytes[at] & !mask | byte & mask;
        self.mask[at] |= mask;
        self
    }

    pub fn is_empty(&self) -> bool {
        self.end() == 0
    }

    pub fn start(&self) -> usize {
        u128::from_be_bytes(self.mask).leading_zeros() as usize / 8
    }

    pub fn end(&self) -> usize {
        PAYLOAD_BYTES - u128::from_be_bytes(self.mask).trailing_zeros() as usize / 8
    }

    pub fn matches(&self, record: &Record) -> bool {
        let bits = u128::from_ne_bytes;
        bits(record.payload) & bits(self.mask) == bits(self.bytes)
            && record.payload().len() >= self.end()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    In(Field, Ranges),
    NotIn(Field, Ranges),
    Payload(Pattern),
    NotPayload(Vec<Pattern>),
}

impl Test {
    pub fn equals(field: Field, value: u16) -> Self {
        Self::In(field, vec![(value, value)])
    }

    pub fn matches(&self, record: &Record) -> bool {
        match self {
            Self::In(field, ranges) => contains(ranges, record.get(*field)),
            Self::NotIn(field, ranges) => !contains(ranges, record.get(*field)),
            Self::Payload(pattern) => pattern.matches(record),
            Self::NotPayload(patterns) => !patterns.iter().any(|it| it.matches(record)),
        }
    }
}

fn contains(ranges: &Ranges, value: u16) -> bool {
    (ranges.iter()).any(|&(low, high)| low <= value && value <= high)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Matcher {
    pub kind: Kind,
    pub is_ipv6: bool,
    /// Any, if empty.
    pub to: Vec<IpNet>,
    pub within: BTreeMap<Field, Ranges>,
    pub outside: BTreeMap<Field, Ranges>,
    pub payload: Pattern,
    pub except_payload: Vec<Pattern>,
}

impl Matcher {
    pub fn new(kind: Kind, is_ipv6: bool) -> Self {
        let mut outside = BTreeMap::new();
        if kind.protocol == Kind::RARE_PROTOCOL {
            let common = Kind::COMMON_PROTOCOLS.map(|it| (it.into(), it.into()));
            outside.insert(Field::Protocol, common.into());
        }
        Self {
            kind,
            is_ipv6,
            to: Vec::new(),
            within: BTreeMap::new(),
            outside,
            payload: Pattern::default(),
            except_payload: Vec::new(),
        }
    }

    /// An `In` replaces the field's earlier one, so it must be the narrower.
    pub fn add(&mut self, test: Test) {
        match test {
            Test::In(field, ranges) => drop(self.within.insert(field, ranges)),
            Test::NotIn(field, ranges) => {
                let all = self.outside.entry(field).or_default();
                all.extend(ranges);
                all.sort_unstable();
            }
            Test::Payload(Pattern { bytes, mask }) => {
                for at in 0..PAYLOAD_BYTES {
                    self.payload = self.payload.with(at, bytes[at], mask[at]);
                }
            }
            Test::NotPayload(patterns) => self.except_payload.extend(patterns),
        }
    }

    pub fn admits(&self, field: Field, value: u16) -> bool {
        let holds = |ranges| contains(ranges, value);
        self.within.get(&field).is_none_or(holds) && !self.outside.get(&field).is_some_and(holds)
    }

    /// Whether it names what no service's customers all have: one source port, or all of
    /// the payload that is seen.
    pub fn is_specific(&self) -> bool {
        self.within.contains_key(&Field::SourcePort) || self.payload.mask == [0xff; _]
    }

    /// Leaves the addresses aside: customers of one destination stand for those of any.
    pub fn matches_record(&self, record: &Record) -> bool {
        let holds = |(field, ranges): (&Field, &Ranges)| contains(ranges, record.get(*field));
        record.kind == self.kind
            && self.payload.matches(record)
            && self.within.iter().all(holds)
            && !self.outside.iter().any(holds)
            && !self.except_payload.iter().any(|it| it.matches(record))
    }

    pub fn matches(&self, sample: &Observed) -> bool {
        sample.record.is_ipv6 == self.is_ipv6
            && self.matches_record(&sample.record)
            && (self.to.is_empty() || self.to.iter().any(|it| it.contains(&sample.destination)))
    }
}
