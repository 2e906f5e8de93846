//! Signed cookies, for waiting rooms and challenges.

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http::HeaderValue;
use sha2::Sha256;

use crate::{RequestView, X_FORWARDED_PROTO};

const SIGNATURE: usize = 16;

/// `body (N) | HMAC-SHA-256 of the body (first 16)`, which travels as hex.
#[derive(Clone, Copy)]
pub(crate) struct Signed<const N: usize> {
    body: [u8; N],
    pub signature: [u8; SIGNATURE],
}

impl<const N: usize> Signed<N> {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (mut body, mut signature) = ([0; N], [0; SIGNATURE]);
        let (first, last) = text.split_at_checked(2 * N)?;
        hex::decode_to_slice(first, &mut body).ok()?;
        hex::decode_to_slice(last, &mut signature).ok()?;
        Some(Self { body, signature })
    }

    /// A `Set-Cookie` line.
    pub fn set_cookie(&self, cookie: Cookie, request: &impl RequestView) -> HeaderValue {
        // A return from a payment page is a POST from another site, and must bring the cookie.
        // Browsers allow `None` only with `Secure`.
        let same_site = match request.header(&X_FORWARDED_PROTO).any(|it| it == b"https") {
            true => "; SameSite=None; Secure",
            false => "; SameSite=Lax",
        };
        let mut seconds = itoa::Buffer::new();
        let attributes = [
            "; Path=/; Max-Age=",
            seconds.format(cookie.lifetime_ms.div_ceil(1000)),
            if cookie.http_only { "; HttpOnly" } else { "" },
            same_site,
        ];
        // With no spare capacity, `Bytes` takes the vector over without allocating.
        let length = cookie.name.len() + 1 + 2 * (N + SIGNATURE);
        let mut line = Vec::with_capacity(attributes.iter().fold(length, |sum, it| sum + it.len()));
        line.extend(cookie.name.as_bytes());
        line.push(b'=');
        for part in [&self.body[..], &self.signature] {
            let start = line.len();
            line.resize(start + 2 * part.len(), 0);
            hex::encode_to_slice(part, &mut line[start..]).expect("two digits a byte");
        }
        attributes.iter().for_each(|it| line.extend(it.as_bytes()));
        HeaderValue::from_maybe_shared(Bytes::from(line)).expect("cookies have plain names")
    }
}

pub(crate) struct Cookie<'a> {
    pub name: &'a str,
    pub lifetime_ms: u64,
    pub http_only: bool,
}

/// A key, with its padding already hashed.
#[derive(Clone)]
pub(crate) struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(Hmac::new_from_slice(key).expect("any length makes a key"))
    }

    pub fn sign<const N: usize>(&self, body: [u8; N]) -> Signed<N> {
        let digest = self.0.clone().chain_update(body).finalize().into_bytes();
        let signature = *digest.first_chunk().expect("a digest is longer");
        Signed { body, signature }
    }

    pub fn verify<const N: usize>(&self, signed: &Signed<N>) -> Option<[u8; N]> {
        let mac = self.0.clone().chain_update(signed.body);
        (mac.verify_truncated_left(&signed.signature).ok()).map(|()| signed.body)
    }
}

pub(crate) fn random_key<const N: usize>() -> [u8; N] {
    let mut key = [0; N];
    getrandom::fill(&mut key).expect("the system gives random bytes");
    key
}
