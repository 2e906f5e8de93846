//! What `replay` reports on logs.

use limiter_tests::{Outcome, corpus};
use serde_json::json;

use crate::{BROWSER, Desk, line, totals};

#[test]
fn a_real_shop_gives_the_exact_answers() {
    let Some(shop) = corpus("logs/shop.log") else {
        return;
    };
    for (rate, burst, refused, callers) in [
        (10, 10, 452, 33),
        (10, 20, 183, 7),
        (10, 50, 92, 1),
        (2, 60, 191, 3),
        (10, 142, 0, 0),
        (10, 141, 1, 1),
    ] {
        let desk = Desk::with_rule(&format!("rate = \"{rate}/s\"\nburst = {burst}"));
        let report = desk.json(&["replay", shop.to_str().unwrap()]);
        assert_eq!(totals(&report), [10_000, 0, refused]);
        assert_eq!(report["rules"][0]["admitted"], 10_000 - refused);
        assert_eq!(report["rules"][0]["callers_refused"], callers);
        assert_eq!(report["tiers"][0]["callers"], 605);
        assert_eq!(report["tiers"][0]["crawler_requests_refused"], 0);
    }
}

#[test]
fn an_observing_rule_shows_who_when_and_where() {
    let desk = Desk::with_rule("rate = \"1/s\"\nburst = 4\nmode = \"observe\"");
    let steady: String = (0..30)
        .map(|second| line("192.0.2.1", second, "/", "Googlebot/2.1"))
        .collect();
    let report =
        desk.replay(steady + &line("192.0.2.2", 2, "/A/?token=sesame", "\x1b[31mcurl").repeat(7));
    let rule = &report["rules"][0];
    assert_eq!(totals(&report), [37, 0, 3]);
    assert_eq!(rule["callers"][0]["caller"], "192.0.2.2");
    assert_eq!(rule["timeline"]["refused"][2], 3);
    assert_eq!(rule["paths"], json!([{"name": "/a", "refused": 3}]));
    assert_eq!(
        report["tiers"][0]["heavy_never_refused"][0]["caller"],
        "192.0.2.1"
    );
    // Spread through their second, the seven still earn no further token.
    assert_eq!(report["refused_if_spread"], 3);
    let text = desk.limiter(&["replay", "access.log"]).succeeds();
    assert!(
        text.contains("\\u{1b}[31mcurl") && !text.contains('\x1b') && !text.contains("sesame"),
        "{text}"
    );
}

#[test]
fn whole_seconds_are_said_to_overstate_bunching() {
    let report = Desk::with_rule("rate = \"10/s\"\nburst = 2")
        .replay(line("192.0.2.1", 0, "/", BROWSER).repeat(10));
    assert_eq!([&report["refused"], &report["refused_if_spread"]], [8, 0]);
}

#[test]
fn only_counted_statuses_spend_tokens() {
    let ok = line("192.0.2.1", 0, "/login", BROWSER);
    let desk = Desk::with_rule("rate = \"1/h\"\nburst = 2\ncount_status = 401");
    assert_eq!(
        totals(&desk.replay(ok.repeat(9) + &ok.replace(" 200 ", " 401 ").repeat(5))),
        [14, 0, 3]
    );
}

#[test]
fn proxies_and_missing_keys_are_pointed_out() {
    let relayed = |index| {
        line("192.0.2.1", 0, "/", BROWSER).replace('\n', &format!(" \"198.51.100.{index}\"\n"))
    };
    let (relayed, bare) = (
        (0..20).map(relayed).collect::<String>(),
        line("192.0.2.1", 0, "/", BROWSER).repeat(20),
    );
    let trust = "trusted_proxies = \"192.0.2.1\"";
    for (top, keys, log, refused, note) in [
        ("", "", &relayed, 19, "does not trust"),
        (trust, "", &relayed, 0, ""),
        (trust, "", &bare, 19, "does not say for whom"),
        ("", "", &bare, 19, "If that is a proxy"),
        (
            trust,
            "per = \"cookie:id\"",
            &relayed,
            0,
            "counts by cookie:id, which is not in the log",
        ),
        (
            trust,
            "hosts = \"shop.example\"",
            &relayed,
            0,
            "depends on the host",
        ),
        (
            "deny = \"192.0.2.0/24\"\nmode = \"observe\"",
            "",
            &bare,
            20,
            "proxy",
        ),
    ] {
        let desk = Desk::new();
        desk.write(
            "limiter.toml",
            format!("{top}\n[[http]]\nname = \"site\"\nrate = \"1/s\"\nburst = 1\n{keys}"),
        );
        let report = desk.replay(log);
        assert_eq!(report["refused"], refused, "{note}");
        assert_eq!(
            report["notes"].as_array().unwrap().len(),
            usize::from(!note.is_empty()),
            "{report}"
        );
        assert!(report["notes"].to_string().contains(note), "{report}");
    }
}
