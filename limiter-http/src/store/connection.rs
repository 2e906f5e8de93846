//! Finds the server, and opens a connection of the kind that it needs.

use std::time::Duration;

use limiter_policy::{Lists, http};
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue,
    IntoConnectionInfo, RedisConnectionInfo, RedisError, RedisResult, ScriptInvocation,
    TlsCertificates,
};
use tokio::time::timeout;

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub async fn call<T: FromRedisValue>(&mut self, call: &ScriptInvocation<'_>) -> RedisResult<T> {
        match self {
            Self::Single(connection) => call.invoke_async(connection).await,
            Self::Cluster(connection) => call.invoke_async(connection).await,
        }
    }

    pub async fn call_within<T: FromRedisValue>(
        &mut self,
        call: &ScriptInvocation<'_>,
        limit: Duration,
    ) -> RedisResult<T> {
        timeout(limit, self.call(call)).await.map_err(|_| late())?
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }
}

pub(super) fn late() -> RedisError {
    std::io::Error::other("it did not answer in time").into()
}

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

    /// The server that `url` stands for.
    pub(super) async fn find(&self, url: &str) -> RedisResult<ConnectionInfo> {
        let named = url.into_connection_info()?;
        match &self.spec.sentinel {
            Some(name) => self.master(named, name).await,
            None => Ok(named),
        }
    }

    /// The runtime that calls this then drives the connection.
    pub(super) async fn open(&self, server: ConnectionInfo) -> RedisResult<Connection> {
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
        let no_timeouts = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        client
            .get_multiplexed_async_connection_with_config(&no_timeouts)
            .await
    }

    fn certificates(&self, server: &ConnectionInfo) -> Option<TlsCertificates> {
        if !matches!(server.addr(), ConnectionAddr::TcpTls { .. }) {
            return None;
        }
        // An application that holds the layer may have chosen a provider, and then that stays.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        Some(TlsCertificates {
            client_tls: None,
            root_cert: Some(self.authorities.clone()?.into_bytes()),
        })
    }
}
