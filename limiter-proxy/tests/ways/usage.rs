//! What a caller has used outlasts restarts and edits, in memory and in the store.

use limiter_tests::Redis;

use crate::rig::{Rig, Way, each_way};
use crate::store::{ALGORITHMS, PATIENT, store};

fn daily(algorithm: &str, amount: u32, keys: &str) -> String {
    let burst = match algorithm {
        "bucket" => format!("burst = {amount}"),
        _ => String::new(),
    };
    format!(
        "[[http]]\nname = 'r'\nrate = '{amount}/day'\nalgorithm = '{algorithm}'\n{burst}\n{keys}"
    )
}

#[test]
fn usage_outlasts_any_edit_that_keeps_the_name_and_per() {
    for algorithm in ALGORITHMS {
        each_way(&daily(algorithm, 11, ""), |rig| {
            assert_eq!(rig.admits(5, "GET /", &[]), 5);
            for (amount, keys, asked, admitted) in [
                (11, "message = 'Enough.'", 1, 1),
                (11, "paths = ['/', '/more']", 1, 1),
                (11, "callers = 1000", 1, 1),
                (11, "callers = 300000", 9, 3),
                (9, "", 9, 0),
                (9, "costs = { '/' = 0 }", 2, 2),
                (9, "per = 'subnet'", 12, 9),
                (12, "per = 'subnet'", 9, 3),
            ] {
                rig.reload(&daily(algorithm, amount, keys));
                assert_eq!(
                    rig.admits(asked, "GET /", &[]),
                    admitted,
                    "{algorithm} {amount} {keys}"
                );
            }
        });
    }
}

#[test]
fn usage_outlasts_a_change_of_algorithm_and_then_expires_by_the_new_one() {
    let redis = Redis::start("");
    for (from, to) in ALGORITHMS
        .into_iter()
        .flat_map(|from| ALGORITHMS.map(|to| (from, to)))
    {
        let keys = format!("{PATIENT}, namespace = '{from}-{to}'");
        for store in redis
            .iter()
            .map(|it| store(&it.url(), &keys))
            .chain([String::new()])
        {
            let rig = Rig::new(Way::Layer, &(store.clone() + &daily(from, 10, "")));
            rig.advance_ms(1000);
            assert_eq!(rig.admits(7, "GET /", &[]), 7);
            rig.reload(&(store.clone() + &daily(to, 9, "")));
            assert_eq!(rig.admits(9, "GET /", &[]), 2, "{from} to {to} {store}");
            rig.advance_ms(2 * 86_400_000);
            assert_eq!(rig.admits(12, "GET /", &[]), 9, "{from} to {to} {store}");
        }
    }
}

#[test]
fn lowering_a_limit_and_raising_it_again_forgives_nothing() {
    for algorithm in ["bucket", "fixed-window", "sliding-window"] {
        each_way(&daily(algorithm, 11, ""), |rig| {
            let admitted = [11, 9, 15].map(|amount| {
                rig.reload(&daily(algorithm, amount, ""));
                rig.admits(12, "GET /", &[])
            });
            assert_eq!(admitted, [11, 0, 4], "{algorithm}");
        });
    }
}

#[test]
fn a_much_lower_limit_leaves_a_bucket_empty_and_not_in_debt() {
    each_way(&daily("bucket", 50, ""), |rig| {
        assert_eq!(rig.admits(50, "GET /", &[]), 50);
        rig.reload(&daily("bucket", 2, ""));
        assert_eq!(rig.ask("GET /", &[]).header("retry-after"), "43200");
    });
}

#[test]
fn adding_a_small_burst_and_taking_it_away_again_keeps_the_month() {
    for keys in ["", "cost_header = 'x-used'"] {
        let monthly = format!("[[http]]\nname = 'r'\nrate = '100/month'\n{keys}\n");
        each_way(&monthly, |rig| {
            assert_eq!(rig.admits(30, "GET /", &[]), 30);
            rig.reload(&format!("{monthly}burst = 2"));
            // The time of one token.
            assert_eq!(rig.ask("GET /", &[]).header("retry-after"), "26298");
            rig.reload(&monthly);
            let quota = rig.ask("GET /", &[]).header("ratelimit");
            assert!(quota.contains("r=69;"), "{quota}");
            rig.reload(&format!("{monthly}burst = 3"));
            assert_eq!(rig.admits(1, "GET /", &[]), 0);
            rig.advance_ms(26_298_000);
            assert_eq!(rig.admits(2, "GET /", &[]), 1);
        });
    }
}

