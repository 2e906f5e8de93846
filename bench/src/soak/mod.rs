//! Both tiers under floods, attacks and requests for a long time, while the policy, the lists and the
//! store change. It fails unless memory and descriptors stay flat, every counter adds up, and an
//! attack was mitigated.

mod attacks;
mod changes;
mod dialer;
mod floods;
mod footprint;
mod requests;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, Redis, eventually};

use self::attacks::Attacks;
use self::changes::{Change, Setup};
use self::dialer::Dialer;
use self::floods::Floods;
use self::footprint::Footprints;
use self::requests::Requests;
use crate::report;

/// The pause after each change.
const PAUSE: Duration = Duration::from_millis(1500);

#[derive(clap::Args)]
pub struct Options {
    /// How long it lasts. The first third is the warm-up
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(2..=1440))]
    minutes: u64,
    /// The proxy terminates TLS
    #[arg(long)]
    tls: bool,
}

/// Two counts that must be equal: the traffic's own, and the one that it is checked against.
struct Sum {
    what: String,
    expected: u64,
    counted: u64,
}

impl Sum {
    fn new(what: impl Into<String>, expected: u64, counted: u64) -> Self {
        Self {
            what: what.into(),
            expected,
            counted,
        }
    }

    fn judge(&self) -> bool {
        let is_exact = self.expected == self.counted;
        let verdict = if is_exact { "exact" } else { "WRONG" };
        let (what, expected, counted) = (&self.what, self.expected, self.counted);
        println!("  {what:<58}{expected:>10}{counted:>10}   {verdict}");
        is_exact
    }
}

pub fn run(Options { minutes, tls }: Options) -> Result<()> {
    let lab = Lab::over_veth().context("the soak needs root")?;
    // So that the store starts, and starts again, on the host's loopback.
    lab.host.enter();
    let store = Redis::start("").context("the soak needs redis-server")?;
    let dialer = Dialer::new(&lab, tls);
    changes::write_policy(&lab, &store, &dialer);
    changes::write_list(&lab);
    let mut attacks = Attacks::new(&lab);
    let daemon = Daemon::start(&mut lab.command("run"));
    let mut setup = Setup {
        lab: &lab,
        dialer: &dialer,
        store,
        daemon,
    };

    println!("Soaking for {minutes} minutes.");
    let end = Instant::now() + Duration::from_secs(60 * minutes);
    let (requests, mut floods) = (Requests::start(&lab, &dialer, end), Floods::new(&lab));
    let (mut footprints, mut rounds) = (Footprints::default(), 0);
    while Instant::now() < end {
        let changes = || {
            for change in Change::ALL {
                setup.make(change);
                std::thread::sleep(PAUSE);
                // After that the clients are gone, which would hide growth.
                if Instant::now() < end {
                    footprints.sample(&setup.daemon);
                }
            }
        };
        floods.during(|| attacks.during(rounds, changes));
        rounds += 1;
    }
    let mut sums = requests.finish(&lab);
    sums.extend(floods.finish());
    // One that had leaked would be renewed for ever.
    eventually("no lease is left", || {
        setup.store.ask("KEYS *leases*").trim().is_empty()
    });
    eventually("the daemon has followed every change", || {
        lab.is_as_written()
    });

    report::heading(&format!(
        "After {rounds} store restarts, and {} changes each of the policy and the lists",
        2 * rounds
    ));
    for line in changes::scrape().lines() {
        if line.starts_with("limiter_store_decisions_total") {
            println!("  {line}");
        }
    }
    let (of_attacks, mitigated) = attacks.finish();
    sums.extend(of_attacks);
    let is_flat = footprints.judge();
    report::heading(&format!("{:<60}{:>10}{:>10}", "", "expected", "counted"));
    let wrong = sums.iter().filter(|sum| !sum.judge()).count();
    if !is_flat || wrong > 0 || mitigated == 0 {
        eprintln!("\nThe daemon's log:\n{}", setup.daemon.log());
    }
    ensure!(is_flat, "a process grew, or was replaced");
    ensure!(wrong == 0, "{wrong} counts do not add up");
    ensure!(mitigated > 0, "no attack was mitigated");
    Ok(())
}
