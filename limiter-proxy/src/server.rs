//! The server's threads, and its list of listeners.

use std::io;
use std::iter::repeat_with;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use limiter_http::Limiter;
use limiter_policy::http::Proxy;
use limiter_policy::{Lists, Policy};
use rustls::ServerConfig;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc;

use crate::counts::ServerCounts;
use crate::listener::{Listener, ListenerTask};
use crate::socket::local_address;
use crate::state::{Shared, Worker};
use crate::upstream::Upstream;
use crate::{eviction, tls};

const DECIDE_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it closes every connection; [`Server::drain`] lets them finish.
pub struct Server {
    shared: Arc<Shared>,
    threads: Vec<mpsc::UnboundedSender<Command>>,
    listeners: Vec<Listener>,
    policy: Policy,
    tls: Option<Arc<ServerConfig>>,
    /// Every open connection keeps a clone of the sender alive.
    in_use: (mpsc::Sender<()>, mpsc::Receiver<()>),
}

enum Command {
    Configure(Proxy, Option<Arc<ServerConfig>>),
    Listen(ListenerTask),
}

impl Server {
    /// Starts `threads` threads, which serve nothing yet.
    pub fn start(limiter: Limiter, threads: NonZeroUsize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            limiter,
            loads: (0..threads.get()).map(|_| AtomicU64::new(0)).collect(),
            on_full: Default::default(),
            counters: Default::default(),
            wiring: Default::default(),
        });
        let threads = (0..threads.get()).map(|index| spawn_thread(shared.clone(), index));
        Ok(Self {
            threads: threads.collect::<io::Result<_>>()?,
            shared,
            listeners: Vec::new(),
            policy: Policy::default(),
            tls: None,
            in_use: mpsc::channel(1),
        })
    }

    /// Serves `policy` from now on. `sockets` come from [`listen`](crate::listen), one for each of
    /// [`Policy::listeners`]. A listener that stays keeps its connections; one that has gone
    /// finishes its requests in flight.
    pub fn serve(
        &mut self,
        policy: &Policy,
        lists: &Lists,
        sockets: Vec<OwnedFd>,
    ) -> io::Result<()> {
        let addresses = sockets.iter().map(local_address);
        let addresses = addresses.collect::<io::Result<Vec<_>>>()?;
        if let Some(proxy) = &policy.proxy {
            self.tls = tls::config(proxy, lists, self.tls.as_deref())?;
            self.broadcast(repeat_with(|| {
                Command::Configure(proxy.clone(), self.tls.clone())
            }));
        }
        self.policy = policy.clone();
        let mut old = std::mem::take(&mut self.listeners);
        for (((role, _), socket), address) in policy.listeners().zip(sockets).zip(addresses) {
            if let Some(same) = old
                .iter()
                .position(|it| it.id.0 == role && it.id.1 == address)
            {
                self.listeners.push(old.swap_remove(same));
                continue;
            }
            let (listener, tasks) =
                Listener::new((role, address), socket, self.threads.len(), &self.in_use.0);
            self.broadcast(tasks.map(Command::Listen));
            self.listeners.push(listener);
        }
        Ok(())
    }

    /// Gives each thread one command.
    fn broadcast(&self, commands: impl Iterator<Item = Command>) {
        for (thread, command) in self.threads.iter().zip(commands) {
            // A thread runs for as long as the server holds its sender.
            let _ = thread.send(command);
        }
    }

    pub fn counts(&self) -> ServerCounts {
        self.shared.counters.snapshot(self.shared.connections())
    }

    /// What has been wrong with the gateways' requests in the last minute.
    pub fn faults(&self) -> Vec<String> {
        let limiter = &self.shared.limiter;
        self.shared
            .wiring
            .faults(&limiter.engine(), limiter.clock())
    }

    /// Stops accepting, and gives requests in flight the proxy's `drain_timeout` to finish.
    pub async fn drain(self) {
        let timeout =
            (self.policy.proxy.as_ref()).map_or(DECIDE_DRAIN_TIMEOUT, |proxy| proxy.drain_timeout);
        let (sender, mut in_use) = self.in_use;
        drop((self.listeners, sender));
        if tokio::time::timeout(timeout, in_use.recv()).await.is_err() {
            tracing::warn!("closing the connections that outlasted `drain_timeout`");
        }
        self.shared.limiter.flush().await;
    }
}

fn spawn_thread(shared: Arc<Shared>, index: usize) -> io::Result<mpsc::UnboundedSender<Command>> {
    let (sender, commands) = mpsc::unbounded_channel();
    let (report, started) = std::sync::mpsc::channel();
    let run = move || {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .build_local(LocalOptions::default());
        match runtime {
            Err(error) => drop(report.send(error)),
            Ok(runtime) => {
                drop(report);
                runtime.block_on(run_worker(shared, index, commands));
            }
        }
    };
    std::thread::Builder::new()
        .name(format!("http-{index}"))
        .spawn(run)?;
    started.recv().map_or(Ok(sender), Err)
}

async fn run_worker(
    shared: Arc<Shared>,
    index: usize,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let worker = Rc::new(Worker {
        shared,
        index,
        upstream: None.into(),
        tls: None.into(),
        connections: Default::default(),
        logged_at: Default::default(),
        expected_refusals: Default::default(),
    });
    tokio::task::spawn_local(eviction::run(worker.clone()));
    while let Some(command) = commands.recv().await {
        match command {
            Command::Configure(proxy, tls) => {
                worker.tls.replace(tls);
                let mut upstream = worker.upstream.borrow_mut();
                if upstream.as_ref().is_none_or(|it| it.settings != proxy) {
                    *upstream = Some(Upstream::start(proxy));
                }
            }
            Command::Listen(task) => drop(tokio::task::spawn_local(task.run(worker.clone()))),
        }
    }
}
