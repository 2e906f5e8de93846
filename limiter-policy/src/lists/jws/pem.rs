//! A `key_file`. Anyone could sign with a public key that was taken for a secret, so whatever
//! looks like one is read as one, or refused.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;

use super::{MAX_KEYS_TRIED, Material, SUPPORTED};

const INTEGER: u8 = 0x02;
const BIT_STRING: u8 = 0x03;
const SEQUENCE: u8 = 0x30;
const VERSION: u8 = 0xa0;
/// The contents of each `AlgorithmIdentifier`, or their start (RFC 3279, 5480 and 8410).
const RSA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01";
const P256: &[u8] = b"\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";
const P384: &[u8] = b"\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x05\x2b\x81\x04\x00\x22";
const ED25519: &[u8] = b"\x06\x03\x2b\x65\x70";

pub(super) fn read(text: &str) -> io::Result<Vec<Material>> {
    let text = text.trim();
    let keys = match text.contains("-----BEGIN") {
        true => (text.split("-----BEGIN").skip(1).map(block)).collect::<io::Result<_>>()?,
        false => vec![bare(text)?],
    };
    match keys.len() {
        ..=MAX_KEYS_TRIED => Ok(keys),
        _ => Err(io::Error::other(format!(
            "it holds over {MAX_KEYS_TRIED} keys: put them in a `jwks_file`, each with a `kid`"
        ))),
    }
}

fn block(text: &str) -> io::Result<Material> {
    let mut pieces = text.split("-----");
    let (Some(label), Some(content), Some(_end)) = (pieces.next(), pieces.next(), pieces.next())
    else {
        return Err(io::Error::other("its PEM block is cut short"));
    };
    if label.contains("PRIVATE") {
        return Err(io::Error::other(
            "it is a private key: give the public one, from `openssl pkey -pubout`",
        ));
    }
    public_key(&decoded(content).ok_or_else(|| io::Error::other("its PEM block is damaged"))?)
}

/// A public key without its PEM lines, as Keycloak shows it, or else a secret.
fn bare(text: &str) -> io::Result<Material> {
    let is_der = |der: &Vec<u8>| match element(SEQUENCE, der) {
        Some((content, [])) => matches!(content, [SEQUENCE | INTEGER, ..]),
        _ => false,
    };
    if let Some(der) = decoded(text).filter(is_der) {
        return public_key(&der);
    }
    let is_other_file = text.contains(['\n', '\r'])
        || ["ssh-", "ecdsa-", "MII", "LS0tLS1", "http://", "https://"]
            .iter()
            .any(|start| text.starts_with(start));
    match text {
        "" => Err(io::Error::other("it is empty")),
        _ if is_other_file => Err(io::Error::other(
            "it is neither a public key or certificate in PEM form, nor a secret on one line",
        )),
        secret => Ok(Material::Secret(secret.into())),
    }
}

/// Line breaks may be written `\n`, as in a JSON file or an environment variable.
fn decoded(text: &str) -> Option<Vec<u8>> {
    let text: String = text.replace("\\n", "").split_whitespace().collect();
    STANDARD_PAD_INDIFFERENT.decode(text).ok()
}

fn public_key(der: &[u8]) -> io::Result<Material> {
    let key = (key_info(der).or_else(|| rsa_key(der))).or_else(|| certificate(der));
    key.ok_or_else(|| io::Error::other(format!("it holds a key that is not {SUPPORTED}")))
}

/// A `SubjectPublicKeyInfo`.
fn key_info(der: &[u8]) -> Option<Material> {
    let (algorithm, rest) = element(SEQUENCE, element(SEQUENCE, der)?.0)?;
    let key = element(BIT_STRING, rest)?.0.strip_prefix(&[0])?;
    match (algorithm, key.len()) {
        (P256, 65) => Some(Material::P256(key.into())),
        (P384, 97) => Some(Material::P384(key.into())),
        (ED25519, 32) => Some(Material::Ed25519(key.into())),
        _ => algorithm.starts_with(RSA).then(|| rsa_key(key))?,
    }
}

fn rsa_key(der: &[u8]) -> Option<Material> {
    let (modulus, rest) = element(INTEGER, element(SEQUENCE, der)?.0)?;
    Material::rsa(modulus, element(INTEGER, rest)?.0)
}

fn certificate(der: &[u8]) -> Option<Material> {
    let fields = element(SEQUENCE, element(SEQUENCE, der)?.0)?.0;
    let fields = element(VERSION, fields).map_or(fields, |(_, rest)| rest);
    // The serial number, signature algorithm, issuer, validity and subject come first.
    let mut before = [INTEGER, SEQUENCE, SEQUENCE, SEQUENCE, SEQUENCE].into_iter();
    key_info(before.try_fold(fields, |rest, tag| Some(element(tag, rest)?.1))?)
}

/// The content of the first DER element if it has this tag, and what follows it.
fn element(tag: u8, der: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = match der.strip_prefix(&[tag])? {
        [length @ ..=0x7f, rest @ ..] | [0x81, length, rest @ ..] => (u16::from(*length), rest),
        [0x82, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]), rest),
        _ => return None,
    };
    rest.split_at_checked(length.into())
}
