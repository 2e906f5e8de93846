//! The decision endpoint: a gateway describes a request, and is told whether to serve it.

use std::net::IpAddr;
use std::sync::LazyLock;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST, HeaderName};
use http::{HeaderValue, Response, StatusCode};
use limiter_policy::http::MAX_SETTLED_COST;
use limiter_policy::text::format_count;
use smallvec::SmallVec;

use crate::headers::X_FORWARDED_HOST;
use crate::state::Shared;
use crate::wiring::Mistake;
use limiter_http::internal::{
    Cost, Deployment, Format, Notice, RequestView, Trust, X_FORWARDED_FOR,
};

static X_FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
static X_FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
static X_ENVOY_INTERNAL: HeaderName = HeaderName::from_static("x-envoy-internal");
const REFUSAL_STATUS: HeaderName = HeaderName::from_static("x-limiter-status");
const REFUSAL_TYPE: HeaderName = HeaderName::from_static("x-limiter-content-type");
const REFUSAL_BODY: HeaderName = HeaderName::from_static("x-limiter-body");

static UNKNOWN: LazyLock<Notice> = LazyLock::new(|| {
    let sentence = "This is limiter's decision endpoint. Ask /check, or /check/nginx from nginx. \
        In Envoy, set path_prefix to /check.";
    Notice::new(StatusCode::NOT_FOUND, sentence)
});

static NO_URI: LazyLock<Notice> = LazyLock::new(|| {
    let sentence = "The gateway asked limiter about this request without X-Forwarded-Uri.";
    Notice::new(StatusCode::INTERNAL_SERVER_ERROR, sentence)
});

static BAD_COST: LazyLock<Notice> = LazyLock::new(|| {
    let most = format_count(MAX_SETTLED_COST);
    let sentence = format!("A cost is a whole number from 0 to {most}, as in /spend/30.");
    Notice::new(StatusCode::BAD_REQUEST, sentence)
});

static UNTRUSTED_COST: LazyLock<Notice> = LazyLock::new(|| {
    let sentence = "Only an address in limiter's trusted_proxies may name a cost.";
    Notice::new(StatusCode::FORBIDDEN, sentence)
});

const CHECK: &[u8] = b"/check";
/// A cost follows it. Gateways pass on a client's headers and query, and Envoy its path after
/// [`CHECK`], so none of those may name one.
const SPEND: &[u8] = b"/spend/";

/// How a gateway describes a request, and what it takes for a refusal.
#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    /// `X-Forwarded-*` headers describe it, and the refusal is passed on as it is.
    ForwardAuth,
    /// nginx's `auth_request`, which sends the same headers.
    Nginx,
    /// Envoy's `ext_authz`: the request's own method and `Host`, with `/check` before its path.
    Envoy,
}

impl Protocol {
    fn of(path: &[u8], subrequest: &impl RequestView) -> Option<Self> {
        let has = |name| last_line(subrequest, name).is_some();
        match path.strip_prefix(CHECK)? {
            b"" => Some(Self::ForwardAuth),
            // A site behind Envoy may have a page called /nginx.
            b"/nginx" if has(&X_FORWARDED_URI) || !has(&X_ENVOY_INTERNAL) => Some(Self::Nginx),
            [b'/', ..] => Some(Self::Envoy),
            _ => None,
        }
    }
}

/// The request that the gateway is asking about.
struct ForwardedRequest<'a, Q> {
    subrequest: &'a Q,
    protocol: Protocol,
    client: IpAddr,
    method: &'a [u8],
    target: &'a [u8],
    cost: Option<Cost>,
}

/// The last line is the gateway's own, if it added to any that the client sent.
fn last_line<'a>(request: &'a impl RequestView, name: &'a HeaderName) -> Option<&'a [u8]> {
    request.header(name).last().filter(|line| !line.is_empty())
}

impl<'a, Q: RequestView> ForwardedRequest<'a, Q> {
    /// `None` if the gateway has not said what was requested.
    fn new(
        subrequest: &'a Q,
        protocol: Protocol,
        trust: &Trust,
        note: impl Fn(Mistake),
    ) -> Option<Self> {
        // Envoy sets none of these headers, so one that arrives is the client's.
        let (method, uri) = if protocol == Protocol::Envoy {
            (subrequest.method(), &subrequest.target()[CHECK.len()..])
        } else {
            let Some(uri) = last_line(subrequest, &X_FORWARDED_URI) else {
                note(Mistake::NoUri);
                return None;
            };
            let method = last_line(subrequest, &X_FORWARDED_METHOD).unwrap_or_else(|| {
                note(Mistake::NoMethod);
                subrequest.method()
            });
            (method, uri)
        };
        let (gateway, default) = (subrequest.socket_peer(), X_FORWARDED_FOR);
        let is_sent = |name: &&HeaderName| subrequest.header(name).next().is_some();
        let name = trust.header().filter(is_sent).unwrap_or(&default);
        let lines: SmallVec<[_; 2]> = subrequest.header(name).collect();
        let client = trust.client_in(name, gateway, lines.iter().copied());
        if client == gateway && !lines.is_empty() && !trust.trusts(gateway) {
            note(Mistake::Untrusted);
        }
        // nginx passes on a fragment, which is no part of a key in the query.
        let target = uri.split(|&byte| byte == b'#').next().unwrap_or_default();
        Some(Self {
            subrequest,
            protocol,
            client,
            method,
            target,
            cost: None,
        })
    }
}

