//! Carries out a batch of operations: in one call on a single server, and in rounds on a Cluster.
//!
//! On a Cluster one request's counters may lie in several shards. Those are charged in turn, and if
//! one refuses, the earlier ones are refunded before the request is answered. The most widely shared
//! counter comes last, so that a caller who is over its own limit never holds other callers' tokens.
//!
//! A charge that fails is the host's to count. So what the store has made of it, or makes late, is
//! given back.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use futures_util::future::{FusedFuture, FutureExt, join_all};
use redis::ScriptInvocation;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::connection::Connection;
use super::shards::{Shard, shard_of};
use super::wire::{Batch, Fit, StoreOp, StoredRule};
use super::{StoreClient, Unavailable};
use crate::{Claim, Clock};

/// How long a late answer is awaited.
const PATIENCE: Duration = Duration::from_secs(60);
const UNANSWERED: u64 = u64::MAX;

#[derive(Clone)]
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
        let time = UNANSWERED;
        Self { op, claims, time }
    }

    /// Gives back what the store has charged for this, but for the claims that are to `stand`.
    fn refund(&self, stand: impl Fn(&Claim) -> bool) -> Option<Self> {
        let (alone, charged_at) = (Fit::of(&self.claims), self.time);
        let is_excess = |claim: &&Claim| alone.charges(claim) && !stand(claim);
        let excess = Vec::from_iter(self.claims.iter().filter(is_excess).copied());
        (matches!(self.op, StoreOp::Charge) && charged_at != UNANSWERED && !excess.is_empty())
            .then(|| Self::new(StoreOp::Refund { charged_at }, excess))
    }
}

impl Queued {
    fn deliver(self) {
        // The client may have gone.
        let _ = (self.reply).send((self.operation.claims, self.operation.time));
    }
}

#[derive(Clone)]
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
        let shards = self.client.shards().await?;
        let shared = || Some(self.client.session()?.connection.clone());
        let connection = &own.or_else(shared).ok_or(Unavailable)?;
        let Some(shards) = shards else {
            let operations = Vec::from_iter(batch.iter_mut().map(|it| &mut it.operation));
            self.call(connection, &self.client.home, operations).await?;
            batch.into_iter().for_each(Queued::deliver);
            return Ok(());
        };
        let mut open = Vec::from_iter(batch.into_iter().map(|it| Split::new(it, &self.rules)));
        while !open.is_empty() {
            let mut by_shard = BTreeMap::<_, Vec<_>>::new();
            for part in open.iter_mut().flat_map(Split::next_round) {
                (by_shard.entry(part.shard).or_default()).push(&mut part.operation);
            }
            let call = |(shard, operations)| self.call(connection, &shards[shard], operations);
            join_all(by_shard.into_iter().map(call)).await;
            for failed in open.extract_if(.., |split| split.has_failed()) {
                for part in failed.parts.into_iter().filter(|_| failed.is_charging) {
                    self.undo(connection, &shards[part.shard], async {
                        Some(vec![part.operation])
                    });
                }
            }
            (open.extract_if(.., |split| split.is_done())).for_each(Split::deliver);
        }
        Ok(())
    }

    async fn call(
        &self,
        connection: &Connection,
        shard: &Shard,
        operations: Vec<&mut Operation>,
    ) -> Result<(), Unavailable> {
        let (mut own, call) = (connection.clone(), self.pack(shard, &operations));
        let attempt = async move { Some(own.call::<Vec<u8>>(&call).await) };
        let mut attempt = Box::pin(attempt.fuse());
        let deadline = Instant::now() + self.client.settings.spec.deadline;
        if let Ok(reply) = self.client.within(deadline, &mut attempt).await {
            return read(&self.rules, &reply, operations);
        }
        if !attempt.is_terminated() {
            let mut late = Vec::from_iter(operations.into_iter().map(|it| it.clone()));
            let rules = self.rules.clone();
            self.undo(connection, shard, async move {
                read(&rules, &attempt.await?.ok()?, &mut late).ok()?;
                Some(late)
            });
        }
        Err(Unavailable)
    }

    fn pack(
        &self,
        shard: &Shard,
        operations: &[impl Borrow<Operation>],
    ) -> ScriptInvocation<'static> {
        let mut batch = Batch::new(shard, &self.clock, operations.len());
        for operation in operations.iter().map(Borrow::borrow) {
            batch.push(operation.op, &operation.claims, &self.rules);
        }
        batch.into_call()
    }

    /// Gives back the charges among these operations of one shard, in the background. It goes over
    /// their connection, since the host may be using another server by then.
    fn undo(
        &self,
        connection: &Connection,
        shard: &Shard,
        operations: impl Future<Output = Option<Vec<Operation>>> + Send + 'static,
    ) {
        let (exchange, mut connection, shard) = (self.clone(), connection.clone(), shard.clone());
        let lingering = self.client.lingering.subscribe();
        tokio::spawn(timeout(PATIENCE, async move {
            let (_lingering, made) = (lingering, operations.await?);
            let refunds = Vec::from_iter(made.iter().filter_map(|it| it.refund(|_| false)));
            refunds.first()?;
            let call = exchange.pack(&shard, &refunds);
            connection.call::<Vec<u8>>(&call).await.ok()
        }));
    }
}

/// Gives each claim its reading.
fn read<'o>(
    rules: &[StoredRule],
    mut reply: &[u8],
    operations: impl IntoIterator<Item = &'o mut Operation>,
) -> Result<(), Unavailable> {
    let now = reply.try_get_f64_le().map_err(|_| Unavailable)? as u64;
    for operation in operations {
        for claim in &mut operation.claims {
            claim.reading = rules[claim.rule].reading(&mut reply).ok_or(Unavailable)?;
        }
        operation.time = now;
    }
    Ok(())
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

    fn has_failed(&self) -> bool {
        (self.parts[..self.sent].iter()).any(|it| it.operation.time == UNANSWERED)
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
        Some(Self {
            shard: self.shard,
            operation: self.operation.refund(|claim| outcome.charges(claim))?,
            positions: Vec::new(),
        })
    }
}
