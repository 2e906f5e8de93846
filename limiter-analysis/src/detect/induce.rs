//! Rule induction: grows a matcher that keeps a flood's samples and sheds normal ones.

use std::net::IpAddr;

use ipnet::IpNet;
use limiter_common::packet::PAYLOAD_BYTES;
use limiter_common::traffic::Traffic;

use super::matcher::{Matcher, Pattern, Ranges, Test};
use super::record::{Field, Observed, Record, by_frequency, distinct};

const MAX_TESTS: usize = 5;
const MAX_VALUES: usize = 8;
const MAX_RANGES: usize = 24;
/// With one positive pattern and one for sessions, 16 signatures stay within a policy's 128.
const MAX_PATTERNS: usize = 6;
const MAX_ADDRESSES: usize = 4;
/// Linux's, which is the lowest of the usual systems.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
/// A test that keeps this share of a flood costs nothing.
pub const NEARLY_ALL: f64 = 0.997;

/// Adds the test with the best gain, until nothing of `normal` is left or no test helps.
/// Without `has_many_callers`, `normal` does not show which TTLs and source ports customers have.
pub fn grow(
    matcher: &mut Matcher,
    flood: &[&Observed],
    normal: &[&Record],
    fields: &[Field],
    has_many_callers: bool,
) {
    let mut flood = Vec::from_iter(flood.iter().map(|sample| &sample.record));
    let mut normal = normal.to_vec();
    for _ in 0..MAX_TESTS {
        flood.retain(|record| matcher.matches_record(record));
        normal.retain(|record| matcher.matches_record(record));
        if normal.is_empty() || flood.is_empty() {
            return;
        }
        let mut tests = Vec::new();
        for &field in fields {
            tests.extend(field_tests(field, &flood, &normal));
        }
        tests.retain(|it| match it {
            Test::NotIn(Field::SourcePort | Field::Ttl, _) => has_many_callers,
            // Handshakes are too rare for a sample to show all their lengths.
            Test::NotIn(Field::Length, _) => matcher.kind.traffic() != Traffic::Udp,
            _ => true,
        });
        if matcher.kind.has_ports() && fields.contains(&Field::Length) {
            tests.extend(payload_tests(&flood));
            if matcher.except_payload.is_empty() {
                tests.extend([2, PAYLOAD_BYTES].map(|bytes| unlike(&normal, bytes)));
            }
        }
        // FOIL's gain, with coverage squared: many narrow signatures would fit chance.
        let gain = |test: &Test| {
            let kept = count(test, &flood) / flood.len() as f64;
            if kept < 0.1 {
                return 0.0;
            }
            let left = (count(test, &normal) + 0.5) / (normal.len() as f64 + 0.5);
            // "Any other value" matches unseen customers too, but "any other port" spares whole services.
            let caution = match test {
                Test::NotIn(field, _) if *field != Field::Port => 0.9,
                _ => 1.0,
            };
            caution * kept * kept * (kept / left).ln()
        };
        // Of equals the first wins, so each list has its more general tests first.
        let scored = tests.into_iter().rev().map(|test| (gain(&test), test));
        match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((gain, test)) if gain > 0.15 => matcher.add(test),
            _ => return,
        }
    }
}

fn count(test: &Test, records: &[&Record]) -> f64 {
    records.iter().filter(|record| test.matches(record)).count() as f64
}

fn field_tests(field: Field, flood: &[&Record], normal: &[&Record]) -> Vec<Test> {
    let mut common = by_frequency(flood.iter().map(|record| record.get(field)));
    common.truncate(MAX_VALUES);
    common.retain(|(_, count)| count * 25 >= flood.len());
    let usual = distinct(normal.iter().map(|record| record.get(field)));
    let set = |values: Vec<u16>| Test::In(field, values.iter().map(|it| (*it, *it)).collect());
    let values = common.iter().map(|(value, _)| *value);
    let unseen = values.clone().filter(|it| usual.binary_search(it).is_err());
    let mut tests = vec![set(distinct(unseen)), set(distinct(values.clone()))];
    tests.extend(values.take(3).map(|value| Test::equals(field, value)));
    // Pings and the like come in a few sizes, which need no room around them.
    let has_ports = normal.iter().any(|it| it.kind.has_ports());
    let usual = match field == Field::Length && !has_ports && 4 * usual.len() <= normal.len() {
        true if usual.len() <= MAX_RANGES => usual.iter().map(|it| (*it, *it)).collect(),
        _ => cover(field, &usual, normal.len()),
    };
    tests.push(Test::NotIn(field, usual));
    tests
}

