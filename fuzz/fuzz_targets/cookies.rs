//! A full room lets in the holder of a pass. Neither it nor a browser challenge lets in anyone who has
//! altered or invented a cookie.

#![no_main]

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::path::Path;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use http::header::{ACCEPT, COOKIE, SET_COOKIE};
use http::{HeaderValue, Request, Response};
use limiter_http::{Clock, Limiter, Origin};
use limiter_policy::{Lists, Policy};
use percent_encoding::percent_decode;

/// Its first visitor got in with a pass. The clock stands still, so the second got only a ticket
/// or a challenge.
struct FullSite {
    limiter: Limiter,
    name: &'static str,
    cookies: [String; 2],
}

static ROOM: LazyLock<FullSite> = LazyLock::new(|| {
    let policy = "room = { name = 'sale', admit = '1/day', burst = 1 }";
    FullSite::new(policy, "limiter-room-sale=")
});

static CHALLENGE: LazyLock<FullSite> = LazyLock::new(|| {
    let policy = "http = [{ name = 'shop', per = 'total', rate = '1/day', burst = 1, action = 'challenge' }]";
    FullSite::new(policy, "limiter-pass=")
});

impl FullSite {
    fn new(policy: &str, name: &'static str) -> Self {
        let policy = Policy::parse(policy, Path::new("policy")).unwrap();
        let (clock, _) = Clock::manual(SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000));
        let limiter = Limiter::new(&policy, &Lists::default(), clock).unwrap();
        let cookies = [true, false].map(|enters| {
            let head = visit(&limiter, b"");
            assert_eq!(head.status.is_success(), enters);
            let cookie = head.headers[SET_COOKIE].to_str().unwrap();
            cookie[name.len()..cookie.find(';').unwrap()].to_owned()
        });
        Self {
            limiter,
            name,
            cookies,
        }
    }

    fn enters(&self, cookies: &[u8]) -> bool {
        visit(&self.limiter, cookies).status.is_success()
    }

    /// Sends the input as it is, and as changes to each real cookie. Whoever enters holds one of `proofs`.
    fn check(&self, input: &[u8], proofs: &[&str]) {
        let altered = self.cookies.iter().map(|real| {
            let changes = input.iter().chain(std::iter::repeat(&0));
            let altered = real
                .bytes()
                .zip(changes)
                .map(|(byte, change)| byte ^ change);
            let rest = input.iter().skip(real.len()).copied();
            Vec::from_iter(self.name.bytes().chain(altered).chain(rest))
        });
        for cookies in altered.chain([input.to_vec()]) {
            let text = percent_decode(&cookies).decode_utf8_lossy().to_lowercase();
            assert!(!self.enters(&cookies) || proofs.iter().any(|it| text.contains(it)));
        }
    }
}

fn visit(limiter: &Limiter, cookies: &[u8]) -> http::response::Parts {
    let mut request = Request::get("/")
        .header(ACCEPT, "text/html")
        .body(())
        .unwrap();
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
    let [pass, challenge] = &CHALLENGE.cookies;
    let solved = format!("{challenge}.");
    CHALLENGE.check(input, &[pass, &solved]);
    CHALLENGE.enters(&[CHALLENGE.name.as_bytes(), solved.as_bytes(), input].concat());

    let (name, pass) = (ROOM.name, &ROOM.cookies[0]);
    ROOM.check(input, &[pass]);
    // The site's other cookies cost nobody their pass. Any spelling of its name is the same cookie.
    let text = percent_decode(input).decode_utf8_lossy().to_lowercase();
    if !text.contains("sale") && HeaderValue::from_bytes(input).is_ok() {
        assert!(ROOM.enters(&[input, b"; ", name.as_bytes(), pass.as_bytes()].concat()));
    }
});
