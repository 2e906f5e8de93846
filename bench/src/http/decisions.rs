//! What a decision costs in the library, with its reading of the clock.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use governor::{Quota, RateLimiter};
use http::header::{AUTHORIZATION, HeaderName};
use limiter_http::internal::{Caller, Cost, Decision, RequestView};
use limiter_http::{Clock, Engine};
use limiter_policy::{Lists, Policy, Prefix};
use limiter_tests::{cpus, jwt, pin_to_cpu};
use serde_json::json;

use crate::report::{self, Target};

const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(100);
/// The time is looked at once in this many decisions.
const STRIDE: u32 = 10_000;
const MILLION: u32 = 1_000_000;

fn engine(rules: &str) -> Result<Engine> {
    let policy = Policy::parse(rules, Path::new("bench.toml"))?;
    Ok(Engine::new(&policy, &Lists::default())?)
}

/// Nanoseconds a decision on each of `threads` threads, for callers drawn at random from `keys`.
pub fn time<F: FnMut(u32) -> bool>(
    threads: usize,
    keys: u32,
    decider: impl Fn() -> F + Sync,
) -> f64 {
    let (start, cpus) = (Barrier::new(threads), cpus());
    let work = |thread: usize| {
        pin_to_cpu(0, cpus[thread % cpus.len()]);
        let (mut random, mut decide) = (fastrand::Rng::new(), decider());
        start.wait();
        let (began, mut decisions) = (Instant::now(), 0);
        while began.elapsed() < ROUND {
            for _ in 0..STRIDE {
                black_box(decide(black_box(random.u32(..keys))));
            }
            decisions += STRIDE;
        }
        began.elapsed().as_nanos() as f64 / f64::from(decisions)
    };
    thread::scope(|scope| {
        let running: Vec<_> = (0..threads)
            .map(|it| scope.spawn(move || work(it)))
            .collect();
        let times = running
            .into_iter()
            .map(|it| it.join().expect("a timing thread"));
        times.sum::<f64>() / threads as f64
    })
}

pub fn address(key: u32) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + key).into()
}

pub fn keys() -> Result<()> {
    // At these rates the buckets stay in debt, so that both sides must remember every key.
    for (outcome, burst) in [("refused", 1), ("admitted", 1_000_000_000)] {
        for (keys, words, least) in [(1, "one key", 1.0), (MILLION, "a million keys", 2.0)] {
            report::heading(&format!("A keyed decision, {outcome}: {words}"));
            let (a_minute, burst) = if keys > 1 {
                (1, burst.min(100_000))
            } else {
                (6000, burst)
            };
            compare(keys, a_minute, burst, Target::AtLeast(least))?;
        }
    }
    tokens()
}

struct Bearer<'a>(&'a str);

impl RequestView for Bearer<'_> {
    fn client(&self) -> IpAddr {
        address(0)
    }

    fn header(&self, name: &HeaderName) -> impl Iterator<Item = &[u8]> {
        (name == AUTHORIZATION)
            .then_some(self.0.as_bytes())
            .into_iter()
    }
}

/// A token that has been seen costs by its length, whatever its algorithm. These are as long as a
/// usual one under RS256.
fn tokens() -> Result<()> {
    const TOKENS: u32 = 1000;
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("secret"), "secret")?;
    let policy = "jwt.key_file = 'secret'
        http = [{ name = 'r', per = 'jwt:tenant', keys = { 'jwt:plan' = 'pro' }, rate = '1/min', burst = 1 }]";
    let policy = Policy::parse(policy, Path::new("bench.toml"))?;
    let engine = Engine::new(&policy, &Lists::load(&policy, folder.path())?)?;
    let claims = |tenant| json!({ "tenant": tenant, "plan": "pro", "other": "x".repeat(500) });
    let header = |tenant| format!("Bearer {}", jwt("secret", &claims(tenant)));
    let (headers, clock) = (Vec::from_iter((0..TOKENS).map(header)), Clock::system());
    let [one, many] = report::medians(ROUNDS, [1, TOKENS], |&tokens| {
        time(1, tokens, || {
            let (mut decision, engine) = (Decision::default(), &engine);
            let (headers, clock) = (&headers, &clock);
            move |token| {
                engine.decide(
                    &Bearer(&headers[token as usize]),
                    clock.now(),
                    &mut decision,
                );
                assert_eq!(decision.claims.len(), 1);
                decision.is_refused()
            }
        })
    });
    let bytes = headers[0].len();
    report::heading(&format!(
        "A whole decision by a repeated JWT of {bytes} bytes"
    ));
    report::figure("one token", one, "ns");
    report::figure("1,000 tokens at random", many, "ns");
    report::ratio(
        "the slower, over 1 µs",
        one.max(many) / 1000.0,
        Target::AtMost(1.0),
    );
    Ok(())
}

