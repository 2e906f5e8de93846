//! The proxy as a proxy. The tests play the upstream themselves.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use limiter_tests::http::{Connection, Message, head};
use limiter_tests::{Outcome, eventually, installed};

use crate::rig::{Rig, Way, block_on, loopback};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
const WEBSOCKET: [&str; 2] = ["Connection: keep-alive, Upgrade", "Upgrade: WebSocket"];

struct Upstream(TcpListener);

impl Upstream {
    fn accept(&self) -> Connection {
        Connection::over(self.0.accept().unwrap().0)
    }
}

fn proxy(policy: &str, settings: &str) -> (Rig, Upstream) {
    let (listener, address) = loopback();
    (Rig::before(address, policy, settings), Upstream(listener))
}

/// A request that has reached the upstream: the client, the upstream's end, and what it got.
fn in_flight(rig: &Rig, upstream: &Upstream, request: &str) -> (Connection, Connection, Message) {
    let mut client = rig.connect();
    client.send(request);
    let mut served = upstream.accept();
    let request = served.read_head().unwrap();
    (client, served, request)
}

fn names(message: &Message) -> Vec<&str> {
    let mut names: Vec<_> = message.headers.iter().map(|header| &*header.0).collect();
    names.sort_unstable();
    names
}

#[test]
fn hop_by_hop_headers_stop_and_a_strangers_claims_are_replaced() {
    let (rig, upstream) = proxy("", "");
    let sent = [
        "Connection: X-Hop, host, x-forwarded-for",
        "X-Hop: 1",
        "Keep-Alive: timeout=5",
        "Upgrade: h2c",
        "Proxy-Authorization: x",
        "TE: gzip",
        "X-Forwarded-For: 192.0.2.1",
        "X_Forwarded_For: 192.0.2.1",
        "X-Forwarded-Proto: https",
        "X-Real-IP: 192.0.2.1",
        "Forwarded: for=192.0.2.1",
        "X-Kept: 1",
    ];
    let (mut client, mut served, request) = in_flight(
        &rig,
        &upstream,
        &head("GET http://a.example:81/A/../b?c", &sent),
    );
    assert_eq!(request.first_line, "GET /A/../b?c HTTP/1.1");
    assert_eq!(
        names(&request),
        [
            "host",
            "x-forwarded-for",
            "x-forwarded-host",
            "x-forwarded-proto",
            "x-kept"
        ]
    );
    let told = ["host", "x-forwarded-for", "x-forwarded-proto"].map(|name| request.header(name));
    assert_eq!(told, ["a.example:81", "127.0.0.1", "http"]);
    served.send("HTTP/1.1 200 OK\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\nSet-Cookie: a\r\nSet-Cookie: b\r\n\r\nto the end");
    drop(served);
    let response = client.response();
    assert_eq!(
        names(&response),
        ["date", "set-cookie", "set-cookie", "transfer-encoding"]
    );
    assert_eq!(response.body, "to the end");
}

#[test]
fn a_trusted_proxys_word_is_kept_and_added_to() {
    let rig = Rig::new(Way::Proxy, "trusted_proxies = ['127.0.0.1']");
    rig.ask(
        "GET /",
        &[
            "X-Forwarded-For: 192.0.2.1",
            "X-Forwarded-For: 192.0.2.2",
            "X-Forwarded-Proto: https",
            "Forwarded: for=192.0.2.2",
        ],
    );
    let told = ["x-forwarded-for", "x-forwarded-proto", "forwarded"]
        .map(|name| rig.app.seen()[0].header(name));
    assert_eq!(
        told,
        [
            "192.0.2.1, 192.0.2.2, 127.0.0.1",
            "https",
            "for=192.0.2.2, for=127.0.0.1"
        ]
    );
}

#[test]
fn the_proxy_protocol_names_the_client_only_from_a_trusted_peer() {
    const V1: &str = "PROXY TCP4 192.0.2.1 192.0.2.99 4711 80\r\n";
    const V2: &[u8] =
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x63\x12\x67\0\x50";
    let policy =
        "client_address = 'proxy-protocol'\nhttp = [{ name = 'r', rate = '1/h', burst = 1 }]";
    let rig = Rig::new(
        Way::Proxy,
        &format!("trusted_proxies = ['127.0.0.1']\n{policy}"),
    );
    let status = |rig: &Rig, header: &[u8]| {
        let mut client = rig.connect();
        let bytes = [
            header,
            head("GET /", &["X-Forwarded-For: 203.0.113.1"]).as_bytes(),
        ]
        .concat();
        client.0.get_mut().write_all(&bytes).unwrap();
        client.read().ok().map(|response| response.status())
    };
    assert_eq!(
        [V1.as_bytes(), V2, b""].map(|it| status(&rig, it)),
        [Some(200), Some(429), None]
    );
    assert_eq!(rig.app.seen()[0].header("x-forwarded-for"), "192.0.2.1");
    let untrusting = Rig::new(Way::Proxy, policy);
    assert_eq!(
        [V1.as_bytes(), b""].map(|it| status(&untrusting, it)),
        [Some(400), Some(200)]
    );
}