/// Ranges around the sorted `values`, with room for customers that were not sampled.
fn cover(field: Field, values: &[u16], samples: usize) -> Ranges {
    let (margin, most) = match field {
        Field::Ttl => (6, u8::MAX.into()),
        Field::Length => (16, u16::MAX),
        Field::SourcePort => (512, u16::MAX),
        // Values that seldom recur come from a range, of which most has not been seen.
        Field::TcpWindow | Field::Port if 4 * values.len() > samples => (256, u16::MAX),
        _ => (0, u16::MAX),
    };
    let mut gaps = Vec::from_iter(values.windows(2).map(|pair| pair[1] - pair[0]));
    gaps.sort_unstable_by(|a, b| b.cmp(a));
    let bridged = gaps
        .get(MAX_RANGES - 1)
        .map_or(0, |gap| *gap)
        .max(2 * margin + 1);
    let range = |run: &[u16]| {
        let high = run[run.len() - 1].saturating_add(margin).min(most);
        (run[0].saturating_sub(margin), high)
    };
    // Clients draw their ports at random, so one drawn port stands for all above it.
    let is_drawn = |value: u16| field == Field::SourcePort && value >= 1024;
    let mut ranges = Vec::from_iter(
        values
            .chunk_by(|a, b| b - a <= bridged || is_drawn(*a))
            .map(range),
    );
    if let (Some(last), Some(true)) = (ranges.last_mut(), values.last().map(|it| is_drawn(*it))) {
        *last = (last.0.min(FIRST_EPHEMERAL_PORT), most);
    }
    ranges
}

/// For each position in the payload, the commonest byte and how many records have it.
pub fn commonest_bytes(records: &[&Record]) -> [(u8, usize); PAYLOAD_BYTES] {
    let mut counts = [[0; 256]; PAYLOAD_BYTES];
    for record in records {
        for (at, byte) in record.payload().iter().enumerate() {
            counts[at][usize::from(*byte)] += 1;
        }
    }
    counts.map(|counts| {
        let bytes = (0..=u8::MAX).zip(counts);
        bytes.max_by_key(|(_, count)| *count).unwrap_or_default()
    })
}

/// The payload bits on which all of `records` agree.
pub fn constant_bits(records: &[&Record]) -> Pattern {
    let shortest = records.iter().map(|record| record.payload().len()).min();
    (0..shortest.unwrap_or(0)).fold(Pattern::default(), |pattern, at| {
        let first = records[0].payload[at];
        let differing = (records.iter()).fold(0, |bits, record| bits | record.payload[at] ^ first);
        pattern.with(at, first, !differing)
    })
}

fn payload_tests(flood: &[&Record]) -> impl Iterator<Item = Test> {
    let bytes = commonest_bytes(flood).into_iter().enumerate();
    let bytes = bytes.map(|(at, (byte, _))| Pattern::default().with(at, byte, 0xff));
    // Flags and types are in the first bytes.
    let bits = (0..4 * 8).flat_map(|bit| {
        [0, 0xff].map(|value| Pattern::default().with(bit / 8, value, 0x80 >> (bit % 8)))
    });
    bytes.chain(bits).map(Test::Payload)
}

/// The first `most` bytes that at least `share` of `records` have in common, added to `pattern`.
fn with_common_bytes(pattern: Pattern, records: &[&Record], share: f64, most: usize) -> Pattern {
    (commonest_bytes(records).into_iter().enumerate())
        .filter(|(at, (_, count))| {
            pattern.mask[*at] == 0 && *count as f64 >= share * records.len() as f64
        })
        .take(most)
        .fold(pattern, |pattern, (at, (byte, _))| {
            pattern.with(at, byte, 0xff)
        })
}

/// "None of the usual payloads", each of which is known by up to `bytes` bytes.
fn unlike(normal: &[&Record], bytes: usize) -> Test {
    Test::NotPayload(usual_payloads(normal, bytes))
}

/// The commonest first.
fn usual_payloads(normal: &[&Record], bytes: usize) -> Vec<Pattern> {
    /// Fewer records agree on some bits by chance.
    const ENOUGH: usize = 24;
    let (mut rest, mut patterns) = (normal.to_vec(), Vec::new());
    while patterns.len() < MAX_PATTERNS && !rest.is_empty() {
        let commonest = commonest_bytes(&rest);
        let most = commonest.iter().map(|(_, count)| *count).max().unwrap_or(0);
        // An early byte is more likely a header's than a counter's or padding.
        let at = commonest
            .iter()
            .position(|(_, count)| 2 * count >= most)
            .unwrap_or(0);
        let pattern = if most * 8 >= rest.len() && most > 0 {
            let anchor = Pattern::default().with(at, commonest[at].0, 0xff);
            let members = Vec::from_iter(rest.iter().copied().filter(|it| anchor.matches(it)));
            with_common_bytes(anchor, &members, 1.0, bytes - 1)
        } else if rest.len() >= ENOUGH {
            constant_bits(&rest)
        } else {
            break;
        };
        if pattern.is_empty() {
            break;
        }
        rest.retain(|record| !pattern.matches(record));
        patterns.push(pattern);
    }
    patterns
}

