//! An upgrade from the last release, with its counters in a store.

use limiter_tests::{Outcome, Redis, cannot_run};

use crate::shared::Host;

#[test]
fn counters_that_the_last_release_wrote_are_carried_over() {
    let Some(released) = std::env::var_os("LIMITER_RELEASED") else {
        return cannot_run("LIMITER_RELEASED is not set");
    };
    let (Some(single), Some(cluster)) = (Redis::start(""), Redis::cluster()) else {
        return;
    };
    let rules = "http = [
        { name = 'a', paths = ['/a'], rate = '1/day', burst = 5 },
        { name = 'b', paths = ['/b'], rate = '5/366d', algorithm = 'fixed-window', per = 'header:k' },
        { name = 'c', paths = ['/c'], rate = '5/day', algorithm = 'sliding-log', per = 'subnet' },
        { name = 'd', paths = ['/d'], rate = '50/366d', algorithm = 'sliding-window', per = 'total' }]";
    for url in [single.url(), cluster[0].url()] {
        let policy = format!("store = {{ url = '{url}', deadline = '60s' }}\n{rules}");
        let admitted = |host: &Host, times: usize| {
            ["a", "b", "c", "d"].map(|path| {
                let admits = |caller: &u8| {
                    let address = format!("X-Forwarded-For: 198.18.{caller}.1");
                    let headers = [&*address, &format!("K: key-{caller}")];
                    host.connect()
                        .ask(&format!("GET /{path}"), &headers)
                        .status()
                        == 200
                };
                (0..10).cycle().take(10 * times).filter(admits).count()
            })
        };
        let old = Host::of_build(released.clone().into(), &policy);
        assert_eq!(admitted(&old, 2), [20; 4]);
        drop(Host::start(&policy));
        // What an old host counts while others are being upgraded is not lost.
        assert_eq!(admitted(&old, 1), [10; 4]);
        drop(old);
        let mut new = Host::start(&policy);
        assert_eq!(admitted(&new, 3), [20; 4], "{url}");
        new.restart();
        assert_eq!(admitted(&new, 1), [0; 4], "{url}");
        // The old counters do not come back after a reset.
        new.command("reset 198.18.0.1").succeeds();
        new.restart();
        assert_eq!(admitted(&new, 6), [5, 0, 5, 0], "{url}");
    }
}
