//! The shedder at ten times an application's capacity, through the proxy and in real time.
//!
//! Requests arrive at random whatever became of the earlier ones, and each one's latency counts
//! from when it was due. The application sleeps, so it does not compete with the proxy for a CPU.

use std::ops::Range;
use std::sync::Mutex;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use limiter_tests::Lab;
use limiter_tests::http::{Connection, Daemon, Message, serve};

use crate::report::{self, Target};

const WORKERS: usize = 8;
const SERVICE_MICROS: Range<u64> = 15_000..25_000;
/// Requests a second.
const CAPACITY: f64 = WORKERS as f64 * 2e6 / (SERVICE_MICROS.start + SERVICE_MICROS.end) as f64;
/// Enough for a second of the application's work, and few enough for 1,024 descriptors.
const CONNECTIONS: usize = 400;

/// In seconds from the start.
const CALM: Range<f64> = 0.0..5.0;
const ONSET: Range<f64> = CALM.end..7.0;
const SURGE: Range<f64> = ONSET.end..17.0;

/// A request that the application answered, in seconds from the start.
struct Served {
    due: f64,
    done: f64,
}

pub fn run() -> Result<()> {
    for cap in [&(WORKERS * 3 / 2).to_string(), "\"adaptive\""] {
        let served = surge_under(cap)?;
        let latency = |period: Range<f64>, quantile: f64| {
            let within = served.iter().filter(|it| period.contains(&it.due));
            let mut millis: Vec<_> = within.map(|it| 1000.0 * (it.done - it.due)).collect();
            millis.sort_by(f64::total_cmp);
            let rank = (millis.len().saturating_sub(1) as f64 * quantile) as usize;
            millis.get(rank).copied().context("nothing was served")
        };
        let (unloaded, loaded) = (latency(CALM, 0.99)?, latency(SURGE, 0.99)?);
        let done = served.iter().filter(|it| SURGE.contains(&it.done)).count();
        let share = done as f64 / (CAPACITY * (SURGE.end - SURGE.start));

        report::heading(&format!(
            "Ten times a capacity of {CAPACITY} a second, with max_in_flight = {cap}"
        ));
        report::figure("p99 at a quarter of capacity", unloaded, "ms");
        let slowest = latency(ONSET, 1.0)?;
        report::figure("the slowest in the surge's first 2 seconds", slowest, "ms");
        report::figure("p99 after those", loaded, "ms");
        report::ratio("served / capacity", share, Target::AtLeast(0.9));
        report::ratio("p99 / unloaded p99", loaded / unloaded, Target::AtMost(3.0));
    }
    Ok(())
}

fn surge_under(cap: &str) -> Result<Vec<Served>> {
    let lab = Lab::over_veth().context("this benchmark needs root")?;
    serve(lab.host.listen(([127, 0, 0, 1], 3000)), application());
    let proxy = "proxy = { listen = '127.0.0.1:8080', upstream = 'http://127.0.0.1:3000' }";
    lab.write(
        "limiter.toml",
        format!("{proxy}\nshed = {{ max_in_flight = {cap} }}"),
    );
    let _daemon = Daemon::start(&mut lab.command("run"));
    let connect = || lab.host.run(|| Connection::to(([127, 0, 0, 1], 8080)));
    let connections: Vec<_> = std::iter::repeat_with(connect).take(CONNECTIONS).collect();

    // Late enough that every thread is waiting by then.
    let start = Instant::now() + Duration::from_secs(1);
    let arrivals = Mutex::new(arrivals());
    let next = || arrivals.lock().expect("the arrivals").next();
    let call = |mut connection: Connection| {
        let mut served = Vec::new();
        while let Some(due) = next() {
            sleep_until(start + Duration::from_secs_f64(due));
            let status = connection.ask("GET /", &[]).status();
            ensure!([200, 503].contains(&status), "the proxy said {status}");
            let done = start.elapsed().as_secs_f64();
            served.extend((status == 200).then_some(Served { due, done }));
        }
        Ok(served)
    };
    thread::scope(|scope| {
        let spawn = |connection| scope.spawn(|| call(connection));
        let callers: Vec<_> = connections.into_iter().map(spawn).collect();
        let mut served = Vec::new();
        for caller in callers {
            served.extend(caller.join().expect("a caller's thread")?);
        }
        Ok(served)
    })
}

/// A Poisson process: a quarter of the capacity while it is calm, and then ten times it.
fn arrivals() -> impl Iterator<Item = f64> {
    let next = |last: &f64| {
        let load = if CALM.contains(last) { 0.25 } else { 10.0 };
        Some(last - (1.0 - fastrand::f64()).ln() / (load * CAPACITY))
    };
    std::iter::successors(Some(0.0), next).take_while(|due| *due < SURGE.end)
}

/// Workers behind one queue with no bound.
fn application() -> impl Fn(Message) -> u16 {
    let free_at = Mutex::new([Instant::now(); WORKERS]);
    move |_| {
        let mut workers = free_at.lock().expect("the workers");
        let first_free = workers.iter_mut().min().expect("there are workers");
        let service = Duration::from_micros(fastrand::u64(SERVICE_MICROS));
        let done = Instant::now().max(*first_free) + service;
        *first_free = done;
        drop(workers);
        sleep_until(done);
        200
    }
}

fn sleep_until(moment: Instant) {
    sleep(moment.saturating_duration_since(Instant::now()));
}
