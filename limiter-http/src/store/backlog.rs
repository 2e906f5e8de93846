//! Costs that were not sent because the store was unavailable. They are sent once it is back.
//!
//! What was sent and not answered is never sent again, since the store may have counted it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use foldhash::HashMap;
use limiter_common::gcra::Ticks;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::{Instant, sleep};

use super::batcher::MAX_BATCH;
use super::{Batchers, Store, StoreOp};
use crate::{Caller, Claim, Cost, locked};

const MAX_ENTRIES: usize = 100_000;
/// Few enough that requests do not wait behind them past their deadline.
const ENTRIES_AT_ONCE: usize = 2 * MAX_BATCH;
const SEND_EVERY: Duration = Duration::from_millis(50);
const LOG_EVERY: Duration = Duration::from_secs(10);

type PendingReply = oneshot::Receiver<(Vec<Claim>, u64)>;

#[derive(Default)]
pub(crate) struct Backlog(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each policy's, from the oldest. The newest that is alive is the one in force.
    batchers: Vec<Weak<Batchers>>,
    unsent: HashMap<Key, Unsent>,
    /// The adjustments that the store may not have made yet, each with its amount. A refund's is
    /// below zero.
    sent: VecDeque<(PendingReply, i64)>,
    /// The amounts since the last line in the log.
    dropped: u64,
    unanswered: u64,
    unanswered_refunds: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    /// The start of the rule's keys, which outlasts an edit.
    rule: Arc<str>,
    caller: Caller,
    /// Set for a refund: when the store made the charge.
    charged_at: Option<u64>,
}

#[derive(Clone, Copy)]
struct Unsent {
    amount: u64,
    expiry: Expiry,
}

/// When a cost stops counting, as it would have in the store.
#[derive(Clone, Copy)]
pub(crate) enum Expiry {
    /// A bucket pays off one token in each `price` after `since`.
    Refill {
        since: Ticks,
        price: u64,
    },
    At(Ticks),
}

impl Unsent {
    /// Takes off what has expired, and gives the rest.
    fn left_at(&mut self, now: Ticks) -> u64 {
        match &mut self.expiry {
            Expiry::Refill { since, price } => {
                let paid = now.after(*since).0 / *price;
                since.0 += paid * *price;
                self.amount = self.amount.saturating_sub(paid);
            }
            Expiry::At(end) if *end <= now => self.amount = 0,
            Expiry::At(_) => {}
        }
        self.amount
    }
}

impl Backlog {
    /// Takes over what is waiting in the `last` one, since an edit of `[store]` may end an outage.
    pub fn start(store: &Store, last: Option<&Self>) -> Arc<Self> {
        let backlog = Arc::<Self>::default();
        if let Some(last) = last {
            locked(&backlog.0).unsent = std::mem::take(&mut locked(&last.0).unsent);
        }
        let own = backlog.clone();
        store.spawn(async move {
            let mut log_at = Instant::now();
            loop {
                sleep(SEND_EVERY).await;
                let mut state = locked(&own.0);
                state.send_some();
                if Instant::now() >= log_at && state.log_losses() {
                    log_at = Instant::now() + LOG_EVERY;
                }
            }
        });
        backlog
    }

    pub fn follow(&self, batchers: &Arc<Batchers>) {
        let all = &mut locked(&self.0).batchers;
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(batchers));
    }

    /// Sends a debit or a refund of the claim's cost, or keeps it while the store is unavailable.
    pub fn send(
        &self,
        batchers: &Batchers,
        op: StoreOp,
        claim: Claim,
        expiry: impl FnOnce() -> Expiry,
    ) {
        let mut state = locked(&self.0);
        if !batchers.exchange.client.is_down() {
            return state.send(batchers, op, claim);
        }
        let (key, now) = (Key::of(batchers, op, &claim), batchers.exchange.clock.now());
        if state.unsent.len() >= MAX_ENTRIES && !state.unsent.contains_key(&key) {
            state.dropped += claim.cost.0;
            return;
        }
        let expiry = match op {
            StoreOp::Refund { .. } => Expiry::At(Ticks(u64::MAX)),
            _ => expiry(),
        };
        let unsent = state
            .unsent
            .entry(key)
            .or_insert(Unsent { amount: 0, expiry });
        if unsent.left_at(now.ticks) == 0 {
            unsent.expiry = expiry;
        }
        unsent.amount = unsent.amount.saturating_add(claim.cost.0);
    }

    /// Takes the claim's cost off its caller's unsent debits. Gives the part that they did not cover.
    pub fn cancel(&self, batchers: &Batchers, claim: &Claim) -> Cost {
        let mut state = locked(&self.0);
        let Some(unsent) = state
            .unsent
            .get_mut(&Key::of(batchers, StoreOp::Debit, claim))
        else {
            return claim.cost;
        };
        let covered = unsent.amount.min(claim.cost.0);
        unsent.amount -= covered;
        Cost(claim.cost.0 - covered)
    }

    /// Waits for all that can be sent, and logs the rest.
    pub async fn flush(&self) {
        loop {
            let (has_more, sent) = {
                let mut state = locked(&self.0);
                (state.send_some(), std::mem::take(&mut state.sent))
            };
            for (reply, amount) in sent {
                if reply.await.is_err() {
                    locked(&self.0).add_unanswered(amount);
                }
            }
            if !has_more {
                return locked(&self.0).log_end();
            }
        }
    }
}

