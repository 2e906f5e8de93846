//! `action = "challenge"`

mod other_pages;

use std::process::Command;

use limiter_tests::browser::browse;
use limiter_tests::http::Message;
use limiter_tests::{Redis, eventually, installed};
use sha2::{Digest, Sha256};

use crate::rig::{Rig, Way, block_on, each_way, each_way_with};
use crate::rooms::room;

const HTML: &str = "Accept: text/html,*/*;q=0.8";

fn policy(rate: &str, burst: u32, keys: &str) -> String {
    format!(
        "[[http]]\nname = 'search'\nper = 'total'\nrate = '{rate}'\nburst = {burst}\n\
         action = 'challenge'\ndifficulty = 4\n{keys}"
    )
}

fn slow(keys: &str) -> String {
    policy("1/d", 2, &format!("pass_burst = 3\n{keys}"))
}

fn drain(rig: &Rig) {
    while rig.ask("GET /", &[]).status() == 200 {}
}

fn is_challenge(response: &Message) -> bool {
    response.status() == 429 && response.header("set-cookie").starts_with("limiter-pass=02")
}

#[derive(Clone, Default)]
struct Browser {
    cookie: String,
    mark: String,
    from: &'static str,
}

impl Browser {
    fn load(&mut self, rig: &Rig) -> Message {
        let cookie = format!("Cookie: theme=dark; {}; {}", self.mark, self.cookie);
        let from = format!("X-Forwarded-For: {}", self.from);
        let headers = [HTML, &cookie, &from];
        let response = rig.ask("GET /", &headers[..2 + usize::from(!self.from.is_empty())]);
        if let Some((cookie, _)) = response.header("set-cookie").split_once(';') {
            self.cookie = cookie.to_owned();
        }
        response
    }

    fn fetch(&mut self, rig: &Rig) -> u16 {
        let response = rig.ask("POST /api", &[&format!("Cookie: {}", self.cookie)]);
        if let Some((mark, _)) = response.header("set-cookie").split_once(';') {
            assert!(mark.starts_with("limiter-refused="), "{mark}");
            self.mark = mark.to_owned();
        }
        response.status()
    }

    fn fetch_until_refused(&mut self, rig: &Rig) -> usize {
        (0..).take_while(|_| self.fetch(rig) == 200).count()
    }

    fn difficulty(&self) -> u32 {
        u32::from_str_radix(&self.cookie["limiter-pass=02".len()..][..2], 16).unwrap()
    }

    /// Gets a challenge, and answers it rightly or wrongly.
    fn answer(&mut self, rig: &Rig, rightly: bool) {
        assert!(is_challenge(&self.load(rig)));
        let signature = u128::from_str_radix(&self.cookie[self.cookie.len() - 32..], 16).unwrap();
        let solves = |counter: &u32| {
            let hash =
                Sha256::digest([&signature.to_be_bytes()[..], &counter.to_be_bytes()].concat());
            u32::from_be_bytes(*hash.first_chunk().unwrap()).leading_zeros() >= self.difficulty()
        };
        let counter = (0..).find(|counter| solves(counter) == rightly).unwrap();
        self.cookie += &format!(".{counter}");
    }

    /// Hands in a solution, and gives the response that the person then sees.
    fn redeem(&mut self, rig: &Rig) -> Message {
        let response = self.load(rig);
        match response.body.contains("<script>location.reload()") {
            true => self.load(rig),
            false => response,
        }
    }

    fn with_pass(rig: &Rig) -> Self {
        let mut browser = Self::default();
        browser.answer(rig, true);
        assert_eq!(browser.redeem(rig).status(), 200);
        browser
    }

    fn pages(&self, rig: &Rig, times: usize) -> usize {
        let statuses = (0..times).map(|_| self.clone().load(rig).status());
        statuses.filter(|status| *status == 200).count()
    }
}

#[test]
fn only_a_page_load_past_the_limit_is_challenged() {
    each_way(&slow(""), |rig| {
        assert_eq!(rig.admits(2, "GET /", &[HTML]), 2);
        let page = rig.ask("GET /?q=sesame", &[HTML]);
        assert!(
            is_challenge(&page) && !page.body.contains("sesame"),
            "{page:?}"
        );
        assert_eq!(page.header("cache-control"), "no-store");
        for (request, headers) in [
            ("GET /", &["Accept: application/json"][..]),
            ("GET /", &["Accept: image/png,*/*"]),
            ("GET /", &[HTML, "Sec-Fetch-Dest: empty"]),
            ("POST /", &[HTML]),
        ] {
            let refusal = rig.ask(request, headers);
            assert_eq!(refusal.status(), 429);
            assert!(refusal.header("set-cookie").starts_with("limiter-refused="));
            assert!(refusal.body.contains("limit of 1 a day"), "{refusal:?}");
        }
    });
}

