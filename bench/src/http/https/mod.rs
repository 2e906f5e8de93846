//! Server CPU a request over TLS 1.3, beside nginx with the same certificate and `limit_req`.

mod client;
mod example;
mod fresh;
mod kept;

use anyhow::Result;

use super::Load;
use super::servers::Rig;
use crate::report::{self, Target};

/// certbot's default.
const ECDSA: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

#[derive(clap::Args)]
pub struct Options {
    /// Without one, all run
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// How often each server is measured, for half a second at a time
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The numbers of connections that proxying is measured at
    #[arg(long, value_delimiter = ',', default_value = "1,64,640", value_parser = clap::value_parser!(u16).range(1..=1000))]
    connections: Vec<u16>,
    /// How long limiter is flooded
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=600))]
    flood_seconds: u64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// A 429 on a fresh connection, after a full handshake and a resumed one
    Fresh,
    /// A 429 on a kept connection, in HTTP/1.1 and HTTP/2
    Kept,
    /// A proxied request
    Proxy,
    /// The same without TLS
    Plain,
    /// A flood from 1,000 addresses, with `escalate`
    Flood,
    /// The nginx example, beside the last release's
    Example,
}

pub fn run(options: Options) -> Result<()> {
    let load = Load {
        rounds: options.rounds.into(),
        connections: 64,
    };
    let wanted = |part| options.parts.is_empty() || options.parts.contains(&part);
    let with_tls = |key| Rig::new(load).map(|rig| rig.with_tls(key));
    if wanted(Part::Fresh) {
        fresh::refusal(&with_tls(ECDSA)?, &with_tls("rsa:2048")?, load);
    }
    if wanted(Part::Kept) {
        kept::refusal(&with_tls(ECDSA)?, load);
    }
    if wanted(Part::Proxy) {
        kept::proxy(&with_tls(ECDSA)?, load, &options.connections);
    }
    if wanted(Part::Plain) {
        kept::proxy(&Rig::new(load)?, load, &options.connections);
    }
    if wanted(Part::Flood) {
        fresh::flood(|| with_tls(ECDSA), options.flood_seconds)?;
    }
    if wanted(Part::Example) {
        example::run(load)?;
    }
    Ok(())
}

fn compare(title: &str, [nginx, ours]: [f64; 2], target: Target) {
    report::heading(title);
    report::figure("nginx with limit_req", nginx, "µs");
    report::figure("limiter", ours, "µs");
    report::ratio("nginx ÷ ours", nginx / ours, target);
}
