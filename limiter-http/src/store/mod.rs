//! The client for Valkey or Redis, which many hosts share.
//!
//! One thread maintains the connection, and serves rooms, tables and any runtime with no batcher.

mod backlog;
mod batcher;
mod client;
mod connection;
mod exchange;
mod refusal_cache;
mod reset;
mod shards;
mod table;
mod upgrade;
mod wire;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use backlog::{Backlog, Expiry};
pub(crate) use batcher::Batchers;
pub(crate) use client::StoreClient;
pub use connection::StoreSettings;
pub(crate) use refusal_cache::{Asked, RefusalCache};
pub use table::{Edit, Snapshot};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::time::Instant;
pub(crate) use wire::{Fit, StoreOp, StoredRule};

pub use crate::backend::Unavailable;
use crate::{Caller, Claim, Clock, Cost};

/// For a call that no request waits for, and that may be large.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection that reconnects by itself. Its thread ends when this is dropped.
pub struct Store {
    pub(crate) client: Arc<StoreClient>,
    runtime: Handle,
    _running: oneshot::Sender<()>,
}

impl Store {
    /// For tables alone. Returns at once, whether or not the store is up.
    pub fn open(settings: StoreSettings) -> io::Result<Self> {
        Self::start(StoreClient::new(settings, false))
    }

    /// The same, for a process that also keeps counters there.
    pub(crate) fn open_with_counters(settings: StoreSettings) -> io::Result<Self> {
        let store = Self::start(StoreClient::new(settings, true))?;
        let client = store.client.clone();
        store.spawn(async move { client.follow_resets().await });
        Ok(store)
    }

    fn start(client: StoreClient) -> io::Result<Self> {
        let client = Arc::new(client);
        let lingering = client.lingering.clone();
        let (running, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        // A runtime may not be dropped inside another, so it is made on its own thread.
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                drop(report.send(Ok(runtime.handle().clone())));
                drop(runtime.block_on(stopped));
                runtime.block_on(lingering.closed());
            }
            Err(error) => drop(report.send(Err(error))),
        };
        std::thread::Builder::new()
            .name("store".into())
            .spawn(run)?;
        let store = Self {
            client: client.clone(),
            runtime: started.recv().map_err(io::Error::other)??,
            _running: running,
        };
        store.spawn(async move { client.maintain().await });
        Ok(store)
    }

    pub fn settings(&self) -> &StoreSettings {
        &self.client.settings
    }

    /// Why it is unavailable, if it is.
    pub fn fault(&self) -> Option<String> {
        self.client.fault()
    }

    /// Reads each rule once. The script then notes where version 0.1 kept its counters, which it
    /// could not work out after an edit.
    pub(crate) fn register(&self, rules: Arc<[StoredRule]>, clock: Clock) {
        let client = self.client.clone();
        self.spawn(async move {
            // Reading a real counter would convert it, while old hosts may still be counting there.
            let nobody = Caller::of_customer("");
            let claim = |rule| Claim::new(rule, nobody, Cost(0), false);
            let claims = Vec::from_iter((0..rules.len()).map(claim));
            client.until_up().await;
            let shards = client.shards().await.unwrap_or_default();
            for shard in [&client.home].into_iter().chain(shards.unwrap_or_default()) {
                for claims in claims.chunks(batcher::MAX_BATCH) {
                    let mut batch = wire::Batch::new(shard, &clock, claims.len());
                    batch.push(StoreOp::Read, claims, &rules);
                    // After a failure, the rule's first request does the same.
                    let _ = client
                        .call::<()>(&batch.into_call(), Instant::now() + BACKGROUND_TIMEOUT)
                        .await;
                }
            }
        });
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }
}
