//! A full room lets in the holder of a pass, and nobody who has altered or invented one.

#![no_main]

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::path::Path;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderValue, Request, Response};
use limiter_http::{Clock, Limiter, Origin};
use limiter_policy::{Lists, Policy};

const NAME: &str = "limiter-room-sale=";

struct FullRoom {
    limiter: Limiter,
    pass: String,
    ticket: String,
}

/// Its clock stands still, so after the first person nobody is called.
static ROOM: LazyLock<FullRoom> = LazyLock::new(|| {
    let text = "room = { name = 'sale', admit = '1/day', burst = 1 }";
    let policy = Policy::parse(text, Path::new("policy")).unwrap();
    let (clock, _) = Clock::manual(SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    let limiter = Limiter::new(&policy, &Lists::default(), clock).unwrap();
    let [pass, ticket] = [true, false].map(|enters| {
        let head = visit(&limiter, b"");
        assert_eq!(head.status.is_success(), enters);
        let cookie = head.headers[SET_COOKIE].to_str().unwrap();
        cookie[NAME.len()..cookie.find(';').unwrap()].to_owned()
    });
    FullRoom {
        limiter,
        pass,
        ticket,
    }
});

fn visit(limiter: &Limiter, cookies: &[u8]) -> http::response::Parts {
    let mut request = Request::new(());
    let lines = cookies.split(|&byte| byte == b'\n');
    let lines = lines.filter_map(|line| Some((COOKIE, HeaderValue::from_bytes(line).ok()?)));
    request.headers_mut().extend(lines);
    let origin = Origin::new(Ipv4Addr::new(192, 0, 2, 1).into());
    let application = |_| async { Ok::<_, Infallible>(Response::new(())) };
    let answer = pin!(limiter.handle(request, origin, application));
    match answer.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(response)) => response.into_parts().0,
        Poll::Pending => panic!("a room with no store never waits"),
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let FullRoom {
        limiter,
        pass,
        ticket,
    } = &*ROOM;
    let enters = |cookies: &[u8]| visit(limiter, cookies).status.is_success();
    let holds_pass = |cookies: &[u8]| {
        String::from_utf8_lossy(cookies)
            .to_lowercase()
            .contains(pass)
    };

    assert!(!enters(input) || holds_pass(input));
    for real in [pass, ticket] {
        let changes = input.iter().chain(std::iter::repeat(&0));
        let altered = real
            .bytes()
            .zip(changes)
            .map(|(byte, change)| byte ^ change);
        let cookie: Vec<u8> = NAME.bytes().chain(altered).collect();
        assert!(!enters(&cookie) || holds_pass(&cookie));
    }
    // The site's other cookies cost nobody their pass.
    if !String::from_utf8_lossy(input).contains(NAME.trim_end_matches('='))
        && HeaderValue::from_bytes(input).is_ok()
    {
        assert!(enters(
            &[input, b"; ", NAME.as_bytes(), pass.as_bytes()].concat()
        ));
    }
});
