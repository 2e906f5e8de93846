//! The connection to the store. While it is down, calls fail at once and one task reconnects.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::{ConnectionInfo, FromRedisValue, RedisResult, Script, ScriptInvocation};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Unavailable;
use super::connection::{Connection, StoreSettings, late};
use super::shards::{Shard, shard_of};
use super::upgrade::copy_old_counters;
use crate::Caller;

pub(super) const CONNECT_WITHIN: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(250);
pub(super) const PROBE_EVERY: Duration = Duration::from_secs(1);
/// A deadline is counted down in this many steps, and a stall of our own uses up only one.
const STEPS: u32 = 8;
/// A timer is no later than this on a thread that has time for it.
const TIMER_SLACK: Duration = Duration::from_millis(2);

/// A store that keeps failing and recovering is logged only this often.
const MAX_LINES_A_MINUTE: u32 = 6;

static PROBE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("probe.lua")));

/// The server that is in use, until a call to it fails.
pub(super) struct Session {
    pub server: ConnectionInfo,
    pub connection: Connection,
    /// The position of its URL among the policy's.
    rank: usize,
}

enum Health {
    /// Calls wait for the first attempt, within their deadlines.
    Starting,
    Up(Arc<Session>),
    Down(String),
}

pub(crate) struct StoreClient {
    pub settings: StoreSettings,
    health: watch::Sender<Health>,
    pub(super) home: Shard,
    /// Without them, a Cluster's other shards are neither probed nor upgraded.
    has_counters: bool,
    /// Worked out when the first Cluster is reached.
    shards: OnceLock<Vec<Shard>>,
    is_upgraded: AtomicBool,
    pub(super) reset_stamp: AtomicU64,
    /// Whoever still needs a connection after the store is dropped holds a receiver.
    pub(super) lingering: watch::Sender<()>,
}

impl StoreClient {
    pub fn new(settings: StoreSettings, has_counters: bool) -> Self {
        Self {
            home: Shard::home(&settings.spec.namespace),
            settings,
            health: watch::Sender::new(Health::Starting),
            has_counters,
            shards: OnceLock::new(),
            is_upgraded: AtomicBool::new(false),
            reset_stamp: AtomicU64::new(0),
            lingering: watch::Sender::new(()),
        }
    }

    pub fn key(&self, name: &str) -> String {
        self.home.key(name)
    }

    /// The shards of the Cluster that is in use, or `None` for a single server.
    pub(super) async fn shards(&self) -> Result<Option<&[Shard]>, Unavailable> {
        let session = match self.session() {
            Some(session) => session,
            None => tokio::select! {
                biased;
                session = self.first_session() => session.ok_or(Unavailable)?,
                () = overdue(Instant::now() + self.settings.spec.deadline) => {
                    self.fail(late().to_string());
                    return Err(Unavailable);
                }
            },
        };
        Ok(self.shards_of(&session))
    }

    /// A key in the caller's own shard.
    pub async fn caller_key(&self, caller: Caller, name: &str) -> Result<String, Unavailable> {
        let shards = self.shards().await?;
        Ok((shards.map_or(&self.home, |it| &it[shard_of(caller)])).key(name))
    }

    fn shards_of(&self, session: &Session) -> Option<&[Shard]> {
        let spread = || Shard::spread(&self.settings.spec.namespace);
        (self.has_counters && session.connection.is_cluster())
            .then(|| &self.shards.get_or_init(spread)[..])
    }

    pub fn is_cluster(&self) -> bool {
        (self.session()).is_some_and(|session| session.connection.is_cluster())
    }

    /// Waits for the first attempt to connect.
    async fn first_session(&self) -> Option<Arc<Session>> {
        let mut health = self.health.subscribe();
        drop(health.wait_for(|it| !matches!(it, Health::Starting)).await);
        self.session()
    }

    pub fn fault(&self) -> Option<String> {
        match &*self.health.borrow() {
            Health::Starting => Some("it is being connected to".to_owned()),
            Health::Up(_) => None,
            Health::Down(cause) => Some(cause.clone()),
        }
    }

    pub fn is_down(&self) -> bool {
        matches!(*self.health.borrow(), Health::Down(_))
    }

    pub(super) fn session(&self) -> Option<Arc<Session>> {
        match &*self.health.borrow() {
            Health::Up(session) => Some(session.clone()),
            _ => None,
        }
    }

    pub async fn until_up(&self) {
        let mut health = self.health.subscribe();
        drop(health.wait_for(|it| matches!(it, Health::Up(_))).await);
    }

    /// Runs a script, which is loaded first if the server does not have it.
    pub async fn call<T: FromRedisValue>(
        &self,
        call: &ScriptInvocation<'_>,
        deadline: Instant,
    ) -> Result<T, Unavailable> {
        let attempt = async {
            let mut connection = self.first_session().await?.connection.clone();
            Some(connection.call(call).await)
        };
        self.within(deadline, attempt).await
    }

    /// Marks the store as unavailable if the attempt fails or is late. It gives `None` if there is no
    /// session.
    pub(super) async fn within<T>(
        &self,
        deadline: Instant,
        attempt: impl Future<Output = Option<RedisResult<T>>>,
    ) -> Result<T, Unavailable> {
        let session = || self.session().as_ref().map(Arc::downgrade);
        let called = session();
        let outcome = tokio::select! {
            biased;
            outcome = attempt => outcome.ok_or(Unavailable)?,
            () = overdue(deadline) => Err(late()),
        };
        outcome.map_err(|error| {
            // A call that outlasts its session says nothing of the next.
            if called
                .zip(session())
                .is_none_or(|(then, now)| then.ptr_eq(&now))
            {
                self.fail(error.to_string());
            }
            Unavailable
        })
    }

