//! A miswired gateway.

use crate::rig::{Rig, Way};

const CLIENT: &str = "X-Forwarded-For: 192.0.2.1";
const METHOD: &str = "X-Forwarded-Method: POST";
const URI: &str = "X-Forwarded-Uri: /login";

#[test]
fn a_miswired_gateway_is_reported_for_a_minute() {
    let trusted = "trusted_proxies = ['127.0.0.1']";
    let by_method = &format!(
        "{trusted}\nhttp = [{{ name = 'r', methods = ['POST'], rate = '9/s', burst = 9 }}]"
    );
    for (policy, headers, status, fault) in [
        (trusted, &[CLIENT, METHOD][..], 500, Some("X-Forwarded-Uri")),
        (
            trusted,
            &[CLIENT, METHOD, "X-Forwarded-Uri:"],
            500,
            Some("X-Forwarded-Uri"),
        ),
        (
            trusted,
            &[CLIENT, "Content-Length: 0"],
            500,
            Some("X-Forwarded-Uri"),
        ),
        (by_method, &[CLIENT, URI], 200, Some("X-Forwarded-Method")),
        (trusted, &[CLIENT, URI], 200, None),
        ("", &[CLIENT, METHOD, URI], 200, Some("trusted_proxies")),
        (by_method, &[CLIENT, METHOD, URI], 200, None),
    ] {
        for path in ["GET /check", "GET /check/nginx"] {
            let rig = Rig::new(Way::Decide, policy);
            assert_eq!(rig.connect().ask(path, headers).status(), status);
            assert_eq!(rig.connect().ask("GET /healthz", &[]).status(), 200);
            let faults = || rig.server.as_ref().unwrap().faults();
            assert_eq!(faults().len(), fault.iter().len(), "{headers:?}");
            assert!(faults().concat().contains(fault.unwrap_or_default()));
            rig.advance_ms(60_000);
            assert!(faults().is_empty());
        }
    }
}

#[test]
fn envoy_names_the_request_after_a_prefix_and_is_never_refused_with_a_5xx() {
    let rule =
        |name, rest| format!("[[http]]\nname = '{name}'\nrate = '1/day'\nburst = 1\n{rest}\n");
    let policy = [
        "trusted_proxies = ['127.0.0.1']\n".into(),
        rule(
            "a",
            "methods = ['POST']\nhosts = ['shop.example']\npaths = ['/']",
        ),
        rule("b", "paths = ['/nginx']"),
        rule("c", "paths = ['/busy']\nstatus = 503"),
    ];
    let rig = Rig::new(Way::Decide, &policy.concat());
    let forged = [
        URI,
        "X-Forwarded-Method: GET",
        "X-Forwarded-Host: a.example",
    ];
    for (request, headers, true_status) in [
        ("POST /check/?page=2", &forged[..], ""),
        ("GET /check/nginx", &["X-Envoy-Internal: true"], ""),
        ("GET /check/busy", &[], "503"),
    ] {
        let ask = || rig.connect().ask(request, &[headers, &[CLIENT]].concat());
        let (first, second) = (ask(), ask());
        assert_eq!([first.status(), second.status()], [200, 429], "{request}");
        assert_eq!(second.header("x-limiter-status"), true_status);
    }
    assert_eq!(rig.connect().ask("GET /checkout", &[]).status(), 404);
    assert!(rig.server.as_ref().unwrap().faults().is_empty());
}
