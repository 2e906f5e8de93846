//! `concurrent`, through the layer and the proxy, in memory and with a store.

use std::convert::Infallible;

use http::{Request, Response};
use limiter_http::{InFlight, Limiter, Origin, ResponseBody};
use limiter_tests::http::{Connection, head};
use limiter_tests::{Redis, eventually};

use crate::rig::{Rig, Way, block_on, each_way};
use crate::store::{PATIENT, each_kind, report, store, until_in_use};

const TWO_A_KEY: &str = "[[http]]\nname = 'exports'\nper = 'header:x-key'\nconcurrent = 2\n";
const THREE: &str = "http = [{ name = 'r', concurrent = 3 }]\n";

/// A request that has reached the application, which must be holding its answers.
fn start(rig: &Rig, request: &str, headers: &[&str]) -> Connection {
    let (mut client, before) = (rig.connect(), rig.app.seen().len());
    client.send(&head(request, headers));
    eventually("it is admitted", || rig.app.seen().len() > before);
    client
}

/// A response that is in flight until it is dropped, or else the refusal's status.
async fn open(limiter: &Limiter) -> Result<Response<ResponseBody<()>>, u16> {
    let application = async |_| Ok::<_, Infallible>(Response::new(()));
    let origin = Origin::new([192, 0, 2, 1].into());
    let Ok(response) = limiter.handle(Request::new(()), origin, application).await;
    match response.status().as_u16() {
        200 => Ok(response),
        status => Err(status),
    }
}

/// Those that are admitted of `each` requests to each box, all sent at once.
fn open_all(boxes: &[Rig], each: usize) -> Vec<Response<ResponseBody<()>>> {
    block_on(async {
        let mut requests = tokio::task::JoinSet::new();
        for rig in boxes.iter().cycle().take(each * boxes.len()) {
            let limiter = rig.limiter.clone();
            requests.spawn(async move { open(&limiter).await });
        }
        requests.join_all().await.into_iter().flatten().collect()
    })
}

#[test]
fn each_caller_has_its_own_requests_in_flight_and_needs_no_rate() {
    each_way(TWO_A_KEY, |rig| {
        if !rig.sees_responses() {
            assert!(!rig.counts("GET /", &["X-Key: a"]));
            return assert_eq!(rig.admits(5, "GET /", &["X-Key: a"]), 5);
        }
        let held = rig.app.hold();
        let mut clients = ["X-Key: a", "X-Key: a", "X-Key: b"].map(|it| start(rig, "GET /", &[it]));
        // The proxy answers the first on its fast path, and the second with hyper.
        for refusal in [
            rig.ask("GET /", &["X-Key: a"]),
            (rig.connect()
                .send(&(head("POST /", &["X-Key: a", "Content-Length: 1"]) + "x")))
            .response(),
        ] {
            assert_eq!(refusal.status(), 429);
            assert_eq!(
                refusal.body,
                "You have reached the \"exports\" limit of 2 requests in flight. Try again in 1 second.\n"
            );
            assert_eq!(
                ["retry-after", "ratelimit-policy", "ratelimit"].map(|it| refusal.header(it)),
                [
                    "1",
                    "\"exports\";q=2;qu=\"concurrent-requests\"",
                    "\"exports\";r=0;t=1"
                ]
            );
        }
        drop(held);
        let left = clients
            .each_mut()
            .map(|it| it.response().header("ratelimit"));
        assert_eq!(left, [1, 0, 1].map(|it| format!("\"exports\";r={it};t=1")));
        assert_eq!(rig.admits(20, "GET /", &["X-Key: a"]), 20);
        let counts = rig.limiter.engine().rules()[0].counts();
        assert_eq!((counts.admitted, counts.refused), (23, 2));
    });
}

#[test]
fn a_refusal_by_one_limit_costs_nothing_in_the_others() {
    let policy = "http = [
        { name = 'both', paths = ['/a/*'], concurrent = 1, rate = '1/h', burst = 3, message = 'Slow down.' },
        { name = 'all', per = 'total', rate = '1/h', burst = 5 },
        { name = 'one', paths = ['/a/once'], rate = '1/h', burst = 1 },
    ]";
    each_way(policy, |rig| {
        if !rig.sees_responses() {
            return;
        }
        let held = rig.app.hold();
        let mut client = start(rig, "GET /a/once", &[]);
        assert_eq!(rig.admits(10, "GET /a/b", &[]), 0);
        assert!(
            rig.ask("GET /a/b", &[])
                .body
                .contains("1 request in flight")
        );
        drop(held);
        assert_eq!(client.response().status(), 200);
        assert_eq!(rig.admits(10, "GET /a/once", &[]), 0);
        assert_eq!(rig.admits(10, "GET /a/b", &[]), 2);
        assert!(rig.ask("GET /a/b", &[]).body.starts_with("Slow down."));
        assert_eq!(rig.admits(10, "GET /", &[]), 2);
    });
}