#[test]
fn a_pass_has_its_own_bucket_and_expires() {
    each_way(&slow("pass_for = '10min'"), |rig| {
        drain(rig);
        let (mut first, second) = (Browser::with_pass(rig), Browser::with_pass(rig));
        assert_eq!([first.pages(rig, 9), second.pages(rig, 9)], [2, 2]);
        let refusal = first.load(rig);
        assert!(!is_challenge(&refusal));
        assert_eq!(refusal.header("retry-after"), "1");
        assert_eq!(rig.limiter.engine().rules()[0].counts().admitted, 8);
        rig.advance_ms(599_000);
        rig.reload(&slow("pass_for = '10min'"));
        assert_eq!(first.pages(rig, 9), 3);
        rig.advance_ms(1000);
        assert!(is_challenge(&first.load(rig)));
    });
}

#[test]
fn a_solution_is_good_once_and_only_if_right_and_recent() {
    each_way(&slow(""), |rig| {
        drain(rig);
        let [mut right, mut wrong, mut late, mut edited] =
            [true, false, true, false].map(|rightly| {
                let mut browser = Browser::default();
                browser.answer(rig, rightly);
                browser
            });
        let mut copy = right.clone();
        assert_eq!(right.redeem(rig).status(), 200);
        edited
            .cookie
            .replace_range("limiter-pass=02".len().."limiter-pass=0204".len(), "00");
        for browser in [&mut copy, &mut wrong, &mut edited] {
            assert!(is_challenge(&browser.load(rig)));
        }
        rig.advance_ms(300_000);
        assert!(is_challenge(&late.load(rig)));
    });
}

#[test]
fn an_address_and_a_subnet_earn_passes_only_so_fast() {
    each_way(
        &slow("passes_per_address = '2/h'\npasses_per_subnet = '3/h'"),
        |rig| {
            drain(rig);
            let earn = |from| {
                let mut browser = Browser {
                    from,
                    ..Browser::default()
                };
                browser.answer(rig, true);
                let response = browser.redeem(rig);
                assert!(!is_challenge(&response));
                response.header("retry-after")
            };
            let [a, b, c] = ["100.64.0.1", "100.64.0.2", "100.64.1.1"];
            assert_eq!(
                [a, a, a, b, b, c].map(earn),
                ["", "", "1800", "", "1200", ""]
            );
        },
    );
}

#[test]
fn earlier_visitors_go_first_and_scrapers_with_cookies_get_only_the_rate() {
    each_way(&policy("2/s", 10, "pass_burst = 3"), |rig| {
        let mut customer = Browser::default();
        assert!(customer.load(rig).header("set-cookie").contains("HttpOnly"));
        assert_eq!(customer.load(rig).header("set-cookie"), "");
        rig.advance_ms(5000);
        // These keep every cookie, and the first of them are given passes.
        let (mut scrapers, mut scraped) = (vec![Browser::default(); 20], 0);
        for _ in 0..12 {
            let statuses = scrapers.iter_mut().map(|it| it.load(rig).status());
            scraped += statuses.filter(|status| *status == 200).count();
            assert_eq!(customer.load(rig).status(), 200);
            rig.advance_ms(1000);
        }
        assert!((10..=10 + 3 + 2 * 11).contains(&scraped), "{scraped}");
    });
}

#[test]
fn a_shared_free_pass_gains_nothing_and_its_holder_can_earn_one() {
    each_way(&slow(""), |rig| {
        let mut browser = Browser::default();
        browser.load(rig);
        drain(rig);
        assert_eq!(browser.pages(rig, 9), 3);
        browser.answer(rig, true);
        assert_eq!(browser.redeem(rig).status(), 200);
    });
}

#[test]
fn browsers_without_scripts_wait_and_share_a_small_allowance() {
    each_way(&slow("no_script_rate = '1/min'"), |rig| {
        drain(rig);
        let mut browsers = vec![Browser::default(); 5];
        let mut served_after = |milliseconds| {
            rig.advance_ms(milliseconds);
            let statuses = browsers.iter_mut().map(|it| it.load(rig).status());
            statuses.filter(|status| *status == 200).count()
        };
        assert_eq!(
            [0, 1000, 5000, 5000, 55_000].map(&mut served_after),
            [0, 0, 1, 0, 1]
        );
    });
}

#[test]
fn the_work_rises_with_the_pressure_and_falls_again() {
    let rig = Rig::new(Way::Decide, &policy("1/d", 1, ""));
    let difficulty_after = |requests| {
        rig.admits(requests, "GET /", &[]);
        rig.advance_ms(1000);
        let mut browser = Browser::default();
        browser.load(&rig);
        browser.difficulty()
    };
    assert_eq!([2, 5, 20, 70, 0].map(difficulty_after), [4, 5, 6, 7, 4]);
}

#[test]
fn a_pass_lifts_no_other_rule_and_observing_challenges_nobody() {
    let other = "[[http]]\nname = 'other'\npaths = ['/other']\nrate = '0/s'";
    each_way(&slow(other), |rig| {
        drain(rig);
        let cookie = format!("Cookie: {}", Browser::with_pass(rig).cookie);
        assert_eq!(rig.ask("GET /other", &[HTML, &cookie]).status(), 403);
        assert_eq!(rig.ask("GET /other", &[HTML]).header("set-cookie"), "");
        rig.reload(&slow("mode = 'observe'"));
        let response = rig.ask("GET /", &[HTML]);
        assert_eq!(
            (response.status(), &*response.header("set-cookie")),
            (200, "")
        );
    });
}

