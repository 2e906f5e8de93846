//! What the packet tier costs, beside its peers.

mod fields;
mod lists;
mod operating;
mod released;
mod sessions;
mod syn_flood;
mod tcp;
#[path = "../../ebpf/src/terms.rs"]
mod terms;
mod test_run;
mod wire;

use anyhow::{Context, Result};
use clap::ValueEnum;
use limiter_tests::Lab;

#[derive(clap::Args)]
pub struct Options {
    /// Without one, all run
    sections: Vec<Section>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Section {
    /// The program alone: one source and random sources, on one core and two
    Floods,
    /// The program alone: IPv6, and 32 rules
    Shapes,
    /// Block rules and automatic rules on packet fields, beside nftables
    Fields,
    /// The program alone, beside the last release
    Released,
    /// The program alone, with 100,000 listed prefixes
    Lists,
    /// The whole receive path over veth, beside nftables and hashlimit
    Wire,
    /// What an admitted TCP packet pays, beside conntrack
    Tcp,
    /// A spoofed SYN flood under `challenge`, beside `drop` and the kernel's own cookies
    SynFlood,
    /// Real HTTP/3, DTLS, VPN and VXLAN uploads, under rules and under none
    Sessions,
    /// Applying a million prefixes, beside nft
    Apply,
    /// status, explain and deny add, with a million prefixes and with none
    Commands,
    /// A flood, with `top` and the refusal log and without
    Watchers,
}

pub fn run(Options { mut sections }: Options) -> Result<()> {
    if sections.is_empty() {
        sections.extend(Section::value_variants());
    }
    sections.iter().try_for_each(|section| match section {
        Section::Floods => test_run::floods(),
        Section::Shapes => test_run::shapes(),
        Section::Fields => fields::run(),
        Section::Released => released::run(),
        Section::Lists => lists::lookups(),
        Section::Wire => wire::run(),
        Section::Tcp => tcp::run(),
        Section::SynFlood => syn_flood::run(),
        Section::Sessions => sessions::run(),
        Section::Apply => lists::apply(),
        Section::Commands => operating::commands(),
        Section::Watchers => operating::watchers(),
    })
}

fn lab() -> Result<Lab> {
    Lab::over_veth().context("the packet benchmarks need root")
}

/// A lab with limiter attached, under this policy.
fn protected(policy: &str) -> Result<Lab> {
    let lab = lab()?;
    lab.apply(policy);
    Ok(lab)
}

/// The per-source rule that every contender enforces, with further keys.
fn rule(name: &str, keys: &str) -> String {
    use terms::{BURST, CALLERS, RATE};
    format!(
        "[[packet]]\nname = '{name}'\nrate = '{RATE}/s'\nburst = {BURST}\n\
         callers = {CALLERS}\n{keys}\n"
    )
}

/// Loads an nftables ruleset on a lab's host.
fn nftables(lab: &Lab, ruleset: &str) {
    lab.write("ruleset.nft", ruleset);
    lab.host
        .sh(&format!("nft -f {}", lab.path("ruleset.nft").display()));
}
