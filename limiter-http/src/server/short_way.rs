//! The short way to a refusal. A limiter's load is the traffic that it refuses, so a new connection
//! to the proxy, and one that has just been refused, is read here first.
//!
//! A plain request that the counters already refuse is answered from the bytes as they lie. At the
//! first request that is anything else, hyper gets the connection with that request unread and
//! uncharged. So nothing is admitted here, and no body's framing is ever judged here.

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use bytes::{Buf, Bytes};
use http::header::{ACCEPT, CONNECTION, HOST};
use http::{HeaderName, Response};
use httparse::{Header, Status};
use tokio::io::AsyncWriteExt;

use super::client_io::ClientIo;
use super::connection::Visit;
use super::door::Site;
use super::proxy::is_plain_host;
use crate::{Format, RequestView};

const MOST_HEADERS: usize = 48;
/// A request with one of these is hyper's.
const NOT_PLAIN: [&str; 4] = ["content-length", "transfer-encoding", "upgrade", "expect"];

struct Plain<'a> {
    method: &'a str,
    target: &'a str,
    headers: &'a [Header<'a>],
    length: usize,
    client: IpAddr,
    socket_peer: IpAddr,
}

impl<'a> Plain<'a> {
    /// The first request in `input`, if it is whole and is HTTP/1.1.
    fn parse<'b: 'a>(
        input: &'b [u8],
        headers: &'a mut [MaybeUninit<Header<'b>>],
        peer: IpAddr,
        socket_peer: IpAddr,
    ) -> Option<Self> {
        let mut parsed = httparse::Request::new(&mut []);
        let Ok(Status::Complete(length)) = parsed.parse_with_uninit_headers(input, headers) else {
            return None;
        };
        Some(Self {
            method: parsed.method.filter(|_| parsed.version == Some(1))?,
            target: parsed.path?,
            headers: parsed.headers,
            length,
            client: peer,
            socket_peer,
        })
    }

    /// Writes its refusal over `reply`, and says whether the connection goes on.
    fn refuse(mut self, site: &Site, reply: &mut Vec<u8>) -> Option<bool> {
        let keeps_alive = self.keeps_alive()? && !site.closing.get();
        let (limiter, peer) = (&site.common.limiter, self.client);
        let engine = limiter.engine();
        if let Some(name) = engine.trust().header() {
            self.client = engine.trust().client_in(name, peer, self.lines(name));
        }
        let ruling = limiter.refuse_outright(engine, &self)?;
        let refusal = ruling.refusal(|| Format::among(self.header(&ACCEPT)))?;
        let keeps_alive = keeps_alive && !ruling.hangs_up_on(peer);
        write_head(&refusal, ruling.at.utc_nanos, keeps_alive, reply);
        if self.method != "HEAD" {
            reply.extend_from_slice(refusal.body());
        }
        Some(keeps_alive)
    }

    fn lines<'n>(
        &self,
        name: &'n HeaderName,
    ) -> impl DoubleEndedIterator<Item = &[u8]> + use<'_, 'a, 'n> {
        let named = |header: &&Header| header.name.eq_ignore_ascii_case(name.as_str());
        self.headers.iter().filter(named).map(|header| header.value)
    }

    /// Whether the connection goes on after it; `None` if it is not plain.
    fn keeps_alive(&self) -> Option<bool> {
        let is_special = |header: &Header| {
            NOT_PLAIN
                .iter()
                .any(|name| header.name.eq_ignore_ascii_case(name))
        };
        let (host, connection) = (HOST, CONNECTION);
        let (mut hosts, mut options) = (self.lines(&host), self.lines(&connection));
        let option = options.next().unwrap_or(b"keep-alive");
        let keeps_alive = option.eq_ignore_ascii_case(b"keep-alive");
        let plain = matches!(self.method, "GET" | "HEAD")
            && self.target.starts_with('/')
            && !self.headers.iter().any(is_special)
            && hosts.next().is_some_and(is_plain_host)
            && (keeps_alive || option.eq_ignore_ascii_case(b"close"))
            && hosts.chain(options).next().is_none();
        plain.then_some(keeps_alive)
    }
}

impl RequestView for Plain<'_> {
    fn client(&self) -> IpAddr {
        self.client
    }

    fn socket_peer(&self) -> IpAddr {
        self.socket_peer
    }

    fn method(&self) -> &[u8] {
        self.method.as_bytes()
    }

    fn target(&self) -> &[u8] {
        let target = self.target.split('#').next();
        target.unwrap_or_default().as_bytes()
    }

    fn host(&self) -> &[u8] {
        self.header(&HOST).next().unwrap_or_default()
    }

    fn header(&self, name: &HeaderName) -> impl Iterator<Item = &[u8]> {
        self.lines(name)
    }
}

/// Refuses requests for as long as it can. `true` if the connection then goes to hyper.
pub(super) async fn rebuff(visit: &Visit, io: &mut ClientIo) -> io::Result<bool> {
    let mut reply = Vec::new();
    loop {
        if io.early.is_empty() && io.read_early().await? == 0 {
            return Ok(false);
        }
        let mut refuse = || {
            let mut headers = [MaybeUninit::uninit(); MOST_HEADERS];
            let request = Plain::parse(&io.early, &mut headers, visit.peer, visit.socket_peer)?;
            Some((request.length, request.refuse(&visit.seat.0, &mut reply)?))
        };
        let Some((length, keeps_alive)) = refuse() else {
            return Ok(true);
        };
        io.early.advance(length);
        drop(visit.activity.request(false));
        io.write_all(&reply).await?;
        if !keeps_alive {
            return Ok(false);
        }
    }
}

/// The refusal of `input`, if that is one whole request which ends its connection.
pub(super) fn last_refusal(site: &Site, peer: IpAddr, input: &[u8]) -> Option<Vec<u8>> {
    let (mut headers, mut reply) = ([MaybeUninit::uninit(); MOST_HEADERS], Vec::new());
    let request = Plain::parse(input, &mut headers, peer, peer)?;
    let is_last = request.length == input.len() && !request.keeps_alive()?;
    is_last.then(|| request.refuse(site, &mut reply))??;
    Some(reply)
}

fn write_head(response: &Response<Bytes>, utc_nanos: u64, keeps_alive: bool, out: &mut Vec<u8>) {
    thread_local!(static DATE: RefCell<(u64, String)> = const { RefCell::new((u64::MAX, String::new())) });
    out.clear();
    out.reserve(response.body().len() + 400);
    let mut line = |parts: [&[u8]; 4]| {
        parts
            .into_iter()
            .for_each(|part| out.extend_from_slice(part))
    };
    let status = response.status();
    let reason = status.canonical_reason().unwrap_or_default();
    line([
        b"HTTP/1.1 ",
        status.as_str().as_bytes(),
        b" ",
        reason.as_bytes(),
    ]);
    let mut header = |name: &str, value: &[u8]| line([b"\r\n", name.as_bytes(), b": ", value]);
    for (name, value) in response.headers() {
        header(name.as_str(), value.as_bytes());
    }
    if !keeps_alive {
        header("connection", b"close");
    }
    header(
        "content-length",
        itoa::Buffer::new().format(response.body().len()).as_bytes(),
    );
    DATE.with_borrow_mut(|(written_at, date)| {
        let now = utc_nanos / 1_000_000_000;
        if std::mem::replace(written_at, now) != now {
            *date = httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(now));
        }
        header("date", date.as_bytes());
    });
    out.extend_from_slice(b"\r\n\r\n");
}
