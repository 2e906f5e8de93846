//! Reads `[proxy]`, `[decide]` and `client_address`.

use std::path::PathBuf;
use std::time::Duration;

use limiter_common::rate::Unit;

use super::ClientAddress;
use super::endpoint::{ListenAddress, Upstream, parse_upstream};
use super::rules::is_token;
use crate::Policy;
use crate::parse::{Field, Parsed, Section};
use crate::text::{self, TextError, quoted};

const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 86_400);
const MAX_LISTENERS: usize = 16;
const MAX_CERTIFICATES: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    pub listen: Vec<ListenAddress>,
    /// If there are any, the TCP listeners use TLS.
    pub tls: Vec<TlsFiles>,
    pub upstream: Upstream,
    /// How long a client may take over a request's head, or stall in a body.
    pub client_timeout: Duration,
    /// How long the upstream may stay silent.
    pub upstream_timeout: Duration,
    /// How long a client's connection is kept between requests.
    pub idle_timeout: Duration,
    /// How long requests in flight may take to finish when the proxy stops.
    pub drain_timeout: Duration,
    /// The largest request body, in bytes.
    pub max_body: u64,
    /// The least average rate of a request body, in bytes a second. Zero is no limit.
    pub min_body_rate: u64,
}

impl Proxy {
    pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
    const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(60);
    /// Longer than the 60 s of common load balancers, so that they close first.
    pub const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
    const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
    const MAX_BODY: u64 = 1_000_000_000;
    const MIN_BODY_RATE: u64 = 500;
}

/// Relative paths start at the policy file's folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decide {
    pub listen: Vec<ListenAddress>,
}

/// What a listener serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Proxy,
    Decide,
}

impl Role {
    pub fn section(self) -> &'static str {
        match self {
            Self::Proxy => "proxy",
            Self::Decide => "decide",
        }
    }
}

impl Policy {
    /// The addresses of `[proxy]`, then those of `[decide]`.
    pub fn listeners(&self) -> impl Iterator<Item = (Role, &ListenAddress)> {
        let proxy = self.proxy.iter().flat_map(|it| &it.listen);
        let decide = self.decide.iter().flat_map(|it| &it.listen);
        (proxy.map(|it| (Role::Proxy, it))).chain(decide.map(|it| (Role::Decide, it)))
    }
}

pub(crate) fn client_address(root: &Section) -> Parsed<ClientAddress> {
    let read = |word: &str| match word.trim().to_lowercase().as_str() {
        "x-forwarded-for" => Ok(ClientAddress::XForwardedFor),
        "forwarded" => Ok(ClientAddress::Forwarded),
        "proxy-protocol" | "proxy_protocol" => Ok(ClientAddress::ProxyProtocol),
        name if is_token(name) => Ok(ClientAddress::Header(name.to_owned())),
        _ => Err(TextError::new(
            format!("{} is not a header's name", quoted(word)),
            "use \"x-forwarded-for\", \"forwarded\", \"proxy-protocol\" or a name such as \"x-real-ip\"",
        )),
    };
    let source = root.optional("client_address", |field| field.parse(read))?;
    Ok(source.unwrap_or_default())
}

pub(crate) fn proxy(table: &Field) -> Parsed<Proxy> {
    let section = table.section(&[
        "listen",
        "tls",
        "upstream",
        "client_timeout",
        "upstream_timeout",
        "idle_timeout",
        "drain_timeout",
        "max_body",
        "min_body_rate",
    ])?;
    let timeout = |key, default| -> Parsed<Duration> {
        let given = section.optional(key, |field| field.parse(parse_timeout))?;
        Ok(given.unwrap_or(default))
    };
    let listen = listen(&section, "add listen = \"127.0.0.1:8080\"")?;
    let field = section.require("upstream", "add upstream = \"http://127.0.0.1:3000\"")?;
    let upstream = field.parse(parse_upstream)?;
    if listen.iter().any(|it| it.serves(&upstream)) {
        return Err(field.problem(
            "the proxy would forward requests to itself",
            "give the application and the proxy different ports",
        ));
    }
    let max_body = section.optional("max_body", |field| field.parse(parse_size))?;
    let min_body_rate = section.optional("min_body_rate", |it| it.parse(parse_body_rate))?;
    Ok(Proxy {
        tls: tls(&section, &listen)?,
        listen,
        upstream,
        client_timeout: timeout("client_timeout", Proxy::CLIENT_TIMEOUT)?,
        upstream_timeout: timeout("upstream_timeout", Proxy::UPSTREAM_TIMEOUT)?,
        idle_timeout: timeout("idle_timeout", Proxy::IDLE_TIMEOUT)?,
        drain_timeout: timeout("drain_timeout", Proxy::DRAIN_TIMEOUT)?,
        max_body: max_body.unwrap_or(Proxy::MAX_BODY),
        min_body_rate: min_body_rate.unwrap_or(Proxy::MIN_BODY_RATE),
    })
}

