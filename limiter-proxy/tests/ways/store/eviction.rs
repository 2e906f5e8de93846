//! What a full server keeps, and what is deleted.

use std::convert::Infallible;

use http::{Request, Response};
use limiter_http::{Limiter, Origin};
use limiter_tests::{Redis, eventually};

use super::{PATIENT, each_kind, report, status, store};
use crate::rig::{Rig, Way, block_on};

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
        assert_eq!(block_on(status(&limiter)), 200);
        assert!(keys().contains(":debts"));
        eventually("it is deleted", || {
            !keys().contains(":r:") && !keys().contains(":debts")
        });
    });
}