    fn fail(&self, cause: String) {
        self.health.send_replace(Health::Down(cause));
    }

    /// Connects, and keeps connecting, for as long as it is polled.
    pub async fn maintain(&self) {
        let (mut health, mut log) = (self.health.subscribe(), HealthLog::new());
        loop {
            match self.connect(self.settings.spec.urls.len()).await {
                Ok(session) => {
                    self.health.send_replace(Health::Up(Arc::new(session)));
                    tokio::select! {
                        _ = health.wait_for(|it| matches!(it, Health::Down(_))) => {}
                        () = self.keep_probing(&mut log) => {}
                    }
                }
                Err(cause) => self.fail(cause),
            }
            log.update(self);
            sleep(RETRY_AFTER).await;
        }
    }

    /// Also goes back to an earlier URL once that works, so that all hosts end on one server.
    async fn keep_probing(&self, log: &mut HealthLog) {
        while let Some(session) = self.session() {
            log.update(self);
            sleep(PROBE_EVERY).await;
            for probe in self.probes(&session) {
                let deadline = Instant::now() + self.settings.spec.deadline;
                // A failure marks the store as down.
                let _ = self.call::<()>(&probe, deadline).await;
            }
            if self.has_new_master(&session).await {
                self.fail("Sentinel names a new master".to_owned());
            } else if let Ok(preferred) = self.connect(session.rank).await {
                self.health.send_replace(Health::Up(Arc::new(preferred)));
            }
        }
    }

    /// After a planned failover the old master takes writes for some ten seconds, and then discards them.
    async fn has_new_master(&self, session: &Session) -> bool {
        let url = self.settings.spec.urls[session.rank].as_str();
        let named = timeout(CONNECT_WITHIN, self.settings.find(url)).await;
        matches!(named, Ok(Ok(server)) if server.addr() != session.server.addr())
    }

    /// One for each shard.
    fn probes(&self, session: &Session) -> Vec<ScriptInvocation<'static>> {
        let probe = |shard: &Shard| {
            PROBE.key(&["probe", "probe:hash", "probe:set", "debts"].map(|name| shard.key(name)))
        };
        let shards = self.shards_of(session).unwrap_or_default();
        Vec::from_iter([&self.home].into_iter().chain(shards).map(probe))
    }

    /// The first server among the first `urls` that passes the probe within the deadline.
    async fn connect(&self, urls: usize) -> Result<Session, String> {
        let mut causes = Vec::new();
        let deadline = self.settings.spec.deadline;
        for (rank, url) in self.settings.spec.urls[..urls].iter().enumerate() {
            let attempt = async {
                let opening = async {
                    let server = self.settings.find(url.as_str()).await?;
                    let connection = self.settings.open(server.clone()).await?;
                    RedisResult::Ok(Session {
                        server,
                        connection,
                        rank,
                    })
                };
                let opened = timeout(CONNECT_WITHIN.max(deadline), opening).await;
                let session = opened.map_err(|_| late())??;
                let probes = self.probes(&session);
                // The first call may have to load the script, so it is the second that is timed.
                for limit in [CONNECT_WITHIN.max(deadline), deadline] {
                    let mut calls = Vec::new();
                    for probe in &probes {
                        let mut connection = session.connection.clone();
                        calls.push(async move { connection.call_within::<()>(probe, limit).await });
                    }
                    try_join_all(calls).await?;
                }
                if let Some(shards) = self.shards_of(&session)
                    && !self.is_upgraded.load(Relaxed)
                {
                    let (connection, home) = (session.connection.clone(), self.home.clone());
                    copy_old_counters(connection, home, shards.to_vec(), deadline / 2).await?;
                    self.is_upgraded.store(true, Relaxed);
                }
                RedisResult::Ok(session)
            };
            match attempt.await {
                Ok(session) => return Ok(session),
                Err(error) => {
                    causes.push(format!("{}: {error}", url.host_str().unwrap_or_default()))
                }
            }
        }
        Err(causes.join("; "))
    }
}

/// Logs changes of health, at a bounded rate. A change that is held back is logged later.
struct HealthLog {
    /// The rank of the server in use, as last logged; `None` for no server.
    logged: Option<usize>,
    minute_start: Instant,
    lines: u32,
}

impl HealthLog {
    fn new() -> Self {
        Self {
            logged: Some(0),
            minute_start: Instant::now(),
            lines: 0,
        }
    }

    fn update(&mut self, client: &StoreClient) {
        if self.minute_start.elapsed() > Duration::from_secs(60) {
            (self.minute_start, self.lines) = (Instant::now(), 0);
        }
        let session = client.session();
        let rank = session.as_ref().map(|session| session.rank);
        if rank == self.logged || self.lines == MAX_LINES_A_MINUTE {
            return;
        }
        (self.logged, self.lines) = (rank, self.lines + 1);
        match session.as_ref().map(|it| (it.rank, it.server.addr())) {
            Some((0, server)) => tracing::info!("the store is available again, at {server}"),
            Some((_, server)) => {
                tracing::warn!("the store's first URL fails, so it is at {server}")
            }
            None => tracing::warn!(
                "the store is unavailable, and `on_failure` applies: {}",
                client.fault().unwrap_or_default()
            ),
        }
    }
}

/// Ends at `deadline`, which moves back by the time that this thread was too busy to look for an
/// answer. A flood on this host must not count as the store's failure.
async fn overdue(deadline: Instant) {
    let mut due = Instant::now();
    let step = deadline.saturating_duration_since(due) / STEPS;
    for _ in 0..STEPS {
        due += step;
        sleep_until(due).await;
        due += due.elapsed().saturating_sub(TIMER_SLACK);
    }
}
