//! Costs that a response, an application or a caller of the decision endpoint names.

mod outages;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::process::Command;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::{Body, Frame};
use limiter_http::internal::Cost;
use limiter_http::{Limiter, Origin, Settlement};
use limiter_tests::{Outcome, Redis, eventually, installed};

use crate::rig::{Rig, Way, block_on, each_way};
use crate::store::{ALGORITHMS, PATIENT, each_kind, report, status, store, until_in_use};

const CLIENT: [u8; 4] = [127, 0, 0, 1];

/// 10,000 a day, settled from `x-used`.
pub fn budget(algorithm: &str, keys: &str) -> String {
    let burst = if algorithm == "bucket" {
        "burst = 10000"
    } else {
        ""
    };
    format!(
        "[[http]]\nname = 'r'\nrate = '10000/day'\nalgorithm = '{algorithm}'\n{burst}\n\
         cost_header = 'X-Used'\ncosts = {{ '/*' = 10 }}\n{keys}\n"
    )
}

/// Waits until the client has used this much of the last rule, a [`budget`].
#[track_caller]
pub fn until_used(limiter: &Limiter, used: u64) {
    eventually(&format!("{used} are used"), || used_now(limiter) == used);
}

pub fn used_now(limiter: &Limiter) -> u64 {
    let pipeline = limiter.owned_pipeline();
    let claim = block_on(pipeline.read(CLIENT.into())).pop().unwrap();
    let counters = pipeline.engine().rules()[claim.rule].counters();
    10_000 - counters.quota(&claim.reading, Cost(0)).remaining
}

struct Frames(VecDeque<Frame<Bytes>>);

impl Body for Frames {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(Ok))
    }
}

fn used(cost: &str) -> HeaderMap {
    HeaderMap::from_iter([("x-used".parse().unwrap(), cost.parse().unwrap())])
}

/// What the client gets of a response with this status, headers and trailers, and its settlement.
async fn exchange(
    limiter: &Limiter,
    status: u16,
    headers: HeaderMap,
    trailers: Option<HeaderMap>,
) -> (Response<()>, Option<Settlement>) {
    let mut settlement = None;
    let application = |mut request: Request<()>| {
        settlement = request.extensions_mut().remove::<Settlement>();
        let frames = [Frame::data("hello".into())].into_iter();
        let mut response = Response::new(Frames(
            frames.chain(trailers.map(Frame::trailers)).collect(),
        ));
        (*response.status_mut(), *response.headers_mut()) = (status.try_into().unwrap(), headers);
        async { Ok::<_, Infallible>(response) }
    };
    let origin = Origin::new(CLIENT.into());
    let Ok(response) = limiter.handle(Request::new(()), origin, application).await;
    let (head, body) = response.into_parts();
    assert!(!head.headers.contains_key("x-used"));
    let mut body = pin!(body);
    while let Some(Ok(frame)) = poll_fn(|cx| body.as_mut().poll_frame(cx)).await {
        assert!(frame.is_data());
    }
    (Response::from_parts(head, ()), settlement)
}

/// Sends 60 requests at once, which name their costs in every way. Gives their sum.
fn spend(boxes: &[Rig]) -> u64 {
    block_on(async {
        let mut requests = tokio::task::JoinSet::new();
        for (cost, rig) in (0..60_u64).zip(boxes.iter().cycle()) {
            let (limiter, named) = (rig.limiter.clone(), used(&cost.to_string()));
            requests.spawn(async move {
                let (headers, trailers) = match cost % 5 {
                    0 => (named, None),
                    1 => (HeaderMap::new(), Some(named)),
                    2 => (used("25"), Some(named)),
                    _ => (HeaderMap::new(), None),
                };
                let (_, settlement) = exchange(&limiter, 200, headers, trailers).await;
                match cost % 5 {
                    3 => (0..=cost).for_each(|so_far| settlement.as_ref().unwrap().settle(so_far)),
                    4 => return 10,
                    _ => {}
                }
                cost
            });
        }
        let sum = requests.join_all().await.into_iter().sum();
        for rig in boxes {
            rig.limiter.flush().await;
        }
        sum
    })
}

#[test]
fn settled_costs_add_up_exactly() {
    for algorithm in ALGORITHMS {
        let rig = [Rig::new(Way::Layer, &budget(algorithm, ""))];
        until_used(&rig[0].limiter, spend(&rig));
    }
    each_kind(|servers| {
        for algorithm in ALGORITHMS {
            let shared = store(
                &servers[0].url(),
                &format!("{PATIENT}, namespace = '{algorithm}'"),
            );
            let boxes =
                [(); 3].map(|()| Rig::new(Way::Layer, &(shared.clone() + &budget(algorithm, ""))));
            until_used(&boxes[0].limiter, spend(&boxes));
        }
    });
}

#[test]
fn a_caller_in_debt_waits_until_it_is_paid() {
    let redis = Redis::start("");
    let shared = redis.as_ref().map(|it| store(&it.url(), PATIENT));
    for shared in shared.into_iter().chain([String::new()]) {
        let rule = "http = [{ name = 'r', rate = '1/s', burst = 10, cost_header = 'x-used' }]";
        let rig = Rig::new(Way::Layer, &(shared + rule));
        let ask = |cost| block_on(exchange(&rig.limiter, 200, used(cost), None)).0;
        assert_eq!(ask("110").headers()["ratelimit"], "\"r\";r=0;t=101");
        let wait = || {
            block_on(rig.limiter.owned_pipeline().read(CLIENT.into()))[0]
                .reading
                .wait
        };
        eventually("it is settled", || wait().0 > 0);
        assert_eq!(ask("1").headers()["retry-after"], "101");
        rig.advance_ms(100_999);
        assert_eq!(ask("1").status(), 429);
        rig.advance_ms(1);
        assert_eq!(ask("1").status(), 200);
    }
}

