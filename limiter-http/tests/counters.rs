//! Each algorithm against a plain model of it, and the table under pressure and threads.

use std::path::Path;
use std::time::Duration;

use limiter_common::rate::Cost;
use limiter_http::Engine;
use limiter_http::internal::{Caller, Counters, Decision, Moment};
use limiter_policy::{Lists, Policy};
use proptest::prelude::*;

const ALGORITHMS: [&str; 4] = ["bucket", "fixed-window", "sliding-window", "sliding-log"];
const LIMIT: u64 = 5;
const WINDOW_MS: u64 = 1000;

fn policy(text: &str) -> Policy {
    Policy::parse(text, Path::new("test.toml")).unwrap()
}

/// Five a second, and five at once.
fn counters(algorithm: &str, callers: u32) -> Counters {
    let burst = if algorithm == "bucket" {
        "burst = 5"
    } else {
        ""
    };
    let text = format!("[[http]]\nname = 'r'\nrate = '5/s'\nalgorithm = '{algorithm}'\n{burst}");
    Counters::new(policy(&text).http[0].algorithm, callers).unwrap()
}

fn at(ms: u64) -> Moment {
    Moment::recorded(0, ms * 1_000_000)
}

/// Whether `cost` fits at `now`, from the whole history of admitted `(time, cost)`.
fn model_admits(algorithm: &str, history: &[(u64, u64)], now: u64, cost: u64) -> bool {
    let sum = |counts: &dyn Fn(u64) -> bool| -> u64 {
        history
            .iter()
            .filter(|(time, _)| counts(*time))
            .map(|(_, cost)| cost)
            .sum()
    };
    let current = sum(&|time| time / WINDOW_MS == now / WINDOW_MS);
    match algorithm {
        "fixed-window" => current + cost <= LIMIT,
        "sliding-log" => sum(&|time| time + WINDOW_MS > now) + cost <= LIMIT,
        "sliding-window" => {
            let previous = sum(&|time| time / WINDOW_MS + 1 == now / WINDOW_MS);
            let overlap = WINDOW_MS - now % WINDOW_MS;
            previous * overlap + (current + cost) * WINDOW_MS <= LIMIT * WINDOW_MS
        }
        // No stretch of time may hold more than the burst and what the rate adds meanwhile.
        _ => history
            .iter()
            .map(|(time, _)| *time)
            .chain([now])
            .all(|start| {
                (sum(&|time| time >= start) + cost) * WINDOW_MS <= LIMIT * (WINDOW_MS + now - start)
            }),
    }
}

proptest! {
    #[test]
    fn each_algorithm_admits_what_its_model_does_and_names_the_exact_wait(
        algorithm in prop::sample::select(&ALGORITHMS[..]),
        arrivals in prop::collection::vec((prop_oneof![0..60_u64, 0..1500_u64], 1..=LIMIT, any::<bool>()), 1..60),
    ) {
        let counters = counters(algorithm, 100);
        let (mut now, mut history) = (0, Vec::new());
        for (gap, cost, refunded) in arrivals {
            now += gap;
            let reading = counters.charge(Caller::EVERYONE, Cost(cost), at(now));
            prop_assert_eq!(reading.fits(), model_admits(algorithm, &history, now, cost));
            if !reading.fits() {
                let wait = reading.wait.to_duration().as_nanos().div_ceil(1_000_000) as u64;
                prop_assert!(model_admits(algorithm, &history, now + wait, cost));
                prop_assert!(!model_admits(algorithm, &history, now + wait - 1, cost));
            } else if refunded {
                counters.refund(Caller::EVERYONE, Cost(cost), at(now), at(now));
            } else {
                history.push((now, cost));
                let left = counters.quota(&reading, Cost(cost)).remaining;
                prop_assert!(model_admits(algorithm, &history, now, left));
                prop_assert!(!model_admits(algorithm, &history, now, left + 1));
            }
        }
    }
}