#[test]
fn a_client_that_leaves_frees_its_lease() {
    each_way("http = [{ name = 'r', concurrent = 1 }]", |rig| {
        if rig.sees_responses() {
            let _held = rig.app.hold();
            drop(start(rig, "GET /", &[]));
            eventually("it is free", || {
                let limiter = &rig.limiter;
                let application = async |_| Ok::<_, Infallible>(Response::new(()));
                let origin = Origin::new([127, 0, 0, 1].into());
                let Ok(response) = block_on(limiter.handle(Request::new(()), origin, application));
                response.status() == 200
            });
        }
    });
}

#[test]
fn an_observed_limit_counts_and_refuses_nothing() {
    let rig = Rig::new(Way::Layer, &format!("mode = 'observe'\n{THREE}"));
    assert_eq!(open_all(std::slice::from_ref(&rig), 5).len(), 5);
    let counts = rig.limiter.engine().rules()[0].counts();
    assert_eq!((counts.admitted, counts.would_refuse), (3, 2));
}

#[test]
fn requests_in_flight_outlast_a_reload() {
    let rig = [Rig::new(Way::Layer, THREE)];
    let first = open_all(&rig, 5);
    rig[0].reload(
        "http = [{ name = 'new', rate = '9/s', burst = 99 }, { name = 'r', concurrent = 4 }]",
    );
    let second = open_all(&rig, 5);
    assert_eq!((first.len(), second.len()), (3, 1));
    drop(first);
    assert_eq!(open_all(&rig, 5).len(), 3);
}

#[test]
fn an_application_keeps_an_upgraded_connection_in_flight() {
    let rig = [Rig::new(Way::Layer, THREE)];
    let mut kept = None;
    let request = Request::builder().header("upgrade", "websocket").body(());
    let application = |mut request: Request<()>| {
        kept = request.extensions_mut().remove::<InFlight>();
        async { Ok::<_, Infallible>(Response::new(())) }
    };
    let origin = Origin::new([192, 0, 2, 1].into());
    drop(block_on(rig[0].limiter.handle(
        request.unwrap(),
        origin,
        application,
    )));
    assert_eq!(open_all(&rig, 5).len(), 2);
    drop(kept);
    assert_eq!(open_all(&rig, 5).len(), 3);
}

#[test]
fn three_boxes_hold_one_limit_exactly() {
    each_kind(|servers| {
        let boxes = [0, 1, 2].map(|index| {
            let url = servers[index % servers.len()].url();
            let rule = "http = [{ name = 'r', concurrent = 25 }]";
            Rig::new(Way::Layer, &(store(&url, PATIENT) + rule))
        });
        let mut open = open_all(&boxes, 20);
        assert_eq!(open.len(), 25);
        for ended in [1, 7, 25] {
            open.drain(..ended);
            eventually("others take their places", || {
                open.extend(open_all(&boxes, 20));
                assert!(open.len() <= 25);
                open.len() == 25
            });
        }
        drop(open);
        eventually("nothing is left in the store", || {
            (servers.iter()).all(|server| !server.ask("KEYS *").contains("leases"))
        });
        assert!(boxes.iter().all(|rig| report(&rig.limiter).failed == 0));
    });
}

#[test]
fn on_failure_applies_to_leases_and_the_store_learns_of_them_when_it_is_back() {
    let Some(mut redis) = Redis::start("") else {
        return;
    };
    redis.stop();
    let url = redis.url();
    let start = |keys| {
        [Rig::new(
            Way::Layer,
            &(store(&url, &format!("{PATIENT}, {keys}")) + THREE),
        )]
    };
    let [local, divided, refusing] = [
        "",
        "on_failure = 'divide', boxes = 2",
        "on_failure = 'refuse'",
    ]
    .map(start);
    assert_eq!(open_all(&local, 5).len(), 3);
    assert_eq!(block_on(open(&refusing[0].limiter)).err(), Some(503));
    let held = open_all(&divided, 5);
    assert_eq!(held.len(), 2);
    redis.restart();
    until_in_use(&refusing[0]);
    eventually("they are renewed", || {
        redis.ask("KEYS *").contains("leases")
    });
    assert_eq!(open_all(&refusing, 5).len(), 1);
}
