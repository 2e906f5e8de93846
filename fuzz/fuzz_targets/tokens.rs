//! No key file causes a panic, and no made-up token verifies.

#![no_main]

use std::sync::LazyLock;

use limiter_policy::JwtKeys;
use serde_json::{Value, json};

/// Public keys of each kind, and the signed part of each real token.
static KNOWN: LazyLock<(JwtKeys, Vec<String>)> = LazyLock::new(|| {
    let vectors = include_str!("../../limiter-policy/tests/jwt/vectors.json");
    let vectors: Vec<Value> = serde_json::from_str(vectors).unwrap();
    let set = json!({ "keys": Vec::from_iter(vectors.iter().map(|it| &it["jwk"])) });
    let tokens = vectors
        .iter()
        .flat_map(|it| it["tokens"].as_array().unwrap());
    let signed = |token: &Value| token.as_str().unwrap().rsplit_once('.').unwrap().0.into();
    let keys = JwtKeys::from_jwks(&set.to_string()).unwrap();
    (keys, tokens.map(signed).collect())
});

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (keys, signed) = &*KNOWN;
    if keys.verify(input.as_bytes()).is_some() {
        let (start, _) = input.rsplit_once('.').unwrap();
        assert!(signed.iter().any(|it| it == start));
    }
    let pem = format!("-----BEGIN PUBLIC KEY-----\n{input}\n-----END PUBLIC KEY-----");
    for keys in [input, &pem].into_iter().flat_map(JwtKeys::from_key_file) {
        for signed in signed {
            assert!(keys.verify(format!("{signed}.AAAA").as_bytes()).is_none());
        }
    }
});
