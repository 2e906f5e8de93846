//! The caller that `explain` and `reset` are about.

use std::io::{self, Read};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use limiter_policy::text::parse_prefix;
use limiter_user::hint;
use limiter_user::http_tier::message::TypedCaller;

/// A request's whole head is no longer.
const MAX_KEY_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
#[group(id = "who", required = true, multiple = false)]
pub struct Args {
    /// An IPv4 or IPv6 address, a customer's name, or what a rule counts by, such as an account
    #[arg(value_parser = parse_caller)]
    caller: Option<CallerArg>,
    /// Read a key from standard input, which keeps it out of the shell's history
    #[arg(long, value_name = "-")]
    key: Option<String>,
}

#[derive(Clone)]
pub enum CallerArg {
    Address(IpAddr),
    Named(TypedCaller),
}

impl Args {
    pub fn read(self) -> Result<CallerArg> {
        let (text, is_key) = match (self.caller, self.key.as_deref()) {
            (Some(CallerArg::Named(typed)), _) => (one_line(&typed.text)?, false),
            (Some(address), _) => return Ok(address),
            (None, Some("-")) => (read_key(io::stdin())?, true),
            (None, _) => bail!(hint!(
                "--key takes only `-`, since other users can read a command's arguments",
                "--key - < FILE"
            )),
        };
        Ok(CallerArg::Named(TypedCaller { text, is_key }))
    }
}

/// Only an address fails here, since clap repeats the text in its error.
fn parse_caller(text: &str) -> Result<CallerArg> {
    if looks_like_address(text.trim()) {
        return parse_address(text).map(CallerArg::Address);
    }
    let (text, is_key) = (text.to_owned(), false);
    Ok(CallerArg::Named(TypedCaller { text, is_key }))
}

/// So that a mistyped address gets an address's error.
fn looks_like_address(text: &str) -> bool {
    let start = text.split(['/', '-']).next().unwrap_or(text);
    let is_made_of = |separator: char, radix, least| {
        start.matches(separator).count() >= least
            && (start.chars()).all(|it| it == separator || it == '.' || it.is_digit(radix))
    };
    is_made_of('.', 10, 2) || is_made_of(':', 16, 2) || parse_prefix(text).is_ok()
}

/// `top` shows an IPv6 source as its /64, which is one caller, so that is taken too.
fn parse_address(text: &str) -> Result<IpAddr> {
    let prefix = parse_prefix(text)?;
    ensure!(
        prefix.prefix_len() >= prefix.max_prefix_len().min(64),
        hint!(
            "this is a subnet, whose addresses may each be treated differently",
            "one address in it"
        )
    );
    Ok(prefix.addr().to_canonical())
}

fn read_key(input: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    // UTF-16 takes two bytes a character.
    let most = 2 * MAX_KEY_BYTES as u64 + 16;
    (input.take(most).read_to_end(&mut bytes)).context("cannot read standard input")?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let key = one_line(&text)?;
    ensure!(!is_malformed, "the key is not UTF-8 text");
    Ok(key)
}

fn one_line(text: &str) -> Result<String> {
    let text = text.trim();
    ensure!(
        text.len() <= MAX_KEY_BYTES,
        "the key or name is longer than the limit of 64 KiB"
    );
    ensure!(!text.is_empty(), "the key or name is empty");
    ensure!(
        !text.contains(['\n', '\r']),
        hint!("this is more than one line", "give one key at a time")
    );
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_as_editors_and_shells_write_it() {
        let utf16 = Vec::from_iter("\u{feff}k3y\r\n".encode_utf16().flat_map(u16::to_le_bytes));
        for input in [&b"k3y"[..], b" k3y \n\n", b"\xef\xbb\xbfk3y\r\n", &utf16] {
            assert_eq!(read_key(input).unwrap(), "k3y");
        }
        for input in [&b"\n"[..], b"a\nb", b"\xe9"] {
            assert!(read_key(input).is_err());
        }
        assert!(read_key(io::repeat(b'a')).is_err());
    }

    #[test]
    fn a_mistyped_address_is_not_taken_for_a_name() {
        for address in ["192.0.2.300", "192.0.2", "192.0.2.0/33", "2001:db8:::1"] {
            assert!(looks_like_address(address), "{address}");
        }
        for name in ["acme", "12345", "cafe.de", "a@b.c", "/search", "org:1:a"] {
            assert!(!looks_like_address(name), "{name}");
        }
    }
}
