//! Advice holds on traffic that it has not seen, and a distributed scrape does not change it.

use std::fs;
use std::net::Ipv4Addr;

use limiter_tests::Outcome;
use limiter_tests::corpus;
use serde_json::{Value, json};

use crate::advise::{limits, shop};
use crate::{BROWSER, Workdir, line};

fn advise(log: &str) -> Value {
    let dir = Workdir::new();
    dir.write("log", log);
    dir.json(&["advise", "log"])
}

fn refused(advice: &Value, log: &str) -> u64 {
    let dir = Workdir::new();
    dir.write("limiter.toml", advice["toml"].as_str().unwrap());
    dir.replay(log)["refused"].as_u64().unwrap()
}

/// `addresses` callers over ten minutes. `visit` writes the lines of one, given its number.
fn many(addresses: u32, visit: impl Fn(u32, &dyn Fn(&str, &str) -> String) -> String) -> String {
    let caller = |number: u32| {
        let address = Ipv4Addr::from_bits(0xc612_0000 + 2 * number).to_string();
        let second = i64::from(number * 7 % 600);
        visit(number, &|path, agent| line(&address, second, path, agent))
    };
    (0..addresses).map(caller).collect()
}

#[test]
fn advice_from_part_of_a_real_log_holds_on_the_rest_and_stops_an_abuser() {
    let Some(shop) = corpus("logs/shop.log") else {
        return;
    };
    let shop = fs::read_to_string(shop).unwrap();
    let lines: Vec<&str> = shop.split_inclusive('\n').collect();
    let abuser: String = (0..120)
        .map(|second| line("192.0.2.66", second, "/search", BROWSER).repeat(20))
        .collect();
    for part in [0..5000, 5000..10_000, 0..3000, 3000..6000] {
        let advice = advise(&lines[part.clone()].concat());
        assert!(advice["scrape"].is_null(), "{part:?}");
        assert_eq!(refused(&advice, &shop), 0, "{part:?}");
        assert!(refused(&advice, &abuser) > 2000, "{part:?}");
    }
}

#[test]
fn less_evidence_gives_a_wider_margin() {
    let burst = |callers: u32, hours: i64| {
        let visit = |number: u32| {
            let address = Ipv4Addr::from_bits(0x6440_0000 + number).to_string();
            let second = i64::from(number) * hours * 3600 / i64::from(callers);
            line(&address, second, "/", BROWSER).repeat(if number.is_multiple_of(50) {
                20
            } else {
                5
            })
        };
        let advice = advise(&(0..callers).map(visit).collect::<String>());
        assert_eq!(advice["recommended"][0]["burst_needed"], 20);
        advice["recommended"][0]["burst"].as_u64().unwrap()
    };
    assert_eq!(
        [burst(2000, 24), burst(2000, 1), burst(150, 24)],
        [30, 60, 150]
    );
}

#[test]
fn a_scrape_is_named_and_teaches_nothing() {
    // One shopper is far heavier than the scrapers, and a little heavier than the other shoppers.
    let calm = shop() + &line("100.65.0.1", 9, "/img/7", BROWSER).repeat(35);
    let expected = limits(&advise(&calm));
    let one_page_each = many(5000, |number, get| {
        get(&format!("/product/{number}"), BROWSER)
    });
    let two_paths = many(1000, |number, get| {
        let get = |path: String| get(&path, "python-requests/2.32");
        get(format!("/search?q=sesame{number}")).repeat(4) + &get(format!("/en/shop/{number}"))
    });
    let heavy = many(250, |number, get| {
        (0..40)
            .map(|page| get(&format!("/list/{number}?p={page}"), BROWSER))
            .collect()
    });
    let one_url = many(2000, |_, get| get("/export", BROWSER));
    let false_name = many(2000, |number, get| {
        get(&format!("/item/{number}"), "ExampleBot/1.0")
    });
    for (scrape, addresses, paths) in [
        (false_name, 2000, json!(["/item/*"])),
        (one_page_each, 5000, json!(["/product/*"])),
        (two_paths, 1000, json!(["/search", "/en/shop/*"])),
        (heavy, 250, json!(["/list/*"])),
        (one_url, 2000, json!(["/export"])),
    ] {
        let advice = advise(&(scrape + &calm));
        let found = advice["scrape"]["paths"].as_array().unwrap().iter();
        assert_eq!(Value::from_iter(found.map(|it| it["name"].clone())), paths);
        assert_eq!(advice["scrape"]["addresses"], addresses, "{paths}");
        assert_eq!(limits(&advice), expected, "{paths}");
        assert_eq!(advice["streams"][0]["outlier_count"], 0, "{paths}");
        assert!(
            advice["notes"][0]
                .to_string()
                .contains("distributed scrape")
        );
        assert!(!advice.to_string().contains("sesame"));
        let toml = advice["toml"].as_str().unwrap();
        let (_, rule) = toml.split_once("name = \"scrape\"").expect(toml);
        assert!(rule.contains("action = \"challenge\""), "{toml}");
        assert!(rule.contains(&paths[0].to_string()), "{toml}");
        assert_eq!(refused(&advice, &calm), 0, "{toml}");
    }
}

