//! Keys as JSON (RFC 7517).

use std::io;

use base64::Engine;
use serde_json::Value;

use super::{BASE64, Key, Material, SUPPORTED};

/// No error quotes the file, which may hold a secret.
pub(super) fn read(text: &str) -> io::Result<Vec<Key>> {
    if text.contains("-----BEGIN") && !text.trim_start().starts_with('{') {
        return Err(io::Error::other(
            "it is PEM, not JSON: name it as `key_file`",
        ));
    }
    let file: Value = serde_json::from_str(text)
        .map_err(|error| io::Error::other(format!("it is not JSON: {error}")))?;
    let listed = match &file["keys"] {
        Value::Array(keys) => keys,
        _ if file["kty"].is_string() => std::slice::from_ref(&file),
        _ if file["jwks_uri"].is_string() => {
            return Err(io::Error::other(
                "it describes a provider: download the `jwks_uri` that it names",
            ));
        }
        _ => return Err(io::Error::other("it has no array of `keys`")),
    };
    if listed.iter().any(|jwk| jwk["d"].is_string()) {
        return Err(io::Error::other(
            "it holds a private key: give the public set, whose keys have no `d`",
        ));
    }
    match Vec::from_iter(listed.iter().filter_map(key)) {
        keys if keys.is_empty() => Err(io::Error::other(format!(
            "it holds no signing key that is {SUPPORTED}"
        ))),
        keys => Ok(keys),
    }
}

fn key(jwk: &Value) -> Option<Key> {
    let text = |name| jwk[name].as_str();
    // Some providers write the standard alphabet.
    let url_safe = |text: &str| text.replace('+', "-").replace('/', "_");
    let bytes = |name| BASE64.decode(url_safe(text(name)?)).ok();
    let sized = |name, size| bytes(name).filter(|it| it.len() == size);
    let point = |size| Some([vec![4], sized("x", size)?, sized("y", size)?].concat());
    let material = match (text("kty")?, text("crv")) {
        _ if text("use").is_some_and(|it| it != "sig") => return None,
        ("RSA", _) => Material::rsa(&bytes("n")?, &bytes("e")?)?,
        ("EC", Some("P-256")) => Material::P256(point(32)?),
        ("EC", Some("P-384")) => Material::P384(point(48)?),
        ("OKP", Some("Ed25519")) => Material::Ed25519(sized("x", 32)?),
        ("oct", _) => Material::Secret(bytes("k").filter(|it| !it.is_empty())?),
        _ => return None,
    };
    Some(Key {
        id: text("kid").map(String::from),
        algorithm: text("alg").map(String::from),
        material,
    })
}
