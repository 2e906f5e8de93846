//! Whatever account a form or JSON library reads in a body is charged, or else the request is
//! refused. The input is a `Content-Type`, a line break and the body.

#![no_main]

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::LazyLock;

use http::header::{CONTENT_TYPE, HeaderName};
use limiter_http::Engine;
use limiter_http::internal::{Caller, Decision, KeyFault, Moment, RequestView};
use limiter_policy::http::fold;
use limiter_policy::{Lists, Policy};
use serde_json::Value;

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let policy = "http = [{ name = 'form', per = 'form:u', rate = '1/s', burst = 1 },
                          { name = 'json', per = 'json:/u', rate = '1/s', burst = 1 }]";
    let policy = Policy::parse(policy, Path::new("fuzz.toml")).unwrap();
    Engine::new(&policy, &Lists::default()).unwrap()
});

struct Post<'a> {
    content_type: &'a [u8],
    body: &'a [u8],
}

impl RequestView for Post<'_> {
    fn client(&self) -> IpAddr {
        Ipv4Addr::new(192, 0, 2, 1).into()
    }

    fn header(&self, name: &HeaderName) -> impl Iterator<Item = &[u8]> {
        (name == CONTENT_TYPE)
            .then_some(self.content_type)
            .into_iter()
    }

    fn body(&self) -> Result<&[u8], KeyFault> {
        Ok(self.body)
    }
}

fn assert_charges(content_type: &[u8], body: &[u8], account: Option<&str>) {
    let (request, mut decision) = (Post { content_type, body }, Decision::default());
    ENGINE.decide(&request, Moment::recorded(0, 0), &mut decision);
    // A library replaces what is not UTF-8, and finds no account by the result.
    let account = account.filter(|it| !it.contains(char::REPLACEMENT_CHARACTER));
    let key = fold(account.unwrap_or_default().as_bytes());
    for rule in 0..ENGINE.rules().len() {
        let mut claims = decision.claims.iter().filter(|claim| claim.rule == rule);
        assert!(claims.any(|claim| {
            key.is_empty() || claim.fault.is_some() || claim.caller == Caller::of_key(&key)
        }));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut pieces = input.splitn(2, |&byte| byte == b'\n');
    let (content_type, body) = (pieces.next().unwrap(), pieces.next().unwrap_or_default());
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    assert_charges(content_type, body, json["u"].as_str());
    for (_, account) in form_urlencoded::parse(body).filter(|(name, _)| name == "u") {
        assert_charges(b"application/x-www-form-urlencoded", body, Some(&account));
    }
    let field = b"\r\n--B\r\nContent-Disposition: form-data; name=\"u\"\r\n\r\nann\r\n--B--";
    let multipart = [b"--B\r\n", body, field].concat();
    assert_charges(b"multipart/form-data; boundary=B", &multipart, Some("ann"));
});
