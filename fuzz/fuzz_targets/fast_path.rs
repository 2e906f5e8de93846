//! Whatever the proxy's fast path takes for a request, hyper reads, frames and answers alike.

#![no_main]

#[path = "../../limiter-proxy/tests/ways/proxy/against_hyper.rs"]
mod against_hyper;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    against_hyper::compare(input);
    // Few inputs would find their own way to a whole request.
    let (target, headers) = input.split_at(input.iter().take_while(|&&it| it != b' ').count());
    let middle = b" HTTP/1.1\r\nHost: a\r\n";
    let headers = headers.get(1..).unwrap_or_default();
    against_hyper::compare(&[b"GET /", target, middle, headers, b"\r\n\r\n"].concat());
});
