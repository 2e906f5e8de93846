//! Stores that are several, restricted or full.

use std::collections::BTreeSet;
use std::convert::Infallible;

use http::{Request, Response};
use limiter_http::{Limiter, Origin};
use limiter_tests::{Redis, eventually};

use crate::rig::{Rig, Way, block_on};
use crate::store::{PATIENT, THREE_AN_HOUR, each_kind, report, store, until_in_use};

#[test]
fn hosts_that_failed_over_return_to_the_first_url() {
    let (Some(mut first), Some(second)) = (Redis::start(""), Redis::start("")) else {
        return;
    };
    let policy = format!(
        "store = {{ url = ['{}', '{}'], {PATIENT} }}\nhttp = [{{ name = 'r', per = 'query:k', rate = '1/h', burst = 1 }}]",
        first.url(),
        second.url()
    );
    first.stop();
    let failed_over = Rig::new(Way::Layer, &policy);
    until_in_use(&failed_over);
    first.restart();
    let started_later = Rig::new(Way::Layer, &policy);
    let mut key = 0;
    eventually("they share a limit", || {
        key += 1;
        let admits = |rig: &Rig| rig.admits(1, &format!("GET /?k={key}"), &[]);
        admits(&failed_over) + admits(&started_later) == 1
    });
    assert_eq!(report(&failed_over.limiter).failed, 0);
}

/// Those that the manual's `ACL SETUSER` line grants.
fn documented_commands() -> Vec<&'static str> {
    let (_, rest) = include_str!("../../../docs/store.md")
        .split_once("ACL SETUSER")
        .unwrap();
    let words = rest.split("```").next().unwrap().split_whitespace();
    words.filter_map(|word| word.strip_prefix('+')).collect()
}

#[test]
fn the_manual_lists_every_command_of_every_script() {
    let scripts = [
        include_str!("../../../limiter-http/src/store/counters.lua"),
        include_str!("../../../limiter-http/src/store/probe.lua"),
        include_str!("../../../limiter-http/src/store/table.lua"),
        include_str!("../../../limiter-http/src/room/swap.lua"),
        include_str!("../../../limiter-http/src/leases/hold.lua"),
    ];
    let calls = scripts
        .iter()
        .flat_map(|script| script.split("call('").skip(1));
    let mut used =
        BTreeSet::from_iter(calls.map(|it| it.split('\'').next().unwrap().to_lowercase()));
    used.extend(["evalsha", "script|load"].map(String::from));
    assert_eq!(
        used,
        documented_commands()
            .into_iter()
            .map(String::from)
            .collect()
    );
}

#[test]
fn the_documented_acl_is_enough_and_any_missing_command_is_a_fault() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let commands = documented_commands();
    let rig_without = |missing: &str| {
        let granted = commands.iter().filter(|it| **it != missing);
        let granted = String::from_iter(granted.map(|it| format!(" +{it}")));
        redis.ask(&format!(
            "ACL SETUSER limiter reset on >sesame ~{{limiter}}:* {granted}"
        ));
        redis.ask("SCRIPT FLUSH");
        let url = redis.url().replace("//", "//limiter:sesame@");
        Rig::new(Way::Decide, &(store(&url, PATIENT) + THREE_AN_HOUR))
    };
    for missing in &commands {
        let rig = rig_without(missing);
        // The request waits for the first attempt to connect.
        assert_eq!(rig.admits(1, "GET /", &[]), 1);
        let report = report(&rig.limiter);
        let fault = report.fault.expect(missing).to_lowercase();
        assert!(
            report.decided == 0 && fault.contains(missing),
            "{missing}: {fault}"
        );
    }
    let rig = rig_without("");
    assert_eq!(rig.admits(5, "GET /", &[]), 3);
    assert_eq!(report(&rig.limiter).failed, 0);
}

#[test]
fn a_cluster_needs_only_the_further_commands_that_the_manual_names() {
    let Some(nodes) = Redis::cluster() else {
        return;
    };
    let granted = documented_commands().join(" +") + " +info +cluster|slots +ping +asking";
    for node in &nodes {
        node.ask(&format!(
            "ACL SETUSER limiter on >sesame ~{{limiter}}:* +{granted}"
        ));
    }
    for (node, admitted) in nodes.iter().zip([3, 0, 0]) {
        let url = node.url().replace("//", "//limiter:sesame@");
        let rig = Rig::new(Way::Decide, &(store(&url, PATIENT) + THREE_AN_HOUR));
        assert_eq!(rig.admits(5, "GET /", &[]), admitted);
        assert_eq!(report(&rig.limiter).fault, None);
    }
}

fn flood_with_made_up_keys(limiter: &Limiter, keys: u32) {
    block_on(async {
        for round in 0..keys / 500 {
            let mut requests = tokio::task::JoinSet::new();
            for key in 0..500 {
                let request = Request::get(format!("/api?k={round}-{key}"))
                    .body(())
                    .unwrap();
                let (limiter, origin) = (limiter.clone(), Origin::new([192, 0, 2, 9].into()));
                let application = async |_| Ok::<_, Infallible>(Response::new(()));
                requests
                    .spawn(async move { drop(limiter.handle(request, origin, application).await) });
            }
            requests.join_all().await;
        }
    });
}

#[test]
fn made_up_keys_that_fill_the_server_evict_no_debt() {
    let rules = "http = [
        { name = 'sign-in', paths = ['/login'], per = 'query:k', rate = '5/min', burst = 5 },
        { name = 'api', paths = ['/api'], per = 'query:k', rate = '20/day', algorithm = 'fixed-window' }]";
    for eviction in ["volatile-ttl", "volatile-lru"] {
        let Some(redis) = Redis::start(&format!("maxmemory 3mb\nmaxmemory-policy {eviction}"))
        else {
            return;
        };
        let policy = store(&redis.url(), PATIENT) + rules;
        let admits = |rig: &Rig| {
            ["login", "api"].map(|path| rig.admits(20, &format!("GET /{path}?k=a"), &[]))
        };
        let rig = Rig::new(Way::Layer, &policy);
        assert_eq!(admits(&rig), [5, 20]);
        flood_with_made_up_keys(&rig.limiter, 40_000);
        assert!(!redis.ask("INFO stats").contains("evicted_keys:0"));
        // Another host has no cached refusal to go by.
        assert_eq!(admits(&Rig::new(Way::Layer, &policy)), [0, 0], "{eviction}");
        assert_eq!(report(&rig.limiter).failed, 0);
    }
}

#[test]
fn a_debt_is_deleted_once_it_has_expired() {
    each_kind(|servers| {
        let policy =
            store(&servers[0].url(), PATIENT) + "http = [{ name = 'r', rate = '1/3s', burst = 1 }]";
        let limiter = Limiter::from_toml(&policy).unwrap();
        let keys = || String::from_iter(servers.iter().map(|it| it.ask("KEYS *")));
        assert_eq!(block_on(crate::store::status(&limiter)), 200);
        assert!(keys().contains(":debts"));
        eventually("it is deleted", || {
            !keys().contains(":r:") && !keys().contains(":debts")
        });
    });
}