#[test]
fn a_request_from_before_a_reset_is_refunded_nothing() {
    let redis = Redis::start("");
    for algorithm in ALGORITHMS {
        let keys = format!("{PATIENT}, namespace = '{algorithm}'");
        let shared = redis.as_ref().map(|it| store(&it.url(), &keys));
        for shared in shared.into_iter().chain([String::new()]) {
            let rig = Rig::new(Way::Layer, &(shared + &budget(algorithm, "")));
            let ask = || {
                block_on(exchange(&rig.limiter, 200, HeaderMap::new(), None))
                    .1
                    .unwrap()
            };
            let (before, pipeline) = (ask(), rig.limiter.owned_pipeline());
            rig.advance_ms(1);
            block_on(pipeline.reset(&block_on(pipeline.read(CLIENT.into())))).unwrap();
            ask().settle(7);
            before.settle(0);
            block_on(rig.limiter.flush());
            assert_eq!(used_now(&rig.limiter), 7, "{algorithm}");
        }
    }
}

#[test]
fn a_cost_that_is_no_number_leaves_the_charge_on_arrival() {
    for (text, cost) in [
        ("7", 7),
        (" 7 ", 7),
        ("6.2", 7),
        ("0", 0),
        ("", 10),
        ("-7", 10),
        ("seven", 10),
        ("NaN", 10),
        ("inf", 10),
        ("99999999999999999999999", 10_000),
    ] {
        for algorithm in ALGORITHMS {
            let rig = Rig::new(Way::Layer, &budget(algorithm, ""));
            block_on(exchange(&rig.limiter, 200, used(text), None));
            until_used(&rig.limiter, cost);
        }
    }
}

#[test]
fn a_status_that_is_not_counted_costs_nothing_whatever_it_names() {
    let rig = Rig::new(Way::Layer, &budget("bucket", "count_status = [200]"));
    for status in [200, 500] {
        block_on(exchange(&rig.limiter, status, used("30"), Some(used("40"))));
    }
    until_used(&rig.limiter, 40);
}

#[test]
fn a_response_that_outlasts_its_policy_is_settled_under_the_new_one() {
    let rig = Rig::new(Way::Layer, &budget("bucket", ""));
    let (_, settlement) = block_on(exchange(&rig.limiter, 200, HeaderMap::new(), None));
    let first = "[[http]]\nname = 'first'\nrate = '1/s'\nburst = 1\n";
    rig.reload(&(first.to_owned() + &budget("fixed-window", "")));
    settlement.unwrap().settle(500);
    until_used(&rig.limiter, 500);
}

#[test]
fn a_cost_header_is_removed_even_if_no_rule_applies() {
    let rig = Rig::new(Way::Layer, &budget("bucket", "paths = ['/other']"));
    let (_, settlement) = block_on(exchange(&rig.limiter, 200, used("1"), Some(used("2"))));
    assert!(settlement.is_none());
}

#[test]
fn only_a_trusted_caller_of_the_endpoint_names_a_cost() {
    const RULE: &str = "http = [{ name = 'r', rate = '1/h', burst = 10 }]";
    const URI: &str = "X-Forwarded-Uri: /";
    each_way(RULE, |rig| {
        if rig.way != Way::Decide {
            return;
        }
        for (request, status, left) in [
            ("GET /spend/4", 200, "r=6;"),
            ("POST /spend/0", 200, "r=6;"),
            ("GET /spend/7", 429, "r=6;"),
            ("GET /spend/11", 429, "r=6;"),
            // A gateway may pass on the client's query.
            ("GET /check?cost=0", 200, "r=5;"),
            ("GET /spend/5", 200, "r=0;"),
            ("GET /spend/-1", 400, ""),
            ("GET /spend/1.5", 400, ""),
            ("GET /spend/", 400, ""),
            ("GET /spend/1000000001", 400, ""),
        ] {
            let answer = rig.connect().ask(request, &[URI]);
            assert_eq!(answer.status(), status, "{request}");
            assert!(answer.header("ratelimit").contains(left), "{answer:?}");
        }
    });
    let refusal = (Rig::new(Way::Decide, RULE).connect()).ask("GET /spend/0", &[URI]);
    assert!(refusal.status() == 403 && refusal.body.contains("trusted_proxies"));
}

#[test]
fn the_manuals_python_asks_before_it_spends() {
    if !installed("python3") {
        return;
    }
    let (_, section) =
        (include_str!("../../../../docs/quotas.md").split_once("## Asking")).unwrap();
    let block = |language| {
        section
            .split(language)
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    };
    let (policy, python) = (block("```toml\n"), block("```python\n"));
    assert!(python.lines().count() <= 10);
    let rig = Rig::new(Way::Decide, policy);
    let calls = format!(
        "for key, cost in ('a', 600), ('a', 600), ('b', 600), ('a', 400), ('c', 1001):
            print(*may_i(key, cost, {}))",
        rig.address.port()
    );
    let said = Command::new("python3")
        .arg("-c")
        .arg(python.to_owned() + &calls)
        .succeeds();
    assert_eq!(
        said.trim_end(),
        "True None\nFalse 86400\nTrue None\nTrue None\nFalse None"
    );
    assert!(rig.server.as_ref().unwrap().faults().is_empty());
}
