//! What callers have used, in a form that outlasts the process and any change of the limit.
//!
//! A caller's usage is a list of charges, which every algorithm can both give and take up.

use std::sync::atomic::Ordering::Relaxed;

use limiter_common::gcra::Ticks;
use serde::{Deserialize, Serialize};

use super::algorithm::{Charge, Counting};
use super::table::WAYS;
use super::{Counters, Method};
use crate::{Cost, Moment, locked};

/// One table's callers. It holds hashes, and no address or key.
#[derive(Serialize, Deserialize)]
pub(crate) struct Usage {
    /// When it was taken, in nanoseconds since 1970.
    utc_nanos: u64,
    seed: [u64; 3],
    sets: u64,
    /// For each caller, in postcard: its set, its tag, its charges from the oldest, and whether
    /// they are a bucket's own debt, which alone may overdraw another bucket.
    callers: Vec<u8>,
}

type SavedCaller = (u64, u32, Vec<Charge>, bool);

/// Usage that did not fit when it was carried into a bucket. It is exported again while the slot is
/// as the import left it, so that undoing an edit forgives nothing.
pub(super) struct Excess {
    clear_at: Ticks,
    amount: u64,
}

impl Counters {
    /// `None` if nobody owes anything. Requests go on meanwhile.
    pub(crate) fn export(&self, now: Moment) -> Option<Usage> {
        if !self.is_used.load(Relaxed) {
            return None;
        }
        let (mut callers, mut charges) = (Vec::new(), Vec::new());
        let is_bucket = matches!(self.method, Method::Bucket(_) | Method::Queue(_));
        let excesses = locked(&self.excesses);
        for index in (0..self.table.sets()).filter(|&it| self.table.is_in_use(it, now.ticks)) {
            let start = callers.len();
            loop {
                let set = self.table.read_at(index, 0);
                for way in (0..WAYS).filter(|&way| set.slot(way).clear_at() > now.ticks) {
                    charges.clear();
                    with_method!(self, |it| it.export(set.slot(way), now, &mut charges));
                    let excess = excesses.get(&(index, set.tag(way)));
                    let excess = excess.filter(|it| it.clear_at == set.slot(way).clear_at());
                    if let (Some(excess), Some(last)) = (excess, charges.last_mut()) {
                        last.amount = last.amount.saturating_add(excess.amount);
                    }
                    let is_debt = is_bucket && excess.is_none();
                    let caller = (index as u64, set.tag(way), &charges, is_debt);
                    callers = postcard::to_extend(&caller, callers).expect("a vector has room");
                }
                if set.is_valid() {
                    break;
                }
                callers.truncate(start);
            }
        }
        (!callers.is_empty()).then(|| Usage {
            utc_nanos: now.utc_nanos,
            seed: self.seed.each_ref().map(|word| word.load(Relaxed)),
            sets: self.table.sets() as u64,
            callers,
        })
    }

    /// Takes up `usage`, whatever limit it was counted by. This table must not be in use yet.
    pub(crate) fn import(&self, usage: &Usage, now: Moment) -> postcard::Result<()> {
        self.is_used.store(true, Relaxed);
        (self.seed.iter().zip(usage.seed)).for_each(|(word, saved)| word.store(saved, Relaxed));
        let elapsed = now.utc_nanos.saturating_sub(usage.utc_nanos);
        let (sets, mut unread) = (self.table.sets() as u64, &usage.callers[..]);
        while !unread.is_empty() {
            let ((index, tag, mut charges, is_debt), rest) =
                postcard::take_from_bytes::<SavedCaller>(unread)?;
            if index >= usage.sets || usage.sets > u32::MAX.into() {
                return Err(postcard::Error::DeserializeBadEncoding);
            }
            unread = rest;
            let overdraft = if is_debt { self.max_overdraft } else { 0 };
            (charges.iter_mut()).for_each(|it| it.age_ns = it.age_ns.saturating_add(elapsed));
            // A set stands for a range of hashes. In a table of another size the caller goes to
            // each set that overlaps the range, and the spare copies expire unused.
            for index in index * sets / usage.sets..((index + 1) * sets).div_ceil(usage.sets) {
                let place = (index as usize, tag);
                with_method!(self, |it| self.insert(it, place, &charges, overdraft, now));
            }
        }
        Ok(())
    }

    /// Of two copies of a caller, or in a full set, the one that has used least is forgotten.
    fn insert(
        &self,
        method: &impl Counting,
        (index, tag): (usize, u32),
        charges: &[Charge],
        overdraft: u32,
        now: Moment,
    ) {
        let set = self.table.read_at(index, tag);
        let used = |way| {
            let held = super::held(&set, Some(way), now);
            (
                method.read(held, now, Cost(0)).used.div_ceil(method.unit()),
                way,
            )
        };
        let total = (charges.iter()).fold(0, |sum: u64, it| sum.saturating_add(it.whole()));
        let least = set.own_way().map(used).or((0..WAYS).map(used).min());
        if let Some((_, way)) = least.filter(|(used, _)| *used < total) {
            set.write(way, |slot| {
                if let amount @ 1.. = method.import(slot, charges, overdraft, now) {
                    let clear_at = slot.clear_at();
                    locked(&self.excesses).insert((index, tag), Excess { clear_at, amount });
                }
            });
        }
    }
}
