//! Automatic mitigation, live: how soon a flood is refused, and what the daemon costs.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, SpoofedFlood, Visitors, cpu_nanos};

use crate::report::{Target, figure, heading, ratio};

const CALM: Duration = Duration::from_secs(5);
const FLOODED: Duration = Duration::from_secs(4);

/// Waits, and gives the percentage of a core that the daemon used meanwhile.
fn load(daemon: &Daemon, time: Duration) -> f64 {
    let id = daemon.process.0.id();
    let (start, before) = (Instant::now(), cpu_nanos(id));
    sleep(time);
    100.0 * cpu_nanos(id).saturating_sub(before) as f64 / start.elapsed().as_nanos() as f64
}

pub fn run() -> Result<()> {
    use SpoofedFlood::*;
    const RATE: u32 = 50_000;
    for kind in [Syn, NtpReflection, RandomBytesAtTheGame] {
        let lab = Lab::for_replies().context("the benchmark needs root")?;
        heading(&format!("Automatic mitigation: {kind:?}"));
        // A busy machine may send far fewer, which must still be an attack.
        lab.write("limiter.toml", "[auto]\nfloor = '1000/s'\n");
        lab.limiter("attach eth0 --auto");
        let visitors = Visitors::start(&lab);
        let daemon = Daemon::start(&mut lab.command("run"));
        sleep(Duration::from_secs(1));
        let calm = load(&daemon, CALM);
        let flood = kind.start(&lab, RATE);
        let flooded = load(&daemon, FLOODED);
        let (sent, visits) = (flood.stop(), visitors.stop());
        // All that got in counts as delay, the rule's own small allowance too.
        let let_in =
            sent.frames.saturating_sub(lab.status().packets.refused) as f64 / sent.frames as f64;
        let seconds = (sent.end - sent.start).as_secs_f64();
        let delay = let_in * seconds;
        figure("the flood", sent.frames as f64 / seconds, "packets/s");
        ratio(
            "time until the flood is refused, to 1 s",
            delay,
            Target::AtMost(1.0),
        );
        ratio(
            "the daemon when calm, to 1% of a core",
            calm,
            Target::AtMost(1.0),
        );
        ratio(
            "the daemon in the attack, to 10% of a core",
            flooded / 10.0,
            Target::AtMost(1.0),
        );
        figure("new customers served", visits.served as f64, "visits");
        figure("new customers not served", visits.failed as f64, "visits");
    }
    Ok(())
}
