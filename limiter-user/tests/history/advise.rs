//! What `advise` recommends from logs, and that it keeps its word.

use std::fs;
use std::process::Command;

use limiter_tests::browser::document;
use limiter_tests::{Outcome, corpus, installed};
use serde_json::Value;

use crate::{BROWSER, Workdir, line};

/// Three hundred shoppers, a crawler on forty addresses, and a subnet that hides being one.
pub fn shop() -> String {
    let mut log = String::new();
    for shopper in 0..300_i64 {
        let address = format!("100.64.{}.{}", shopper / 2, shopper % 2);
        for page in 0..=shopper % 4 {
            let second = 2 * shopper + 7 * page;
            log += &line(&address, second, &format!("/product/{page}"), BROWSER);
            log += &line(&address, second, "/img/7", BROWSER).repeat(shopper as usize % 12);
            log += &line(&address, second, "/Site.CSS?v=2", BROWSER);
        }
    }
    for second in 0..600 {
        log += &line(
            &format!("198.51.100.{}", second % 40),
            second,
            "/filter",
            "Mozilla/5.0 (compatible; ExampleBot/1.0)",
        );
        log += &line(
            &format!("203.0.113.{}", second % 50),
            second,
            "/filter",
            BROWSER,
        );
    }
    log
}

fn abuser() -> String {
    (100..160)
        .map(|second| line("192.0.2.66", second, "/search", "curl/8").repeat(40))
        .collect()
}

pub fn limits(advice: &Value) -> Vec<String> {
    let rules = advice["recommended"].as_array().unwrap().iter();
    rules
        .map(|rule| format!("{} {} {}", rule["name"], rule["rate"], rule["burst"]).replace('"', ""))
        .collect()
}

/// Adopts the advice, and replays the same log through it.
fn adopt(dir: &Workdir, log: &str) -> (Value, Value) {
    let advice = dir.json(&["advise", log]);
    dir.write(
        "limiter.toml",
        dir.limiter(&["advise", log, "--toml"]).succeeds(),
    );
    dir.limiter(&["check"]).succeeds();
    let replay = dir.json(&["replay", log]);
    assert_eq!(replay["refused"], advice["outcome"]["refused"]);
    assert_eq!(replay["rules"], advice["outcome"]["rules"]);
    (advice, replay)
}

#[test]
fn an_abuser_does_not_set_the_limit_and_is_the_only_one_refused() {
    let dir = Workdir::new();
    dir.write("calm", shop());
    dir.write("abused", shop() + &abuser());
    let calm = dir.json(&["advise", "calm"]);
    assert_eq!(calm["outcome"]["refused"], 0);
    let (advice, replay) = adopt(&dir, "abused");
    assert_eq!(limits(&advice), limits(&calm));
    assert_eq!(
        limits(&advice),
        ["site 2/s 60", "pages 1/s 10", "crawler-examplebot 5/s 10"]
    );
    assert_eq!(advice["streams"][0]["outliers"][0]["caller"], "192.0.2.66");
    assert_eq!(replay["tiers"][0]["callers_refused"], 1);
    assert!(replay["refused"].as_u64() > Some(2000));
}

#[test]
fn static_paths_and_spread_crawlers_are_found() {
    let dir = Workdir::new();
    dir.write("log", shop());
    let advice = dir.json(&["advise", "log"]);
    assert!(
        advice["toml"]
            .as_str()
            .unwrap()
            .contains(r#"except_paths = ["/img/*", "*.css"]"#)
    );
    assert_eq!(advice["crawlers"][0]["addresses"], 40);
    assert_eq!(advice["crawling_subnets"].as_array().unwrap().len(), 1);
    assert_eq!(advice["crawling_subnets"][0]["subnet"], "203.0.113.0/24");
}

#[test]
fn the_users_policy_is_kept_and_taking_advice_twice_changes_nothing() {
    let dir = Workdir::new();
    dir.write("log", shop() + &abuser());
    let sign_in =
        "# Mine.\n[[http]]\nname = \"site\"\npaths = \"/login\"\nrate = \"5/min\"\nburst = 5\n";
    let guess = "[[http]]\nname = \"guess\"\nrate = \"1/s\"\nburst = 1\nmessage = \"Slow down\"\n";
    dir.write(
        "limiter.toml",
        format!("allow = \"192.0.2.66\"\n\n{sign_in}\n{guess}"),
    );
    let (advice, replay) = adopt(&dir, "log");
    let policy = fs::read_to_string(dir.path("limiter.toml")).unwrap();
    assert!(
        policy.contains(sign_in) && policy.contains("Slow down"),
        "{policy}"
    );
    assert_eq!(limits(&advice)[0], "guess 2/s 60");
    assert_eq!(
        [&replay["refused"], &advice["streams"][0]["outlier_count"]],
        [0, 0]
    );
    assert_eq!(dir.limiter(&["advise", "log", "--toml"]).succeeds(), policy);
}

#[test]
fn since_counts_back_from_the_end_of_the_files() {
    let dir = Workdir::new();
    let hours: String = (0..48)
        .map(|hour| line("192.0.2.1", hour * 3600, "/", BROWSER))
        .collect();
    dir.write("log", hours + &abuser());
    let advice = dir.json(&["advise", "log", "--since", "1d"]);
    assert_eq!(
        [
            &advice["read"],
            &advice["streams"][0]["events"],
            &advice["streams"][0]["callers"]
        ],
        [25, 25, 1]
    );
    assert!(
        dir.limiter(&["advise"])
            .fails_with(1)
            .contains("has observed no traffic")
    );
}

#[test]
fn on_a_real_shop_the_ladder_and_the_prediction_hold() {
    let Some(shop) = corpus("logs/shop.log") else {
        return;
    };
    let (dir, shop) = (Workdir::new(), shop.to_str().unwrap());
    let (advice, _) = adopt(&dir, shop);
    let guess = &advice["usual_guess"];
    assert_eq!(
        [&guess["refused"], &guess["refused_without_static_paths"]],
        [452, 0]
    );
    let ladder = advice["streams"][0]["ladder"].as_array().unwrap();
    let rung = ladder.iter().find(|rung| rung["rate"] == "10/s").unwrap();
    assert_eq!(rung["nobody"], 142);
    let refused_at = |burst: u64| {
        let replay = Workdir::with_rule(&format!("rate = \"10/s\"\nburst = {burst}"))
            .json(&["replay", shop]);
        replay["rules"][0]["callers_refused"].as_u64().unwrap()
    };
    // One in a hundred of its 605 callers is six.
    let burst = rung["one_in_100"].as_u64().unwrap();
    assert!(refused_at(burst) <= 6 && refused_at(burst - 1) > 6);
}

#[test]
fn the_page_stands_alone_and_a_logs_text_stays_text() {
    let dir = Workdir::new();
    dir.write(
        "log",
        shop() + "<img src=x onerror=alert(1)><script>document.title=1</script>\n",
    );
    assert!(
        dir.limiter(&["advise", "--html", "log", "log"])
            .fails_with(1)
            .contains("overwrite")
    );
    dir.limiter(&["advise", "log", "--html", "advice.html"])
        .succeeds();
    if !installed("chromium") {
        return;
    }
    let url = format!("file://{}", dir.path("advice.html").display());
    let page = document(Command::new("chromium"), &dir.path("chromium"), &url);
    assert_eq!(page.matches("<svg").count(), 4);
    assert!(page.contains("&lt;img src=x") && page.contains("examplebot"));
    assert!(
        ["<img", "<script", "<link", "url("]
            .iter()
            .all(|tag| !page.contains(tag))
    );
}
