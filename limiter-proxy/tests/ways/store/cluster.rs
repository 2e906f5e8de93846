//! A Cluster spreads callers over its nodes, and decides as one server would.

use std::convert::Infallible;

use http::{Request, Response};
use limiter_http::{Limiter, Origin};
use limiter_tests::Redis;

use super::{ALGORITHMS, PATIENT, report, rule, store, until_in_use};
use crate::rig::{Rig, Way, block_on};

fn script_calls(node: &Redis) -> u32 {
    let stats = node.ask("INFO commandstats");
    let (_, rest) = stats.split_once("cmdstat_evalsha:calls=").unwrap();
    rest.split(',').next().unwrap().parse().unwrap()
}

/// The status and the headers that a request from 192.0.2.`host` with this key gets.
async fn ask(limiter: Limiter, host: u8, key: u32) -> (u16, http::HeaderMap) {
    let request = Request::get(format!("/?k={key}")).body(()).unwrap();
    let application = async |_| Ok::<_, Infallible>(Response::new(()));
    let origin = Origin::new([192, 0, 2, host].into());
    let Ok(response) = limiter.handle(request, origin, application).await;
    (response.status().as_u16(), response.headers().clone())
}

#[test]
fn each_of_three_nodes_takes_between_a_quarter_and_a_half_of_the_calls() {
    let Some(nodes) = Redis::cluster() else {
        return;
    };
    for (namespace, per) in [("limiter", "address"), ("shop", "query:k")] {
        let policy =
            store(
                &nodes[0].url(),
                &format!("{PATIENT}, namespace = '{namespace}'"),
            ) + &format!("http = [{{ name = 'r', per = '{per}', rate = '1/h', burst = 9 }}]");
        let rig = Rig::new(Way::Layer, &policy);
        until_in_use(&rig);
        let before = nodes.each_ref().map(script_calls);
        block_on(async {
            for key in 0..1024 {
                assert_eq!(ask(rig.limiter.clone(), key as u8, key).await.0, 200);
            }
        });
        let calls = [0, 1, 2].map(|node| script_calls(&nodes[node]) - before[node]);
        let total: u32 = calls.iter().sum();
        eprintln!("per {per}: {calls:?}");
        assert!(calls.iter().all(|it| (total / 4..=total / 2).contains(it)));
        assert_eq!(report(&rig.limiter).decided, 1024);
    }
}

/// Four rules, which count different callers and so lie in different slots.
fn four_rules(algorithm: &str) -> String {
    let one = |name: &str, amount, keys: &str| {
        rule(algorithm, amount).replace("'r'", &format!("'{name}'")) + keys + "\n"
    };
    one("all", 23, "per = 'total'")
        + &one("address", 4, "")
        + &one("key", 3, "per = 'query:k'")
        + &one("watched", 13, "per = 'subnet'\nmode = 'observe'")
}

#[test]
fn a_refusal_in_one_slot_costs_nothing_in_the_others() {
    let Some(nodes) = Redis::cluster() else {
        return;
    };
    for algorithm in ALGORITHMS {
        let keys = format!("{PATIENT}, namespace = '{algorithm}'");
        let rules = four_rules(algorithm);
        let rigs = [store(&nodes[0].url(), &keys), String::new()]
            .map(|store| Rig::new(Way::Layer, &(store + &rules)));
        let (mut random, mut admitted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..300 {
            let (host, key) = (random.u8(..8), random.u32(..10));
            let [shared, alone] =
                (rigs.each_ref()).map(|rig| block_on(ask(rig.limiter.clone(), host, key)));
            assert_eq!(shared.0, alone.0, "{algorithm}");
            if shared.0 == 200 {
                assert_eq!(shared.1, alone.1, "{algorithm}");
                admitted += 1;
            }
            rigs.iter().for_each(|rig| rig.advance_ms(10));
        }
        assert!((50..150).contains(&admitted), "{admitted}");
        let [shared, alone] = rigs.map(|rig| rig.limiter.engine().rules()[3].counts().admitted);
        assert_eq!(shared, alone, "{algorithm}");
    }
}

#[test]
fn a_burst_that_one_rule_refuses_leaves_the_others_their_tokens() {
    let Some(nodes) = Redis::cluster() else {
        return;
    };
    let policy =
        store(&nodes[0].url(), PATIENT) + &four_rules("fixed-window").replace("/s'", "/h'");
    let rig = Rig::new(Way::Layer, &policy);
    let admitted = |requests: Vec<(u8, u32)>| {
        block_on(async {
            let asks = (requests.into_iter()).map(|it| ask(rig.limiter.clone(), it.0, it.1));
            let answers = tokio::task::JoinSet::from_iter(asks).join_all().await;
            answers.iter().filter(|it| it.0 == 200).count()
        })
    };
    // One key from everywhere, and then one address with every key.
    assert_eq!(admitted((0..200).map(|it| (it % 5, 0)).collect()), 3);
    assert_eq!(admitted((1..200).map(|key| (9, key)).collect()), 4);
    // A refusal for tokens that were only held may be cached for this long.
    rig.advance_ms(1000);
    let mut rest = 0;
    for request in 0..40 {
        rest += admitted(vec![(request % 5, 1000 + u32::from(request))]);
    }
    assert_eq!(rest, 23 - 3 - 4);
}

#[test]
fn counters_that_were_imported_from_a_single_server_are_carried_over() {
    let (Some(single), Some(nodes)) = (Redis::start(""), Redis::cluster()) else {
        return;
    };
    let host = |server: &Redis, algorithm| {
        let keys = format!("{PATIENT}, namespace = '{algorithm}'");
        Rig::new(
            Way::Layer,
            &(store(&server.url(), &keys) + &rule(algorithm, 20)),
        )
    };
    for algorithm in ALGORITHMS {
        assert_eq!(host(&single, algorithm).admits(12, "GET /", &[]), 12);
    }
    let address = |server: &Redis| server.url().replace("redis://", "");
    let (from, to) = (address(&single), address(&nodes[0]));
    single.ask(&format!(
        "--cluster import {to} --cluster-from {from} --cluster-copy"
    ));
    for algorithm in ALGORITHMS {
        // The second host's copy must not replace what the first has counted.
        for (sent, admitted) in [(5, 5), (9, 3)] {
            let rig = host(&nodes[0], algorithm);
            assert_eq!(rig.admits(sent, "GET /", &[]), admitted, "{algorithm}");
        }
    }
}
