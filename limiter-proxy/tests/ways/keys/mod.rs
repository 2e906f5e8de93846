//! Keys from the path, the host, bodies and tokens, and conditions on parameters and headers.

mod bodies;
mod tokens;

use sha2::{Digest, Sha256};

use crate::rig::{Rig, Way, each_way, each_way_with};

fn rule(keys: &str) -> String {
    format!("http = [{{ name = 'r', rate = '1/h', burst = 2, {keys} }}]")
}

#[test]
fn each_combination_of_a_key_has_a_bucket() {
    each_way(&rule("per = ['header:x-key', 'host', 'path']"), |rig| {
        let admits = |(path, key, host)| {
            let (key, host) = (format!("X-Key: {key}"), format!("Host: {host}"));
            rig.admits(3, &format!("GET {path}"), &[&key, &host])
        };
        let requests = [
            ("/a", "k", "a.example"),
            ("/b/../A/?q", "k", "A.example.:80"),
            ("/b", "k", "a.example"),
            ("/a", "K", "a.example"),
            ("/a", "k", "b.example"),
            ("/a", "", "a.example"),
            ("/b", "", "a.example"),
        ];
        assert_eq!(requests.map(admits), [2, 0, 2, 2, 2, 2, 0]);
    });
    let per = "per = ['query:user', 'subnet'], fold_case = true";
    each_way(&rule(per), |rig| {
        let admits = |(user, from)| {
            let from = format!("X-Forwarded-For: {from}");
            rig.admits(3, &format!("GET /?user={user}"), &[&from])
        };
        let requests = [
            ("ann", "192.0.2.1"),
            ("+ANN", "192.0.2.2"),
            ("bob", "192.0.2.1"),
            ("ann", "198.51.100.1"),
        ];
        assert_eq!(requests.map(admits), [2, 0, 2, 2]);
    });
}

#[test]
fn a_request_without_the_key_is_counted_skipped_or_refused() {
    for (without, statuses) in [
        ("address", [200, 200, 429]),
        ("skip", [200; 3]),
        ("refuse", [403; 3]),
    ] {
        let keys = format!("per = 'header:x-key', without_key = '{without}'");
        each_way(&rule(&keys), |rig| {
            let mut connection = rig.sees_responses().then(|| rig.connect());
            let ask = |headers| match &mut connection {
                // After a refusal, the proxy's fast path reads the connection.
                Some(connection) => connection.ask("GET /", headers).status(),
                None => rig.ask("GET /", headers).status(),
            };
            assert_eq!([&[][..], &["X-Key:"], &[]].map(ask), statuses);
            assert_eq!(rig.admits(3, "GET /", &["X-Key: k"]), 2);
            let preflight = [
                "Origin: https://a.example",
                "Access-Control-Request-Method: PUT",
            ];
            assert_eq!(rig.ask("OPTIONS /", &preflight).status(), 200);
        });
    }
}

#[test]
fn decoys_on_both_sides_of_a_key_cost_the_address() {
    each_way(&rule("per = 'query:k'"), |rig| {
        let status = |round| {
            let decoys = String::from_iter((0..9).map(|it| format!("K={round}-{it}&")));
            (rig.ask(&format!("GET /?{decoys}k=real&K={round}"), &[])).status()
        };
        assert_eq!([1, 2, 3].map(status), [200, 200, 429]);
    });
}

#[test]
fn parameters_headers_and_methods_narrow_a_rule() {
    let policy = "[[http]]
        name = 'r'
        rate = '1/h'
        burst = 99
        except_methods = ['GET']
        query = { action = ['login', 'lost*'] }
        headers = { x-client = ['', 'web'] }
        except_query = { dry = '*' }
        except_headers = { x-role = 'staff' }";
    let cases: [(&str, &[&str], bool); 13] = [
        ("POST /?action=login", &[], true),
        ("PUT /?action=LOST%70assword", &["X-Client: Web"], true),
        ("POST /?action=view&action=login", &[], true),
        ("GET /?action=login&_method=POST", &[], true),
        ("POST /?action=login&_method=GET", &[], true),
        ("POST /?action=login", &["X-Role: staff", "X-Role: x"], true),
        ("GET /?action=login", &[], false),
        ("POST /?action=logins", &[], false),
        ("POST /", &[], false),
        ("POST /?action=login", &["X-Client: app"], false),
        ("POST /?action=login&dry", &[], false),
        ("POST /?action=login&dry=1", &[], false),
        ("POST /?action=login", &["X-Role: staff"], false),
    ];
    each_way(policy, |rig| {
        for (request, headers, counts) in cases {
            assert_eq!(
                rig.counts(request, headers),
                counts,
                "{request} {headers:?}"
            );
        }
    });
}

fn sha256(key: &str) -> String {
    String::from_iter(Sha256::digest(key).iter().map(|it| format!("{it:02x}")))
}

#[test]
fn a_key_file_may_hold_digests() {
    let [first, second, third, fourth] = ["k1", "k2", "k3", "k4"].map(sha256);
    let file = format!("sha256:{first} acme\n{second},acme\n{third}  -\n{fourth}  -\n");
    let keys = rule("per = 'header:x-key', keys = { 'header:x-key' = '@plan' }");
    let policy = format!("lists.plan.key_files = ['plan.txt']\n{keys}");
    each_way_with(&[("plan.txt", &file)], &policy, |rig| {
        let admits = |key| rig.admits(3, "GET /", &[&format!("X-Key: {key}")]);
        let keys = ["k1", "k2", "k3", "k4", "k5", &first];
        assert_eq!(keys.map(admits), [2, 0, 2, 2, 3, 3]);
    });
}

#[test]
fn typed_text_names_the_bucket_that_requests_are_charged_to() {
    let rig = Rig::new(
        Way::Layer,
        "http = [{ name = 'a', per = 'form:user', rate = '1/h', burst = 9 },
                 { name = 'b', per = ['header:x-key', 'path', 'address'], rate = '1/h', burst = 9 },
                 { name = 'c', per = 'cookie:id', rate = '1/h', burst = 9 }]",
    );
    rig.ask("GET /search?user=ann", &["X-Key: k"]);
    let (engine, now) = (rig.limiter.engine(), rig.limiter.clock().now());
    for (rule, text, is_used) in [
        (0, " ANN ", Some(true)),
        (0, "bob", Some(false)),
        (1, "k + /Search/ + 127.0.0.1", Some(true)),
        (1, "k + /other + 127.0.0.1", Some(false)),
        (1, "k", None),
        (2, "127.0.0.1", Some(true)),
    ] {
        let rule = &engine.rules()[rule];
        let used = |it| {
            rule.counters()
                .read(it, limiter_http::internal::Cost(0), now)
                .used
                > 0
        };
        assert_eq!(rule.caller_named(text).map(used), is_used, "{text}");
    }
}
