//! Preflights, and refusals that a script on another origin can read.

use std::process::Command;
use std::{fs, thread};

use axum::http::Method;
use axum::response::Html;
use limiter_tests::browser::document;
use limiter_tests::installed;

use crate::rig::{Rig, block_on, each_way, loopback};

const ORIGIN: &str = "Origin: https://app.example";
const PREFLIGHT: [&str; 2] = [ORIGIN, "Access-Control-Request-Method: PUT"];

#[test]
fn preflights_have_an_allowance_of_their_own() {
    let policy = "http = [{ name = 'r', rate = '1/h', burst = 2 },
        { name = 'named', methods = ['OPTIONS'], paths = ['/named'], rate = '1/h', burst = 1 }]";
    each_way(policy, |rig| {
        assert_eq!(rig.admits(505, "OPTIONS /", &PREFLIGHT), 500);
        assert!(
            rig.ask("OPTIONS /", &PREFLIGHT)
                .body
                .contains("cors-preflight")
        );
        assert_eq!(rig.admits(3, "OPTIONS /named", &PREFLIGHT), 1);
        assert_eq!(rig.admits(3, "GET /", &PREFLIGHT), 2);
        rig.advance_ms(1000);
        assert_eq!(rig.admits(1, "OPTIONS /", &PREFLIGHT), 1);
        // No browser sends these as preflights.
        assert_eq!(rig.admits(1, "OPTIONS /", &[ORIGIN]), 0);
        assert_eq!(
            rig.admits(1, "OPTIONS /", &[ORIGIN, PREFLIGHT[1], "Cookie: a=1"]),
            0
        );
    });
}

#[test]
fn a_refusal_names_the_origin_that_asked() {
    let policy = "deny = ['192.0.2.1']\nhttp = [{ name = 'r', rate = '1/h', burst = 1 }]";
    each_way(policy, |rig| {
        let allowed = |headers: &[&str]| {
            let response = rig.ask("GET /", headers);
            (
                response.status(),
                response.header("access-control-allow-origin"),
            )
        };
        assert_eq!(allowed(&[ORIGIN]), (200, String::new()));
        assert_eq!(allowed(&[ORIGIN]), (429, "https://app.example".into()));
        assert_eq!(allowed(&[]), (429, String::new()));
        let denied = allowed(&[ORIGIN, "X-Forwarded-For: 192.0.2.1"]);
        assert_eq!(denied, (403, "https://app.example".into()));
    });
}

/// Each call has a URL of its own, and so a preflight of its own.
const SCRIPT: &str = "<body><script>(async () => {
    let admitted = 0, quota, response;
    for (let call = 0; call < 40; call++) {
        response = await fetch(`http://API/${call}`, { headers: { Authorization: 'Bearer k' }, credentials: 'include' });
        if (!response.ok) break;
        admitted++, quota = response.headers.get('ratelimit');
    }
    const refusal = [response.status, response.headers.get('retry-after'), response.headers.get('ratelimit')];
    document.body.textContent = [admitted, quota, ...refusal, await response.text()].join('|');
})().catch(error => document.body.textContent = error)</script>";

#[test]
fn a_browser_uses_its_whole_plan_and_reads_the_refusal() {
    if !installed("chromium") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let keys = folder.path().join("pro.txt");
    fs::write(&keys, "k\n").unwrap();
    let policy = format!(
        "lists.pro.key_files = [{keys:?}]
         http = [
           {{ name = 'pro', per = 'header:authorization', keys = {{ 'header:authorization' = ['@pro'] }}, rate = '1/h', burst = 30 }},
           {{ name = 'no-plan', except_keys = {{ 'header:authorization' = ['@pro'] }}, rate = '60/h', burst = 10 }}]"
    );
    // The application is the API behind the proxy, and on its own port the other origin.
    let (listener, site) = loopback();
    let rig = Rig::before(site, &policy, "");
    let page = SCRIPT.replace("API", &rig.address.to_string());
    let handler = async move |method: Method| {
        let cors = [
            ("access-control-allow-origin", format!("http://{site}")),
            ("access-control-allow-credentials", "true".into()),
            ("access-control-allow-headers", "authorization".into()),
        ];
        (
            cors,
            Html(if method == Method::GET {
                page
            } else {
                String::new()
            }),
        )
    };
    let application = axum::Router::new().fallback(handler);
    listener.set_nonblocking(true).unwrap();
    thread::spawn(|| {
        block_on(async {
            axum::serve(tokio::net::TcpListener::from_std(listener)?, application).await
        })
    });

    let mut chromium = Command::new("chromium");
    chromium.arg("--virtual-time-budget=600000");
    let shown = document(
        chromium,
        &folder.path().join("profile"),
        &format!("http://{site}/"),
    );
    let expected = r#"30|"pro";r=0;t=3600|429|3600|"pro";r=0;t=3600|You have reached"#;
    assert!(shown.contains(expected), "{shown}");
}
