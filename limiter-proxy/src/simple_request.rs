//! An HTTP/1.1 GET or HEAD with no body, parsed in place for the fast path, and its response.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{CONNECTION, HOST};
use http::{HeaderName, Response};
use httparse::{Header, Status};

use crate::headers::is_valid_host;
use crate::request_line::MAX_TARGET;
use limiter_http::internal::{KeyFault, Moment, RequestView};

pub const MAX_HEADERS: usize = 48;
/// A request with one of these is left to hyper.
const NOT_SIMPLE: [&str; 4] = ["content-length", "transfer-encoding", "upgrade", "expect"];

pub struct SimpleRequest<'a> {
    method: &'a str,
    target: &'a str,
    headers: &'a [Header<'a>],
    pub length: usize,
    /// Whether the connection goes on after the answer.
    pub keep_alive: bool,
    pub client: IpAddr,
    socket_peer: IpAddr,
}

impl<'a> SimpleRequest<'a> {
    /// The first request in `input`, if it is complete and simple. Its client is `peer`.
    pub fn parse<'b: 'a>(
        input: &'b [u8],
        headers: &'a mut [MaybeUninit<Header<'b>>],
        peer: IpAddr,
        socket_peer: IpAddr,
    ) -> Option<Self> {
        let mut parsed = httparse::Request::new(&mut []);
        let Ok(Status::Complete(length)) = parsed.parse_with_uninit_headers(input, headers) else {
            return None;
        };
        let mut request = Self {
            method: parsed.method.filter(|_| parsed.version == Some(1))?,
            target: parsed.path?,
            headers: parsed.headers,
            length,
            keep_alive: false,
            client: peer,
            socket_peer,
        };
        request.keep_alive = request.validate()?;
        Some(request)
    }

    /// Writes `response` over `out`, as the answer to this request.
    pub fn write_response(&self, response: &Response<Bytes>, now: Moment, out: &mut Vec<u8>) {
        write_head(response, now.utc_nanos, self.keep_alive, out);
        if self.method != "HEAD" {
            out.extend_from_slice(response.body());
        }
    }

    pub fn lines<'n>(
        &self,
        name: &'n HeaderName,
    ) -> impl DoubleEndedIterator<Item = &[u8]> + use<'_, 'a, 'n> {
        let named = |header: &&Header| header.name.eq_ignore_ascii_case(name.as_str());
        self.headers.iter().filter(named).map(|header| header.value)
    }

    /// Whether it asks to keep the connection; `None` if it is not simple.
    fn validate(&self) -> Option<bool> {
        let is_special = |header: &Header| {
            NOT_SIMPLE
                .iter()
                .any(|name| header.name.eq_ignore_ascii_case(name))
        };
        let (host, connection) = (HOST, CONNECTION);
        let (mut hosts, mut options) = (self.lines(&host), self.lines(&connection));
        let option = options.next().unwrap_or(b"keep-alive");
        let keep_alive = option.eq_ignore_ascii_case(b"keep-alive");
        let is_simple = matches!(self.method, "GET" | "HEAD")
            && self.target.starts_with('/')
            && self.length <= MAX_TARGET
            && !self.headers.iter().any(is_special)
            && hosts.next().is_some_and(is_valid_host)
            && (keep_alive || option.eq_ignore_ascii_case(b"close"))
            && hosts.chain(options).next().is_none();
        is_simple.then_some(keep_alive)
    }
}

impl RequestView for SimpleRequest<'_> {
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

    fn body(&self) -> Result<&[u8], KeyFault> {
        Ok(b"")
    }
}

fn write_head(response: &Response<Bytes>, utc_nanos: u64, keep_alive: bool, out: &mut Vec<u8>) {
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
    if !keep_alive {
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
