//! Keeps this host's leases in the store.
//!
//! Each call states how many leases of one caller this host holds, never by how many that changed.
//! So the next renewal repairs a lost call or an emptied store. A caller with no lease left is not
//! renewed: if its last release is lost, the old count stays until it expires. One task makes the
//! calls, a round at a time, so that an older count cannot overtake a newer one.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use foldhash::HashMap;
use redis::Script;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::table::{Key, Table};
use super::{Grant, Holder};
use crate::Unavailable;
use crate::store::{Store, StoreClient};

static HOLD: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("hold.lua")));

/// A host's leases end this long after it last renewed them.
const LEASE_SECONDS: u32 = 10;
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// A client may have read a whole response before its host's release has reached the store. So a
/// refusal is checked once more, after this.
const RELEASE_GRACE: Duration = Duration::from_millis(20);
/// The most callers in one round for requests, and as many again for renewals.
const MAX_CALLS: usize = 128;

#[derive(Clone)]
pub(super) struct LeaseSync {
    client: Arc<StoreClient>,
    inbox: mpsc::UnboundedSender<Message>,
}

enum Message {
    Acquire(Key, Waiter),
    Released(Key),
    /// Is dropped once the calls for all earlier messages have ended.
    Flush(oneshot::Sender<()>),
}

struct Waiter {
    holder: Arc<Holder>,
    most: u32,
    /// A failure closes it.
    reply: oneshot::Sender<Grant>,
}

impl LeaseSync {
    /// Keeps the `last` one's task, unless the store has changed.
    pub fn new(store: &Store, table: &Arc<Table>, last: Option<&Self>) -> Self {
        if let Some(last) = last.filter(|last| Arc::ptr_eq(&last.client, &store.client)) {
            return last.clone();
        }
        let (client, (inbox, received)) = (store.client.clone(), mpsc::unbounded_channel());
        store.spawn(serve(client.clone(), table.clone(), received));
        Self { client, inbox }
    }

    pub async fn acquire(
        &self,
        holder: &Arc<Holder>,
        key: Key,
        most: u32,
    ) -> Result<Grant, Unavailable> {
        let ask = || {
            let (holder, (reply, replied)) = (holder.clone(), oneshot::channel());
            let waiter = Waiter {
                holder,
                most,
                reply,
            };
            if !self.client.is_down() {
                drop(self.inbox.send(Message::Acquire(key, waiter)));
            }
            replied
        };
        let grant = ask().await.map_err(|_| Unavailable)?;
        if grant.lease.is_some() {
            return Ok(grant);
        }
        sleep(RELEASE_GRACE).await;
        Ok(ask().await.unwrap_or(grant))
    }

    /// Asks as a host that does not exist, to which every lease is another's.
    pub async fn count(&self, key: Key) -> Result<u32, Unavailable> {
        call_hold(&self.client, key, &[], (0, 0, 0)).await
    }

    pub fn released(&self, key: Key) {
        drop(self.inbox.send(Message::Released(key)));
    }

    pub async fn flush(&self) {
        let (done, is_done) = oneshot::channel();
        drop(self.inbox.send(Message::Flush(done)));
        let _ = is_done.await;
    }
}

/// Ends when no policy and no lease uses it.
async fn serve(
    client: Arc<StoreClient>,
    table: Arc<Table>,
    mut inbox: mpsc::UnboundedReceiver<Message>,
) {
    let mut renewal = interval(RENEW_EVERY);
    renewal.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut to_renew = Vec::new();
    loop {
        let mut first = None;
        if to_renew.is_empty() {
            tokio::select! {
                biased;
                _ = renewal.tick() => to_renew = table.keys(),
                received = inbox.recv() => match received {
                    None => return,
                    received => first = received,
                },
            }
        }
        let mut round = HashMap::<Key, Vec<Waiter>>::default();
        let mut flushes = Vec::new();
        while round.len() < MAX_CALLS
            && let Some(message) = first.take().or_else(|| inbox.try_recv().ok())
        {
            match message {
                Message::Acquire(key, waiter) => round.entry(key).or_default().push(waiter),
                Message::Released(key) => _ = round.entry(key).or_default(),
                Message::Flush(done) => flushes.push(done),
            }
        }
        for key in to_renew.drain(to_renew.len().saturating_sub(MAX_CALLS)..) {
            round.entry(key).or_default();
        }
        let call = |(key, waiters)| hold(client.clone(), table.clone(), key, waiters);
        JoinSet::from_iter(round.into_iter().map(call))
            .join_all()
            .await;
        drop(flushes);
    }
}

/// Writes this host's count for one caller, with as many of the `waiters` as fit.
async fn hold(client: Arc<StoreClient>, table: Arc<Table>, key: Key, waiters: Vec<Waiter>) {
    let most = waiters.last().map_or(0, |waiter| waiter.most);
    let counts = (table.count(key), waiters.len(), most);
    if let Ok(elsewhere) = call_hold(&client, key, &table.id.to_le_bytes(), counts).await {
        for Waiter { holder, reply, .. } in waiters {
            // If the client has gone, dropping the grant releases its lease.
            drop(reply.send(holder.grant(key, most, elsewhere)));
        }
    }
}

/// `counts` are the leases that the `host` holds, those that it wants, and the limit.
async fn call_hold(
    client: &StoreClient,
    key: Key,
    host: &[u8],
    counts: (u32, usize, u32),
) -> Result<u32, Unavailable> {
    let name = format!("leases:{:016x}:{:x}", key.rule, key.caller.bits());
    let mut call = HOLD.key(client.caller_key(key.caller, &name).await?);
    call.arg(host).arg(counts).arg(LEASE_SECONDS);
    let deadline = Instant::now() + client.settings.spec.deadline;
    client.call(&call, deadline).await
}
