//! Holds the fast path's parser and writer to hyper's. The `fast_path` fuzz target includes this file.

use std::cell::RefCell;
use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::task::{Context, Waker};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use limiter_http::internal::{LiveRequest, RequestView};
use limiter_http::{Clock, Origin, ResponseBody};
use limiter_proxy::internal::{MAX_HEADERS, Rewrite, SimpleRequest, TargetScanner, validate};
use percent_encoding::percent_decode;

const PEER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// Follows the request, to show where hyper takes that to end.
const NEXT: &[u8] = b"DELETE /next HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";

/// Panics if hyper would read or answer the first request in `input` otherwise than the fast path.
/// `false` if the fast path leaves it to hyper.
pub fn compare(input: &[u8]) -> bool {
    let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
    let Some(fast) = SimpleRequest::parse(input, &mut headers, PEER, PEER) else {
        return false;
    };
    let request = &input[..fast.length];
    let request = match TargetScanner::default().scan(request, true) {
        None => request.to_vec(),
        Some(Rewrite::Escaped(request)) => request,
        Some(Rewrite::TooLong(_)) => panic!("the target is too long for hyper"),
    };
    let (heads, responses) = through_hyper(&[&request, NEXT].concat());
    let (head, later) = heads.split_first().expect("hyper accepts the request");
    validate(head).expect("the request is valid");
    let later = Vec::from_iter(later.iter().map(|it| (it.method.as_str(), it.uri.path())));
    assert_eq!(later, [("DELETE", "/next")][..fast.keep_alive.into()]);

    let slow = LiveRequest {
        head,
        origin: &Origin::new(PEER),
        client: PEER,
    };
    let decoded = |target| Vec::from_iter(percent_decode(target));
    assert_eq!(fast.method(), slow.method());
    assert_eq!(decoded(fast.target()), decoded(slow.target()));
    assert_eq!(fast.host(), slow.host());
    for name in head.headers.keys() {
        assert!(fast.header(name).eq(slow.header(name)), "{name}");
    }

    let mut response = Vec::new();
    fast.write_response(&refusal(), Clock::system().now(), &mut response);
    let responses = String::from_utf8(responses).expect("the refusal is text");
    let first_length = responses[1..].find("HTTP/1.1 ").map(|at| at + 1);
    assert_eq!(
        lines(str::from_utf8(&response).expect("the refusal is text")),
        lines(&responses[..first_length.unwrap_or(responses.len())])
    );
    true
}

fn refusal() -> Response<Bytes> {
    let response = Response::builder().status(429).header("retry-after", "7");
    response.body("Wait.\n".into()).expect("it is valid")
}

/// In a fixed order, and without the date's value.
fn lines(response: &str) -> Vec<&str> {
    let undated = |line| match str::starts_with(line, "date: ") {
        true => "date",
        false => line,
    };
    let mut lines = Vec::from_iter(response.split("\r\n").map(undated));
    lines.sort_unstable();
    lines
}

/// The requests that hyper finds in `input`, and all that it writes as it refuses each.
fn through_hyper(input: &[u8]) -> (Vec<Parts>, Vec<u8>) {
    let (heads, mut output) = (RefCell::new(Vec::new()), Vec::new());
    let service = service_fn(|request: Request<Incoming>| {
        assert!(request.body().is_end_stream(), "hyper finds a body");
        heads.borrow_mut().push(request.into_parts().0);
        let response = refusal().map(ResponseBody::<Incoming>::whole);
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let connection = http1::Builder::new()
        .header_read_timeout(None)
        .half_close(true)
        .serve_connection(TokioIo::new(tokio::io::join(input, &mut output)), service);
    // Nothing here waits.
    let ended = pin!(connection).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(ended, std::task::Poll::Ready(Ok(()))), "{ended:?}");
    (heads.into_inner(), output)
}
