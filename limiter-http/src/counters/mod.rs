//! One rule's counters, in memory of a fixed size.

/// Runs `$body` with the rule's own way of counting, which the compiler can then inline.
macro_rules! with_method {
    ($counters:expr, |$method:ident| $body:expr) => {
        match &$counters.method {
            Method::Bucket($method) => $body,
            Method::Queue($method) => $body,
            Method::Window($method) => $body,
            Method::Log($method) => $body,
        }
    };
}

mod algorithm;
mod log;
mod pages;
mod queue;
mod table;
mod usage;
mod window;

use std::io;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use algorithm::Counting;
pub use algorithm::{Quota, Reading};
use foldhash::HashMap;
use limiter_common::gcra::{Gcra, Ticks};
use limiter_common::rate::Cost;
use limiter_policy::http::Algorithm;
use log::Log;
use queue::Queue;
use serde::{Deserialize, Serialize};
use table::{SetRead, Slot, Table, WAYS};
use usage::Excess;
pub(crate) use usage::Usage;
use window::Window;

use crate::{Caller, Claim, Moment, locked};

/// For this long after a reset, a request from before it is refunded nothing.
pub(crate) const RESET_KEPT_FOR: Duration = Duration::from_secs(86_400);

/// A limit for each caller: the part of a rule that counts, usable by itself.
pub struct Counters {
    method: Method,
    at_once: u64,
    /// The tokens of debt, beyond the usual, that a bucket keeps when its usage is imported.
    max_overdraft: u32,
    table: Table,
    /// The key of [`Counters::hash`].
    seed: [AtomicU64; 3],
    /// Whether the table has ever held a caller.
    is_used: AtomicBool,
    crowded_out: AtomicU64,
    /// By set and tag.
    excesses: Mutex<HashMap<(usize, u32), Excess>>,
    /// When each caller was last reset, and the latest of those times.
    resets: Mutex<HashMap<Caller, Ticks>>,
    last_reset: AtomicU64,
}

enum Method {
    Bucket(Gcra),
    Queue(Queue),
    Window(Window),
    Log(Log),
}

/// How full a rule's table is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pressure {
    pub slots: u64,
    /// An estimate, in a large table.
    pub slots_in_use: u64,
    /// The most memory that the table can take.
    pub bytes: u64,
    /// Times that a newcomer found no free slot, so that it or another caller was forgotten.
    pub crowded_out: u64,
}

impl Counters {
    /// Fails if the system will not set aside memory for this many callers.
    pub fn new(algorithm: Algorithm, callers: u32) -> io::Result<Self> {
        let method = match algorithm {
            Algorithm::Bucket(limit) => Method::Bucket(limit.gcra),
            Algorithm::FixedWindow(rate) => Method::Window(Window::new(rate, false)),
            Algorithm::SlidingWindow(rate) => Method::Window(Window::new(rate, true)),
            Algorithm::SlidingLog(rate) => Method::Log(Log::new(rate)),
        };
        let extra_words = match &method {
            Method::Bucket(_) | Method::Queue(_) => 0,
            Method::Window(_) => Window::WORDS,
            Method::Log(log) => log.words(),
        };
        Ok(Self {
            method,
            at_once: algorithm.at_once(),
            max_overdraft: 0,
            table: Table::new(callers.max(1), extra_words)?,
            seed: [getrandom::u64()?, getrandom::u64()?, getrandom::u64()?].map(AtomicU64::new),
            is_used: AtomicBool::new(false),
            crowded_out: AtomicU64::new(0),
            excesses: Mutex::default(),
            resets: Mutex::default(),
            last_reset: AtomicU64::new(0),
        })
    }

    /// Lets a bucket owe `credit` beyond its burst, for requests that wait.
    pub(crate) fn with_credit(mut self, credit: Ticks) -> Self {
        if let (&Method::Bucket(gcra), 1..) = (&self.method, credit.0) {
            self.method = Method::Queue(Queue { gcra, credit });
        }
        self
    }

    pub(crate) fn with_max_overdraft(mut self, tokens: u32) -> Self {
        self.max_overdraft = tokens;
        self
    }

