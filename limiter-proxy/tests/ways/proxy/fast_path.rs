//! The fast path reads a request as hyper does, or leaves it to hyper.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, TestRunner};

use super::against_hyper::compare;

const CASES: u32 = 4000;
const HEADERS: &[&str] = &[
    "Host: b.example",
    "Connection: close",
    "connection:\tKeep-Alive ",
    "Connection: keep-alive, close",
    "Content-Length: 0",
    "Transfer-Encoding: chunked",
    "Cookie: a=1;  b=é",
    "Cookie:",
    "X-Key:  padded\t",
    "x-key: folded\r\n line",
    "X-Key : spaced",
];

/// A request that is often simple, with up to two bytes put in anywhere.
fn request() -> impl Strategy<Value = Vec<u8>> {
    let line = "(\r\n|\n|||)(GET|GET|HEAD|POST) /[!-~é]{0,12} HTTP/1\\.(1|1|1|0)";
    let parts = (line, vec(select(HEADERS), 0..3), "\r?\n");
    let byte = prop_oneof![any::<u8>(), select(&b" \t\r\n\0\x7f:#?%"[..])];
    let insertions = vec((any::<Index>(), byte), 0..3);
    (parts, insertions).prop_map(|((line, headers, end), insertions)| {
        let lines = [&[&*line, "Host: a.example:80"], &headers[..], &["", ""]].concat();
        let mut request = lines.join(&end).into_bytes();
        for (index, byte) in insertions {
            request.insert(index.index(request.len()), byte);
        }
        request
    })
}

#[test]
fn the_fast_path_agrees_with_hyper() {
    let compared = Cell::new(0);
    let check = |request: Vec<u8>| {
        compared.update(|count| count + u32::from(compare(&request)));
        Ok(())
    };
    let outcome = TestRunner::new(Config::with_cases(CASES)).run(&request(), check);
    outcome.unwrap_or_else(|error| panic!("{error}"));
    assert!(compared.get() > CASES / 20, "{compared:?}");
}

#[test]
fn a_target_that_is_too_long_is_left_to_hyper() {
    let request = |length| format!("GET /{} HTTP/1.1\r\nHost: a\r\n\r\n", "a".repeat(length));
    assert!(compare(request(60 * 1024 - 100).as_bytes()));
    assert!(!compare(request(60 * 1024).as_bytes()));
}