#[test]
fn after_a_restart_callers_get_what_they_would_have_got_without_it() {
    const HOUR: u64 = 3_600_000;
    for algorithm in ALGORITHMS {
        for downtime in [0, 3 * HOUR, 17 * HOUR, 60 * HOUR] {
            let policy = daily(algorithm, 12, "per = 'query:k'");
            let [running, restarted] = [(); 2].map(|()| Rig::new(Way::Layer, &policy));
            let admits = |rig: &Rig, times| {
                ["a", "b"].map(|key| rig.admits(times, &format!("GET /?k={key}"), &[]))
            };
            let advance_ms = |ms| {
                [&running, &restarted]
                    .iter()
                    .for_each(|rig| rig.advance_ms(ms))
            };
            for (gap, times) in [(20 * HOUR, 5), (14 * HOUR, 8)] {
                advance_ms(gap);
                admits(&running, times);
            }
            let saved = running.limiter.save_usage();
            advance_ms(downtime);
            restarted.limiter.restore_usage(&saved).unwrap();
            assert_eq!(
                admits(&restarted, 13),
                admits(&running, 13),
                "{algorithm} {downtime}"
            );
            assert!(
                restarted
                    .limiter
                    .restore_usage(&saved[..saved.len() - 1])
                    .is_err()
            );
        }
    }
}

/// The format and the hash must stay readable by later versions.
#[test]
fn usage_saved_in_the_first_format_is_restored() {
    let rig = Rig::new(Way::Layer, &daily("bucket", 9, ""));
    // Four requests from 127.0.0.1.
    let saved = b"\x00\x01\x01r\x07address\x80\x80\x80\xdf\x83\xdb\xc5\xfd\x17\xe2\xeb\x9f\xf8\xcc\xac\x8b\xc3\x30\
        \xb1\xf3\xaa\xe1\x9e\x9b\xfe\xb8\xb0\x01\xd4\x90\x99\xd2\xe3\xa6\xd3\xbf\x3c\
        \xa0\x8d\x06\x0f\xd4\xbb\x03\xf6\xa7\xfc\x87\x05\x01\x00\x80\x80\x80\x02\x01";
    rig.limiter.restore_usage(saved).unwrap();
    assert_eq!(rig.admits(9, "GET /", &[]), 5);
}

/// The keys and values are those that version 0.1 wrote for 7 of 11 requests, at the rig's start.
#[test]
fn counters_that_the_last_release_stored_are_carried_over() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let (day, now) = (86_400e6, 20_000.0 * 86_400e6);
    for (algorithm, digest, value) in [
        ("bucket", "f5ca7ae1", vec![7.0, now]),
        ("fixed-window", "06035c03", vec![20_000.0, 7.0, 0.0]),
        ("sliding-window", "c1c0ca63", vec![20_000.0, 7.0, 0.0]),
        ("sliding-log", "21df14e8", vec![now + day; 7]),
    ] {
        redis.ask("FLUSHALL");
        let value = Vec::from_iter(value.iter().map(f64::to_string)).join(" ");
        let write =
            "redis.call('SET',KEYS[1],struct.pack('<'..('d'):rep(#ARGV),unpack(ARGV))..'0000')";
        for caller in ["7f000001", "c0000201"] {
            redis.ask(&format!(
                "EVAL {write} 1 {{limiter}}:r:{digest}:{caller} {value}"
            ));
        }
        let start = format!(
            "trusted_proxies = ['127.0.0.1']\n{}",
            store(&redis.url(), PATIENT)
        );
        let rig = Rig::new(Way::Layer, &(start.clone() + &daily(algorithm, 11, "")));
        assert_eq!(rig.admits(9, "GET /", &[]), 4, "{algorithm}");
        // This caller comes back only after an edit and a restart.
        let rig = Rig::new(Way::Layer, &(start + &daily(algorithm, 9, "")));
        assert_eq!(
            rig.admits(9, "GET /", &["X-Forwarded-For: 192.0.2.1"]),
            2,
            "{algorithm}"
        );
    }
}
