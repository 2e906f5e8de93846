//! The connection to the store. While it is down, calls fail at once and one task tries to mend it.

use std::sync::LazyLock;
use std::time::Duration;

use limiter_policy::{Lists, http};
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue,
    IntoConnectionInfo, RedisConnectionInfo, RedisError, RedisResult, Script, ScriptInvocation,
    TlsCertificates,
};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

const CONNECT_WITHIN: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(250);
const PROBE_EVERY: Duration = Duration::from_secs(1);

/// It writes, so a replica or a full server fails it.
static PROBE: LazyLock<Script> =
    LazyLock::new(|| Script::new("return redis.call('SETEX', KEYS[1], 10, 1)"));

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("see `limiter status` for the cause")]
pub struct Unavailable;

/// `[store]`, with what its files hold.
#[derive(Clone, PartialEq, Eq)]
pub struct StoreSettings {
    pub(crate) spec: http::Store,
    authorities: Option<String>,
}

impl StoreSettings {
    pub fn new(spec: &http::Store, lists: &Lists) -> Self {
        Self {
            spec: http::Store {
                urls: lists.store_urls(spec),
                ..spec.clone()
            },
            authorities: lists.store_authorities().map(str::to_owned),
        }
    }
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    async fn call<T: FromRedisValue>(&mut self, call: &ScriptInvocation<'_>) -> RedisResult<T> {
        match self {
            Self::Single(connection) => call.invoke_async(connection).await,
            Self::Cluster(connection) => call.invoke_async(connection).await,
        }
    }
}

enum Health {
    /// Calls wait for the first attempt, within their deadlines.
    Starting,
    Up(Connection),
    Down(String),
}

pub(crate) struct Link {
    pub settings: StoreSettings,
    health: watch::Sender<Health>,
}

impl Link {
    pub fn new(settings: StoreSettings) -> Self {
        Self {
            settings,
            health: watch::Sender::new(Health::Starting),
        }
    }

