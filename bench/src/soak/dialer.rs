//! Opens the soak's connections to the proxy, with TLS or without.

use std::io::{BufReader, Read, Write};
use std::sync::Arc;

use limiter_tests::Lab;
use limiter_tests::address::Family::V4;
use limiter_tests::http::Connection;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

pub const PROXY: u16 = 80;
const NAME: &str = "shop.example";

pub trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

#[derive(Clone)]
pub struct Dialer(Option<Arc<ClientConfig>>);

impl Dialer {
    /// With `tls`, it makes the proxy's certificate.
    pub fn new(lab: &Lab, tls: bool) -> Self {
        Self(tls.then(|| {
            let (certificate, key) = (lab.path("cert.pem"), lab.path("key.pem"));
            lab.host.sh(&format!(
                "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={NAME} \
                 -addext subjectAltName=DNS:{NAME} -addext basicConstraints=critical,CA:FALSE \
                 -keyout {key:?} -out {certificate:?}"
            ));
            let mut trusted = RootCertStore::empty();
            let certificate = CertificateDer::from_pem_file(certificate).expect("the certificate");
            trusted.add(certificate).expect("trusting it");
            let config = ClientConfig::builder_with_provider(limiter_policy::crypto_provider().into());
            let config = config.with_safe_default_protocol_versions().expect("the versions");
            Arc::new(config.with_root_certificates(trusted).with_no_client_auth())
        }))
    }

    /// What `[proxy]` needs for it.
    pub fn settings(&self) -> &'static str {
        match self.0 {
            Some(_) => "tls = [{ cert_file = 'cert.pem', key_file = 'key.pem' }]",
            None => "",
        }
    }

    pub fn connect(&self, port: u16) -> Connection<Box<dyn Stream>> {
        let socket = Connection::to(V4.host_port(port)).0.into_inner();
        Connection(BufReader::new(
            match self.0.clone().filter(|_| port == PROXY) {
                Some(config) => {
                    let tls = ClientConnection::new(config, NAME.try_into().expect("a name"));
                    Box::new(StreamOwned::new(tls.expect("a TLS client"), socket))
                }
                None => Box::new(socket),
            },
        ))
    }
}
