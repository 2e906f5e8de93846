//! Signs tokens.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

/// A JWT with these claims, under HS256.
pub fn jwt(secret: &str, claims: &Value) -> String {
    let parts = [r#"{"alg":"HS256","typ":"JWT"}"#, &claims.to_string()];
    let signed = parts.map(|it| URL_SAFE_NO_PAD.encode(it)).join(".");
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    let signature = URL_SAFE_NO_PAD.encode(hmac::sign(&key, signed.as_bytes()));
    format!("{signed}.{signature}")
}