#[test]
fn an_adjustment_charges_past_the_limit_and_gives_back() {
    // Twelve are charged in all. A log keeps no more than its limit.
    for (algorithm, wait_ms) in ALGORITHMS.into_iter().zip([1600, 1000, 1667, 1000]) {
        let (counters, caller) = (counters(algorithm, 1), Caller::EVERYONE);
        counters.charge(caller, Cost(3), at(0));
        counters.adjust(caller, -2, at(0), at(0));
        let reading = counters.read(caller, Cost::ONE, at(0));
        assert_eq!(
            counters.quota(&reading, Cost(0)).remaining,
            4,
            "{algorithm}"
        );
        counters.adjust(caller, 11, at(0), at(0));
        let fits = |ms| counters.read(caller, Cost::ONE, at(ms)).fits();
        assert!(!fits(wait_ms - 1) && fits(wait_ms), "{algorithm}");
    }
}

#[test]
fn a_monthly_quota_follows_the_calendar() {
    let rule = policy("[[http]]\nname = 'r'\nrate = '2/month'");
    let counters = Counters::new(rule.http[0].algorithm, 1).unwrap();
    let on = |time: &str| {
        let nanos = time.parse::<jiff::Timestamp>().unwrap().as_nanosecond() as u64;
        Moment::recorded(1_700_000_000_000_000_000, nanos)
    };
    for (time, cost, wait_hours) in [
        ("2023-12-31T23:59:59Z", 2, 0),
        ("2024-01-01T00:00:00Z", 2, 0),
        ("2024-01-31T23:00:00Z", 1, 1),
        ("2024-02-01T00:00:00Z", 2, 0),
        ("2024-02-01T00:00:00Z", 1, 29 * 24),
        ("2025-02-01T00:00:00Z", 2, 0),
        ("2025-02-01T00:00:00Z", 1, 28 * 24),
    ] {
        let wait = counters.charge(Caller::EVERYONE, Cost(cost), on(time)).wait;
        assert_eq!(wait.to_duration().as_secs(), wait_hours * 3600, "{time}");
    }
}

#[test]
fn a_bucket_says_when_its_next_token_comes() {
    let counters = counters("bucket", 1);
    counters.charge(Caller::EVERYONE, Cost(3), at(0));
    let quota = counters.quota(&counters.read(Caller::EVERYONE, Cost::ONE, at(50)), Cost(0));
    assert_eq!(
        (quota.remaining, quota.renews_in),
        (2, Duration::from_millis(150))
    );
}

#[test]
fn made_up_keys_neither_grow_the_table_nor_free_an_abuser() {
    for algorithm in ALGORITHMS {
        let keys: u32 = if algorithm == "bucket" {
            10_000_000
        } else {
            200_000
        };
        let counters = counters(algorithm, 1000);
        let bytes = counters.pressure(at(0)).bytes;
        let abuser = Caller::of_key(b"abuser");
        let mut admitted = 0;
        for key in 0..keys {
            if key % 100 == 0 || key < 5 {
                admitted += u64::from(counters.charge(abuser, Cost::ONE, at(0)).fits());
            }
            let stranger = Caller::of_key(&key.to_le_bytes());
            counters.charge(stranger, Cost::ONE, at(0));
        }
        let pressure = counters.pressure(at(0));
        assert_eq!(admitted, LIMIT, "{algorithm}");
        assert_eq!((pressure.bytes, pressure.slots_in_use), (bytes, 2000));
        assert!(pressure.crowded_out > 0);
    }
}

#[test]
fn threads_share_a_burst_exactly_and_a_lost_race_charges_no_other_rule() {
    let policy = policy(
        "http = [{ name = 'wide', rate = '1/day', burst = 400, per = 'total' },
                 { name = 'narrow', rate = '1/day', burst = 300 }]",
    );
    let client: std::net::IpAddr = [192, 0, 2, 1].into();
    for _ in 0..50 {
        let engine = Engine::new(&policy, &Lists::default()).unwrap();
        let flood =
            || (0..200).for_each(|_| engine.decide(&client, at(1), &mut Decision::default()));
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(flood))));
        let [wide, narrow] = engine.rules() else {
            panic!()
        };
        assert_eq!(
            (narrow.counts().admitted, narrow.counts().refused),
            (300, 500)
        );
        let reading = wide.counters().read(Caller::EVERYONE, Cost::ONE, at(1));
        assert_eq!(wide.counters().quota(&reading, Cost(0)).remaining, 100);
    }
}