    /// Two folded multiplications. Saved usage depends on this function, so it cannot come from a
    /// library that is free to change its output.
    #[inline]
    fn hash(&self, bits: u128) -> u64 {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let fold = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            product as u64 ^ (product >> 64) as u64
        };
        let [a, b, c] = self.seed.each_ref().map(|word| word.load(Relaxed));
        let mixed = fold(bits as u64 ^ a, (bits >> 64) as u64 ^ b);
        fold(mixed ^ c, GOLDEN_RATIO)
    }

    /// The caller's usage. Charges nothing.
    #[inline]
    pub fn read(&self, caller: Caller, cost: Cost, now: Moment) -> Reading {
        let hash = self.hash(caller.bits());
        loop {
            let set = self.table.read_set(hash);
            let held = held(&set, set.own_way(), now);
            let reading = with_method!(self, |method| method.read(held, now, cost));
            if set.is_valid() {
                return reading.for_cost(cost);
            }
        }
    }

    /// Charges `cost` if it fits, as one step among any number of threads.
    #[inline]
    pub fn charge(&self, caller: Caller, cost: Cost, now: Moment) -> Reading {
        let hash = self.hash(caller.bits());
        with_method!(self, |method| self.charge_by(method, hash, cost, now))
    }

    /// Reads or charges a bucket that may go into debt by the claim's `overdraft`.
    #[inline(never)]
    pub(crate) fn overdraw(&self, claim: &Claim, charges: bool, now: Moment) -> Reading {
        let Method::Bucket(gcra) = self.method else {
            unreachable!("only a bucket challenges")
        };
        let credit = Ticks(gcra.event_price().0.saturating_mul(claim.overdraft.into()));
        if charges {
            let hash = self.hash(claim.caller.bits());
            return self.charge_by(&Queue { gcra, credit }, hash, claim.cost, now);
        }
        let mut reading = self.read(claim.caller, claim.cost, now);
        if reading.wait != Reading::NEVER {
            reading.wait = reading.wait.after(credit);
        }
        reading
    }

    #[inline]
    fn charge_by(&self, method: &impl Counting, hash: u64, cost: Cost, now: Moment) -> Reading {
        loop {
            let set = self.table.read_set(hash);
            let own_way = set.own_way();
            let held = held(&set, own_way, now);
            let reading = method.read(held, now, cost);
            let way = if reading.fits() && cost.0 > 0 {
                own_way.or_else(|| self.choose_victim(method, &set, hash, Cost::ONE, now))
            } else {
                None
            };
            let settled = match way {
                Some(way) => set.write(way, |slot| method.charge(slot, held.is_none(), now, cost)),
                None => set.is_valid(),
            };
            if settled {
                return reading.for_cost(cost);
            }
        }
    }

    /// A free way, or else perhaps that of the caller who has used least: the less it has used,
    /// the likelier. So made-up keys push out one another, and never a caller at its limit.
    /// The newcomer counts as having used `weight`.
    #[inline]
    fn choose_victim(
        &self,
        method: &impl Counting,
        set: &SetRead,
        hash: u64,
        weight: Cost,
        now: Moment,
    ) -> Option<usize> {
        if !self.is_used.load(Relaxed) {
            self.is_used.store(true, Relaxed);
        }
        let free = (0..WAYS).find(|&way| set.slot(way).clear_at() <= now.ticks);
        free.or_else(|| {
            let crowded = self.crowded_out.fetch_add(1, Relaxed);
            let used = |way| method.read(Some(set.slot(way)), now, Cost(0)).used;
            let (least, way) = (0..WAYS).map(|way| (used(way), way)).min()?;
            let draw = self.hash(u128::from(hash) << 64 | u128::from(crowded));
            let weight = method.unit().saturating_mul(weight.0);
            (draw % weight.saturating_add(least) < weight).then_some(way)
        })
    }

    /// Corrects what was charged at `charged_at`. More is charged now, even past the limit; less is
    /// given back to the window that it was taken from.
    pub fn adjust(&self, caller: Caller, by: i64, charged_at: Moment, now: Moment) {
        let (cost, hash) = (Cost(by.unsigned_abs()), self.hash(caller.bits()));
        match by {
            ..0 => self.refund(caller, cost, charged_at, now),
            0 => {}
            1.. => with_method!(self, |method| self.debit_by(method, hash, cost, now)),
        }
    }

    fn debit_by(&self, method: &impl Counting, hash: u64, cost: Cost, now: Moment) {
        loop {
            let set = self.table.read_set(hash);
            let own_way = set.own_way();
            let fresh = held(&set, own_way, now).is_none();
            let settled =
                match own_way.or_else(|| self.choose_victim(method, &set, hash, cost, now)) {
                    Some(way) => set.write(way, |slot| method.debit(slot, fresh, now, cost)),
                    None => set.is_valid(),
                };
            if settled {
                return;
            }
        }
    }

    /// Gives back what [`Counters::charge`] took at `charged_at`, unless a reset has since.
    pub fn refund(&self, caller: Caller, cost: Cost, charged_at: Moment, now: Moment) {
        if charged_at.ticks.0 < self.last_reset.load(Relaxed)
            && locked(&self.resets).get(&caller) > Some(&charged_at.ticks)
        {
            return;
        }
        let hash = self.hash(caller.bits());
        loop {
            let set = self.table.read_set(hash);
            let refund =
                |slot| with_method!(self, |method| method.refund(slot, charged_at, now, cost));
            let settled = match set.own_way() {
                Some(way) => set.write(way, refund),
                None => set.is_valid(),
            };
            if settled {
                return;
            }
        }
    }

    pub(crate) fn take_over_resets(&self, earlier: &Self) {
        locked(&self.resets).clone_from(&locked(&earlier.resets));
        self.last_reset
            .store(earlier.last_reset.load(Relaxed), Relaxed);
    }

    /// Forgets the caller, and what its requests in flight were charged.
    pub(crate) fn reset(&self, caller: Caller, now: Moment) {
        let mut resets = locked(&self.resets);
        resets.retain(|_, at| now.ticks.after(*at).to_duration() < RESET_KEPT_FOR);
        resets.insert(caller, now.ticks);
        self.last_reset.fetch_max(now.ticks.0, Relaxed);
        self.forget(caller);
    }

    /// Drops all that the caller has used.
    pub(crate) fn forget(&self, caller: Caller) {
        let hash = self.hash(caller.bits());
        while let set = self.table.read_set(hash)
            && let Some(way) = set.own_way()
            && !set.write(way, |slot| slot.set_clear_at(Ticks(0)))
        {}
    }

    /// What is left of `reading` once `charged` is taken.
    pub fn quota(&self, reading: &Reading, charged: Cost) -> Quota {
        let (Method::Bucket(gcra) | Method::Queue(Queue { gcra, .. })) = &self.method else {
            return Quota {
                remaining: self.at_once.saturating_sub(reading.used + charged.0),
                renews_in: reading.renews_in.to_duration(),
            };
        };
        // A settled cost may be above the burst.
        let price = match charged.0 > self.at_once {
            true => gcra.unit().saturating_mul(charged.0),
            false => gcra.price(charged).0,
        };
        let debt = Ticks(reading.used.saturating_add(price));
        let remaining = gcra.tokens(debt, Ticks(0));
        let debt_with_one_more = gcra.price(Cost(self.at_once.saturating_sub(remaining + 1)));
        Quota {
            remaining,
            renews_in: debt.after(debt_with_one_more).to_duration(),
        }
    }

    pub fn pressure(&self, now: Moment) -> Pressure {
        Pressure {
            slots: self.table.slots() as u64,
            slots_in_use: self.table.slots_in_use(now.ticks) as u64,
            bytes: self.table.bytes() as u64,
            crowded_out: self.crowded_out.load(Relaxed),
        }
    }
}

#[inline]
fn held<'a>(set: &SetRead<'a>, way: Option<usize>, now: Moment) -> Option<Slot<'a>> {
    way.map(|way| set.slot(way))
        .filter(|slot| slot.clear_at() > now.ticks)
}
