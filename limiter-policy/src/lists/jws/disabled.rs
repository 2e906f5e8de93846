//! Stands in for the verifier of JWTs in a build without the `jwt` feature.

use std::io;

pub enum JwtKeys {}

impl JwtKeys {
    pub fn from_jwks(_: &str) -> io::Result<Self> {
        Err(io::Error::other(
            "[jwt] needs the `jwt` feature of limiter-http: enable it in Cargo.toml",
        ))
    }

    pub fn from_key_file(text: &str) -> io::Result<Self> {
        Self::from_jwks(text)
    }

    pub fn verify(&self, _: &[u8]) -> Option<serde_json::Value> {
        match *self {}
    }
}