pub(crate) fn decide(table: &Field) -> Parsed<Decide> {
    let section = table.section(&["listen"])?;
    let listen = listen(&section, "add listen = \"127.0.0.1:8429\"")?;
    Ok(Decide { listen })
}

fn tls(section: &Section, listen: &[ListenAddress]) -> Parsed<Vec<TlsFiles>> {
    section.at_most(
        "tls",
        MAX_CERTIFICATES,
        "put several names in one certificate",
    )?;
    section.each("tls", |table| {
        if listen.iter().all(|it| it.tcp().is_none()) {
            return Err(table.problem(
                "`tls` is for TCP listeners, and there are none",
                "add \"0.0.0.0:443\" to `listen`, or remove `tls`",
            ));
        }
        let files = table.section(&["cert_file", "key_file"])?;
        let help = "write { cert_file = \"fullchain.pem\", key_file = \"privkey.pem\" }";
        Ok(TlsFiles {
            cert_file: files.require("cert_file", help)?.path()?,
            key_file: files.require("key_file", help)?.path()?,
        })
    })
}

/// One address, or an array of them.
fn listen(section: &Section, help: &str) -> Parsed<Vec<ListenAddress>> {
    let field = section.require("listen", help)?;
    section.at_most(
        "listen",
        MAX_LISTENERS,
        "listen on a wildcard, such as \"[::]:80\"",
    )?;
    match field.each(ListenAddress::read)? {
        addresses if addresses.is_empty() => Err(field.problem("`listen` is empty", help)),
        addresses => Ok(addresses),
    }
}

/// For what `[decide]` cannot do. A policy with neither is for the tower layer, which can.
pub(super) fn require_proxy(root: &Section, field: &Field, need: &str) -> Parsed<()> {
    if root.get("decide").is_some() && root.get("proxy").is_none() {
        return Err(field.key_problem(
            format!("{need}, which [decide] never sees"),
            format!(
                "put [proxy] in front of the application, or remove `{}`",
                field.key
            ),
        ));
    }
    Ok(())
}

pub(super) fn parse_timeout(text: &str) -> Result<Duration, TextError> {
    match text::parse_duration(text)? {
        timeout if timeout > MAX_TIMEOUT => Err(TextError::new(
            format!("{} cannot be a timeout", quoted(text)),
            "write a time above zero and up to 7 days, such as \"30s\"",
        )),
        timeout => Ok(timeout),
    }
}

fn parse_body_rate(text: &str) -> Result<u64, TextError> {
    match text::parse_rate(text) {
        Ok(rate) if rate.unit() == Unit::Bytes => Ok(rate.per_second().ceil() as u64),
        _ if text.trim().eq_ignore_ascii_case("off") => Ok(0),
        _ => Err(TextError::new(
            format!("{} is not a rate in bytes", quoted(text)),
            "write it as \"500B/s\", or \"off\"",
        )),
    }
}

pub(super) fn parse_size(text: &str) -> Result<u64, TextError> {
    match text::parse_burst(text) {
        Ok((size, Unit::Bytes)) => Ok(size.get()),
        _ => Err(TextError::new(
            format!("{} is not a size", quoted(text)),
            "write it with a unit, as in \"10MB\"",
        )),
    }
}