/// Adds each of `fields` that has one value in `share` of the flood. They cost nothing, and spare
/// customers that the baseline has not seen.
pub fn narrow_fields(matcher: &mut Matcher, flood: &[&Observed], fields: &[Field], share: f64) {
    for &field in fields {
        let counts = by_frequency(flood.iter().map(|sample| sample.record.get(field)));
        if let Some(&(value, count)) = counts.first()
            && count as f64 >= share * flood.len() as f64
        {
            matcher.outside.remove(&field);
            matcher.add(Test::equals(field, value));
        }
    }
}

/// Names a flood's protocols, if they are few.
pub fn narrow_protocols(matcher: &mut Matcher, flood: &[&Observed]) {
    let protocols = distinct(flood.iter().map(|it| it.record.get(Field::Protocol)));
    if protocols.len() <= MAX_VALUES && matcher.outside.remove(&Field::Protocol).is_some() {
        let ranges = protocols.iter().map(|it| (*it, *it)).collect();
        matcher.add(Test::In(Field::Protocol, ranges));
    }
}

/// Likewise adds up to `bytes` constant bytes, and exempts the usual payloads if the flood has none.
pub fn narrow_payload(
    matcher: &mut Matcher,
    flood: &[&Observed],
    normal: &[&Record],
    bytes: usize,
) {
    let flood = Vec::from_iter(flood.iter().map(|sample| &sample.record));
    matcher.payload = with_common_bytes(matcher.payload, &flood, NEARLY_ALL, bytes);
    let normal = Vec::from_iter(
        normal
            .iter()
            .copied()
            .filter(|it| matcher.payload.matches(it)),
    );
    let test = unlike(&normal, 2);
    if matcher.except_payload.is_empty() && count(&test, &flood) >= NEARLY_ALL * flood.len() as f64
    {
        matcher.add(test);
    }
}

/// Exempts the packets of `sessions` by how they start, since what follows may change with their
/// address. Either one to three message types cover them, or else, as in QUIC, the top bits do.
pub fn spare_sessions(matcher: &mut Matcher, sessions: &[&Record]) {
    let start = |byte, mask| Pattern::default().with(0, byte, mask);
    // WireGuard's types are below 8. In OpenVPN's, the low three bits count key renewals.
    let mask = |byte: u8| if byte < 8 { 0xff } else { 0xf8 };
    let types = distinct(
        sessions
            .iter()
            .map(|it| it.payload[0] & mask(it.payload[0])),
    );
    let room = (MAX_PATTERNS + 1).saturating_sub(matcher.except_payload.len());
    let patterns = match types[..] {
        [] => return,
        _ if types.len() <= room.min(3) => {
            Vec::from_iter(types.iter().map(|it| start(*it, mask(*it))))
        }
        [low, .., high] if room > 0 && low >> 6 == high >> 6 => vec![start(low, 0xc0)],
        _ => return,
    };
    matcher.add(Test::NotPayload(patterns));
}

/// Exempts those of the sorted `ports` that a signature for many ports would match.
pub fn spare_ports(matcher: &mut Matcher, ports: &[u16]) {
    let ports = Vec::from_iter(
        ports
            .iter()
            .copied()
            .filter(|it| matcher.admits(Field::Port, *it)),
    );
    if !ports.is_empty() {
        matcher.add(Test::NotIn(
            Field::Port,
            cover(Field::Port, &ports, usize::MAX),
        ));
    }
}

/// The destinations that get a large part each, or else the network that holds them all.
pub fn targets(samples: &[&Observed]) -> Vec<IpNet> {
    let counts = by_frequency(samples.iter().map(|sample| sample.destination));
    let Some(&(first, most)) = counts.first() else {
        return Vec::new();
    };
    let busy = counts
        .iter()
        .filter(|(it, count)| 8 * count >= most && it.is_ipv6() == first.is_ipv6());
    networks(busy.map(|(address, _)| *address))
}

/// A few addresses of one family as they are, or else the smallest network that holds them.
fn networks(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<IpNet> {
    let addresses = distinct(addresses);
    if addresses.len() <= MAX_ADDRESSES {
        return addresses.into_iter().map(IpNet::from).collect();
    }
    let mut widening = std::iter::successors(Some(IpNet::from(addresses[0])), IpNet::supernet);
    Vec::from_iter(widening.find(|net| net.contains(&addresses[addresses.len() - 1])))
}
