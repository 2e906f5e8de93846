//! `jwt:CLAIM`

use limiter_tests::jwt;
use serde_json::{Value, json};

use crate::rig::{Rig, START, each_way_with};

const SECRET: &str = "a secret that only these tests use";

fn bearer(claims: Value) -> String {
    format!("Authorization: Bearer {}", jwt(SECRET, &claims))
}

fn with_jwt(policy: &str, test: impl Fn(&Rig)) {
    let files = [
        ("secret", SECRET),
        ("other", "x"),
        ("pro.txt", "t1 acme\nt2 acme"),
    ];
    each_way_with(&files, &format!("jwt.key_file = 'secret'\n{policy}"), test);
}

#[test]
fn a_refreshed_token_keeps_its_bucket_and_a_forged_one_has_none() {
    let policy = "http = [{ name = 'r', per = 'jwt:/org/id', rate = '1/h', burst = 2 }]";
    with_jwt(policy, |rig| {
        let admits = |header: String| rig.admits(3, "GET /", &[&header]);
        let of = |id: Value, serial| json!({ "org": { "id": id }, "jti": serial });
        let forged = |id| format!("Authorization: Bearer {}", jwt("guess", &of(id, 1)));
        let headers = [
            forged(json!(7)),
            forged(json!(8)),
            bearer(of(json!(7), 1)),
            bearer(of(json!("7"), 2)),
            bearer(of(json!(7), 3)) + ", Bearer a.b.c",
            bearer(of(json!(8), 1)),
            bearer(json!({ "sub": "without the claim" })),
        ];
        assert_eq!(headers.map(admits), [2, 0, 2, 0, 0, 2, 0]);
        let many = "Authorization: Bearer a.a.a b.b.b c.c.c d.d.d e.e.e";
        assert_eq!(rig.ask("GET /", &[many]).status(), 400);
    });
}

#[test]
fn a_token_counts_only_from_its_issuer_for_its_audience_and_in_its_time() {
    let policy = "jwt.issuer = 'https://id.example'\njwt.audience = ['api', 'web']
        http = [{ name = 'r', per = 'jwt:sub', without_key = 'refuse', rate = '1/h', burst = 99 }]";
    with_jwt(policy, |rig| {
        let now = START.as_secs();
        let status = |(name, value): (&str, Value)| {
            let mut claims = json!({ "sub": "ann", "iss": "https://id.example", "aud": "api" });
            claims[name] = value;
            rig.ask("GET /", &[&bearer(claims)]).status()
        };
        let timed = || [("exp", json!(now + 60)), ("nbf", json!(now + 60))].map(status);
        assert_eq!(timed(), [200, 401]);
        rig.advance_ms(60_000);
        assert_eq!(timed(), [401, 200]);
        assert_eq!(status(("aud", json!(["mail", "web"]))), 200);
        let wrong = [
            ("aud", json!("mail")),
            ("aud", Value::Null),
            ("iss", json!("https://id.example.net")),
            ("exp", json!("never")),
        ];
        assert_eq!(wrong.map(status), [401; 4]);
        assert_eq!(rig.ask("GET /", &[]).header("www-authenticate"), "Bearer");

        assert_eq!(status(("jti", json!(1))), 200);
        rig.reload(&format!("jwt.key_file = 'other'\n{policy}"));
        assert_eq!(status(("jti", json!(1))), 401);
    });
}

#[test]
fn a_claim_selects_the_plan() {
    let policy = "jwt.token = 'cookie:session'
        lists.pro.key_files = ['pro.txt']
        [[http]]
        name = 'pro'
        per = 'jwt:tenant'
        keys = { 'jwt:roles' = ['pro', 'staff'], 'jwt:tenant' = '@pro' }
        rate = '1/h'
        burst = 3
        [[http]]
        name = 'free'
        per = 'jwt:tenant'
        except_keys = { 'jwt:roles' = ['pro', 'staff'], 'jwt:tenant' = '@pro' }
        rate = '1/h'
        burst = 1";
    with_jwt(policy, |rig| {
        let admits = |(secret, tenant, roles): (&str, &str, Value)| {
            let token = jwt(secret, &json!({ "tenant": tenant, "roles": roles }));
            rig.admits(4, "GET /", &[&format!("Cookie: session={token}")])
        };
        let callers = [
            (SECRET, "a", json!("pro")),
            (SECRET, "b", json!(["user", "staff"])),
            (SECRET, "c", json!(["user"])),
            (SECRET, "t1", json!([])),
            (SECRET, "t2", json!([])),
            ("guess", "d", json!("pro")),
        ];
        assert_eq!(callers.map(admits), [3, 3, 1, 3, 0, 1]);
    });
}

#[test]
fn a_respelled_signature_keeps_its_bucket() {
    let policy =
        "http = [{ name = 'r', per = 'jwt:sub', without_key = 'skip', rate = '1/h', burst = 1 }]";
    with_jwt(policy, |rig| {
        let header = bearer(json!({ "sub": "ann" }));
        assert_eq!(rig.admits(2, "GET /", &[&header]), 1);
        let (start, end) = header.split_at(header.len() - 9);
        for junk in ["!!!!", ",,,,", "    "] {
            for respelled in [format!("{start}{junk}{end}"), format!("{header}{junk}")] {
                assert_eq!(rig.admits(1, "GET /", &[&respelled]), 0, "{respelled}");
            }
        }
    });
}

#[test]
fn a_sampled_refusal_says_why_its_token_did_not_count() {
    let policy = "jwt.issuer = 'id'\njwt.audience = 'api'
        http = [
            { name = 'strict', paths = ['/a'], per = 'jwt:sub', without_key = 'refuse', rate = '1/h', burst = 1 },
            { name = 'lenient', paths = ['/b'], per = 'jwt:sub', rate = '1/h', burst = 1 }]";
    with_jwt(policy, |rig| {
        let cause = |request, header: &str| {
            rig.ask(request, &[header]);
            rig.limiter.take_samples().pop().unwrap().cause
        };
        let with = |name: &str, value| {
            let mut claims = json!({ "sub": "ann", "iss": "id", "aud": "api" });
            claims[name] = value;
            bearer(claims)
        };
        let (now, valid) = (START.as_secs(), with("jti", json!(1)));
        for (header, expected) in [
            ("X: 1".to_owned(), "no token"),
            (valid.replace('.', ".e30"), "no key"),
            (with("iss", json!("other")), "`issuer`"),
            (with("aud", json!("other")), "`audience`"),
            (with("exp", json!(now)), "has expired"),
            (with("nbf", json!(now + 1)), "not valid yet"),
            (with("exp", json!("never")), "not a number"),
            (with("sub", Value::Null), "lacks the claim"),
        ] {
            let said = cause("GET /a", &header).unwrap();
            assert!(said.contains(expected), "{said}");
        }
        assert_eq!([(); 2].map(|()| cause("GET /a", &valid)), [None, None]);
        // Counted by address, and admitted once.
        let expired = with("exp", json!(now));
        assert_eq!(cause("GET /b", &expired), None);
        assert_eq!(cause("GET /b", &expired).unwrap(), "its token has expired");
    });
}
