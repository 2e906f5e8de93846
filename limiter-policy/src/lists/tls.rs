//! The proxy's certificates and their private keys.

use std::io;
use std::path::Path;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::{ListError, Lists, Resource};
use crate::Policy;

/// The cryptography that keys are loaded with, and so that the proxy must use.
pub fn crypto_provider() -> CryptoProvider {
    rustls::crypto::aws_lc_rs::default_provider()
}

impl Lists {
    /// The entry of `[proxy]`'s `tls` with this index. An error names the file that is at fault.
    pub fn certified_key(&self, index: usize) -> Result<CertifiedKey, (Resource, io::Error)> {
        let (cert, key) = (Resource::TlsCert(index), Resource::TlsKey(index));
        let pem = |resource| self.resource(resource).unwrap_or_default().as_bytes();
        let fault = |resource: &Resource, cause: &str| (resource.clone(), io::Error::other(cause));
        let chain = CertificateDer::pem_slice_iter(pem(&cert)).collect::<Result<Vec<_>, _>>();
        let chain = (chain.ok().filter(|chain| !chain.is_empty()))
            .ok_or_else(|| fault(&cert, "it is not a whole certificate chain in PEM form"))?;
        let secret = PrivateKeyDer::from_pem_slice(pem(&key))
            .map_err(|_| fault(&key, "it holds no unencrypted private key in PEM form"))?;
        CertifiedKey::from_der(chain, secret, &crypto_provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => fault(
                &key,
                "it is not the key of the first certificate in `cert_file`",
            ),
            rustls::Error::InvalidCertificate(_) => {
                fault(&cert, "its first certificate is not valid X.509 version 3")
            }
            _ => fault(
                &key,
                "it is not RSA of 2048 to 8192 bits, ECDSA P-256, P-384 or P-521, or Ed25519",
            ),
        })
    }

    /// A certificate and its key change together or not at all: a bad pair returns to the `last`.
    pub(super) fn check_key_pairs(
        &mut self,
        last: &Self,
        policy: &Policy,
        base_dir: &Path,
    ) -> Vec<ListError> {
        let mut errors = Vec::new();
        for (index, files) in policy.proxy.iter().flat_map(|it| it.tls.iter().enumerate()) {
            let Err((resource, source)) = self.certified_key(index) else {
                continue;
            };
            let path = base_dir.join(match resource {
                Resource::TlsCert(_) => &files.cert_file,
                _ => &files.key_file,
            });
            errors.push(ListError::Resource {
                resource,
                path,
                source,
            });
            for resource in [Resource::TlsCert(index), Resource::TlsKey(index)] {
                let kept = last.resources.get(&resource).cloned();
                self.resources.extend(kept.map(|text| (resource, text)));
            }
        }
        errors
    }
}
