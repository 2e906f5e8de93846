//! The store's counters, which are in Lua, against those in memory.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use http::{Request, Response};
use limiter_http::internal::Reading;
use limiter_http::{Clock, Limiter, Origin, Settlement};
use limiter_policy::{Lists, Policy};
use limiter_tests::Redis;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::rig::block_on;
use crate::store::{ALGORITHMS, PATIENT, store};

const CALLERS: u8 = 2;
/// A microsecond, to which the store rounds its times.
const TOLERANCE_TICKS: u64 = 64_000;

#[derive(Clone, Debug)]
struct Rule {
    algorithm: &'static str,
    /// One that divides a second into whole microseconds.
    amount: u32,
    burst: u32,
    per: &'static str,
    mode: &'static str,
}

#[derive(Clone, Debug)]
enum Step {
    /// A response with status 500 is refunded.
    Request { caller: u8, cost: u64, status: u16 },
    /// Names another cost for an earlier request.
    Settle { request: Index, cost: u64 },
    /// In thousandths of the rules' period.
    Wait(u32),
}

fn rule() -> impl Strategy<Value = Rule> {
    (
        select(&ALGORITHMS[..]),
        select(&[1, 2, 4, 5, 8, 10, 20][..]),
        1..12_u32,
        select(&["address", "total"][..]),
        select(&["enforce", "enforce", "observe"][..]),
    )
        .prop_map(|(algorithm, amount, burst, per, mode)| Rule {
            algorithm,
            amount,
            burst,
            per,
            mode,
        })
}

fn step() -> impl Strategy<Value = Step> {
    let request = (
        0..CALLERS,
        prop_oneof![3 => Just(1), 1 => 0..12_u64],
        select(&[200, 200, 500][..]),
    );
    prop_oneof![
        5 => request.prop_map(|(caller, cost, status)| Step::Request { caller, cost, status }),
        2 => (any::<Index>(), 0..30_u64).prop_map(|(request, cost)| Step::Settle { request, cost }),
        3 => prop_oneof![4 => 1..300_u32, 1 => Just(1000), 1 => 1..2500_u32].prop_map(Step::Wait),
    ]
}

fn policy(rules: &[Rule], period: &str) -> String {
    let text = |(number, rule): (usize, &Rule)| {
        let Rule {
            algorithm,
            amount,
            burst,
            per,
            mode,
        } = rule;
        let burst = if *algorithm == "bucket" {
            format!("burst = {burst}")
        } else {
            String::new()
        };
        format!(
            "[[http]]\nname = 'r{number}'\nalgorithm = '{algorithm}'\nrate = '{amount}/{period}'\n{burst}\n\
             per = '{per}'\nmode = '{mode}'\ncount_status = [200]\ncost_header = 'x-used'\n"
        )
    };
    rules.iter().enumerate().map(text).collect()
}

fn address(caller: u8) -> IpAddr {
    [192, 0, 2, caller].into()
}

/// The response's status, and the request's settlement.
fn request(limiter: &Limiter, caller: u8, cost: u64, status: u16) -> (u16, Option<Settlement>) {
    let mut settlement = None;
    let application = |mut request: Request<()>| {
        settlement = request.extensions_mut().remove();
        async move { Ok::<_, Infallible>(Response::builder().status(status).body(()).unwrap()) }
    };
    let origin = Origin::new(address(caller)).with_cost(cost);
    let Ok(response) = block_on(limiter.handle(Request::new(()), origin, application));
    (response.status().as_u16(), settlement)
}

fn readings(limiter: &Limiter) -> Vec<Reading> {
    let pipeline = limiter.owned_pipeline();
    let claims = (0..CALLERS).flat_map(|caller| block_on(pipeline.read(address(caller))));
    claims.map(|claim| claim.reading).collect()
}

/// `seconds` is the rule's period.
fn agree(rust: &Reading, lua: &Reading, seconds: u64) -> bool {
    // Only a bucket's `used` is a time. The store's client rounds it down by a billionth of a token.
    let used_within = match rust.renews_in.0 {
        0 => TOLERANCE_TICKS + 128 * seconds,
        _ => 0,
    };
    rust.fits() == lua.fits()
        && rust.wait.0.abs_diff(lua.wait.0) <= TOLERANCE_TICKS
        && rust.renews_in.0.abs_diff(lua.renews_in.0) <= TOLERANCE_TICKS
        && rust.used.abs_diff(lua.used) <= used_within
}

#[test]
fn the_stores_counters_agree_with_those_in_memory() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let (cases, patience) = (
        AtomicU32::new(0),
        std::cell::Cell::new(Duration::from_secs(20)),
    );
    let periods = [
        ("s", 1),
        ("min", 60),
        ("day", 86_400),
        ("month", 30 * 86_400),
    ];
    let config = ProptestConfig {
        cases: ProptestConfig::default().cases / 2,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(
        rules in prop::collection::vec(rule(), 1..3),
        (period, seconds) in select(periods.to_vec()),
        start in 1_700_000_000..4_200_000_000_u64,
        steps in prop::collection::vec(step(), 1..40),
    )| {
        let (clock, advance) = Clock::manual(SystemTime::UNIX_EPOCH + Duration::from_secs(start));
        let keys = format!("{PATIENT}, on_failure = 'refuse', namespace = 'n{}'", cases.fetch_add(1, Relaxed));
        let both = [String::new(), store(&redis.url(), &keys)].map(|store| {
            let policy = Policy::parse(&(store + &policy(&rules, period)), "test.toml".as_ref());
            Limiter::new(&policy.unwrap(), &Lists::default(), clock.clone()).unwrap()
        });
        let mut settlements = Vec::new();
        for step in &steps {
            match *step {
                Step::Request { caller, cost, status } => {
                    let [rust, lua] = both.each_ref().map(|it| request(it, caller, cost, status));
                    prop_assert_eq!((rust.0, rust.1.is_some()), (lua.0, lua.1.is_some()));
                    settlements.extend(rust.1.zip(lua.1));
                }
                Step::Settle { request, cost } if !settlements.is_empty() => {
                    let (rust, lua) = request.get(&settlements);
                    [rust, lua].iter().for_each(|it| it.settle(cost));
                }
                Step::Settle { .. } => {}
                Step::Wait(thousandths) => advance(Duration::from_millis(seconds) * thousandths),
            }
            // Nothing waits for a refund or a settlement to reach the store.
            let (rust, since) = (readings(&both[0]), Instant::now());
            while let lua = readings(&both[1]) && !rust.iter().zip(&lua).all(|(a, b)| agree(a, b, seconds)) {
                if since.elapsed() > patience.get() {
                    // Shrinking fails many times.
                    patience.set(Duration::from_millis(20));
                    prop_assert!(false, "after {step:?}:\n{rust:?}\n{lua:?}");
                }
                sleep(Duration::from_millis(1));
            }
        }
    });
}