impl Key {
    fn of(batchers: &Batchers, op: StoreOp, claim: &Claim) -> Self {
        Self {
            rule: batchers.exchange.rules[claim.rule].key_start.clone(),
            caller: claim.caller,
            charged_at: match op {
                StoreOp::Refund { charged_at } => Some(charged_at),
                _ => None,
            },
        }
    }
}

impl State {
    fn send(&mut self, batchers: &Batchers, op: StoreOp, claim: Claim) {
        self.take_replies();
        let amount = match op {
            StoreOp::Refund { .. } => -(claim.cost.0 as i64),
            _ => claim.cost.0 as i64,
        };
        self.sent
            .push_back((batchers.send(op, vec![claim]), amount));
    }

    fn add_unanswered(&mut self, amount: i64) {
        match amount {
            ..0 => self.unanswered_refunds += amount.unsigned_abs(),
            0.. => self.unanswered += amount.unsigned_abs(),
        }
    }

    fn take_replies(&mut self) {
        while let Some(&mut (ref mut reply, amount)) = self.sent.front_mut() {
            match reply.try_recv() {
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Closed) => self.add_unanswered(amount),
                Ok(_) => {}
            }
            self.sent.pop_front();
        }
    }

    /// Says whether it is worth calling again at once.
    fn send_some(&mut self) -> bool {
        self.take_replies();
        let batchers = self.batchers.iter().rev().find_map(Weak::upgrade);
        let Some(batchers) = batchers.filter(|it| it.exchange.client.session().is_some()) else {
            return false;
        };
        let (rules, now) = (&batchers.exchange.rules, batchers.exchange.clock.now());
        let mut some = Vec::from_iter(self.unsent.extract_if(|_, _| true).take(ENTRIES_AT_ONCE));
        // A refund may be of one of the debits.
        some.sort_by_key(|(key, _)| key.charged_at);
        for (key, mut unsent) in some {
            let rule = rules.iter().position(|it| it.key_start == key.rule);
            if let (Some(rule), cost @ 1..) = (rule, unsent.left_at(now.ticks)) {
                let op = (key.charged_at)
                    .map_or(StoreOp::Debit, |charged_at| StoreOp::Refund { charged_at });
                self.send(
                    &batchers,
                    op,
                    Claim::new(rule, key.caller, Cost(cost), true),
                );
            }
        }
        !self.unsent.is_empty()
    }

    /// Says whether there were any.
    fn log_losses(&mut self) -> bool {
        let [dropped, unanswered] = [&mut self.dropped, &mut self.unanswered].map(std::mem::take);
        if dropped > 0 {
            tracing::warn!(
                "costs of {dropped} in all are lost: too many callers' costs were waiting for the store"
            );
        }
        if unanswered > 0 {
            tracing::warn!(
                "costs of {unanswered} in all may be lost: the store did not confirm them, and they are not sent twice"
            );
        }
        let refunds = std::mem::take(&mut self.unanswered_refunds);
        if refunds > 0 {
            tracing::warn!(
                "refunds of {refunds} in all may be lost, and their callers overcharged: the store did not confirm them, and they are not sent twice"
            );
        }
        dropped > 0 || unanswered > 0 || refunds > 0
    }

    fn log_end(&mut self) {
        self.log_losses();
        if let amount @ 1.. = self.unsent.values().map(|it| it.amount).sum::<u64>() {
            tracing::warn!(
                "costs of {amount} in all have not reached the store, which is unavailable, and are lost when this host stops using it"
            );
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.log_end();
    }
}
