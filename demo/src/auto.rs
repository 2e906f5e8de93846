//! Automatic mitigation finds a spoofed flood, while customers go on.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, SpoofedFlood, Visitors};

use crate::show;

/// The rates are low enough for an emulated machine.
pub fn run() -> Result<()> {
    let lab = Lab::for_replies().context("the demo needs root")?;
    println!("\nNext, a flood from spoofed addresses, which no limit per address can stop.");
    lab.write("limiter.toml", "[auto]\nfloor = \"1000/s\"\n");
    let visitors = Visitors::start(&lab);
    show(&lab, "attach eth0 --auto");
    println!("\n$ limiter run &");
    let _daemon = Daemon::start(&mut lab.command("run"));
    println!("\nNew customers visit a web and a game server, and limiter learns what they send.");
    sleep(Duration::from_secs(5));
    println!("Then random bytes flood the game's port, each packet from another address.");
    let flood = SpoofedFlood::RandomBytesAtTheGame.start(&lab, 6000);
    sleep(Duration::from_secs(8));
    show(&lab, "status");
    let (sent, visits) = (flood.stop().frames, visitors.stop());
    let refused = lab.status().packets.refused;
    println!("\n  flood:     {refused} of {sent} packets refused");
    println!(
        "  customers: {} of {} visits served",
        visits.served,
        visits.served + visits.failed
    );
    ensure!(refused > 0, "the flood was not refused");
    show(&lab, "attacks 1");
    Ok(())
}