impl<Q: RequestView> RequestView for ForwardedRequest<'_, Q> {
    fn client(&self) -> IpAddr {
        self.client
    }

    fn socket_peer(&self) -> IpAddr {
        self.subrequest.socket_peer()
    }

    fn method(&self) -> &[u8] {
        self.method
    }

    fn target(&self) -> &[u8] {
        self.target
    }

    fn host(&self) -> &[u8] {
        let hosts = self
            .header(&X_FORWARDED_HOST)
            .last()
            .filter(|_| self.protocol != Protocol::Envoy)
            .or(self.header(&HOST).last());
        let last = hosts.and_then(|hosts| hosts.rsplit(|&byte| byte == b',').next());
        last.unwrap_or_default()
    }

    fn header(&self, name: &HeaderName) -> impl Iterator<Item = &[u8]> {
        self.subrequest.header(name)
    }

    fn cost(&self) -> Option<Cost> {
        self.cost
    }
}

fn named_cost(text: &[u8], is_trusted: bool) -> Result<Cost, &'static Notice> {
    let cost = str::from_utf8(text).ok().and_then(|it| it.parse().ok());
    match cost {
        _ if !is_trusted => Err(&UNTRUSTED_COST),
        Some(cost @ ..=MAX_SETTLED_COST) => Ok(Cost(cost)),
        _ => Err(&BAD_COST),
    }
}

/// `subrequest` is the gateway's own request.
pub async fn answer(shared: &Shared, subrequest: &impl RequestView) -> Response<Bytes> {
    let path = subrequest.target().split(|&byte| byte == b'?').next();
    let path = path.unwrap_or_default();
    let (protocol, cost) = match Protocol::of(path, subrequest) {
        Some(protocol) => (protocol, None),
        None if path.starts_with(SPEND) => (Protocol::ForwardAuth, path.strip_prefix(SPEND)),
        None if path == b"/healthz" => return Response::default(),
        None => return UNKNOWN.response(Format::Text, None),
    };
    let limiter = &shared.limiter;
    let pipeline = limiter.owned_pipeline();
    let note = |mistake| shared.wiring.note(mistake, limiter.clock());
    let trust = pipeline.engine().trust();
    let Some(mut request) = ForwardedRequest::new(subrequest, protocol, trust, note) else {
        return NO_URI.response(Format::Text, None);
    };
    if let Some(text) = cost {
        match named_cost(text, trust.trusts(subrequest.socket_peer())) {
            Ok(cost) => request.cost = Some(cost),
            Err(notice) => return notice.response(Format::Text, None),
        }
    }
    let mut permit = pipeline.run(&request, Deployment::ForwardAuth).await;
    match permit.refusal(&request) {
        Some(refusal) => match protocol {
            Protocol::ForwardAuth => refusal,
            Protocol::Nginx => in_headers(refusal),
            Protocol::Envoy => without_server_error(refusal),
        },
        None => {
            let mut admitted = Response::default();
            permit.write_headers(admitted.headers_mut());
            admitted
        }
    }
}

/// Envoy takes a 5xx for a failure of the endpoint, and may then serve the request.
fn without_server_error(mut refusal: Response<Bytes>) -> Response<Bytes> {
    if refusal.status().is_server_error() {
        let status = std::mem::replace(refusal.status_mut(), StatusCode::TOO_MANY_REQUESTS);
        let headers = refusal.headers_mut();
        headers.insert(REFUSAL_STATUS, status.as_u16().into());
    }
    refusal
}

/// nginx's `auth_request` takes only 401 and 403 for a refusal, and never reads the body.
fn in_headers(refusal: Response<Bytes>) -> Response<Bytes> {
    let (mut head, body) = refusal.into_parts();
    let status = std::mem::replace(&mut head.status, StatusCode::FORBIDDEN);
    head.headers.insert(REFUSAL_STATUS, status.as_u16().into());
    if let Some(content_type) = head.headers.remove(CONTENT_TYPE) {
        head.headers.insert(REFUSAL_TYPE, content_type);
    }
    let spaced = |byte: &u8| if byte.is_ascii_control() { b' ' } else { *byte };
    let line: Bytes = body.trim_ascii().iter().map(spaced).collect();
    let line = HeaderValue::from_maybe_shared(line).expect("it has no control bytes");
    head.headers.insert(REFUSAL_BODY, line);
    Response::from_parts(head, Bytes::new())
}