fn compare(keys: u32, a_minute: u32, burst: u32, target: Target) -> Result<()> {
    let engine = engine(&format!(
        "http = [{{ name = 'r', rate = '{a_minute}/min', burst = {burst}, callers = {MILLION} }}]"
    ))?;
    let (counters, clock) = (engine.rules()[0].counters(), Clock::system());
    let quota = Quota::per_minute(NonZeroU32::try_from(a_minute)?).allow_burst(burst.try_into()?);
    let governor = RateLimiter::keyed(quota);
    let theirs = |key| governor.check_key(&address(key)).is_ok();
    let keyed = |key| {
        let caller = Caller::of_address(address(key), Prefix::ADDRESS);
        counters.charge(caller, Cost::ONE, clock.now()).fits()
    };
    let whole = || {
        let (mut decision, engine, clock) = (Decision::default(), &engine, &clock);
        move |key| {
            engine.decide(&address(key), clock.now(), &mut decision);
            decision.is_refused()
        }
    };
    (0..keys).for_each(|key| _ = (theirs(key), keyed(key)));
    for (threads, words) in [(1, "one thread"), (2, "two threads")] {
        let contenders: [&dyn Fn() -> f64; 3] = [
            &|| time(threads, keys, || theirs),
            &|| time(threads, keys, || keyed),
            &|| time(threads, keys, whole),
        ];
        let [theirs, keyed, whole] = report::medians(ROUNDS, contenders, |measure| measure());
        report::figure(&format!("{words}: governor's check_key"), theirs, "ns");
        report::figure(&format!("{words}: Counters::charge"), keyed, "ns");
        report::figure(
            &format!("{words}: Engine::decide, which also matches and counts"),
            whole,
            "ns",
        );
        report::ratio("governor over Counters::charge", theirs / keyed, target);
        report::ratio("governor over Engine::decide", theirs / whole, Target::None);
    }
    Ok(())
}

struct Get<'a>(&'a str);

impl RequestView for Get<'_> {
    fn client(&self) -> IpAddr {
        address(0)
    }

    fn target(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

pub fn rules() -> Result<()> {
    const SECTIONS: [&str; 10] = [
        "accounts", "billing", "catalog", "checkout", "exports", "invoices", "orders", "reports",
        "search", "users",
    ];
    let route = |rule: usize| {
        format!(
            "/api/v{}/{}/part{}",
            rule % 4,
            SECTIONS[rule / 4 % 10],
            rule / 40
        )
    };
    let with_rules = |count| {
        let rule = |rule| {
            let path = route(rule);
            format!("[[http]]\nname = 'r{rule}'\npaths = ['{path}/*']\nrate = '1/s'\nburst = 1\n")
        };
        engine(&(0..count).map(rule).collect::<String>())
    };
    let (one, thousand, clock) = (with_rules(1)?, with_rules(1000)?, Clock::system());
    let wide = engine("http = [{ name = 'r', paths = ['/api/*'], rate = '1/s', burst = 1 }]")?;
    let targets: Vec<_> = (0..1000)
        .map(|rule| route(rule) + "/items/12345?page=2")
        .collect();
    let contenders = [(&one, 1), (&thousand, 1), (&wide, 1000), (&thousand, 1000)];
    let [alone, among, wide, spread] = report::medians(ROUNDS, contenders, |&(engine, paths)| {
        time(1, paths, || {
            let (mut decision, targets, clock) = (Decision::default(), &targets, &clock);
            move |path| {
                engine.decide(&Get(&targets[path as usize]), clock.now(), &mut decision);
                assert_eq!(decision.claims.len(), 1);
                decision.is_refused()
            }
        })
    });
    report::heading("Path rules: a whole decision, on a request that one rule matches");
    report::figure("one rule, the same request", alone, "ns");
    report::figure("1,000 rules, the same request", among, "ns");
    report::figure("one rule, 1,000 requests at random", wide, "ns");
    report::figure("1,000 rules, one for each of those requests", spread, "ns");
    report::ratio(
        "1,000 over one, the same request",
        among / alone,
        Target::AtMost(2.0),
    );
    report::ratio(
        "1,000 over one, requests at random",
        spread / wide,
        Target::AtMost(2.0),
    );
    Ok(())
}