#[test]
fn the_challenge_for_a_scrape_spares_posts_and_has_room_for_all_that_it_matches() {
    let page = |second| line("100.65.0.1", second, "/about", BROWSER).repeat(40);
    let calm = shop() + &String::from_iter((0..10).map(page));
    for (scraped, has_paths) in [("/hats,caps/", false), ("/blue-hat-", true)] {
        let scrape = many(5000, |number, get| {
            get(&format!("{scraped}{number}"), BROWSER)
        });
        let advice = advise(&(scrape + &calm));
        let toml = advice["toml"].as_str().unwrap();
        let (_, rule) = toml.split_once("name = \"scrape\"").expect(toml);
        assert!(rule.contains(r#"methods = ["GET", "HEAD"]"#), "{toml}");
        assert_eq!(rule.contains("\npaths"), has_paths, "{toml}");
        // Either way it counts `/about`, and must have room for it.
        let minute = &advice["scrape"]["recommended"]["busiest_minute"];
        assert!(minute.as_u64() >= Some(400), "{toml}");
    }
}

#[test]
fn the_challenge_for_a_scrape_leaves_out_whom_the_policy_s_own_do() {
    let dir = Workdir::with_rule(
        "paths = '/search'\nper = 'total'\nrate = '9/s'\nburst = 9\naction = 'challenge'\nexcept = '192.0.2.0/24'",
    );
    dir.write(
        "log",
        many(5000, |number, get| get(&format!("/item/{number}"), BROWSER)) + &shop(),
    );
    let toml = dir.limiter(&["advise", "--toml", "log"]).succeeds();
    let (_, rule) = toml.split_once("name = \"scrape\"").expect(&toml);
    assert!(rule.contains(r#"except = ["192.0.2.0/24"]"#), "{toml}");
}

#[test]
fn a_scrape_is_found_on_a_site_without_static_files() {
    let customers: String = (0..40)
        .map(|host| line(&format!("100.64.0.{host}"), host, "/", BROWSER).repeat(12))
        .collect();
    let scrape = many(3000, |number, get| get(&format!("/item/{number}"), BROWSER));
    let advice = advise(&(scrape + &customers));
    assert_eq!(advice["scrape"]["addresses"], 3000);
    assert_eq!(limits(&advice), limits(&advise(&customers)));
}

#[test]
fn many_light_customers_are_no_scrape_and_make_no_outliers() {
    let calm = shop() + &line("100.65.0.1", 9, "/img/7", BROWSER).repeat(35);
    let item = |number| format!("/api/items/{number}");
    let flash_crowd = many(3000, |number, get| {
        get(&format!("/sale/{}", number % 30), BROWSER) + &get("/img/7", BROWSER)
    });
    let app = many(3000, |number, get| get(&item(number), "okhttp/4.12"));
    let writers = many(3000, |number, get| {
        get(&item(number), BROWSER).replace("GET", "PUT")
    });
    let feed_readers = many(500, |_, get| get("/feed.xml", "Reader/1"));
    let image_links = many(10_000, |_, get| get("/img/7", BROWSER));
    for crowd in [flash_crowd, app, writers, feed_readers, image_links] {
        let advice = advise(&(crowd + &calm));
        assert!(advice["scrape"].is_null(), "{}", advice["scrape"]);
        assert_eq!(advice["streams"][0]["outlier_count"], 0);
        assert_eq!(advice["outcome"]["refused"], 0);
    }
}