#[test]
fn both_bodies_stream() {
    let (rig, upstream) = proxy("", "");
    let start = head(
        "GET /",
        &["Transfer-Encoding: chunked", "Content-Length: 3"],
    );
    let (mut client, mut served, request) = in_flight(&rig, &upstream, &start);
    assert_eq!(
        ["transfer-encoding", "content-length"].map(|name| request.header(name)),
        ["chunked", ""]
    );
    let chunk = |connection: &mut Connection| [(); 2].map(|()| connection.line().unwrap());
    client.send("2\r\nup\r\n");
    assert_eq!(chunk(&mut served), ["2", "up"]);
    served.send(CHUNKED).send("4\r\ndown\r\n");
    assert_eq!(client.read_head().unwrap().status(), 200);
    assert_eq!(chunk(&mut client), ["4", "down"]);
    // An upstream that breaks off must not look complete.
    drop(served);
    assert_eq!(client.until_closed(), 0);
}

#[test]
fn large_bodies_arrive_whole_after_a_continue() {
    let (rig, upstream) = proxy("", "");
    let body: String = (0..1_000_000).map(|number| format!("{number},")).collect();
    let length = format!("Content-Length: {}", body.len());
    let mut client = rig.connect();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut served = upstream.accept();
            let echo = served.read().unwrap().body;
            served.send(&format!("HTTP/1.1 200 OK\r\n{length}\r\n\r\n{echo}"));
        });
        assert_eq!(
            client
                .ask("PUT /", &[&length, "Expect: 100-continue"])
                .status(),
            100
        );
        assert!(client.send(&body).response().body == body);
    });
}

