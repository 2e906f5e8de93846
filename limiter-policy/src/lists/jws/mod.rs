//! The keys of `[jwt]`, and the check of a token's signature (RFC 7515).

mod jwk;
mod pem;

use std::io;

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{self, RsaParameters, RsaPublicKeyComponents, UnparsedPublicKey};
use base64::Engine;
use base64::alphabet::URL_SAFE;
use base64::engine::general_purpose::{GeneralPurpose, PAD_INDIFFERENT};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

/// Bounds the work for a forged token that names no key.
const MAX_KEYS_TRIED: usize = 4;
const SUPPORTED: &str = "RSA of 2048 to 8192 bits, ECDSA P-256 or P-384, Ed25519 or HMAC";
/// Applications accept a token with padding, or with other spare bits, so that must not hide it.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &URL_SAFE,
    PAD_INDIFFERENT.with_decode_allow_trailing_bits(true),
);

pub struct JwtKeys(Vec<Key>);

struct Key {
    id: Option<String>,
    /// The only algorithm that it may be used with.
    algorithm: Option<String>,
    material: Material,
}

/// The kind of key, and never the token, decides which algorithms are possible.
enum Material {
    Secret(Vec<u8>),
    Rsa(RsaPublicKeyComponents<Vec<u8>>),
    /// An uncompressed point.
    P256(Vec<u8>),
    P384(Vec<u8>),
    Ed25519(Vec<u8>),
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    /// Extensions that a verifier must understand. None is.
    crit: Option<IgnoredAny>,
}

impl JwtKeys {
    /// Reads a JWK Set, or one JWK. Keys of other kinds and for other uses are left out.
    pub fn from_jwks(text: &str) -> io::Result<Self> {
        jwk::read(text).map(Self)
    }

    /// Reads public keys or certificates, or else a secret for HMAC.
    pub fn from_key_file(text: &str) -> io::Result<Self> {
        if text.trim_start().starts_with('{') {
            return Self::from_jwks(text);
        }
        let key = |material| Key {
            id: None,
            algorithm: None,
            material,
        };
        Ok(Self(pem::read(text)?.into_iter().map(key).collect()))
    }

    /// The token's claims, if one of the keys signed it. They are not checked.
    pub fn verify(&self, token: &[u8]) -> Option<Value> {
        let (signed, signature) = token.split_at(memchr::memrchr(b'.', token)?);
        let (header, claims) = signed.split_at(memchr::memchr(b'.', signed)?);
        let header: Header = serde_json::from_slice(&BASE64.decode(header).ok()?).ok()?;
        let signature = decode_signature(&signature[1..])?;
        let may_have_signed = |key: &&Key| {
            (key.id.is_none() || header.kid.is_none() || key.id == header.kid)
                && key.algorithm.as_ref().is_none_or(|it| *it == header.alg)
        };
        let checks = (self.0.iter().filter(may_have_signed))
            .filter_map(|key| key.material.check(&header.alg, signed, &signature));
        if header.crit.is_some() || !checks.take(MAX_KEYS_TRIED).any(|is_valid| is_valid) {
            return None;
        }
        let claims = serde_json::from_slice(&BASE64.decode(&claims[1..]).ok()?);
        claims.ok().filter(Value::is_object)
    }
}

/// Nothing signs a signature's spelling, and libraries such as PyJWT read `+/` as `-_` and skip
/// other bytes. What they accept must not hide a token from the rules.
fn decode_signature(text: &[u8]) -> Option<Vec<u8>> {
    let mut digits = Vec::from_iter(text.iter().filter_map(|&byte| match byte {
        b'+' | b'-' => Some(b'-'),
        b'/' | b'_' => Some(b'_'),
        _ => byte.is_ascii_alphanumeric().then_some(byte),
    }));
    if digits.len() % 4 == 1 {
        digits.pop();
    }
    BASE64.decode(digits).ok()
}

impl Material {
    fn rsa(modulus: &[u8], exponent: &[u8]) -> Option<Self> {
        let unpadded = |it: &[u8]| Vec::from_iter(it.iter().copied().skip_while(|&byte| byte == 0));
        let (n, e) = (unpadded(modulus), unpadded(exponent));
        ((256..=1024).contains(&n.len())).then_some(Self::Rsa(RsaPublicKeyComponents { n, e }))
    }

    /// Whether the signature is right. `None` if the algorithm is not for this kind of key.
    fn check(&self, algorithm: &str, signed: &[u8], signature: &[u8]) -> Option<bool> {
        // Libraries ignore whatever follows a signature's padding.
        let first = |length: usize| signature.get(..length).unwrap_or(signature);
        let mac = |hash: hmac::Algorithm, secret| {
            let tag = first(hash.digest_algorithm().output_len());
            hmac::verify(&hmac::Key::new(hash, secret), signed, tag)
        };
        let curve =
            |curve, key, length| UnparsedPublicKey::new(curve, key).verify(signed, first(length));
        let checked = match (self, algorithm) {
            (Self::Secret(secret), "HS256") => mac(hmac::HMAC_SHA256, secret),
            (Self::Secret(secret), "HS384") => mac(hmac::HMAC_SHA384, secret),
            (Self::Secret(secret), "HS512") => mac(hmac::HMAC_SHA512, secret),
            (Self::Rsa(key), _) => {
                key.verify(rsa_parameters(algorithm)?, signed, first(key.n.len()))
            }
            (Self::P256(key), "ES256") => curve(&signature::ECDSA_P256_SHA256_FIXED, key, 64),
            (Self::P384(key), "ES384") => curve(&signature::ECDSA_P384_SHA384_FIXED, key, 96),
            (Self::Ed25519(key), "EdDSA" | "Ed25519") => curve(&signature::ED25519, key, 64),
            _ => return None,
        };
        Some(checked.is_ok())
    }
}

fn rsa_parameters(algorithm: &str) -> Option<&'static RsaParameters> {
    Some(match algorithm {
        "RS256" => &signature::RSA_PKCS1_2048_8192_SHA256,
        "RS384" => &signature::RSA_PKCS1_2048_8192_SHA384,
        "RS512" => &signature::RSA_PKCS1_2048_8192_SHA512,
        "PS256" => &signature::RSA_PSS_2048_8192_SHA256,
        "PS384" => &signature::RSA_PSS_2048_8192_SHA384,
        "PS512" => &signature::RSA_PSS_2048_8192_SHA512,
        _ => return None,
    })
}
