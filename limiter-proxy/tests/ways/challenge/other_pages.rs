//! Passes and challenges on the site's pages outside the rule, and for requests that are no page load.

use super::*;

#[test]
fn any_page_of_the_site_gives_the_pass_that_a_script_or_a_form_needs() {
    let keys = "paths = ['/api']\nhosts = ['shop.example']\nexcept = ['100.64.0.9']";
    each_way(&slow(keys), |rig| {
        const SHOP: &str = "Host: shop.example";
        let pass = |headers: &[&str]| rig.ask("GET /", headers).header("set-cookie");
        eventually("it has the store's key", || !pass(&[HTML, SHOP]).is_empty());
        let cookie = pass(&[HTML, SHOP]);
        let cookie = format!("Cookie: {}", cookie.split_once(';').unwrap().0);
        for headers in [
            &[HTML, SHOP, &cookie][..],
            &[SHOP],
            &[HTML, "Host: other.example"],
            &[HTML, SHOP, "X-Forwarded-For: 100.64.0.9"],
        ] {
            assert_eq!(pass(headers), "", "{headers:?}");
        }
        rig.advance_ms(5000);
        assert_eq!(rig.admits(9, "POST /api", &[SHOP]), 2);
        assert_eq!(rig.admits(9, "POST /api", &[SHOP, &cookie]), 3);
    });
}

#[test]
fn a_refused_fetch_brings_the_challenge_to_the_next_page_outside_the_rule() {
    let once = "[[http]]\nname = 'pages'\nmethods = ['GET']\nrate = '1/d'\nburst = 3";
    each_way(&slow(&format!("paths = ['/api']\n{once}")), |rig| {
        let [mut without_pass, mut with_free_pass] = [(); 2].map(|()| Browser::default());
        without_pass.fetch_until_refused(rig);
        assert_eq!(with_free_pass.load(rig).status(), 200);
        with_free_pass.fetch_until_refused(rig);
        for mut browser in [without_pass, with_free_pass] {
            browser.answer(rig, true);
            // The challenge's own pages are not charged to the other rule.
            assert_eq!(browser.redeem(rig).status(), 200);
            assert!(browser.cookie.starts_with("limiter-pass=01"));
            assert_eq!(browser.fetch_until_refused(rig), 3);
        }
    });
}

#[test]
fn a_mark_challenges_once_and_only_in_an_overload_and_with_the_pass_that_was_refused() {
    each_way(&slow("paths = ['/api']"), |rig| {
        let mut browser = Browser::default();
        browser.fetch_until_refused(rig);
        let mut without_scripts = browser.clone();
        assert!(is_challenge(&without_scripts.load(rig)));
        rig.advance_ms(5000);
        assert_eq!(without_scripts.load(rig).status(), 200);
        rig.advance_ms(5000);
        assert_eq!(browser.load(rig).status(), 200);
        rig.advance_ms(5000);
        Browser::default().fetch_until_refused(rig);
        assert_eq!(browser.load(rig).status(), 200);
        assert_eq!(browser.fetch(rig), 200);
    });
}

#[test]
fn a_mark_keeps_nobody_from_a_page_when_their_address_has_earned_too_many_passes() {
    each_way(
        &slow("paths = ['/api']\npasses_per_address = '1/h'"),
        |rig| {
            for pass in ["limiter-pass=01", "limiter-pass=00"] {
                let mut browser = Browser::default();
                browser.fetch_until_refused(rig);
                browser.answer(rig, true);
                assert_eq!(browser.redeem(rig).status(), 200);
                assert!(browser.cookie.starts_with(pass), "{}", browser.cookie);
            }
        },
    );
}

#[test]
fn a_mark_leaves_a_free_pass_that_the_rule_admits_again() {
    each_way(&slow("pass_rate = '1/s'").replace("1/d", "1/s"), |rig| {
        let mut browser = Browser::default();
        browser.load(rig);
        browser.fetch_until_refused(rig);
        rig.advance_ms(3000);
        assert_eq!(browser.load(rig).status(), 200);
    });
}

#[test]
fn a_public_page_outside_the_rule_stays_cacheable() {
    let limiter = limiter_http::Limiter::from_toml(&slow("paths = ['/api']")).unwrap();
    let has_pass = |caching| {
        let request = http::Request::get("/").header("accept", "text/html");
        let response = http::Response::builder().header("cache-control", caching);
        let origin = limiter_http::Origin::new([192, 0, 2, 1].into());
        let answer = limiter.handle(request.body(()).unwrap(), origin, async |_| {
            response.body(())
        });
        block_on(answer)
            .unwrap()
            .headers()
            .contains_key("set-cookie")
    };
    let passes = ["private", "max-age=9, Public", "s-maxage=60"].map(has_pass);
    assert_eq!(passes, [true, false, false]);
}
