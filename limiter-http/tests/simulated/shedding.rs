//! The shedder in front of an application with a few workers and a queue without end.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Request;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::{limiter, through};

const ADAPTIVE: &str = "shed.max_in_flight = 'adaptive'";
const MILLISECOND: Duration = Duration::from_millis(1);

/// How long a request takes a worker, by the second of the run; `None` hangs without one.
type Work = fn(&mut fastrand::Rng, u64) -> Option<u64>;

struct Load {
    workers: usize,
    work: Work,
    /// Requests a second, for each second of the run.
    rates: Vec<u32>,
}

/// For each request that was answered: the second in which it came, and its latency unless shed.
struct Log(Vec<(u64, Option<Duration>)>);

impl Log {
    fn latencies(&self, seconds: std::ops::Range<u64>) -> Vec<Duration> {
        let within = self.0.iter().filter(|it| seconds.contains(&it.0));
        within.filter_map(|it| it.1).collect()
    }

    fn served_a_second(&self, seconds: std::ops::Range<u64>) -> f64 {
        self.latencies(seconds.clone()).len() as f64 / seconds.count() as f64
    }

    fn p99(&self, seconds: std::ops::Range<u64>) -> Duration {
        let mut latencies = self.latencies(seconds);
        latencies.sort();
        latencies[latencies.len() * 99 / 100]
    }

    fn shed(&self, from_second: u64) -> usize {
        self.0
            .iter()
            .filter(|it| it.0 >= from_second && it.1.is_none())
            .count()
    }
}

async fn run(policy: &str, load: Load) -> Log {
    let (limiter, advance) = limiter(policy);
    let workers = Arc::new(Semaphore::new(load.workers));
    let log = Arc::new(Mutex::new(Vec::new()));
    let mut dice = fastrand::Rng::with_seed(7);
    for (second, rate) in (0..).zip(load.rates.into_iter().chain([0])) {
        for _ in 0..1000 {
            let arrivals = (0..20).filter(|_| dice.u32(..20_000) < rate).count();
            for _ in 0..arrivals {
                let (limiter, workers, log) = (limiter.clone(), workers.clone(), log.clone());
                let takes = (load.work)(&mut dice, second);
                let work = async move {
                    let Some(takes) = takes else {
                        return std::future::pending().await;
                    };
                    let _worker = workers.acquire().await;
                    sleep(Duration::from_millis(takes)).await;
                };
                tokio::spawn(async move {
                    let start = Instant::now();
                    let status = through(&limiter, Request::default(), work).await.status();
                    assert!(matches!(status.as_u16(), 200 | 503));
                    log.lock()
                        .unwrap()
                        .push((second, status.is_success().then(|| start.elapsed())));
                });
            }
            sleep(MILLISECOND).await;
            advance(MILLISECOND);
        }
    }
    Log(std::mem::take(&mut log.lock().unwrap()))
}

fn steady(dice: &mut fastrand::Rng, _: u64) -> Option<u64> {
    Some(dice.u64(15..=25))
}

fn exponential(dice: &mut fastrand::Rng, _: u64) -> Option<u64> {
    Some((-20.0 * (1.0 - dice.f64()).ln()).round() as u64)
}

/// `workers` at 20 ms a request: `quiet` seconds at half of their capacity, then ten times it.
fn surge(workers: u32, work: Work, quiet: usize, seconds: usize) -> Load {
    Load {
        workers: workers as usize,
        work,
        rates: [vec![workers * 25; quiet], vec![workers * 500; seconds]].concat(),
    }
}

#[tokio::test(start_paused = true)]
async fn at_ten_times_capacity_nine_tenths_are_served_within_three_times_the_latency() {
    for (policy, workers, work, quiet) in [
        ("shed.max_in_flight = 12", 8, steady as Work, 3),
        (ADAPTIVE, 8, steady, 3),
        (ADAPTIVE, 8, steady, 0),
        (ADAPTIVE, 8, exponential, 3),
        (ADAPTIVE, 8, exponential, 0),
        (ADAPTIVE, 2, steady, 3),
        (ADAPTIVE, 32, steady, 3),
    ] {
        let unloaded = run("", surge(workers, work, 5, 0)).await.p99(0..5);
        let log = run(policy, surge(workers, work, quiet, 7)).await;
        let settled = quiet as u64 + 2..quiet as u64 + 7;
        let share = log.served_a_second(settled.clone()) / f64::from(workers * 50);
        let slowdown = log.p99(settled).div_duration_f64(unloaded);
        eprintln!(
            "{policy}, {workers} workers, {quiet} s of quiet: {share:.3} of capacity, p99 {slowdown:.2} times"
        );
        assert!(share >= 0.9 && slowdown <= 3.0);
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_hang_do_not_close_it() {
    let work: Work = |dice, second| steady(dice, second).filter(|_| dice.u8(..100) > 0);
    for policy in [ADAPTIVE, "shed = { max_in_flight = 16, deadline = '1s' }"] {
        let log = run(policy, surge(8, work, 2, 15)).await;
        let served = log.served_a_second(12..17);
        assert!(served >= 360.0, "{policy}: {served}");
    }
    let load = Load {
        workers: 8,
        work,
        rates: vec![200; 60],
    };
    assert_eq!(run("shed.max_in_flight = 60", load).await.shed(0), 0);
}

#[tokio::test(start_paused = true)]
async fn healthy_traffic_is_never_shed() {
    let mixed: Work = |dice, _| Some(if dice.bool() { 1 } else { 200 });
    let rare_reports: Work = |dice, _| Some(if dice.u8(..100) == 0 { 5000 } else { 20 });
    for (workers, work, rates) in [
        (8, exponential as Work, vec![280; 30]),
        (
            10_000,
            steady,
            [vec![5; 5], vec![5000; 2], vec![5; 2]].concat(),
        ),
        (10_000, mixed, vec![500; 15]),
        (10_000, mixed, [vec![10; 5], vec![1000; 5]].concat()),
        (10_000, rare_reports, vec![500; 15]),
    ] {
        let case = format!("{workers} workers at {rates:?}");
        assert_eq!(
            run(
                ADAPTIVE,
                Load {
                    workers,
                    work,
                    rates
                }
            )
            .await
            .shed(0),
            0,
            "{case}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn latency_that_is_no_queue_leaves_the_floor_open_and_is_soon_accepted() {
    let load = Load {
        workers: 10_000,
        work: |_, second| Some(if second < 3 { 20 } else { 200 }),
        rates: vec![500; 20],
    };
    let log = run(
        "shed = { max_in_flight = 'adaptive', min_in_flight = 10 }",
        load,
    )
    .await;
    let served: Vec<f64> = (0..20)
        .map(|second| log.served_a_second(second..second + 1))
        .collect();
    eprintln!("{served:?}");
    assert!(served.iter().all(|served| *served >= 40.0));
    assert_eq!(log.shed(12), 0);
}

#[tokio::test(start_paused = true)]
async fn it_stops_shedding_when_the_surge_ends() {
    let mut load = surge(8, steady, 2, 3);
    load.rates.extend([200; 15]);
    assert_eq!(run(ADAPTIVE, load).await.shed(7), 0);
}
