//! TLS termination.

use std::io;
use std::sync::Arc;

use bytes::BytesMut;
use limiter_policy::http::Proxy;
use limiter_policy::{Lists, crypto_provider};
use rustls::ServerConfig;
use rustls::client::verify_server_name;
use rustls::crypto::aws_lc_rs::Ticketer;
use rustls::pki_types::ServerName;
use rustls::server::{
    ClientHello, NoServerSessionStorage, ParsedCertificate, ResolvesServerCert, ServerConnection,
};
use rustls::sign::CertifiedKey;
use tokio::io::AsyncWriteExt;

use crate::tls_stream::TlsStream;
use crate::transport::Transport;

const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\n\
    content-length: 25\r\nconnection: close\r\n\r\nThis port expects HTTPS.\n";

/// `None` if the proxy has no certificates. Sessions of the `last` configuration can be resumed.
pub fn config(
    proxy: &Proxy,
    lists: &Lists,
    last: Option<&ServerConfig>,
) -> io::Result<Option<Arc<ServerConfig>>> {
    if proxy.tls.is_empty() {
        return Ok(None);
    }
    let keys = (0..proxy.tls.len()).map(|index| lists.certified_key(index).map(Arc::new));
    let keys = keys.collect::<Result<_, _>>().map_err(|(_, error)| error)?;
    let mut config = ServerConfig::builder_with_provider(crypto_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Certificates(keys)));
    config.alpn_protocols = [&b"h2"[..], b"http/1.1", b"http/1.0"].map(Vec::from).into();
    // Tickets need no table, which a flood would flush and the threads would contend for.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.ticketer = match last {
        Some(last) => last.ticketer.clone(),
        None => Ticketer::new().map_err(io::Error::other)?,
    };
    config.send_tls13_tickets = 1;
    Ok(Some(Arc::new(config)))
}

/// In the policy's order.
#[derive(Debug)]
struct Certificates(Vec<Arc<CertifiedKey>>);

impl ResolvesServerCert for Certificates {
    /// The first that has the requested name and that the client can verify, or else the first.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().filter(|_| self.0.len() > 1);
        let name = name.and_then(|name| ServerName::try_from(name).ok());
        let fits = |key: &CertifiedKey| {
            let certificate = ParsedCertificate::try_from(key.cert.first()?).ok()?;
            verify_server_name(&certificate, name.as_ref()?).ok()?;
            key.key.choose_scheme(hello.signature_schemes())
        };
        let named = self
            .0
            .iter()
            .find(|key| name.is_some() && fits(key).is_some());
        named.or(self.0.first()).cloned()
    }
}

/// `buffered` is what has been read from `stream` already, and is consumed. The first read
/// makes the handshake.
pub async fn accept(
    config: Arc<ServerConfig>,
    mut stream: Transport,
    buffered: &mut BytesMut,
) -> io::Result<Transport> {
    if buffered.first().is_some_and(u8::is_ascii_uppercase) {
        stream.write_all(NOT_TLS).await?;
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it is plain HTTP",
        ));
    }
    let conn = ServerConnection::new(config).map_err(io::Error::other)?;
    let stream = TlsStream::new(stream, std::mem::take(buffered), conn);
    Ok(Transport::Tls(Box::new(stream)))
}
