//! Carries out a batch of operations: in one call on a single server, and in rounds on a Cluster.
//!
//! On a Cluster one request's counters may lie in several shards. Those are charged in turn, and if
//! one refuses, the earlier ones are refunded before the request is answered. The most widely shared
//! counter comes last, so that a caller who is over its own limit never holds other callers' tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Buf;
use futures_util::future::try_join_all;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::connection::Connection;
use super::shards::{Shard, shard_of};
use super::wire::{Batch, Fit, StoreOp, StoredRule};
use super::{StoreClient, Unavailable};
use crate::{Claim, Clock};

pub(super) struct Operation {
    pub op: StoreOp,
    pub claims: Vec<Claim>,
    /// The store's time, once it has answered.
    pub time: u64,
}

pub(super) struct Queued {
    pub operation: Operation,
    pub reply: oneshot::Sender<(Vec<Claim>, u64)>,
}

impl Operation {
    pub fn new(op: StoreOp, claims: Vec<Claim>) -> Self {
        let time = u64::MAX;
        Self { op, claims, time }
    }
}

impl Queued {
    fn deliver(self) {
        // The client may have gone.
        let _ = (self.reply).send((self.operation.claims, self.operation.time));
    }
}

pub(super) struct Exchange {
    pub client: Arc<StoreClient>,
    pub rules: Arc<[StoredRule]>,
    pub clock: Clock,
}

impl Exchange {
    /// A failure closes the replies that are still owed.
    pub async fn run(
        &self,
        own: Option<Connection>,
        mut batch: Vec<Queued>,
    ) -> Result<(), Unavailable> {
        let Some(shards) = self.client.shards().await? else {
            let operations = Vec::from_iter(batch.iter_mut().map(|it| &mut it.operation));
            self.call(own, &self.client.home, operations).await?;
            batch.into_iter().for_each(Queued::deliver);
            return Ok(());
        };
        let mut open = Vec::from_iter(batch.into_iter().map(|it| Split::new(it, &self.rules)));
        while !open.is_empty() {
            let mut by_shard = BTreeMap::<_, Vec<_>>::new();
            for part in open.iter_mut().flat_map(Split::next_round) {
                (by_shard.entry(part.shard).or_default()).push(&mut part.operation);
            }
            let call = |(shard, operations)| self.call(own.clone(), &shards[shard], operations);
            try_join_all(by_shard.into_iter().map(call)).await?;
            (open.extract_if(.., |split| split.is_done())).for_each(Split::deliver);
        }
        Ok(())
    }

    /// Gives each claim its reading.
    async fn call(
        &self,
        own: Option<Connection>,
        shard: &Shard,
        operations: Vec<&mut Operation>,
    ) -> Result<(), Unavailable> {
        let mut batch = Batch::new(shard, &self.clock, operations.len());
        for operation in &operations {
            batch.push(operation.op, &operation.claims, &self.rules);
        }
        let deadline = Instant::now() + self.client.settings.spec.deadline;
        let reply: Vec<u8> = (self.client.call_over(own, &batch.into_call(), deadline)).await?;
        let mut reply = &reply[..];
        let now = reply.try_get_f64_le().map_err(|_| Unavailable)? as u64;
        for operation in operations {
            operation.time = now;
            for claim in &mut operation.claims {
                claim.reading = (self.rules[claim.rule].reading(&mut reply)).ok_or(Unavailable)?;
            }
        }
        Ok(())
    }
}

/// Some of an operation's claims, all of one shard.
struct Part {
    shard: usize,
    operation: Operation,
    /// Each claim's position in the whole operation. A refund has none.
    positions: Vec<usize>,
}

/// An operation on its way through a Cluster.
struct Split {
    whole: Queued,
    parts: Vec<Part>,
    sent: usize,
    /// Whether it is a charge whose outcome is still open.
    is_charging: bool,
}

impl Split {
    fn new(whole: Queued, rules: &[StoredRule]) -> Self {
        let Operation { op, claims, .. } = &whole.operation;
        let place = |(position, claim): (usize, &Claim)| {
            (rules[claim.rule].breadth, shard_of(claim.caller), position)
        };
        let mut order = Vec::from_iter(claims.iter().enumerate().map(place));
        order.sort_unstable();
        let parts = order.chunk_by(|a, b| a.1 == b.1).map(|run| {
            let positions = Vec::from_iter(run.iter().map(|it| it.2));
            Part {
                shard: run[0].1,
                operation: Operation::new(*op, positions.iter().map(|&it| claims[it]).collect()),
                positions,
            }
        });
        Self {
            parts: parts.collect(),
            sent: 0,
            is_charging: matches!(op, StoreOp::Charge),
            whole,
        }
    }

    fn next_round(&mut self) -> &mut [Part] {
        let from = self.sent;
        self.sent = match self.is_charging {
            true => from + 1,
            false => self.parts.len(),
        };
        &mut self.parts[from..self.sent]
    }

    /// Takes in a round's answers. Once a charge's outcome is known, what is left is one more round.
    fn is_done(&mut self) -> bool {
        let (answered, unsent) = self.parts.split_at_mut(self.sent);
        let outcome = Fit::of(answered.iter().flat_map(|it| &it.operation.claims));
        if self.is_charging && (unsent.is_empty() || !outcome.enforced) {
            self.is_charging = false;
            // A refusal gives the longest wait among all of its rules.
            (unsent.iter_mut()).for_each(|part| part.operation.op = StoreOp::Read);
            let refunds = Vec::from_iter(answered.iter().filter_map(|it| it.refund(outcome)));
            self.parts.extend(refunds);
        }
        self.sent == self.parts.len()
    }

    fn deliver(mut self) {
        let whole = &mut self.whole.operation;
        for part in self.parts {
            // A later refund finds a charge by a time that is too early, but not by one too late.
            whole.time = whole.time.min(part.operation.time);
            for (position, claim) in part.positions.into_iter().zip(part.operation.claims) {
                whole.claims[position] = claim;
            }
        }
        self.whole.deliver();
    }
}

impl Part {
    /// Gives back what this shard charged, and would not have if it had known the `outcome`.
    fn refund(&self, outcome: Fit) -> Option<Self> {
        let Operation { claims, time, .. } = &self.operation;
        let alone = Fit::of(claims);
        let is_excess = |claim: &&Claim| alone.charges(claim) && !outcome.charges(claim);
        let excess = Vec::from_iter(claims.iter().filter(is_excess).copied());
        (!excess.is_empty()).then(|| Self {
            shard: self.shard,
            operation: Operation::new(StoreOp::Refund { charged_at: *time }, excess),
            positions: Vec::new(),
        })
    }
}
