//! `concurrent` and `cost_header` over streams and WebSockets.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use limiter_tests::eventually;
use limiter_tests::http::head;

use super::{CHUNKED, OK, in_flight, proxy};
use crate::costs::{budget, until_used, used_now};
use crate::rig::{Rig, block_on};

const ONE: &str = "http = [{ name = 'r', concurrent = 1 }]";
const ANNOUNCED: &str =
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTrailer: X-Used, X-Sum\r\n\r\n";

fn is_free(rig: &Rig) -> bool {
    let origin = limiter_http::Origin::new([127, 0, 0, 1].into());
    let application = async |_| Ok::<_, ()>(http::Response::new(()));
    let response = block_on(
        rig.limiter
            .handle(http::Request::new(()), origin, application),
    );
    response.unwrap().status() == 200
}

#[test]
fn a_stream_is_in_flight_until_it_ends_or_its_client_leaves() {
    for client_leaves in [false, true] {
        let (rig, upstream) = proxy(ONE, "");
        let (mut client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
        served.send(CHUNKED).send("1\r\na\r\n");
        assert_eq!(client.read_head().unwrap().status(), 200);
        assert_eq!(rig.ask("GET /", &[]).status(), 429);
        if client_leaves {
            drop(client);
            eventually("it is free", || is_free(&rig));
        } else {
            served.send("0\r\n\r\n");
            while client.line().unwrap() != "0" {}
            assert!(is_free(&rig));
        }
    }
}

#[test]
fn a_websocket_is_in_flight_until_it_closes() {
    let (rig, upstream) = proxy(ONE, "");
    let upgrade = ["Connection: Upgrade", "Upgrade: websocket"];
    let (mut client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &upgrade));
    served.send(&format!(
        "HTTP/1.1 101 -\r\n{}\r\n\r\nfirst\n",
        upgrade.join("\r\n")
    ));
    assert_eq!(
        (client.response().status(), client.line().unwrap()),
        (101, "first".into())
    );
    assert_eq!(rig.ask("GET /", &upgrade).status(), 429);
    drop((client, served));
    eventually("it is free", || is_free(&rig));
}

#[test]
fn a_failure_of_the_upstream_frees_the_lease() {
    let (rig, upstream) = proxy(ONE, "");
    let (mut client, served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
    drop(served);
    assert_eq!(client.response().status(), 502);
    eventually("it is free", || is_free(&rig));
}

#[test]
fn a_cost_in_a_header_or_a_trailer_is_settled_and_removed() {
    let (rig, upstream) = proxy(&budget("fixed-window", ""), "");
    let (mut client, mut served, request) = in_flight(&rig, &upstream, &head("GET /", &[]));
    assert_eq!(request.header("te"), "trailers");
    served.send(&OK.replacen("\r\n", "\r\nX-Used: 300\r\n", 1));
    let response = client.response();
    assert_eq!(response.header("ratelimit"), "\"r\";r=9700;t=86400");
    assert_eq!(response.header("x-used"), "");

    let (rig, upstream) = proxy(&budget("fixed-window", ""), "");
    let (mut client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &["TE: trailers"]));
    served
        .send(ANNOUNCED)
        .send("1\r\na\r\n0\r\nX-Used: 40\r\nX-Sum: 1\r\n\r\n");
    assert_eq!(client.read_head().unwrap().header("trailer"), "X-Sum");
    let rest = [(); 5].map(|()| client.line().unwrap().to_lowercase());
    assert_eq!(rest, ["1", "a", "0", "x-sum: 1", ""]);
    until_used(&rig.limiter, 40);
}

#[test]
fn a_client_that_leaves_before_the_trailer_still_pays_and_stays_in_flight() {
    let (rig, upstream) = proxy(&budget("fixed-window", "concurrent = 1"), "");
    let (mut client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
    served.send(ANNOUNCED).send("1\r\na\r\n");
    client.read_head().unwrap();
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    // The proxy closes its end once it has seen the client leave.
    client.0.read_to_end(&mut Vec::new()).unwrap();
    assert!(!is_free(&rig));
    served.send("1\r\nb\r\n0\r\nX-Used: 700\r\n\r\n");
    eventually("it is free", || is_free(&rig));
    // With the 10 of the request that found it free.
    until_used(&rig.limiter, 710);
}

#[test]
fn a_client_that_leaves_just_before_an_unannounced_trailer_still_pays() {
    // The wait is short, and a stalled machine may miss it.
    eventually("the cost is settled", || {
        let (mut rig, upstream) = proxy(&budget("fixed-window", ""), "");
        let (mut client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
        served.send(CHUNKED).send("1\r\na\r\n");
        client.read_head().unwrap();
        client.0.get_ref().shutdown(Shutdown::Write).unwrap();
        client.0.read_to_end(&mut Vec::new()).unwrap();
        let _ = served.0.get_mut().write_all(b"0\r\nX-Used: 700\r\n\r\n");
        block_on(rig.server.take().unwrap().drain());
        used_now(&rig.limiter) == 700
    });
}

#[test]
fn a_client_that_leaves_before_the_head_still_pays_and_a_drain_waits_for_that() {
    let in_head = OK.replacen("\r\n", "\r\nX-Used: 700\r\n", 1);
    for (head_part, rest) in [
        ("", &*in_head),
        (ANNOUNCED, "1\r\nb\r\n0\r\nX-Used: 700\r\n\r\n"),
    ] {
        let (mut rig, upstream) = proxy(&budget("fixed-window", "concurrent = 1"), "");
        let (mut client, mut served, _) = in_flight(&rig, &upstream, &head("GET /", &[]));
        client.0.get_ref().shutdown(Shutdown::Write).unwrap();
        client.0.read_to_end(&mut Vec::new()).unwrap();
        served.send(head_part);
        let server = rig.server.take().unwrap();
        let drain = thread::spawn(|| block_on(server.drain()));
        eventually("the listener closes", || {
            TcpStream::connect(rig.address).is_err()
        });
        assert!(!is_free(&rig) && !drain.is_finished());
        served.send(rest);
        drain.join().unwrap();
        until_used(&rig.limiter, 700);
    }
}
