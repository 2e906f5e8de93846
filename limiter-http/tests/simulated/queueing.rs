//! `max_wait`, for many senders at once.

use std::sync::Mutex;
use std::time::Duration;

use http::Request;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::{limiter, through};

/// Who got through, in the order in which they reached the application, and when.
async fn flush(policy: &str, senders: u32) -> Vec<(u32, Duration)> {
    let (limiter, _) = limiter(policy);
    let (start, reached) = (Instant::now(), std::sync::Arc::new(Mutex::new(Vec::new())));
    let mut tasks = JoinSet::new();
    for sender in 0..senders {
        let (limiter, reached) = (limiter.clone(), reached.clone());
        tasks.spawn(async move {
            let work = async { reached.lock().unwrap().push((sender, start.elapsed())) };
            through(&limiter, Request::default(), work)
                .await
                .status()
                .as_u16()
        });
        tokio::task::yield_now().await;
    }
    let statuses = tasks.join_all().await;
    assert!(statuses.iter().all(|status| [200, 429].contains(status)));
    std::mem::take(&mut reached.lock().unwrap())
}

fn rule(keys: &str) -> String {
    format!("http = [{{ name = 'r', per = 'total', rate = '100/s', burst = 20, {keys} }}]\n")
}

#[tokio::test(start_paused = true)]
async fn nine_hundred_senders_lose_nothing_and_go_in_order_at_the_rate() {
    // Were those who wait to hold slots, this would shed all but a few.
    let reached = flush(&(rule("max_wait = '10s'") + "shed.max_in_flight = 2"), 900).await;
    let due = |sender: u32| {
        (
            sender,
            Duration::from_millis(10) * sender.saturating_sub(19),
        )
    };
    assert_eq!(reached, Vec::from_iter((0..900).map(due)));
}

#[tokio::test(start_paused = true)]
async fn the_tighter_bound_refuses_the_rest() {
    for (keys, admitted) in [
        ("max_wait = '2s'", 220),
        ("max_wait = '2s', max_waiting = 50", 70),
        ("max_wait = '5ms'", 20),
        ("max_wait = '2s', costs = { '/' = 10 }", 22),
    ] {
        assert_eq!(flush(&rule(keys), 900).await.len(), admitted, "{keys}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_observing_rule_delays_nobody() {
    let reached = flush(&rule("max_wait = '2s', mode = 'observe'"), 300).await;
    assert_eq!((reached.len(), reached[299].1), (300, Duration::ZERO));
}