#[test]
fn upstream_connections_are_reused_and_only_safe_requests_are_repeated() {
    for (method, status) in [("GET", 200), ("POST", 502)] {
        // On a stalled machine the pool may rightly have let the connection go.
        eventually("a connection is reused", || {
            let (rig, upstream) = proxy("", "");
            let (mut client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
            served.send(CHUNKED).send("0\r\n\r\n");
            client.response();
            client.send(&head(&format!("{method} /"), &[]));
            if served.read().is_err() {
                return false;
            }
            drop(served);
            if method == "GET" {
                let mut served = upstream.accept();
                served.read().unwrap();
                served.send(OK);
            }
            assert_eq!(client.response().status(), status);
            true
        });
    }
}

#[test]
fn websockets_are_limited_and_then_joined() {
    let (rig, upstream) = proxy("http = [{ name = 'r', rate = '1/h', burst = 1 }]", "");
    let (mut client, mut served, request) = in_flight(&rig, &upstream, &head("GET /", &WEBSOCKET));
    assert_eq!(request.header("upgrade"), "websocket");
    served.send("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nfirst\n");
    assert_eq!(client.response().status(), 101);
    assert_eq!(client.line().unwrap(), "first");
    client.send("second\n");
    assert_eq!(served.line().unwrap(), "second");
    drop(client);
    served.until_closed();
    assert_eq!(rig.ask("GET /", &WEBSOCKET).status(), 429);
}

#[test]
fn h2c_is_limited_and_passed_on_as_http_1() {
    if !installed("curl") {
        return;
    }
    let rig = Rig::new(
        Way::Proxy,
        "http = [{ name = 'r', hosts = ['127.0.0.1'], rate = '1/h', burst = 1 }]",
    );
    let curl = || {
        let options = "-s --noproxy * --http2-prior-knowledge -d up -H Cookie:a=1 -H Cookie:b=2 -w %{http_version},%{http_code}";
        Command::new("curl")
            .args(options.split(' '))
            .arg(format!("http://{}/x?y", rig.address))
            .succeeds()
    };
    assert_eq!(curl(), "hello\n2,200");
    assert!(curl().ends_with("minutes.\n2,429"));
    let seen = &rig.app.seen()[0];
    assert_eq!(
        [&seen.first_line, &seen.header("cookie"), &seen.body],
        ["POST /x?y HTTP/1.1", "a=1; b=2", "up"]
    );
    assert_eq!(seen.header("host"), rig.address.to_string());
}

#[test]
fn a_failing_upstream_gives_502_and_a_silent_one_504() {
    let (rig, upstream) = proxy("", "");
    for answer in [
        "",
        "rubbish\r\n\r\n",
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n",
    ] {
        let (mut client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
        served.send(answer);
        drop(served);
        assert_eq!(client.response().status(), 502, "{answer}");
    }
    // Nothing listens on port 1.
    let absent = Rig::before(([127, 0, 0, 1], 1).into(), "", "");
    assert_eq!(absent.ask("GET /", &[]).status(), 502);
    let (rig, _silent) = proxy("", "upstream_timeout = '200ms'");
    assert_eq!(rig.ask("GET /", &[]).status(), 504);
    assert_eq!(rig.server.unwrap().counts().upstream_timeouts, 1);
}

#[test]
fn what_is_too_large_or_ambiguous_is_turned_away() {
    let (rig, _upstream) = proxy("", "max_body = '1kB'");
    let chunked = head("PUT /", &["Transfer-Encoding: chunked"]);
    for (request, status) in [
        (head("PUT /", &["Content-Length: 1001"]), 413),
        (format!("{chunked}3e9\r\n{}\r\n", "x".repeat(1001)), 413),
        (format!("{chunked}zz\r\n"), 400),
        (head("GET /", &[&format!("X: {}", "x".repeat(70_000))]), 431),
        (head("GET /", &["Host: a", "Host: b"]), 400),
        ("GET / HTTP/1.1\r\n\r\n".to_owned(), 400),
        (
            head("PUT /", &["Content-Length: 1", "Content-Length: 2"]),
            400,
        ),
        (head("PUT /", &["Transfer-Encoding: gzip, chunked"]), 501),
        (head("CONNECT shop.example:443", &[]), 501),
    ] {
        assert_eq!(
            rig.connect().send(&request).response().status(),
            status,
            "{request:.80}"
        );
    }
}

#[test]
fn a_refused_upload_still_reads_its_refusal() {
    let rig = Rig::new(Way::Proxy, "deny = ['127.0.0.1']");
    let upload = head("PUT /", &["Content-Length: 20000000"]) + &"x".repeat(20_000_000);
    // Unread input is dropped for some seconds, which a stalled machine may overrun.
    eventually("the whole upload is taken", || {
        let mut client = rig.connect();
        client.0.get_mut().write_all(upload.as_bytes()).is_ok() && client.response().status() == 403
    });
}

#[test]
fn slow_clients_are_let_go() {
    let (rig, _upstream) = proxy("", "client_timeout = '300ms'\nidle_timeout = '1h'");
    assert_eq!(rig.connect().until_closed(), 0);
    let mut dripping = rig.connect();
    let mut drip = |text: &str| dripping.0.get_mut().write_all(text.as_bytes()).is_ok();
    drip("GET / HTTP/1.1\r\nX: ");
    eventually("a head that never ends is cut off", || !drip("x"));
    // On a stalled machine the head itself may come too late, so these try again.
    eventually("a stalled body gets 408", || {
        let request = head("PUT /", &["Content-Length: 9"]) + "x";
        rig.connect()
            .send(&request)
            .read()
            .is_ok_and(|response| response.status() == 408)
    });

    let (rig, upstream) = proxy("", "client_timeout = '300ms'\nupstream_timeout = '1h'");
    upstream.0.set_nonblocking(true).unwrap();
    let mut deaf = Vec::new();
    let mut served = None;
    eventually("a request arrives", || {
        deaf.push(rig.connect());
        deaf.last_mut().unwrap().send(&head("GET /", &[]));
        served = upstream.0.accept().ok();
        served.is_some()
    });
    let mut served = served.unwrap().0;
    served.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    while served.write_all(&[b'x'; 65_536]).is_ok() {}

    let (rig, _upstream) = proxy(
        "deny = ['127.0.0.1']",
        "idle_timeout = '300ms'\nclient_timeout = '1h'",
    );
    rig.connect().send(&head("GET /", &[])).until_closed();
}

#[test]
fn a_client_that_leaves_frees_the_upstream() {
    let (rig, upstream) = proxy("", "upstream_timeout = '1h'");
    let (client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
    drop(client);
    served.until_closed();
    eventually("no connection is counted", || {
        rig.server.as_ref().unwrap().counts().connections == 0
    });
}

#[test]
fn a_drain_finishes_requests_in_flight_and_closes_the_rest() {
    let (mut rig, upstream) = proxy("", "drain_timeout = '1h'\nidle_timeout = '1h'");
    let (mut busy, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
    let mut idle = rig.connect();
    assert_eq!(idle.ask("CONNECT a:1", &[]).status(), 501);
    let server = rig.server.take().unwrap();
    let drain = thread::spawn(|| block_on(server.drain()));
    idle.until_closed();
    eventually("the door is shut", || {
        TcpStream::connect(rig.address).is_err()
    });
    assert!(!drain.is_finished());
    served.send(OK);
    assert_eq!(busy.response().body, "ok");
    drain.join().unwrap();
}

#[test]
fn a_refusal_is_the_same_by_the_short_way_and_keeps_its_place_in_a_pipeline() {
    let rig = Rig::new(
        Way::Proxy,
        "http = [{ name = 'r', paths = ['/no'], rate = '1/h', burst = 1 }]",
    );
    rig.ask("GET /no", &[]);
    let undated = |mut response: Message| {
        assert!(response.header("date").ends_with(" GMT"));
        response.headers.retain(|header| header.0 != "date");
        response.headers.sort();
        format!("{response:?}")
    };
    for last in ["Accept: text/html", "Connection: close"] {
        let by_hyper = rig.ask("GET /no", &["Content-Length: 0", last]);
        assert_eq!(undated(rig.ask("GET /no", &[last])), undated(by_hyper));
    }

    // A request inside a body must stay a body, wherever the bytes are cut.
    let (refused, admitted) = (head("GET /no", &[]), head("GET /yes", &[]));
    let wrapped = head("GET /yes", &[&format!("Content-Length: {}", refused.len())]) + &refused;
    let stream = [
        &refused, &admitted, &refused, &refused, &wrapped, &refused, &admitted,
    ];
    let stream = stream.map(String::as_str).concat();
    for cut in (0..stream.len()).step_by(5) {
        let mut client = rig.connect();
        client.send(&stream[..cut]);
        let first = (cut >= refused.len()).then(|| client.response().status());
        client.send(&stream[cut..]);
        let first = first.unwrap_or_else(|| client.response().status());
        let rest = [(); 6].map(|()| client.response().status());
        assert_eq!(
            (first, rest),
            (429, [200, 429, 429, 200, 429, 200]),
            "cut at {cut}"
        );
        assert_eq!(
            client
                .send(&head("HEAD /no", &["Connection: close"]))
                .read_head()
                .unwrap()
                .status(),
            429
        );
        assert_eq!(client.until_closed(), 0);
    }
    let rounds = stream.len().div_ceil(5) as u64;
    assert_eq!(
        rig.limiter.engine().rules()[0].counts().refused,
        4 + 5 * rounds
    );
}

#[test]
fn large_downloads_arrive_whole_and_in_order_or_visibly_cut() {
    let (rig, upstream) = proxy("", "");
    let text: String = (0..1_000_000).map(|number| format!("{number},")).collect();
    let body = move |length: usize| text[text.len() - length..].to_owned();
    let of_length = body.clone();
    // Answers `GET /SENT/STATED` with that many bytes, and closes if they differ.
    let converse = move |mut served: Connection| {
        while let Ok(request) = served.read() {
            let numbers = request
                .first_line
                .split([' ', '/'])
                .filter_map(|it| it.parse().ok());
            let [sent, stated] = numbers.collect::<Vec<usize>>()[..] else {
                panic!()
            };
            let response = format!(
                "HTTP/1.1 200 OK\r\nContent-Length: {stated}\r\n\r\n{}",
                of_length(sent)
            );
            if served.0.get_mut().write_all(response.as_bytes()).is_err() || sent != stated {
                break;
            }
        }
    };
    thread::spawn(move || {
        loop {
            let (served, converse) = (upstream.accept(), converse.clone());
            thread::spawn(move || converse(served));
        }
    });
    const LENGTHS: [usize; 8] = [
        6_000_000, 32_767, 32_768, 20_000, 20_000, 40_000, 0, 600_000,
    ];
    let get = |sent, stated| head(&format!("GET /{sent}/{stated}"), &[]);
    // What this client leaves in transit must reach no other.
    rig.connect()
        .send(&get(6_000_000, 6_000_000))
        .read_head()
        .unwrap();
    let mut clients = [(); 3].map(|()| rig.connect());
    for client in &mut clients {
        client.send(&LENGTHS.map(|length| get(length, length)).concat());
    }
    for length in LENGTHS {
        for client in &mut clients {
            assert!(client.response().body == body(length), "{length}");
        }
    }
    assert!(clients[0].send(&get(100_000, 100_001)).read().is_err());
    // Bytes past the stated length are not the next response.
    assert!(clients[1].send(&get(100_009, 100_000)).response().body == body(100_009)[..100_000]);
    assert!(clients[1].send(&get(5, 5)).response().body == body(5));
}
