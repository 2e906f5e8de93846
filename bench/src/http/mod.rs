//! The HTTP tier, beside the governor crate, nginx and HAProxy.

pub mod ban_demo;
mod decisions;
pub mod demo;
mod from_xdp;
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
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// A keyed decision, beside governor's
    Keys,
    /// A thousand path rules, beside one
    Rules,
    /// Server CPU for a refusal
    Refusal,
    /// Server CPU for a proxied request
    Proxy,
    /// Server CPU for a 429 from XDP
    Xdp,
}

pub fn run(Options { parts, rounds }: Options) -> Result<()> {
    let wanted = |part| parts.is_empty() || parts.contains(&part);
    if wanted(Part::Keys) {
        decisions::keys()?;
    }
    if wanted(Part::Rules) {
        decisions::rules()?;
    }
    if wanted(Part::Refusal) {
        servers::refusal(rounds.into())?;
    }
    if wanted(Part::Proxy) {
        servers::proxy(rounds.into())?;
    }
    if wanted(Part::Xdp) {
        from_xdp::run(rounds.into())?;
    }
    Ok(())
}
