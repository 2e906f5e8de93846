//! The HTTP tier, beside the governor crate, nginx and HAProxy.

mod challenge;
mod decisions;
mod from_xdp;
pub mod https;
mod layer;
mod servers;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    /// Without one, all run
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// How often each server is measured, for a second at a time
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// How many connections wrk keeps busy
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=1000))]
    connections: u16,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// A keyed decision, beside governor's
    Keys,
    /// A thousand path rules, beside one
    Rules,
    /// A request through the tower layer, beside tower_governor
    Layer,
    /// Server CPU for a refusal
    Refusal,
    /// Server CPU for a proxied request
    Proxy,
    /// Server CPU for an answer of the decision endpoint
    Decide,
    /// The browser challenge, and Chromium during a scrape
    Challenge,
    /// Server CPU for a 429 from XDP
    Xdp,
}

/// How hard and how often a server is measured.
#[derive(Clone, Copy)]
struct Load {
    rounds: usize,
    connections: u16,
}

pub fn run(
    Options {
        parts,
        rounds,
        connections,
    }: Options,
) -> Result<()> {
    let load = Load {
        rounds: rounds.into(),
        connections,
    };
    let wanted = |part| parts.is_empty() || parts.contains(&part);
    if wanted(Part::Keys) {
        decisions::keys()?;
    }
    if wanted(Part::Rules) {
        decisions::rules()?;
    }
    if wanted(Part::Layer) {
        layer::run()?;
    }
    if wanted(Part::Refusal) {
        servers::refusal(load)?;
    }
    if wanted(Part::Proxy) {
        servers::proxy(load)?;
    }
    if wanted(Part::Decide) {
        servers::decide(load)?;
    }
    if wanted(Part::Challenge) {
        challenge::run(load)?;
    }
    if wanted(Part::Xdp) {
        from_xdp::run(load)?;
    }
    Ok(())
}
