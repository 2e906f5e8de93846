//! `cargo xtask demo`: limiter at work between two throwaway namespaces.

mod auto;
mod ban;
mod flood;
mod http;

use anyhow::{Context, Result};
use limiter_tests::Lab;

fn main() -> Result<()> {
    let lab = Lab::over_veth().context("the demo needs root")?;
    println!("Two new namespaces, a server and its callers, share one link and nothing else.");
    flood::run(&lab)?;
    show(&lab, "detach");
    auto::run()?;
    http::run(&lab)?;
    ban::run(&lab)?;
    println!("\nThe namespaces end with this program, so nothing is left behind.");
    Ok(())
}

/// Runs a command on the server, as if typed.
fn show(lab: &Lab, arguments: &str) {
    println!("\n$ limiter {arguments}");
    print!("{}", lab.limiter(arguments));
}
