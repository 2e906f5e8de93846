//! What a refusal says, and the quota on every response.

use serde_json::{Value, json};

use crate::rig::{each_way, each_way_with};

const API: &str = "http = [{ name = 'api', rate = '100/s', burst = 51, costs = { '/all' = 51 } }]";
const BROWSER: &str = "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8";

#[test]
fn a_refusal_names_the_burst_if_that_is_what_was_reached() {
    each_way(
        "http = [{ name = 'free', rate = '1000/day', burst = 5 }]",
        |rig| {
            assert_eq!(rig.admits(5, "GET /", &[]), 5);
            assert_eq!(
                rig.ask("GET /", &[]).body,
                "You have reached the \"free\" limit of 5 at once, then 1,000 a day. Try again in 87 seconds.\n"
            );
        },
    );
}

#[test]
fn a_refusal_names_the_limit_in_the_form_that_the_caller_reads() {
    const SENTENCE: &str =
        "You have reached the \"api\" limit of 100 a second. Try again in 1 second.";
    each_way(API, |rig| {
        let admitted = rig.ask("GET /", &[]);
        assert_eq!(admitted.header("ratelimit-policy"), "\"api\";q=100;w=1");
        assert_eq!(admitted.header("ratelimit"), "\"api\";r=50;t=1");
        let refusal = |accept, content_type| {
            let refusal = rig.ask("GET /all?%3Cscript%3E", &[accept, "User-Agent: <script>"]);
            assert_eq!(refusal.status(), 429);
            let headers = ["retry-after", "cache-control", "ratelimit", "content-type"];
            assert_eq!(
                headers.map(|name| refusal.header(name)),
                ["1", "no-store", "\"api\";r=50;t=1", content_type]
            );
            assert!(!format!("{refusal:?}").contains("script"));
            refusal.body
        };
        assert_eq!(
            refusal("Accept: */*", "text/plain; charset=utf-8").trim_end(),
            SENTENCE
        );
        let page = refusal(BROWSER, "text/html; charset=utf-8");
        assert!(
            page.contains("<h1>Too Many Requests</h1>") && page.contains("&quot;api&quot; limit"),
            "{page}"
        );
        let problem = refusal(
            "Accept: text/html;q=0.5, application/json",
            "application/problem+json",
        );
        let expected = json!({
            "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
            "title": "Too Many Requests",
            "status": 429,
            "detail": SENTENCE,
            "violated-policies": ["api"],
            "retry_after": 1,
        });
        assert_eq!(serde_json::from_str::<Value>(&problem).unwrap(), expected);
    });
}

#[test]
fn of_several_rules_each_shows_its_quota_and_the_longest_wait_is_given() {
    let policy = "http = [{ name = 'fast', rate = '1/100ms', burst = 1 }, { name = 'slow', rate = '1/min', burst = 1 },
                          { name = 'wide', rate = '9/day', algorithm = 'fixed-window' }]";
    each_way(policy, |rig| {
        rig.ask("GET /", &[]);
        let refusal = rig.ask("GET /", &[]);
        assert_eq!(
            refusal.header("ratelimit-policy"),
            r#""fast";q=10;w=1, "slow";q=1;w=60, "wide";q=9;w=86400"#
        );
        assert_eq!(
            refusal.header("ratelimit"),
            r#""fast";r=0;t=1, "slow";r=0;t=60, "wide";r=8;t=86400"#
        );
        assert_eq!(refusal.header("retry-after"), "60");
        assert!(refusal.body.contains("\"slow\""));
    });
}

#[test]
fn a_rule_may_word_its_own_refusal() {
    let policy = "http = [{ name = 'r', rate = '1/h', burst = 1, status = 503, message = 'Tea & <cake>.', page = 'p.html', quota_headers = 'x-ratelimit' },
                          { name = 'quiet', rate = '1/s', burst = 9, quota_headers = 'off' }]";
    each_way_with(
        &[("p.html", "\u{feff}<p>{{message}} {{retry_after}}</p>\n")],
        policy,
        |rig| {
            rig.ask("GET /", &[]);
            let refusal = rig.ask("GET /", &[BROWSER]);
            assert_eq!(
                (refusal.status(), &*refusal.body),
                (503, "<p>Tea &amp; &lt;cake&gt;. 3600</p>\n")
            );
            let headers = [
                "x-ratelimit-limit",
                "x-ratelimit-remaining",
                "x-ratelimit-reset",
                "ratelimit",
            ];
            assert_eq!(
                headers.map(|name| refusal.header(name)),
                ["1", "0", "3600", ""]
            );
            assert_eq!(
                rig.ask("GET /", &[]).body,
                "Tea & <cake>. Try again in 60 minutes.\n"
            );
        },
    );
}
