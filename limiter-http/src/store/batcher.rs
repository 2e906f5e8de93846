//! Sends operations to the store, in batches.
//!
//! A runtime that sends many gets a batcher of its own, which runs among its requests: waking the
//! store's thread on the way out and on the way back costs as much as the round trip itself.

use std::cell::Cell;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use tokio::runtime::{self, Handle};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::yield_now;
use tokio::time::{Instant, timeout};

use super::client::{CONNECT_WITHIN, PROBE_EVERY, Session};
use super::connection::Connection;
use super::exchange::{Exchange, Operation, Queued};
use super::wire::{StoreOp, StoredRule};
use super::{Store, StoreClient};
use crate::{Claim, Clock};

/// A script holds up the whole server, for about a millisecond at this size.
pub(super) const MAX_BATCH: usize = 256;
/// Below these, a second call costs more than it gains.
const SPLIT_AT: usize = 64;
const SPLIT_AT_WHEN_IDLE: usize = 8;
/// One round of calls is on its way out, one is worked on, and one is on its way back. Whoever comes
/// meanwhile waits to join a batch.
const ROUNDS_AT_ONCE: usize = 3;
const MAX_BATCHING_DELAY: Duration = Duration::from_millis(1);
/// Until then a runtime may be one that ends with its request, and would take a refund with it.
const OPS_WORTH_A_BATCHER: u64 = 100;
/// A batcher that makes this many calls without a pause gets a connection of its own.
const CALLS_WORTH_CONNECTING: u64 = 100;

pub(crate) struct Batchers {
    pub(super) exchange: Arc<Exchange>,
    stores_runtime: Handle,
    by_runtime: ArcSwap<HashMap<runtime::Id, mpsc::UnboundedSender<Queued>>>,
}

impl Batchers {
    pub fn new(store: &Store, rules: Arc<[StoredRule]>, clock: Clock) -> Self {
        Self {
            exchange: Arc::new(Exchange {
                client: store.client.clone(),
                rules,
                clock,
            }),
            stores_runtime: store.runtime.clone(),
            by_runtime: ArcSwap::default(),
        }
    }

    /// The reply is the claims with their readings, and the store's time. A failure closes it.
    pub fn send(&self, op: StoreOp, claims: Vec<Claim>) -> oneshot::Receiver<(Vec<Claim>, u64)> {
        let (reply, replied) = oneshot::channel();
        if !claims.is_empty() && !self.exchange.client.is_down() {
            let operation = Operation::new(op, claims);
            self.enqueue(Queued { operation, reply });
        }
        replied
    }

    fn enqueue(&self, mut queued: Queued) {
        let own = Handle::try_current()
            .ok()
            .filter(|it| it.id() != self.stores_runtime.id() && is_regular(it));
        let runtime = own.as_ref().unwrap_or(&self.stores_runtime);
        if let Some(batcher) = self.by_runtime.load().get(&runtime.id()) {
            // It fails if this runtime has the id of one that has ended.
            let Err(unsent) = batcher.send(queued) else {
                return;
            };
            queued = unsent.0;
        }
        let (batcher, inbox) = mpsc::unbounded_channel();
        drop(batcher.send(queued));
        // The store's runtime already drives the client's connection.
        let busy = own.is_some().then(|| BusyPeriod::new(Weak::new()));
        runtime.spawn(serve(self.exchange.clone(), inbox, busy));
        self.by_runtime.rcu(|batchers| {
            let mut batchers = HashMap::clone(batchers);
            batchers.retain(|_, batcher| !batcher.is_closed());
            batchers.insert(runtime.id(), batcher.clone());
            batchers
        });
    }
}

/// Counts an operation from this thread, and says whether it has sent many under this runtime.
fn is_regular(runtime: &Handle) -> bool {
    thread_local!(static SENT: Cell<Option<(runtime::Id, u64)>> = const { Cell::new(None) });
    let same = SENT.get().filter(|(id, _)| *id == runtime.id());
    let ops = same.map_or(0, |(_, ops)| ops);
    SENT.set(Some((runtime.id(), ops + 1)));
    ops >= OPS_WORTH_A_BATCHER
}

async fn serve(
    exchange: Arc<Exchange>,
    mut inbox: mpsc::UnboundedReceiver<Queued>,
    mut busy: Option<BusyPeriod>,
) {
    let rounds = Arc::new(Semaphore::new(ROUNDS_AT_ONCE));
    let mut waiting = Vec::new();
    while !waiting.is_empty() || inbox.recv_many(&mut waiting, usize::MAX).await > 0 {
        let is_idle = rounds.available_permits() == ROUNDS_AT_ONCE;
        let turn = timeout(MAX_BATCHING_DELAY, rounds.clone().acquire_owned());
        let turn = Arc::new(turn.await);
        waiting.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
        // Half of a backlog goes ahead, or this thread and the server would take turns at idling.
        let split_at = if is_idle {
            SPLIT_AT_WHEN_IDLE
        } else {
            SPLIT_AT
        };
        let splits = turn.is_ok() && waiting.len() >= split_at;
        let mut rest = waiting.drain(..waiting.len() / if splits { 2 } else { 1 });
        while rest.len() > 0 {
            let queued: Vec<_> = rest.by_ref().take(MAX_BATCH).collect();
            let own = busy.as_mut().and_then(|it| it.connection(&exchange.client));
            let (exchange, turn) = (exchange.clone(), turn.clone());
            tokio::spawn(async move {
                let _turn = turn;
                exchange.run(own, queued).await
            });
        }
        drop(rest);
        if splits {
            yield_now().await;
        }
    }
}

/// A batcher's calls to one server, with no pause between them. After a pause its connection is not
/// trusted again: nothing probes it, and the server or a NAT may have dropped it.
struct BusyPeriod {
    session: Weak<Session>,
    calls: u64,
    last_call: Instant,
    connection: Arc<OnceLock<Connection>>,
}

impl BusyPeriod {
    fn new(session: Weak<Session>) -> Self {
        Self {
            session,
            calls: 0,
            last_call: Instant::now(),
            connection: Arc::default(),
        }
    }

    /// Counts a call. It goes over the client's connection until, and unless, the batcher has its own.
    fn connection(&mut self, client: &Arc<StoreClient>) -> Option<Connection> {
        let (session, now) = (client.session()?, Instant::now());
        if self.session.as_ptr() != Arc::as_ptr(&session) || now > self.last_call + PROBE_EVERY {
            *self = Self::new(Arc::downgrade(&session));
        }
        (self.calls, self.last_call) = (self.calls + 1, now);
        if self.calls == CALLS_WORTH_CONNECTING {
            let (client, place) = (client.clone(), self.connection.clone());
            tokio::spawn(async move {
                let opening = client.settings.open(session.server.clone());
                if let Ok(Ok(connection)) = timeout(CONNECT_WITHIN, opening).await {
                    place.get_or_init(|| connection);
                }
            });
        }
        self.connection.get().cloned()
    }
}
