//! `form:FIELD` and `json:/POINTER`

use std::io::Write;

use limiter_tests::http::{App, Message, head};

use crate::rig::{Rig, Way, each_way, each_way_with, loopback};

const FORM: &str = "Content-Type: application/x-www-form-urlencoded";
const JSON: &str = "Content-Type: application/json";
const MULTIPART: &str = "Content-Type: multipart/form-data; boundary=B";

fn rule(keys: &str) -> String {
    format!("http = [{{ name = 'r', paths = ['/login'], rate = '1/h', {keys} }}]")
}

/// Through the ways in that see bodies.
fn inline(policy: &str, test: impl Fn(&Rig)) {
    each_way(policy, |rig| _ = rig.sees_responses().then(|| test(rig)));
}

fn post(rig: &Rig, target: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Message {
    let length = format!("Content-Length: {}", body.as_ref().len());
    let mut connection = rig.connect();
    let head = head(&format!("POST {target}"), &[headers, &[&length]].concat());
    let request = [head.as_bytes(), body.as_ref()].concat();
    connection.0.get_mut().write_all(&request).unwrap();
    connection.response()
}

fn chunked(chunks: &[&str]) -> String {
    let chunks = chunks
        .iter()
        .map(|it| format!("{:x}\r\n{it}\r\n", it.len()));
    head("POST /login", &[FORM, "Transfer-Encoding: chunked"]) + &String::from_iter(chunks)
}

fn part(head: &str, value: &str) -> String {
    format!("--B\r\nContent-Disposition: form-data; {head}\r\n\r\n{value}\r\n")
}

fn parts(head: &str, value: &str) -> String {
    part("name=\"file\"; filename=\"name=a\"", "\r\n\r\n") + &part(head, value) + "--B--\r\n"
}

#[test]
fn every_spelling_that_an_application_reads_is_one_account() {
    let named = "name=\"user[name]\"";
    let windows = format!("{FORM}; charset=windows-1252");
    let latin_1 = format!("{FORM}; charset=ISO-8859-1");
    let quoted = "Content-Type: Multipart/Form-Data; charset=utf-8; boundary=\"B\"";
    let requests: &[(&str, &str, &str)] = &[
        ("", FORM, "user[name]=admin&password=x"),
        ("", FORM, "user%5Bname%5D=+ADMIN%0D%0A"),
        ("", FORM, "user[name]=%EF%BD%81dm%C3%ADn%E2%80%8B"),
        ("", FORM, "user[name]=admin&user[name]=first"),
        ("", FORM, "user[name]=last&user[name]=admin"),
        ("", FORM, "a=1;user[name]=admin;b=2"),
        ("", FORM, "user[name]=admin;b=2"),
        ("", FORM, "a&[user][name=admin"),
        ("", FORM, "+user[name]junk=admin"),
        ("", FORM, "user[name][]=admin"),
        ("", FORM, "User.Name%00x=admin"),
        ("", &latin_1, "user[name]=%A0%AAdmin"),
        ("", &windows, "user[name]=admin"),
        ("", "X-No-Type: 1", "user[name]=admin"),
        ("?user[name]=admin", FORM, "user[name]=decoy"),
        ("?user[name]=admin", FORM, ""),
        ("", MULTIPART, &parts(named, " Admin")),
        ("", quoted, &parts("NAME = user[name]", "admin")),
        ("", MULTIPART, &parts("name=\"\\user[name]\"", "admin")),
        ("", MULTIPART, &parts("name=a; name='user[name]'", "admin")),
        ("", JSON, r#"{"user":{"name":"admin"},"name":"x"}"#),
        ("", JSON, r#"{"u\u0073er":{"NAME":"\u0061dmin"}}"#),
        (
            "",
            JSON,
            r#"{"uſer":{"name":"admin","name":"one"},"user":1}"#,
        ),
        ("", JSON, r#"[{"user":{"name":["two","admin"]}}]"#),
        ("", JSON, "\u{feff} {\"user\":{\"name\":\"admin\"}}\n"),
        (
            "",
            "Content-Type: image/png",
            r#"{"user":{"name":"admin"}}"#,
        ),
        ("", FORM, r#"{"user":{"name":"admin"},"":"&user[name]=y&"}"#),
    ];
    for per in ["form:user[name]", "json:/user/name"] {
        inline(&rule(&format!("per = '{per}', burst = 50")), |rig| {
            for (used, (query, kind, body)) in (1..).zip(requests) {
                let answer = post(rig, &format!("/login{query}"), &[kind], body);
                let expected = format!("\"r\";r={};t=3600", 50 - used);
                assert_eq!(answer.header("ratelimit"), expected, "{per} {kind} {body}");
                assert_eq!(rig.app.seen().pop().unwrap().body, *body);
            }
            for other in ["user[name]=admin2", "user[names]=admin"] {
                let quota = post(rig, "/login", &[FORM], other).header("ratelimit");
                assert_eq!(quota, "\"r\";r=49;t=3600", "{other}");
            }
        });
    }
}

#[test]
fn a_body_that_cannot_be_read_for_certain_is_refused_and_charges_nothing() {
    let good = parts("name=user", "admin");
    let with_header = |line| parts(&format!("name=user\r\n{line}"), "YWRtaW4=");
    let utf_16 = "{\"user\":\"admin\"}".replace("", "\0");
    let many = String::from_iter((0..9).map(|it| format!("user={it}&")));
    let requests: &[(&[&str], &str, u16)] = &[
        (&[FORM], &format!("x={}&user=admin", "x".repeat(8000)), 413),
        (&[FORM, "Content-Encoding: gzip"], "user=decoy", 415),
        (
            &[&format!("{FORM}; charset=windows-1252")],
            "user=%8Aa",
            415,
        ),
        (&[&format!("{FORM}; charset=utf-7")], "user=+AGE-dmin", 415),
        (&[&format!("{FORM}; charset*=''utf-7")], "user=a", 415),
        (&["Content-Type: text/xml"], "<user>admin</user>", 415),
        (&[FORM, JSON], "user=admin", 400),
        (&[JSON, "Connection: content-type"], r#"["&user=a&"]"#, 400),
        (&[FORM], &many, 400),
        (&[FORM], &format!("user=admin{}", "+".repeat(5000)), 400),
        (&[JSON], r#"{"user":"admin","x":NaN}"#, 400),
        (&[FORM], r#"{"user":"admin"} trailing"#, 400),
        (&[FORM], r#"/* */{"user":"admin"}"#, 400),
        (&[FORM], &utf_16, 400),
        (&[JSON], r#"{"user":{"$regex":"^admin"}}"#, 400),
        (&[JSON], &"[".repeat(5000), 400),
        (&[&format!("{MULTIPART}; boundary=C")], &good, 400),
        (&[MULTIPART], &good.replace("\r\n", "\n"), 400),
        (&[MULTIPART], &good.replace("--B--", ""), 400),
        (&[MULTIPART], good.trim_start_matches("--B"), 400),
        (&[MULTIPART], &(good.clone() + &good), 400),
        (&[MULTIPART], &parts("na\r\n me=user", "admin"), 400),
        (&[MULTIPART], &parts("name*=utf-8''user", "admin"), 415),
        (
            &[MULTIPART],
            &with_header("Content-Transfer-Encoding: base64"),
            415,
        ),
        (
            &[MULTIPART],
            &with_header("Content-Type: text/plain; charset=utf-16"),
            415,
        ),
    ];
    let keys = "per = 'json:/user', without_key = 'skip', max_key_body = '8kB', burst = 1";
    inline(&rule(keys), |rig| {
        for (headers, body, status) in requests {
            let answer = post(rig, "/login", headers, body);
            assert_eq!(answer.status(), *status, "{headers:?} {body:.99}");
        }
        assert_eq!(post(rig, "/login", &[FORM], b"user=\xa0a").status(), 400);
        let long = chunked(&["x=", &"x".repeat(8000)]);
        assert_eq!(rig.connect().send(&long).response().status(), 413);
        assert!(rig.app.seen().is_empty());
        assert_eq!(post(rig, "/login", &[MULTIPART], &good).status(), 200);
        assert_eq!(post(rig, "/login", &[MULTIPART], &good).status(), 429);
        assert_eq!(post(rig, "/other", &[JSON], "[".repeat(9000)).status(), 200);
    });
}

#[test]
fn a_body_in_pieces_is_read_whole_and_its_connection_goes_on() {
    inline(&rule("per = 'form:user', burst = 2"), |rig| {
        let mut connection = rig.connect();
        let expecting = [FORM, "Expect: 100-continue", "Content-Length: 8"];
        connection.send(&head("POST /login", &expecting));
        assert_eq!(connection.response().status(), 100);
        assert_eq!(connection.send("user=ann").response().status(), 200);
        let request = chunked(&["us", "er=a", "nn"]) + "0\r\n\r\n";
        let statuses = [(); 3].map(|()| connection.send(&request).response().status());
        assert_eq!(statuses, [200, 429, 429]);
        assert_eq!(connection.ask("GET /login?user=ann", &[]).status(), 429);
        assert_eq!(connection.ask("GET /login?user=ann", &[]).status(), 429);
        assert_eq!(connection.ask("GET /login", &[]).status(), 200);
        assert_eq!(rig.app.seen()[1].body, "user=ann");
    });
}

#[test]
fn an_observing_rule_passes_on_what_it_would_refuse() {
    let keys = "per = 'form:user', mode = 'observe', max_key_body = '10B', burst = 2";
    inline(&rule(keys), |rig| {
        let pieces = ["user=", "ann&note=", "a", "b"];
        let request = chunked(&pieces) + "0\r\n\r\n";
        assert_eq!(rig.connect().send(&request).response().status(), 200);
        assert_eq!(post(rig, "/login", &[FORM], pieces.concat()).status(), 200);
        let bodies = Vec::from_iter(rig.app.seen().into_iter().map(|it| it.body));
        assert_eq!(bodies, [pieces.concat(), pieces.concat()]);
        assert_eq!(rig.limiter.engine().rules()[0].counts().would_refuse, 2);
    });
}

#[test]
fn a_body_that_stalls_is_refused() {
    let (listener, upstream) = loopback();
    let app = App::serve(listener);
    let policy = rule("per = 'form:user', burst = 2");
    let rig = Rig::before(upstream, &policy, "client_timeout = '1s'");
    let answer = rig.connect().send(&chunked(&["user=a"])).response();
    assert_eq!((answer.status(), app.seen().len()), (408, 0));
}

#[test]
fn a_listed_account_is_found_in_any_case() {
    let keys = rule("per = 'form:user', keys = { 'form:user' = '@staff' }, burst = 1");
    let policy = format!("lists.staff.key_files = ['staff.txt']\n{keys}");
    each_way_with(&[("staff.txt", "Ann\n")], &policy, |rig| {
        if rig.sees_responses() {
            let status = |body| post(rig, "/login", &[FORM], body).status();
            let bodies = ["user=aNN", "user=Ann", "user=bob", "user=bob", "{"];
            assert_eq!(bodies.map(status), [200, 429, 200, 200, 400]);
        }
    });
}

#[test]
fn the_decision_endpoint_counts_by_address() {
    let policy = rule("per = 'form:user', without_key = 'refuse', burst = 2");
    let rig = Rig::new(Way::Decide, &policy);
    let status = |user| rig.ask(&format!("POST /login?user={user}"), &[]).status();
    assert_eq!(["a", "b", "c"].map(status), [200, 200, 429]);
}

#[test]
fn a_body_is_not_awaited_once_another_rule_refuses() {
    let policy = "http = [
        { name = 'account', per = 'form:user', without_key = 'refuse', rate = '1/h', burst = 9 },
        { name = 'address', rate = '1/h', burst = 1 }]";
    inline(policy, |rig| {
        let statuses = [(); 2].map(|()| post(rig, "/login", &[FORM], "user=ann").status());
        assert_eq!(statuses, [200, 429]);
        let stalled = head("POST /login", &[FORM, "Content-Length: 100000"]);
        let answer = rig.connect().send(&stalled).response();
        assert_eq!(
            (answer.status(), &*answer.header("retry-after")),
            (429, "3600")
        );
    });
}

#[test]
fn the_decision_endpoint_leaves_out_a_rule_whose_listed_keys_are_in_the_body() {
    let keys = rule("per = 'form:user', keys = { 'form:user' = '@staff' }, burst = 1");
    let policy = format!("lists.staff.key_files = ['staff.txt']\n{keys}");
    each_way_with(&[("staff.txt", "ann\n")], &policy, |rig| {
        assert_eq!(
            rig.counts("POST /login?user=ann", &[]),
            rig.sees_responses()
        );
    });
}

#[test]
fn a_sampled_refusal_says_what_was_wrong_with_its_body() {
    let policy = rule("burst = 9, per = 'json:/user', max_key_body = '1kB'");
    inline(&policy, |rig| {
        let cause = |body: &str| {
            post(rig, "/login", &[JSON], body);
            rig.limiter.take_samples().pop().unwrap().cause
        };
        assert_eq!(cause(r#"{"user":"ann"}"#), None);
        assert_eq!(cause("{").unwrap(), "its body is malformed");
        assert!(cause(&" ".repeat(2000)).unwrap().contains("max_key_body"));
    });
}
