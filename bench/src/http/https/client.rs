//! A client that makes a TLS connection for each request. Unlike wrk and h2load, it chooses its
//! source address, and tells a full handshake from a resumed one.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;

use limiter_tests::PATIENCE;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ClientConnection, Resumption};
use rustls::crypto::{CryptoProvider, SupportedKxGroup, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, HandshakeKind, SignatureScheme, Stream};
use socket2::{Domain, Socket, Type};

use crate::http::servers::BROWSER;

pub type Groups<'a> = &'a [&'static dyn SupportedKxGroup];

pub struct Client {
    config: Arc<ClientConfig>,
    request: String,
}

pub struct Answer {
    pub is_refusal: bool,
    pub is_resumed: bool,
}

impl Client {
    /// It offers one cipher suite, and a key share for the first of the `groups`.
    pub fn new(resumes: bool, groups: Groups) -> Self {
        let provider = CryptoProvider {
            cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: groups.to_vec(),
            ..limiter_policy::crypto_provider()
        };
        let mut config = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("that suite is TLS 1.3's")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate))
            .with_no_client_auth();
        if !resumes {
            config.resumption = Resumption::disabled();
        }
        let headers = BROWSER.join("\r\n");
        Self {
            config: config.into(),
            request: format!(
                "GET / HTTP/1.1\r\nHost: shop.example\r\n{headers}\r\nConnection: close\r\n\r\n"
            ),
        }
    }

    /// `None` if the connection is refused or cut off.
    pub fn ask(&self, from: IpAddr, to: SocketAddr) -> Option<Answer> {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let answer = self.exchange(from, to);
        match answer.as_ref().map_err(io::Error::kind) {
            Err(BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof) => None,
            _ => Some(answer.expect("an answer")),
        }
    }

    fn exchange(&self, from: IpAddr, to: SocketAddr) -> io::Result<Answer> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::new(from, 0).into())?;
        socket.set_tcp_nodelay(true)?;
        socket.connect_timeout(&to.into(), PATIENCE)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let name = ServerName::try_from("shop.example").expect("a name");
        let mut tls = ClientConnection::new(self.config.clone(), name).map_err(io::Error::other)?;
        // Queued, so that it leaves with the handshake's last message, as a browser's does.
        tls.writer().write_all(self.request.as_bytes())?;
        let mut response = Vec::new();
        Stream::new(&mut tls, &mut TcpStream::from(socket)).read_to_end(&mut response)?;
        Ok(Answer {
            is_refusal: response.starts_with(b"HTTP/1.1 429"),
            is_resumed: tls.handshake_kind() == Some(HandshakeKind::Resumed),
        })
    }
}

/// A flooder checks nothing, and so outruns the server.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_tls13_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![
            SignatureScheme::ECDSA_NISTP256_SHA256,
            SignatureScheme::RSA_PSS_SHA256,
        ]
    }
}
