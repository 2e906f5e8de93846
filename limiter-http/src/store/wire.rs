//! A batch of decisions as `counters.lua` takes it, and its reply. Numbers are little-endian
//! doubles unless marked, and times are in microseconds.
//!
//! ```text
//! keys:   each counter, once | the sorted set of debts | the hash of old key names
//! args:   batch | the terms of its claims, each once
//! batch:  time (0 for the store's) | spare seconds | most debts | claim…
//! claim:  key's index (u32) | offset of its terms (u32), both counted from one
//! terms:  algorithm (u8) | time | op (u8) | enforced (u8) | last of its op (u8)
//!         | its key can be made up (u8) | old digest (u32) | most overdraft (u32)
//!         | cost (-1 if it never fits) | limit | when it was charged, for an adjustment
//! reply:  time | for each claim: wait (-1 for never) | used | renews in
//! ```
//!
//! An adjustment's cost is signed: below zero it is given back.

use std::sync::{Arc, LazyLock};

use bytes::{Buf, BufMut};
use foldhash::HashMap;
use limiter_common::gcra::Ticks;
use limiter_policy::Per;
use limiter_policy::http::{Algorithm, HttpRule};
use redis::{Script, ScriptInvocation};
use siphasher::sip::SipHasher13;

use super::shards::Shard;
use crate::{Caller, Claim, Clock, Reading};

static COUNT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("counters.lua")));
const MICROSECOND: f64 = Ticks::from_nanos(1000).0 as f64;
/// A key outlives its use by this, so that most of a visit's requests need not renew it.
const SPARE_SECONDS: f64 = 5.0;
/// A manual clock stands still while the store's own expires keys.
const SPARE_SECONDS_BY_HAND: f64 = 86_400.0;
/// In a whole namespace.
const MAX_DEBTS: f64 = 100_000.0;
const TERMS_BYTES: usize = 45;

/// One rule, as the store knows it.
pub(crate) struct StoredRule {
    /// A digest of the name and the numbers. Version 0.1 put its top half in the keys.
    pub id: u64,
    pub(super) key_start: Arc<str>,
    pub breadth: Breadth,
    algorithm: u8,
    /// A caller can make up any number of its keys.
    is_forgeable: bool,
    at_once: u64,
    max_overdraft: u32,
    /// A bucket's capacity in tokens and one token's time, or a window's limit and length.
    limit: f64,
    time: f64,
    /// One unit of what is used, in the rule of [`Reading::used`].
    unit: u64,
}

/// How widely one of a rule's counters is shared, from the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Breadth {
    Address,
    Key,
    Subnet,
    Total,
}

/// Which of one request's claims fit, and so which the script charges.
#[derive(Clone, Copy)]
pub(crate) struct Fit {
    pub enforced: bool,
    all: bool,
}

impl Fit {
    pub fn of<'c>(claims: impl IntoIterator<Item = &'c Claim, IntoIter: Clone>) -> Self {
        let mut over = claims.into_iter().filter(|claim| !claim.reading.fits());
        Self {
            all: over.clone().next().is_none(),
            enforced: !over.any(|claim| claim.enforced),
        }
    }

    pub fn charges(self, claim: &Claim) -> bool {
        self.all || (self.enforced && claim.enforced)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum StoreOp {
    Charge,
    /// Gives back each claim's cost.
    Refund {
        charged_at: u64,
    },
    /// Charges each claim's cost, whether or not it fits.
    Debit,
    Read,
}

impl StoredRule {
    pub fn new(rule: &HttpRule) -> Self {
        let rate = rule.algorithm.rate();
        let window = |algorithm| {
            (
                algorithm,
                rate.amount() as f64,
                rate.period().as_micros().max(1) as f64,
                1,
            )
        };
        let (algorithm, limit, time, unit) = match rule.algorithm {
            Algorithm::Bucket(bucket) => {
                let capacity = bucket.gcra.capacity().0 + rule.credit().0;
                let price = bucket.gcra.event_price().0;
                let tokens = (capacity / price) as f64 + (capacity % price) as f64 / price as f64;
                (1, tokens, price as f64 / MICROSECOND, price)
            }
            Algorithm::FixedWindow(_) => window(2),
            Algorithm::SlidingWindow(_) => window(3),
            Algorithm::SlidingLog(_) => window(4),
        };
        let (name, per) = rule.identity();
        let id = SipHasher13::new().hash(format!("{name} {algorithm} {limit} {time}").as_bytes());
        let per = SipHasher13::new().hash(per.as_bytes());
        Self {
            id,
            is_forgeable: rule.forgeable_sources().next().is_some(),
            key_start: format!("{name}:{:08x}:", per >> 32).into(),
            breadth: match rule.per {
                _ if rule.key.is_some() => Breadth::Key,
                Per::Address(_) => Breadth::Address,
                Per::Subnet(_) => Breadth::Subnet,
                Per::Total => Breadth::Total,
            },
            algorithm,
            at_once: rule.algorithm.at_once(),
            max_overdraft: rule.max_overdraft(),
            limit,
            time,
            unit,
        }
    }

    pub(super) fn write_key(&self, shard: &Shard, caller: Caller, key: &mut Vec<u8>) {
        let mut digits = [0; 32];
        hex::encode_to_slice(caller.bits().to_be_bytes(), &mut digits).expect("two a byte");
        key.extend(shard.prefix.as_bytes());
        key.extend(self.key_start.as_bytes());
        key.extend(digits.iter().skip_while(|digit| **digit == b'0'));
    }

    /// The next reading of a reply; `None` if it is cut short.
    pub fn reading(&self, reply: &mut &[u8]) -> Option<Reading> {
        let mut next = || reply.try_get_f64_le().ok();
        let (wait, used, renews_in) = (next()?, next()?, next()?);
        let ticks = |micros: f64| Ticks((micros * MICROSECOND) as u64);
        // A hair over a whole token would show as one fewer left.
        let part = (used.fract() - 1e-9) * self.unit as f64;
        Some(Reading {
            wait: if wait < 0.0 {
                Reading::NEVER
            } else {
                ticks(wait)
            },
            used: (used as u64).saturating_mul(self.unit) + part as u64,
            renews_in: ticks(renews_in),
        })
    }
}

pub(super) struct Batch<'s> {
    shard: &'s Shard,
    call: ScriptInvocation<'static>,
    keys: HashMap<(u64, Caller), u32>,
    key: Vec<u8>,
    bytes: Vec<u8>,
    terms: Vec<u8>,
    offsets: HashMap<[u8; TERMS_BYTES], u32>,
}

