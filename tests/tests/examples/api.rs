//! `examples/api.toml`

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use limiter_tests::address::Family::V4;
use limiter_tests::examples::example;
use limiter_tests::http::{Message, head};
use limiter_tests::{Lab, Outcome, eventually};

use crate::{install, start, terminator};

/// Asks until it is refused, and requires that this took one burst and what was earned meanwhile.
#[track_caller]
fn use_up(burst: u32, per_second: f64, mut ask: impl FnMut(u32) -> Message) -> Message {
    let (start, mut served) = (Instant::now(), 0);
    loop {
        let response = ask(served);
        if response.status() != 200 {
            assert_eq!(response.status(), 429);
            assert!(served >= burst, "refused after {served}: {response:?}");
            return response;
        }
        served += 1;
        let allowed = f64::from(burst) + per_second * start.elapsed().as_secs_f64();
        assert!(f64::from(served) <= allowed, "{served} were served");
    }
}

#[test]
fn each_customer_gets_their_plan_and_made_up_keys_earn_nothing() {
    let Some(lab) = Lab::over_veth() else { return };
    install(&lab, "api.toml");
    let mut copy = Command::new("cp");
    copy.arg("-r").arg(example("api-keys")).arg(lab.path(""));
    copy.succeeds();
    let (app, _daemon) = start(&lab);
    // Everyone has one address, so only their keys tell them apart.
    let client = format!("X-Forwarded-For: {}", V4.caller(1));
    let ask = |key: &str, request: &str| {
        let key = format!("Authorization: Bearer example-{key}");
        terminator(&lab).ask(request, &[&key, &client])
    };

    let refusal = use_up(10, 1.0 / 60.0, |n| ask(&format!("guess-{n}"), "GET /"));
    assert!(refusal.body.contains("no-plan"), "{refusal:?}");

    let refusal = use_up(50, 1000.0 / 86_400.0, |_| ask("free-key-1", "GET /"));
    assert!(refusal.body.starts_with("The free plan"), "{refusal:?}");
    assert_eq!(ask("free-key-2", "GET /").status(), 200);

    let generated = ask("free-key-2", "GET /generate").header("ratelimit");
    assert!(generated.contains("\"tokens\";r=999500;"), "{generated}");

    let (held, before) = (app.hold(), app.seen().len());
    let exports = [(); 2].map(|()| {
        let mut export = terminator(&lab);
        export.send(&head(
            "GET /export",
            &["Authorization: Bearer example-pro-key-1"],
        ));
        export
    });
    eventually("both have started", || app.seen().len() == before + 2);
    assert!(
        ask("pro-key-2", "GET /export")
            .body
            .contains("2 requests in flight")
    );
    drop((held, exports));
    // The pro plan earns back their tokens.
    sleep(Duration::from_millis(50));

    // A search costs 40, and both keys are one customer's.
    let search = |n: u32| ask(&format!("pro-key-{}", 1 + n % 2), "GET /search?q=a");
    let wait = use_up(200 / 40, 100.0 / 40.0, search).header("retry-after");
    sleep(Duration::from_secs(wait.parse().unwrap()));
    assert_eq!(search(0).status(), 200);

    let [free, pro] = ["free", "pro"].map(|plan| lab.path(&format!("api-keys/{plan}.txt")));
    fs::write(pro, "example-free-key-1 ada\n").unwrap();
    fs::write(free, "example-free-key-2 grace\n").unwrap();
    eventually("the customer who paid is served again", || {
        let response = ask("free-key-1", "GET /");
        response.status() == 200 && response.header("ratelimit-policy") == "\"pro\";q=100;w=1"
    });
}
