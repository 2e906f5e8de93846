//! WebSockets and HTTP/2.

use std::process::Command;

use limiter_tests::http::head;
use limiter_tests::{Outcome, installed};

use super::{in_flight, proxy};
use crate::rig::{Rig, Way};

const WEBSOCKET: [&str; 2] = ["Connection: keep-alive, Upgrade", "Upgrade: WebSocket"];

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
fn over_h2c_the_proxys_own_answer_to_head_has_no_body() {
    if !installed("curl") {
        return;
    }
    // Nothing listens on port 1.
    let policy = "http = [{ name = 'r', rate = '1/h', burst = 1 }]";
    let rig = Rig::before(([127, 0, 0, 1], 1).into(), policy, "");
    for status in ["502", "429"] {
        let head = Command::new("curl")
            .args("-s --noproxy * --http2-prior-knowledge --head".split(' '))
            .arg(format!("http://{}/", rig.address))
            .succeeds();
        assert!(head.starts_with(&format!("HTTP/2 {status}")), "{head}");
    }
}
