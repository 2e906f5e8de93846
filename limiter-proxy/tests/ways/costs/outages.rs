//! Costs while the store stalls or is unavailable.

use super::*;

#[test]
fn a_cost_reaches_a_store_that_came_back_after_its_request_arrived() {
    let Some(mut redis) = Redis::start("") else {
        return;
    };
    redis.stop();
    let policy = store(&redis.url(), PATIENT) + &budget("bucket", "");
    let rig = Rig::new(Way::Layer, &policy);
    let (_, settlement) = block_on(exchange(&rig.limiter, 200, HeaderMap::new(), None));
    redis.restart();
    until_in_use(&rig);
    settlement.unwrap().settle(510);
    // The 10 on arrival may have been sent before the store was known to be down.
    eventually("the store has it", || {
        (500..=510).contains(&used_now(&rig.limiter))
    });
}

#[test]
fn costs_that_a_stalled_store_was_never_sent_reach_it_once() {
    for algorithm in ALGORITHMS {
        let Some(redis) = Redis::start("") else {
            return;
        };
        let rig = Rig::new(
            Way::Layer,
            &(store(&redis.url(), "deadline = '1s'") + &budget(algorithm, "")),
        );
        until_in_use(&rig);
        let ask = |headers| {
            block_on(exchange(&rig.limiter, 200, headers, None))
                .1
                .unwrap()
        };
        let earlier = [(); 2].map(|()| ask(HeaderMap::new()));
        until_used(&rig.limiter, 20);
        redis.signal("STOP");
        eventually("it is down", || report(&rig.limiter).fault.is_some());
        earlier[0].settle(1000);
        earlier[1].settle(4);
        let later = ["300", "2", "50"].map(|cost| ask(used(cost)));
        redis.signal("CONT");
        until_in_use(&rig);
        until_used(&rig.limiter, 1356);
        later[2].settle(20);
        block_on(rig.limiter.flush());
        assert_eq!(used_now(&rig.limiter), 1326, "{algorithm}");
    }
}

#[test]
fn a_charge_that_a_stalled_store_makes_late_is_still_refunded() {
    let sign_in = "http = [{ name = 'r', rate = '1/min', burst = 10000, count_status = [401] }]";
    for (rules, cost) in [(&*budget("fixed-window", ""), 3), (sign_in, 0)] {
        let Some(redis) = Redis::start("") else {
            return;
        };
        let rig = Rig::new(
            Way::Layer,
            &(store(&redis.url(), "deadline = '1s'") + rules),
        );
        until_in_use(&rig);
        // The server has the script by the stall, and a refund too many would show.
        block_on(exchange(&rig.limiter, 401, HeaderMap::new(), None));
        block_on(rig.limiter.flush());
        let before = used_now(&rig.limiter);
        redis.signal("STOP");
        let named = (cost > 0).then(|| used(&cost.to_string()));
        block_on(exchange(&rig.limiter, 200, named.unwrap_or_default(), None));
        redis.signal("CONT");
        until_in_use(&rig);
        block_on(rig.limiter.flush());
        until_used(&rig.limiter, before + cost);
    }
}

#[test]
fn a_request_that_is_refused_for_a_stall_costs_nothing() {
    let sign_in = "http = [{ name = 'r', rate = '1/h', burst = 12, count_status = [200], costs = { '/*' = 3 } }]";
    for (on_failure, rules, statuses) in [
        ("'refuse'", &*budget("fixed-window", ""), [503, 503]),
        ("'refuse'", sign_in, [503, 503]),
        ("'divide', boxes = 4", sign_in, [200, 429]),
    ] {
        let Some(redis) = Redis::start("") else {
            return;
        };
        let keys = format!("deadline = '2s', on_failure = {on_failure}");
        let rig = Rig::new(Way::Layer, &(store(&redis.url(), &keys) + rules));
        let status = || {
            block_on(exchange(&rig.limiter, 200, HeaderMap::new(), None))
                .0
                .status()
        };
        until_in_use(&rig);
        assert_eq!(status(), 200);
        let before = used_now(&rig.limiter);
        redis.signal("STOP");
        let both =
            std::thread::scope(|it| [it.spawn(status), it.spawn(status)].map(|it| it.join()));
        let mut both = both.map(|it| it.unwrap().as_u16());
        both.sort_unstable();
        assert_eq!(both, statuses);
        redis.signal("CONT");
        until_in_use(&rig);
        block_on(rig.limiter.flush());
        until_used(&rig.limiter, before);
    }
}

