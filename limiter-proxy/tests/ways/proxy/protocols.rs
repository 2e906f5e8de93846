//! WebSockets and HTTP/2.

use std::net::IpAddr;
use std::process::Command;
use std::thread;
use std::time::Duration;

use limiter_tests::browser::document;
use limiter_tests::http::{App, head};
use limiter_tests::{Outcome, eventually, installed};

use super::{CHUNKED, in_flight, proxy};
use crate::rig::{Rig, Way, loopback};

const WEBSOCKET: [&str; 2] = ["Connection: keep-alive, Upgrade", "Upgrade: WebSocket"];

fn curl(rig: &Rig, target: &str, options: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-s", "--noproxy", "*", "--http2-prior-knowledge"])
        .args(options.split_whitespace())
        .arg(format!("http://{}{target}", rig.address));
    curl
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
    let options = "-d up -H Cookie:a=1 -H Cookie:b=2 -w %{http_version},%{http_code}";
    let post = || curl(&rig, "/x?y", options).succeeds();
    assert_eq!(post(), "hello\n2,200");
    assert!(post().ends_with("minutes.\n2,429"));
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
        let head = curl(&rig, "/", "--head").succeeds();
        assert!(head.starts_with(&format!("HTTP/2 {status}")), "{head}");
    }
}

#[test]
fn an_h2c_stream_may_queue_or_await_its_upstream_for_longer_than_client_timeout() {
    if !installed("curl") {
        return;
    }
    let policy = "http = [{ name = 'r', rate = '1/2s', burst = 1, max_wait = '1min' }]";
    // On a stalled machine a request may miss the short timeout before it has begun.
    eventually("the whole response arrives", || {
        let (rig, upstream) = proxy(policy, "client_timeout = '500ms'");
        thread::spawn(move || {
            let mut served = upstream.accept();
            served.read().unwrap();
            served.send(CHUNKED).send("4\r\nslow\r\n");
            thread::sleep(Duration::from_secs(1));
            served.send("2\r\nly\r\n0\r\n\r\n");
        });
        // This takes the one token.
        rig.limiter.engine().decide(
            &IpAddr::from([127, 0, 0, 1]),
            rig.limiter.clock().now(),
            &mut Default::default(),
        );
        curl(&rig, "/", "").output().unwrap().stdout == b"slowly"
    });
}

/// Only in HTTP/1 can the proxy encode a target before hyper sees it.
#[test]
fn every_character_that_a_browser_leaves_unescaped_passes_over_h2c() {
    if !installed("curl") || !installed("chromium") {
        return;
    }
    let (listener, site) = loopback();
    let (app, profile) = (App::serve(listener), tempfile::tempdir().unwrap());
    let all = String::from_iter((' '..='~').chain(['é']).filter(|it| !"#?".contains(*it)));
    let url = format!("http://{site}/{all}?{all}");
    document(Command::new("chromium"), profile.path(), &url);
    let line = app.seen().remove(0).first_line;
    assert!(line.contains("?%20!%22$"), "{line}");

    let rig = Rig::new(Way::Proxy, "");
    let target = line.split(' ').nth(1).unwrap();
    assert_eq!(curl(&rig, target, "--globoff").succeeds(), "hello\n");
    assert_eq!(rig.app.seen()[0].first_line, line);
}