#[test]
fn a_pass_is_good_across_a_store_and_a_restart_and_nowhere_else() {
    let [first, restarted, stranger] = [(); 3].map(|()| Rig::new(Way::Proxy, &slow("")));
    (restarted.limiter.restore_rooms(&first.limiter.save_rooms())).unwrap();
    [&first, &restarted, &stranger].into_iter().for_each(drain);
    let holder = Browser::with_pass(&first);
    assert_eq!(
        [holder.pages(&restarted, 1), holder.pages(&stranger, 1)],
        [1, 0]
    );

    let Some(redis) = Redis::start("") else {
        return;
    };
    let store = format!("store = {{ url = '{}', deadline = '60s' }}\n", redis.url());
    let [one, two] =
        [Way::Proxy, Way::Layer].map(|way| Rig::new(way, &(store.clone() + &slow(""))));
    drain(&one);
    let mut browser = Browser::default();
    browser.answer(&one, true);
    let mut copy = browser.clone();
    assert_eq!(browser.redeem(&two).status(), 200);
    assert!(is_challenge(&copy.load(&one)));
    assert_eq!(browser.pages(&one, 1) + browser.pages(&two, 9), 2);
}

#[test]
fn a_caller_that_keeps_failing_escalates() {
    let escalating = slow("escalate = { after = 4, within = '1min', for = '1min' }");
    let rig = Rig::new(
        Way::Proxy,
        &format!("trusted_proxies = ['127.0.0.1']\n{escalating}"),
    );
    drain(&rig);
    let mut browser = Browser {
        from: "100.64.0.1",
        ..Browser::default()
    };
    for offences in [0, 0, 0, 1] {
        browser.answer(&rig, false);
        assert_eq!(rig.limiter.take_offences().len(), offences);
    }
}

#[test]
fn the_page_takes_the_operators_wording_and_look() {
    let page = [("page.html", "<h1>Laden</h1>\n<p>{{message}}</p>")];
    each_way_with(
        &page,
        &slow("page = 'page.html'\nmessage = 'Tür <zu>'"),
        |rig| {
            drain(rig);
            let body = rig.ask("GET /", &[HTML]).body;
            assert!(
                body.starts_with("<h1>Laden</h1>") && body.contains("Tür &lt;zu&gt;"),
                "{body}"
            );
            assert!(body.contains("<script>") && !body.contains("//"), "{body}");
        },
    );
}

#[test]
fn chromium_solves_it_over_plain_http_and_returns_to_the_same_url() {
    if !installed("chromium") {
        return;
    }
    let rig = Rig::new(Way::Proxy, &slow("").replace("difficulty = 4", ""));
    drain(&rig);
    let profile = tempfile::tempdir().unwrap();
    let url = format!("http://shop.example:{}/a/b?q=1#top", rig.address.port());
    let _browser = browse(Command::new("chromium"), profile.path(), &url);
    // The clock stands still, so waiting does not get it in.
    eventually("the browser gets its page", || {
        let seen = rig.app.seen();
        seen.iter()
            .any(|it| it.first_line.starts_with("GET /a/b?q=1 "))
    });
}

#[test]
fn a_newcomer_who_wins_a_token_in_an_overload_goes_before_those_without_a_pass() {
    each_way(&policy("1/s", 4, "pass_burst = 3"), |rig| {
        let mut earlier = Browser::default();
        earlier.load(rig);
        rig.advance_ms(5000);
        drain(rig);
        rig.advance_ms(1000);
        let mut newcomer = Browser::default();
        assert_eq!(newcomer.load(rig).status(), 200);
        assert_eq!(rig.admits(1, "GET /", &[]), 0);
        assert_eq!([newcomer.pages(rig, 9), earlier.pages(rig, 9)], [3, 3]);
    });
}

#[test]
fn a_buyer_in_a_room_gets_a_free_pass_too() {
    each_way(&(room("") + &policy("9/s", 99, "")), |rig| {
        let mut jar = Vec::<String>::new();
        for _ in 0..3 {
            let response = rig.ask(
                "GET /buy/1",
                &[HTML, &format!("Cookie: {}", jar.join("; "))],
            );
            let set = response
                .headers
                .iter()
                .filter(|it| it.0.eq_ignore_ascii_case("set-cookie"));
            let set = Vec::from_iter(set.map(|it| it.1.split_once(';').unwrap().0.to_owned()));
            // nginx relays only one.
            assert!(rig.sees_responses() || set.len() <= 1, "{set:?}");
            jar.extend(set);
        }
        jar.sort();
        assert!(
            matches!(&jar[..], [pass, seat] if pass.starts_with("limiter-pass=") && seat.starts_with("limiter-room-")),
            "{jar:?}"
        );
    });
}
