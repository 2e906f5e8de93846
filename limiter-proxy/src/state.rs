//! The state that connections share: by server, by thread, by listener and by connection.

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::HeaderValue;
use limiter_http::Limiter;
use limiter_policy::http::{Proxy, Role};
use rustls::ServerConfig;
use slab::Slab;
use tokio::sync::{Notify, mpsc};
use tokio::task::AbortHandle;

use crate::activity::Activity;
use crate::counts::{Counters, EVENTS, Event};
use crate::upstream::Upstream;
use crate::wiring::Wiring;

/// The fast path saves on one refusal about what it adds to this many admitted requests.
const CONNECTIONS_AFTER_REFUSAL: u8 = 16;

/// What every thread shares.
pub struct Shared {
    pub limiter: Limiter,
    /// Open connections, by thread.
    pub loads: Box<[AtomicU64]>,
    /// Tells every thread to evict connections.
    pub on_full: Notify,
    pub counters: Counters,
    pub wiring: Wiring,
}

impl Shared {
    pub fn connections(&self) -> u64 {
        self.loads.iter().map(|load| load.load(Relaxed)).sum()
    }
}

/// One thread.
pub struct Worker {
    pub shared: Arc<Shared>,
    pub index: usize,
    /// Replaced when `[proxy]` changes. Requests in flight keep the old one.
    pub upstream: RefCell<Option<Rc<Upstream>>>,
    pub tls: RefCell<Option<Arc<ServerConfig>>>,
    pub connections: RefCell<Slab<ConnEntry>>,
    pub logged_at: [Cell<Option<Instant>>; EVENTS],
    /// How many more new connections may be expected to be refused.
    pub expected_refusals: Cell<u8>,
}

/// What eviction needs of a connection.
pub struct ConnEntry {
    pub ctx: Weak<ConnCtx>,
    pub task: AbortHandle,
    pub accepted: Instant,
}

impl Worker {
    pub fn note_refusal(&self) {
        self.expected_refusals.set(CONNECTIONS_AFTER_REFUSAL);
    }

    /// Whether a new connection's first request is worth the fast path. If that admits it, it is
    /// parsed and matched twice.
    pub fn expects_refusal(&self) -> bool {
        let left = self.expected_refusals.get();
        self.expected_refusals.replace(left.saturating_sub(1)) > 0
    }

    /// Counts `event`, and logs it unless this thread has lately.
    pub fn report(&self, event: Event, count: u64, message: fmt::Arguments) {
        self.shared.counters.add(event, count);
        let interval = match event {
            // Any public port gets these all day.
            Event::BadRequest => Duration::from_secs(60),
            _ => Duration::from_secs(5),
        };
        let logged_at = &self.logged_at[event as usize];
        if logged_at.get().is_none_or(|at| at.elapsed() > interval) {
            logged_at.set(Some(Instant::now()));
            tracing::warn!("{message}");
        }
    }
}

/// A listener, as one thread's connections see it.
pub struct ListenerState {
    pub worker: Rc<Worker>,
    pub role: Role,
    pub is_unix: bool,
    pub closing: Cell<bool>,
    pub on_closing: Notify,
    /// A drain ends when the last of these is dropped.
    pub _in_use: mpsc::Sender<()>,
}

pub struct Timeouts {
    pub client: Duration,
    pub idle: Duration,
}

impl ListenerState {
    pub fn limiter(&self) -> &Limiter {
        &self.worker.shared.limiter
    }

    /// `None` at the decision endpoint.
    pub fn upstream(&self) -> Option<Rc<Upstream>> {
        match self.role {
            Role::Proxy => self.worker.upstream.borrow().clone(),
            Role::Decide => None,
        }
    }

    pub fn tls(&self) -> Option<Arc<ServerConfig>> {
        match self.role == Role::Proxy && !self.is_unix {
            true => self.worker.tls.borrow().clone(),
            false => None,
        }
    }

    pub fn timeouts(&self) -> Timeouts {
        let upstream = self.upstream();
        let settings = upstream.as_ref().map(|upstream| &upstream.settings);
        Timeouts {
            client: settings.map_or(Proxy::CLIENT_TIMEOUT, |proxy| proxy.client_timeout),
            idle: settings.map_or(Proxy::IDLE_TIMEOUT, |proxy| proxy.idle_timeout),
        }
    }
}

/// Counts one open connection in its thread's load.
pub struct ConnGuard(pub Rc<ListenerState>);

impl Drop for ConnGuard {
    fn drop(&mut self) {
        let worker = &self.0.worker;
        worker.shared.loads[worker.index].fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy)]
pub struct Peer {
    /// The other end of the socket, or the client that its PROXY header names.
    pub address: IpAddr,
    pub socket: IpAddr,
    pub over_tls: bool,
}

/// What a connection's requests share.
pub struct ConnCtx {
    guard: ConnGuard,
    /// Its place in [`Worker::connections`].
    key: usize,
    pub peer: Cell<Peer>,
    pub peer_text: OnceCell<HeaderValue>,
    /// Its last request was not forwarded.
    pub was_refused: Cell<bool>,
    /// The last request had no body and was refused, so the next may take the fast path.
    pub wants_fast_path: Cell<bool>,
    pub activity: Arc<Activity>,
}

impl ConnCtx {
    /// Runs a connection on this thread.
    pub fn spawn<F: Future<Output = ()> + 'static>(
        guard: ConnGuard,
        peer: Peer,
        serve: impl FnOnce(Rc<Self>) -> F,
    ) {
        let worker = guard.0.worker.clone();
        let mut connections = worker.connections.borrow_mut();
        let ctx = Rc::new(Self {
            guard,
            key: connections.vacant_key(),
            peer: Cell::new(peer),
            peer_text: OnceCell::new(),
            was_refused: Cell::new(false),
            wants_fast_path: Cell::new(false),
            activity: Arc::default(),
        });
        connections.insert(ConnEntry {
            ctx: Rc::downgrade(&ctx),
            task: tokio::task::spawn_local(serve(ctx)).abort_handle(),
            accepted: Instant::now(),
        });
    }

    pub fn listener(&self) -> &ListenerState {
        &self.guard.0
    }

    pub fn report_bad_request(&self, cause: &dyn fmt::Display) {
        let peer = self.peer.get().address;
        let message = format_args!("a bad request from {peer}: {cause}");
        self.listener().worker.report(Event::BadRequest, 1, message);
    }
}

impl Drop for ConnCtx {
    fn drop(&mut self) {
        let connections = &self.listener().worker.connections;
        connections.borrow_mut().remove(self.key);
    }
}
