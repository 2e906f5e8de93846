//! Valkey or Redis, shared by many boxes.
//!
//! One thread keeps the link to it, and works for rooms, tables and any runtime that has no lane.

mod connection;
mod counters;
mod lane;
mod link;
mod refusals;
mod table;
mod wire;

use std::io;
use std::sync::Arc;

pub use connection::StoreSettings;
pub(crate) use counters::SharedCounters;
pub use counters::StoreReport;
pub(crate) use link::Link;
pub use link::Unavailable;
pub use table::{Edit, Snapshot};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// A connection that mends itself. Its thread ends when this is dropped.
pub struct Store {
    pub(crate) link: Arc<Link>,
    runtime: Handle,
    _running: oneshot::Sender<()>,
}

impl Store {
    /// Returns at once, whether or not the store is up.
    pub fn open(settings: StoreSettings) -> io::Result<Self> {
        let link = Arc::new(Link::new(settings));
        let (running, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        // A runtime may not be dropped inside another, so it is made on its own thread.
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                drop(report.send(Ok(runtime.handle().clone())));
                drop(runtime.block_on(stopped));
            }
            Err(error) => drop(report.send(Err(error))),
        };
        std::thread::Builder::new()
            .name("store".into())
            .spawn(run)?;
        let store = Self {
            link: link.clone(),
            runtime: started.recv().map_err(io::Error::other)??,
            _running: running,
        };
        store.spawn(async move { link.maintain().await });
        Ok(store)
    }

    pub fn settings(&self) -> &StoreSettings {
        &self.link.settings
    }

    /// Why it is out of use, if it is.
    pub fn fault(&self) -> Option<String> {
        self.link.fault()
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }
}
