//! What real clients make of XDP's answers.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use limiter_tests::address::Family::{self, V4};
use limiter_tests::browser::document;
use limiter_tests::http::Connection;
use limiter_tests::{Flood, Lab, Outcome, PATIENCE, Packet, Tcp, eventually, installed};

use crate::support::{assert_mentions, quota, rule, syns_sent, transfer};

const WEB: &str = "ports = [80]\naction = 'http-429'";
const REFUSAL: &str = "Over the limit \"web\".";

/// The server's listeners, on a host whose clients have spent their one connection.
fn over_the_limit(policy: &str) -> Option<(Lab, [TcpListener; 2])> {
    let lab = Lab::for_replies()?;
    lab.apply(policy);
    let listeners = Family::BOTH.map(|family| {
        let listener = lab.host.listen(family.host_port(80));
        drop(
            lab.client
                .connect(family.client(), family.host_port(80))
                .unwrap(),
        );
        drop(listener.accept().unwrap());
        listener
    });
    Some((lab, listeners))
}

fn url(family: Family) -> String {
    format!("http://{}/", family.host_port(80))
}

#[track_caller]
fn assert_accepted_none(listeners: &[TcpListener]) {
    for listener in listeners {
        listener.set_nonblocking(true).unwrap();
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn a_rejected_client_hears_at_once() {
    let Some((lab, listeners)) = over_the_limit(&quota("web", 1, "action = 'reject'")) else {
        return;
    };
    for family in Family::BOTH {
        let refusal = lab
            .client
            .connect(family.client(), family.host_port(80))
            .unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    }
    assert_accepted_none(&listeners);
}

#[test]
fn curl_gets_a_whole_429_from_xdp() {
    let Some((lab, listeners)) = over_the_limit(&quota("web", 1, WEB)) else {
        return;
    };
    lab.write("upload", vec![b'x'; 300_000]);
    let upload = format!("@{}", lab.path("upload").display());
    for family in Family::BOTH {
        let curl = |arguments: &[&str]| {
            let mut curl = lab.client.command("curl");
            curl.args(["-sS", "--noproxy", "*", "-m", "100"])
                .args(arguments)
                .arg(url(family))
                .succeeds()
        };
        assert_mentions(&curl(&["-i"]), &["HTTP/1.1 429", "Retry-After: 3", REFUSAL]);
        assert_mentions(&curl(&["-I"]), &["HTTP/1.1 429"]);
        assert_mentions(&curl(&["--data-binary", &upload]), &[REFUSAL]);
    }
    assert_accepted_none(&listeners);
}

#[test]
fn a_client_that_waits_as_told_gets_through() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    lab.apply(&rule("web", "1/3s", 1, WEB));
    let listener = lab.host.listen(V4.host_port(80));
    listener.set_nonblocking(true).unwrap();
    let connect = || lab.client.connect(V4.client(), V4.host_port(80)).unwrap();
    // On a stalled machine a token may come between two attempts.
    let mut refused = None;
    eventually("a connection is over the limit", || {
        let before = lab.status().rule("web").refused;
        refused = [connect(), connect()].into_iter().next_back();
        let is_admitted = |it: &std::net::TcpStream| {
            listener
                .incoming()
                .map_while(Result::ok)
                .any(|peer| peer.peer_addr().ok() == it.local_addr().ok())
        };
        lab.status().rule("web").refused > before && !refused.as_ref().is_some_and(is_admitted)
    });
    let refusal = Connection::over(refused.unwrap()).ask("GET /", &[]);
    let wait: u64 = refusal.header("retry-after").parse().unwrap();
    assert!(refusal.status() == 429 && (1..=3).contains(&wait));

    std::thread::sleep(Duration::from_secs(wait));
    let welcome = connect();
    eventually("the server accepts it", || {
        listener
            .accept()
            .is_ok_and(|(_, peer)| Some(peer) == welcome.local_addr().ok())
    });
}

#[test]
fn a_connection_that_the_host_holds_is_never_cut_into() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let listener = lab.host.listen(V4.host_port(80));
    let connect = || lab.client.connect(V4.client(), V4.host_port(80)).unwrap();
    let older = [connect(), listener.accept().unwrap().0];
    lab.apply(&quota("web", 1, WEB));
    let admitted = [connect(), listener.accept().unwrap().0];
    assert_eq!(Connection::over(connect()).ask("GET /", &[]).status(), 429);
    for [mut client, mut server] in [older, admitted] {
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        server.read_exact(&mut [0; 18]).unwrap();
        transfer(&server, &client, 100_000);
    }
}

#[test]
fn challenged_clients_connect_through_a_spoofed_flood() {
    const BACKLOG: u64 = 16;
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    lab.host.sysctl("net.core.somaxconn", &BACKLOG.to_string());
    lab.apply(&quota("flood", 1, "per = 'total'\naction = 'challenge'"));
    for family in Family::BOTH {
        let listener = lab.host.listen(family.host_port(80));
        let syn = move || Packet::tcp(family.spoofed(), 80, Tcp::syn()).frame();
        let refused_before = lab.status().rule("flood").refused;
        let flood = Flood::paced(&lab.client, Duration::from_millis(5), syn);
        eventually("the listener's queue is full", || {
            lab.status().rule("flood").refused > refused_before + BACKLOG
        });
        let (syns, cookies) = (
            syns_sent(&lab.client),
            lab.host.counter("TcpExtSyncookiesRecv"),
        );
        for number in 1..=20 {
            let client = lab
                .client
                .connect(family.caller(number), family.host_port(80))
                .unwrap();
            let server = listener.accept().unwrap().0;
            transfer(&client, &server, 5000);
            transfer(&server, &client, 5000);
        }
        flood.stop();
        // A stalled machine may send a SYN twice, and a slot may fall free in the queue.
        assert!(syns_sent(&lab.client) - syns <= 22);
        assert!(lab.host.counter("TcpExtSyncookiesRecv") - cookies >= 10);
    }
}

#[test]
fn host_only_wrk_urllib_and_chromium_get_a_whole_429_from_xdp() {
    if !["wrk", "python3", "chromium"].into_iter().all(installed) {
        return;
    }
    let Some((lab, listeners)) = over_the_limit(&quota("web", 1, WEB)) else {
        return;
    };
    let report = lab
        .client
        .command("wrk")
        .args(["-t1", "-c4", "-d1s", &url(V4)])
        .succeeds();
    let number = |label: &str| {
        let line = report
            .lines()
            .find(|line| line.contains(label))
            .expect(&report);
        line.split_whitespace()
            .find_map(|word| word.parse::<u64>().ok())
    };
    assert!(
        number("requests in") > Some(0) && number("requests in") == number("Non-2xx"),
        "{report}"
    );
    assert!(!report.contains("Socket errors"), "{report}");

    let script = "import sys, urllib.request as u, urllib.error as e\n\
        for data in None, bytes(1 << 20):\n \
        try: u.build_opener(u.ProxyHandler({})).open(sys.argv[1], data)\n \
        except e.HTTPError as error: print(error.code, error.read().decode(), end='')";
    let printed = lab
        .client
        .command("python3")
        .args(["-c", script, &url(V4)])
        .succeeds();
    assert_eq!(printed, format!("429 {REFUSAL}\n").repeat(2));

    let page = document(
        lab.client.command("chromium"),
        &lab.path("chromium"),
        &url(V4),
    );
    assert_mentions(&page, &[REFUSAL]);
    assert_accepted_none(&listeners);
}