    /// The braces put every key in one hash slot, so that one script can reach any of them.
    pub fn key(&self, name: &str) -> String {
        format!("{{{}}}:{name}", self.settings.spec.namespace)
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

    /// Runs a script, which is loaded first if the server does not have it.
    pub async fn call<T: FromRedisValue>(
        &self,
        call: &ScriptInvocation<'_>,
        deadline: Instant,
    ) -> Result<T, Unavailable> {
        let attempt = async {
            let mut health = self.health.subscribe();
            let started = health.wait_for(|it| !matches!(it, Health::Starting)).await;
            let connection = started.ok().and_then(|health| match &*health {
                Health::Up(connection) => Some(connection.clone()),
                _ => None,
            });
            Some(connection?.call(call).await)
        };
        match timeout_at(deadline, attempt).await {
            Ok(Some(Ok(reply))) => return Ok(reply),
            Ok(Some(Err(error))) => self.fail(error.to_string()),
            Ok(None) => {}
            Err(_) => self.fail(late().to_string()),
        }
        Err(Unavailable)
    }

    fn fail(&self, cause: String) {
        if !self.is_down() {
            tracing::warn!("the store is out of use, and `on_failure` applies: {cause}");
        }
        self.health.send_replace(Health::Down(cause));
    }

    /// Connects, and keeps connecting, for as long as it is polled.
    pub async fn maintain(&self) {
        let probe = PROBE.key(self.key("probe"));
        let (mut health, deadline) = (self.health.subscribe(), self.settings.spec.deadline);
        loop {
            match self.connect(&probe).await {
                Ok(connection) => {
                    if self.is_down() {
                        tracing::info!("the store is in use again");
                    }
                    self.health.send_replace(Health::Up(connection));
                    while !self.is_down() {
                        let failure = health.wait_for(|it| matches!(it, Health::Down(_)));
                        if timeout(PROBE_EVERY, failure).await.is_err() {
                            // A failure here ends the loop.
                            let _ = self.call::<()>(&probe, Instant::now() + deadline).await;
                        }
                    }
                }
                Err(cause) => {
                    self.fail(cause);
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    /// The first of the URLs that leads to a server which takes a write within the deadline.
    async fn connect(&self, probe: &ScriptInvocation<'_>) -> Result<Connection, String> {
        let mut causes = Vec::new();
        let deadline = self.settings.spec.deadline;
        for url in &self.settings.spec.urls {
            let attempt = async {
                let opening = self.open(url.as_str().into_connection_info()?);
                let opened = timeout(CONNECT_WITHIN.max(deadline), opening).await;
                let mut connection = opened.map_err(|_| late())??;
                // The first call may have to load the script, so it is the second that is timed.
                for patience in [CONNECT_WITHIN.max(deadline), deadline] {
                    let probed = timeout(patience, connection.call::<()>(probe)).await;
                    probed.map_err(|_| late())??;
                }
                RedisResult::Ok(connection)
            };
            match attempt.await {
                Ok(connection) => return Ok(connection),
                Err(error) => {
                    causes.push(format!("{}: {error}", url.host_str().unwrap_or_default()))
                }
            }
        }
        Err(causes.join("; "))
    }

    async fn open(&self, mut server: ConnectionInfo) -> RedisResult<Connection> {
        if let Some(name) = &self.settings.spec.sentinel {
            server = self.master(server, name).await?;
        }
        let mut single = self.dial(server.clone()).await?;
        // A user who may not ask is taken to be on a single server.
        let about: RedisResult<String> = redis::cmd("INFO")
            .arg("cluster")
            .query_async(&mut single)
            .await;
        if !about.is_ok_and(|about| about.contains("cluster_enabled:1")) {
            return Ok(Connection::Single(single));
        }
        let certificates = self.certificates(&server);
        let mut cluster = ClusterClientBuilder::new([server]);
        if let Some(certificates) = certificates {
            cluster = cluster.certs(certificates);
        }
        let connection = cluster.build()?.get_async_connection().await?;
        Ok(Connection::Cluster(connection))
    }

    /// The URL's password and database are the master's. A Sentinel may or may not want the password.
    async fn master(&self, sentinel: ConnectionInfo, name: &str) -> RedisResult<ConnectionInfo> {
        let ask = async |login: RedisConnectionInfo| {
            let mut connection = self
                .dial(sentinel.clone().set_redis_settings(login))
                .await?;
            let mut question = redis::cmd("SENTINEL");
            question.arg("GET-MASTER-ADDR-BY-NAME").arg(name);
            question
                .query_async::<Option<(String, u16)>>(&mut connection)
                .await
        };
        let answer = match ask(RedisConnectionInfo::default()).await {
            Err(_) => ask(sentinel.redis_settings().clone().set_db(0)).await?,
            Ok(answer) => answer,
        };
        let master = answer.ok_or((ErrorKind::Client, "it knows no master of that name"))?;
        let mut address = sentinel.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut address
        {
            (*host, *port) = master;
        }
        Ok(sentinel.set_addr(address))
    }

    async fn dial(&self, server: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
        let client = match self.certificates(&server) {
            Some(certificates) => Client::build_with_tls(server, certificates)?,
            None => Client::open(server)?,
        };
        // Each caller brings a deadline of its own.
        let patient = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        client
            .get_multiplexed_async_connection_with_config(&patient)
            .await
    }

    fn certificates(&self, server: &ConnectionInfo) -> Option<TlsCertificates> {
        if !matches!(server.addr(), ConnectionAddr::TcpTls { .. }) {
            return None;
        }
        // An application that holds the layer may have chosen a provider, and then that stays.
        #[allow(deprecated, reason = "the other provider needs a large C library")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Some(TlsCertificates {
            client_tls: None,
            root_cert: Some(self.settings.authorities.clone()?.into_bytes()),
        })
    }
}

fn late() -> RedisError {
    std::io::Error::other("it did not answer in time").into()
}
