//! Long lists: looking a source up in one, and loading one. No packet here touches a wire.

use std::collections::HashSet;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use anyhow::Result;
use aya::maps::lpm_trie::{Key, LpmTrie};
use ipnet::{Ipv4Net, Ipv6Net};
use limiter_tests::address::Family::{V4, V6};

use super::test_run::{RANDOM, Rig, Trial, udp};
use super::{lab, nftables, rule, terms};
use crate::report::{self, Target};

pub const DENY_THE_LIST: &str = "deny = ['@list']\n[lists]\nlist = { files = ['list.txt'] }\n";
const SHORTEST: u8 = 22;

/// The prefix that holds source `n`. As in blocklists, most are single addresses or /24s.
pub fn prefix(n: u32) -> Ipv4Net {
    let length = match n % 20 {
        0 => SHORTEST,
        1..=7 => 24,
        _ => 32,
    };
    Ipv4Net::new_assert(Ipv4Addr::from(terms::source(n)), length).trunc()
}

fn prefix_v6(n: u32) -> Ipv6Net {
    let v4 = prefix(n);
    let bits = 0x2001 << 112 | u128::from(v4.addr().to_bits()) << 80;
    Ipv6Net::new_assert(Ipv6Addr::from(bits), v4.prefix_len() + 16)
}

pub fn lookups() -> Result<()> {
    const LISTED: u32 = 100_000;
    report::heading("With 100,000 denied prefixes a family: textbook limiter ÷ ours, a packet");
    let (mut rig, lab) = (Rig::new()?, lab()?);
    let mut text = String::new();
    for (v4, v6) in (1..=LISTED).map(|n| (prefix(n), prefix_v6(n))) {
        let key = Key::new(v4.prefix_len().into(), v4.addr().octets());
        LpmTrie::try_from(rig.programs.map("DENIED_V4")?)?.insert(&key, 1_u8, 0)?;
        let key = Key::new(v6.prefix_len().into(), v6.addr().octets());
        LpmTrie::try_from(rig.programs.map("DENIED_V6")?)?.insert(&key, 1_u8, 0)?;
        text += &format!("{v4}\n{v6}\n");
    }
    lab.write("list.txt", text);
    lab.apply(&format!("{DENY_THE_LIST}{}", rule("flood", "")));
    let ours = lab.ingress();
    for (name, family, target) in [
        ("IPv4", V4, Target::AtLeast(3.0)),
        ("IPv6", V6, Target::None),
    ] {
        for (which, sources) in [("listed", LISTED), ("unlisted", RANDOM)] {
            let trial = Trial {
                program: ours.fd(),
                frame: &udp(family),
                sources,
                cores: 1,
            };
            rig.against_textbook(&format!("{name}, {which} sources"), trial, target)?;
        }
    }
    Ok(())
}

pub fn apply() -> Result<()> {
    report::heading("Loading a million prefixes");
    // nft refuses overlapping intervals, unless it is given the further work of merging them.
    let mut blocks = HashSet::new();
    let prefixes: Vec<_> = (1..)
        .map(prefix)
        .filter(|it| blocks.insert(it.addr().to_bits() >> (32 - SHORTEST)))
        .take(1_000_000)
        .map(|it| it.to_string())
        .collect();
    let ruleset = format!(
        "table ip bench {{ set denied {{ type ipv4_addr; flags interval; elements = {{\n{}\n}}; }}; }}",
        prefixes.join(",\n")
    );
    let labs = [lab()?, lab()?, lab()?];
    let mut fresh = labs.iter();
    let [ours] = report::medians(labs.len(), [()], |()| {
        let lab = fresh.next().expect("a lab for each round");
        lab.write("list.txt", prefixes.join("\n") + "\n");
        seconds(|| drop(lab.apply(DENY_THE_LIST)))
    });
    let nft = seconds(|| nftables(&labs[0], &ruleset));
    let name = format!("nft -f ÷ limiter apply: {nft:.2} ÷ {ours:.2} s");
    report::ratio(&name, nft / ours, Target::AtLeast(2.0));
    report::figure(
        "our memory",
        labs[0].status().memory_bytes as f64 / 1e6,
        "MB",
    );
    Ok(())
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}