#[test]
fn a_stall_gives_a_locked_account_no_more_guesses() {
    let sign_in = "http = [{ name = 'r', rate = '1/h', burst = 2, count_status = [200] }]";
    each_kind(|servers| {
        let store = store(&servers[0].url(), "deadline = '2s', on_failure = 'refuse'");
        let rig = Rig::new(Way::Layer, &(store + sign_in));
        let guess = || block_on(status(&rig.limiter));
        until_in_use(&rig);
        assert_eq!([guess(), guess()], [200; 2]);
        servers.iter().for_each(|it| it.signal("STOP"));
        assert_eq!(guess(), 503);
        servers.iter().for_each(|it| it.signal("CONT"));
        until_in_use(&rig);
        block_on(rig.limiter.flush());
        assert_eq!(guess(), 429);
    });
}

#[test]
fn a_late_charge_is_given_back_by_its_own_server_after_the_host_has_left_it() {
    let (Some(first), Some(second)) = (Redis::start(""), Redis::start("")) else {
        return;
    };
    let policy = |redis: &Redis| {
        store(&redis.url(), "deadline = '2s', on_failure = 'refuse'") + &budget("fixed-window", "")
    };
    let [rig, watcher] = [(); 2].map(|()| Rig::new(Way::Layer, &policy(&first)));
    let status = || {
        block_on(exchange(&rig.limiter, 200, HeaderMap::new(), None))
            .0
            .status()
    };
    [&rig, &watcher].into_iter().for_each(until_in_use);
    assert_eq!(status(), 200);
    first.signal("STOP");
    assert_eq!(status(), 503);
    rig.reload(&policy(&second));
    until_in_use(&rig);
    assert_eq!(status(), 200);
    first.signal("CONT");
    until_in_use(&watcher);
    until_used(&watcher.limiter, 10);
    assert_eq!(used_now(&rig.limiter), 10);
}

#[test]
fn waiting_costs_outlast_the_edit_that_ends_an_outage() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let policy = |url: &str| store(url, PATIENT) + &budget("fixed-window", "");
    let rig = Rig::new(
        Way::Layer,
        &policy(&redis.url().replace("//", "//nobody:wrong@")),
    );
    eventually("it is down", || {
        (report(&rig.limiter).fault).is_some_and(|it| !it.contains("being connected"))
    });
    block_on(exchange(&rig.limiter, 200, used("70"), None));
    rig.reload(&policy(&redis.url()));
    until_in_use(&rig);
    block_on(rig.limiter.flush());
    assert_eq!(used_now(&rig.limiter), 70);
}

#[test]
fn a_cost_that_expired_during_an_outage_is_not_sent() {
    for algorithm in ALGORITHMS {
        let Some(mut redis) = Redis::start("") else {
            return;
        };
        redis.stop();
        let rig = Rig::new(
            Way::Layer,
            &(store(&redis.url(), PATIENT) + &budget(algorithm, "")),
        );
        for cost in ["9000", "70"] {
            rig.advance_ms(2 * 86_400_000);
            block_on(exchange(&rig.limiter, 200, used(cost), None));
        }
        redis.restart();
        until_in_use(&rig);
        block_on(rig.limiter.flush());
        assert_eq!(used_now(&rig.limiter), 70, "{algorithm}");
    }
}
