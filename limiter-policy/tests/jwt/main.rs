//! The keys of `[jwt]`. `vectors.json` has throwaway keys in each format, and tokens that PyJWT
//! signed with them.

#![cfg(feature = "jwt")]

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use limiter_policy::JwtKeys;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Vector {
    jwk: Value,
    key_files: Vec<String>,
    tokens: Vec<String>,
}

fn vectors() -> Vec<Vector> {
    serde_json::from_str(include_str!("vectors.json")).unwrap()
}

fn verifies(keys: &JwtKeys, token: &str) -> bool {
    let claims = keys.verify(token.as_bytes());
    (claims.inspect(|it| assert_eq!(it["sub"], "alice"))).is_some()
}

fn with_hmac(header: Value, secret: &str) -> String {
    let parts = [header, json!({ "sub": "alice" })];
    let signed = (parts.map(|it| URL_SAFE_NO_PAD.encode(it.to_string()))).join(".");
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    let signature = URL_SAFE_NO_PAD.encode(hmac::sign(&key, signed.as_bytes()));
    format!("{signed}.{signature}")
}

#[test]
fn each_form_of_a_key_verifies_its_own_tokens_and_no_others() {
    let vectors = vectors();
    for (own, vector) in vectors.iter().enumerate() {
        let mut files = vector.key_files.clone();
        let bare = files[0].lines().filter(|it| !it.starts_with("-----"));
        files.push(bare.collect());
        files.push(files[0].replace('\n', "\r\n"));
        files.push(vector.jwk.to_string());
        for file in files {
            let keys = JwtKeys::from_key_file(&file).unwrap();
            for (index, other) in vectors.iter().enumerate() {
                for token in &other.tokens {
                    assert_eq!(verifies(&keys, token), index == own, "{file} {token}");
                }
            }
            let confused = with_hmac(json!({ "alg": "HS256" }), file.trim());
            let is_secret = vector.jwk["kty"] == "oct" && !file.starts_with('{');
            assert_eq!(verifies(&keys, &confused), is_secret, "{file}");
        }
    }
}

#[test]
fn a_key_set_verifies_every_token_and_no_changed_one() {
    let mut jwks = vec![json!({ "kty": "EC", "crv": "P-521" }), json!(7)];
    jwks.extend(vectors().into_iter().map(|it| it.jwk));
    let keys = JwtKeys::from_jwks(&json!({ "keys": jwks }).to_string()).unwrap();
    let mallory = URL_SAFE_NO_PAD.encode(r#"{"sub":"mallory"}"#);
    let none = URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#);
    for token in vectors().into_iter().flat_map(|it| it.tokens) {
        assert!(verifies(&keys, &token), "{token}");
        let [header, claims, signature] = token.split('.').collect::<Vec<_>>()[..] else {
            panic!("{token}")
        };
        let padded = token.clone() + &"=".repeat((4 - signature.len() % 4) % 4);
        let (start, end) = signature.split_at(9);
        let standard = signature.replace('-', "+").replace('_', "/");
        for respelled in [
            format!("{padded}AAAA"),
            padded,
            format!("{token}!!!!"),
            format!("{header}.{claims}.{start},,,,{end}"),
            format!("{header}.{claims}.{standard}"),
        ] {
            assert!(verifies(&keys, &respelled), "{respelled}");
        }
        for forged in [
            format!("{header}.{mallory}.{signature}"),
            format!("{header}.{claims}."),
            format!("{header}.{claims}.{start}"),
            format!("{none}.{claims}."),
            format!("{header}.{claims}"),
        ] {
            assert!(!verifies(&keys, &forged), "{forged}");
        }
    }
}

#[test]
fn a_key_is_used_only_as_its_set_allows() {
    let set = |member: &str, value: &str| {
        let key = json!({ "kty": "oct", "k": URL_SAFE_NO_PAD.encode("secret"), member: value });
        JwtKeys::from_jwks(&json!({ "keys": [key] }).to_string())
    };
    let token = with_hmac(json!({ "alg": "HS256", "kid": "a" }), "secret");
    for (member, fitting, other) in [("kid", "a", "b"), ("alg", "HS256", "HS512")] {
        assert!(verifies(&set(member, fitting).unwrap(), &token));
        assert!(!verifies(&set(member, other).unwrap(), &token));
    }
    assert!(set("use", "enc").is_err());
    let extended = with_hmac(json!({ "alg": "HS256", "crit": ["b64"] }), "secret");
    assert!(!verifies(&set("use", "sig").unwrap(), &extended));
}

#[test]
fn a_wrong_file_is_never_taken_for_a_secret() {
    let pem = &vectors()[0].key_files[0];
    let cut = pem.lines().nth(1).unwrap();
    for (file, cause) in [
        (" \n", "empty"),
        (&pem.replace("PUBLIC", "PRIVATE"), "private key"),
        (&pem[..200], "cut short"),
        (&pem.replace(cut, ""), "is not RSA"),
        (&pem.repeat(5), "over 4 keys"),
        (cut, "neither"),
        ("ssh-ed25519 AAAAC3Nza", "neither"),
        ("<html>\n<body>Not found", "neither"),
        (r#"{"jwks_uri":"https://id.example/k"}"#, "jwks_uri"),
        (r#"{"keys":[]}"#, "no signing key"),
        (r#"{"keys":[{"kty":"EC","d":"AA"}]}"#, "private key"),
    ] {
        let error = JwtKeys::from_key_file(file).err().expect(file).to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = JwtKeys::from_jwks(pem).err().unwrap().to_string();
    assert!(error.contains("`key_file`"), "{error}");
}