impl<'s> Batch<'s> {
    pub fn new(shard: &'s Shard, clock: &Clock, ops: usize) -> Self {
        let (time, spare_seconds) = match clock.is_manual() {
            true => ((clock.now().utc_nanos / 1000) as f64, SPARE_SECONDS_BY_HAND),
            false => (0.0, SPARE_SECONDS),
        };
        let mut bytes = Vec::with_capacity(24 + 16 * ops);
        bytes.put_f64_le(time);
        bytes.put_f64_le(spare_seconds);
        bytes.put_f64_le(MAX_DEBTS / f64::from(shard.among));
        Self {
            shard,
            call: COUNT.prepare_invoke(),
            keys: HashMap::with_capacity_and_hasher(ops, Default::default()),
            key: Vec::new(),
            bytes,
            terms: Vec::new(),
            offsets: HashMap::default(),
        }
    }

    pub fn push(&mut self, op: StoreOp, claims: &[Claim], rules: &[StoredRule]) {
        let (kind, charged_at) = match op {
            StoreOp::Charge => (0, 0.0),
            StoreOp::Refund { charged_at } => (1, charged_at as f64),
            StoreOp::Debit => (1, 0.0),
            StoreOp::Read => (2, 0.0),
        };
        for (number, claim) in (1..).zip(claims) {
            let rule = &rules[claim.rule];
            let index = self.index(rule, claim.caller);
            let is_last = number == claims.len();
            let cost = match op {
                StoreOp::Refund { .. } => -(claim.cost.0 as f64),
                StoreOp::Charge | StoreOp::Read if claim.cost.0 > rule.at_once => -1.0,
                _ => claim.cost.0 as f64,
            };
            let mut terms = [0; TERMS_BYTES];
            let mut rest = &mut terms[..];
            rest.put_u8(rule.algorithm);
            rest.put_f64_le(rule.time);
            rest.put_slice(&[kind, claim.enforced.into(), is_last.into()]);
            rest.put_u8(rule.is_forgeable.into());
            rest.put_u32_le((rule.id >> 32) as u32);
            rest.put_u32_le(rule.max_overdraft);
            for number in [cost, rule.limit + f64::from(claim.overdraft), charged_at] {
                rest.put_f64_le(number);
            }
            let offset = *self.offsets.entry(terms).or_insert_with(|| {
                let offset = self.terms.len() as u32 + 1;
                self.terms.extend(terms);
                offset
            });
            self.bytes.put_u32_le(index);
            self.bytes.put_u32_le(offset);
        }
    }

    /// The key's place in `KEYS`, counted from one.
    fn index(&mut self, rule: &StoredRule, caller: Caller) -> u32 {
        let next = self.keys.len() as u32 + 1;
        *self.keys.entry((rule.id, caller)).or_insert_with(|| {
            self.key.clear();
            rule.write_key(self.shard, caller, &mut self.key);
            self.call.key(&self.key[..]);
            next
        })
    }

    pub fn into_call(mut self) -> ScriptInvocation<'static> {
        self.call
            .key(self.shard.key("debts"))
            .key(self.shard.key("upgrade"));
        self.call.arg(self.bytes).arg(self.terms);
        self.call
    }
}
