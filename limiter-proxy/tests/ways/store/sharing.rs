//! Boxes that share a store decide as one box would.

use std::process::Command;

use limiter_http::Limiter;
use limiter_http::internal::RoomCommand;
use limiter_tests::{Outcome, Redis, installed};

use super::{ALGORITHMS, PATIENT, THREE_AN_HOUR, admitted, each_kind, report, rule, store};
use crate::rig::{Rig, Way};
use crate::rooms::{self, Person, room};

#[test]
fn three_boxes_admit_exactly_what_one_would() {
    each_kind(|servers| {
        for algorithm in ALGORITHMS {
            // A second rule, with another key, makes each call reach two keys.
            let rules = rule(algorithm, 100)
                + "[[http]]\nname = 'all'\nper = 'total'\nrate = '9999/s'\nburst = 9999";
            let shared = |index: usize| {
                let url = servers[index % servers.len()].url();
                let keys = format!("{PATIENT}, namespace = '{algorithm}'");
                Rig::new(Way::Layer, &(store(&url, &keys) + &rules))
            };
            let (boxes, alone) = ([0, 1, 2].map(shared), Rig::new(Way::Layer, &rules));
            let mut total = 0;
            for _ in 0..20 {
                let together = admitted(&boxes.each_ref().map(|rig| &rig.limiter), 50);
                assert_eq!(together, admitted(&[&alone.limiter], 150), "{algorithm}");
                total += together;
                boxes
                    .iter()
                    .chain([&alone])
                    .for_each(|rig| rig.advance_ms(170));
            }
            assert!(total >= 300 && boxes.iter().all(|rig| report(&rig.limiter).failed == 0));
        }
    });
}

#[test]
fn at_a_hundred_times_its_limit_a_caller_costs_few_calls() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    for algorithm in ALGORITHMS {
        redis.ask("FLUSHALL");
        let policy = store(&redis.url(), PATIENT) + &rule(algorithm, 5);
        let boxes = [(); 3].map(|()| Rig::new(Way::Proxy, &policy));
        let mut connections = boxes.each_ref().map(Rig::connect);
        let mut refused = 0;
        for request in 0..1500 {
            refused += u64::from(connections[request % 3].ask("GET /", &[]).status() == 429);
            boxes.iter().for_each(|rig| rig.advance_ms(2));
        }
        let remembered: u64 = boxes
            .iter()
            .map(|rig| report(&rig.limiter).remembered)
            .sum();
        eprintln!("{algorithm}: {remembered} of {refused} refusals made no call");
        assert!(refused >= 1480 && remembered * 10 >= refused * 9);
    }
}

/// Runs itself again as a second box, whose clock is a day ahead.
#[test]
fn a_box_whose_clock_is_wrong_makes_no_token_and_loses_none() {
    const URL: &str = "LIMITER_TEST_SKEWED_STORE";
    let on_real_time =
        |url: &str| Limiter::from_toml(&(store(url, PATIENT) + THREE_AN_HOUR)).unwrap();
    if let Ok(url) = std::env::var(URL) {
        return assert_eq!(admitted(&[&on_real_time(&url)], 1), 1);
    }
    if !installed("faketime") {
        return;
    }
    each_kind(|servers| {
        let here = on_real_time(&servers[0].url());
        assert_eq!(admitted(&[&here], 1), 1);
        let said = Command::new("faketime")
            .args(["--exclude-monotonic", "-f", "+1d"])
            .arg(std::env::current_exe().unwrap())
            .arg("a_box_whose_clock_is_wrong")
            .env(URL, servers[0].url())
            .succeeds();
        assert!(said.contains("1 passed"), "{said}");
        assert_eq!(admitted(&[&here], 5), 1);
    });
}

#[test]
fn boxes_share_one_queue_its_seats_and_its_passes() {
    each_kind(|servers| {
        let policy = store(&servers[0].url(), PATIENT)
            + &room("seats = 20").replace("burst = 1", "burst = 5");
        let boxes = [(); 3].map(|()| Rig::new(Way::Proxy, &policy));
        let mut people = vec![Person::default(); 30];
        let mut told: Vec<String> = std::thread::scope(|scope| {
            let asking = people.iter_mut().zip(boxes.iter().cycle());
            let asking: Vec<_> = asking
                .map(|(person, rig)| scope.spawn(|| person.ask(rig)))
                .collect();
            asking.into_iter().map(|it| it.join().unwrap()).collect()
        });
        let elsewhere = people.iter_mut().zip(boxes.iter().cycle().skip(1));
        assert_eq!(
            Vec::from_iter(elsewhere.map(|(person, rig)| person.ask(rig))),
            told
        );
        let mut expected = Vec::from_iter((1..=15).map(|position| position.to_string()));
        expected.extend(
            [["in"; 5], ["too-far-back"; 5], ["too-far-back"; 5]]
                .concat()
                .into_iter()
                .map(String::from),
        );
        told.sort();
        expected.sort();
        assert_eq!(told, expected);
        rooms::control(&boxes[0], RoomCommand::Close);
        assert_eq!(Person::default().ask(&boxes[1]), "paused");
    });
}

#[test]
fn requests_on_short_lived_runtimes_share_the_stores_one_connection() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let policy = store(&redis.url(), PATIENT) + &rule("bucket", 1000);
    let limiter = Limiter::from_toml(&policy).unwrap();
    for _ in 0..300 {
        assert_eq!(admitted(&[&limiter], 1), 1);
    }
    let clients = redis.ask("CLIENT LIST");
    assert_eq!(clients.matches("cmd=evalsha").count(), 1, "{clients}");
}
