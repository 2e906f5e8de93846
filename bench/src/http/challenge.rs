//! The browser challenge: what it costs the server, and what customers get during a scrape.

use std::fs;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use anyhow::{Context as _, Result};
use http::header::{ACCEPT, COOKIE, SET_COOKIE};
use http::{HeaderValue, Request, Response};
use limiter_http::{Limiter, Origin};
use limiter_tests::examples::example;
use limiter_tests::http::Daemon;
use limiter_tests::scrape::scrape;
use limiter_tests::{Lab, children, resident_kilobytes};

use super::Load;
use super::decisions::time;
use super::servers::{BROWSER, Rig, Server};
use crate::report::{self, Target};

/// That of the example's rule.
const RATE: u32 = 50;

pub fn run(load: Load) -> Result<()> {
    pass()?;
    page(load)?;
    customers()
}

/// The `Set-Cookie` of an admitted request.
fn admit(limiter: &Limiter, cookie: &HeaderValue) -> Option<HeaderValue> {
    let accept = const { HeaderValue::from_static("text/html") };
    let request = Request::builder()
        .header(ACCEPT, accept)
        .header(COOKIE, cookie);
    let next = |_| async { Ok::<_, ()>(Response::new(())) };
    let origin = Origin::new(Ipv4Addr::LOCALHOST.into());
    let handled = pin!(limiter.handle(request.body(()).expect("it is valid"), origin, next));
    match handled.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(mut it)) if it.status().is_success() => it.headers_mut().remove(SET_COOKIE),
        _ => unreachable!("the limits are never reached"),
    }
}

fn pass() -> Result<()> {
    let limit = |key| format!("{key}rate = '50000000/s'\n{key}burst = 50000000\n");
    let plain = format!("[[http]]\nname = 'r'\nper = 'total'\n{}", limit(""));
    let challenging = format!("{plain}action = 'challenge'\n{}", limit("pass_"));
    let limiters = [
        Limiter::from_toml(&plain)?,
        Limiter::from_toml(&challenging)?,
    ];
    let line = admit(&limiters[1], &HeaderValue::from_static("")).context("a pass")?;
    let (pass, _) = line.to_str()?.split_once(';').context("a cookie")?;
    let cookie = format!("session=0123456789abcdef0123456789abcdef; theme=dark; {pass}").parse()?;
    let measure = |limiter: &&Limiter| time(1, 1, || |_| admit(limiter, &cookie).is_none());
    let [without, with] = report::medians(7, limiters.each_ref(), measure);
    report::heading("A request with a pass, through the library");
    report::figure("under a rule with no challenge", without, "ns");
    report::figure("with its pass checked and charged", with, "ns");
    report::ratio(
        "the difference ÷ 1 µs",
        (with - without) / 1000.0,
        Target::AtMost(1.0),
    );
    Ok(())
}

/// Of the process that serves HTTP, in kB.
fn resident(server: &Server) -> Result<f64> {
    let process = children(server.process.0.id()).pop();
    let kilobytes = process.and_then(resident_kilobytes);
    Ok(kilobytes.context("there is no HTTP process")? as f64)
}

fn page(load: Load) -> Result<()> {
    let rig = Rig::new(load)?;
    let rule = |name, action| {
        format!(
            "{{ name = '{name}', paths = ['/{name}'], per = 'total', rate = '1/d', burst = 1, action = '{action}' }}"
        )
    };
    let server = rig.limiter_with(&[rule("a", "refuse"), rule("b", "challenge")].join(", "));
    let measure = |path: &&str| rig.measure(&server, path, &BROWSER, true);
    report::medians(1, ["a", "b"], measure);
    let before = resident(&server)?;
    let [refusal, challenge] = report::medians(load.rounds, ["a", "b"], measure);
    report::heading("Server CPU a browser's request on a kept connection");
    report::figure("a 429", refusal, "µs");
    report::figure("a challenge", challenge, "µs");
    report::ratio(
        "a challenge ÷ a 429",
        challenge / refusal,
        Target::AtMost(1.5),
    );
    report::figure(
        "growth of memory meanwhile",
        resident(&server)? - before,
        "kB",
    );
    Ok(())
}

fn customers() -> Result<()> {
    let lab = Lab::over_veth().context("this benchmark needs root")?;
    let policy = fs::read_to_string(example("scraped-shop.toml"))?;
    let crawlers = example("crawlers/example.json").display().to_string();
    // All of the customers share this host's address.
    let policy = (policy.replace("crawlers/*.json", &crawlers))
        .replace("pass_burst", "passes_per_address = '600/h'\npass_burst");
    lab.write("limiter.toml", policy);
    let _daemon = Daemon::start(&mut lab.command("run"));
    let mut scraped = scrape(&lab, 20 * RATE, 20, 100);
    scraped.new.sort();
    let seconds = scraped.lasted.as_secs_f64();
    let waited = |rank: usize| scraped.new[rank - 1].as_secs_f64();
    report::heading("Chromium during a scrape at 20 times the rule's rate");
    report::figure(
        "the scrape sent",
        f64::from(scraped.sent) / seconds,
        "requests/s",
    );
    let admitted = f64::from(scraped.admitted) / seconds;
    report::figure("and got, with the first burst", admitted, "requests/s");
    let challenged = scraped.returning_challenged as f64;
    report::figure("of 20 returning customers, challenged", challenged, "");
    report::figure(
        "of 100 new customers, solved a challenge",
        scraped.solved as f64,
        "",
    );
    report::figure("their median wait for the page", 1000.0 * waited(50), "ms");
    report::ratio(
        "their 99th percentile ÷ 1 s",
        waited(99),
        Target::AtMost(1.0),
    );
    Ok(())
}
