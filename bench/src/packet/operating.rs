//! What running limiter costs: its commands beside long lists, and its watchers beside a flood.

use std::net::Ipv4Addr;
use std::process::Stdio;

use anyhow::Result;
use limiter_tests::address::Family::V4;
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, Outcome};

use super::lists::{DENY_THE_LIST, prefix, seconds};
use super::test_run::udp;
use super::{lab, protected, rule};
use crate::report::{self, Target};

pub fn commands() -> Result<()> {
    report::heading("A command with a million listed prefixes ÷ with none");
    let (bare, listed) = (protected(&rule("flood", ""))?, lab()?);
    listed.write(
        "list.txt",
        String::from_iter((1..=1_000_000).map(|n| format!("{}\n", prefix(n)))),
    );
    listed.apply(&format!("{DENY_THE_LIST}{}", rule("flood", "")));
    for command in ["status", "explain", "deny add"] {
        let [with, without] = report::medians(31, [&listed, &bare], |lab: &&Lab| {
            let line = match command {
                "status" => command.to_owned(),
                _ => format!("{command} {}", V4.spoofed()),
            };
            1e3 * seconds(|| drop(lab.limiter(&line)))
        });
        let name = format!("{command}: {with:.1} ÷ {without:.1} ms");
        report::ratio(&name, with / without, Target::AtMost(3.0));
    }
    report::heading("`deny add` with 99,000 live entries ÷ with none");
    let labs = [lab()?, lab()?];
    let proxy = "[proxy]\nlisten = '127.0.0.1:8080'\nupstream = 'http://127.0.0.1:3000'\n";
    labs.iter().for_each(|it| _ = it.apply(proxy));
    for first in (0..99_000).step_by(9_000) {
        let address = |n: u32| format!(" {}", Ipv4Addr::from_bits(0x6440_0000 + 41 * n));
        let addresses = String::from_iter((first..first + 9_000).map(address));
        labs[0].limiter(&format!("deny add{addresses}"));
    }
    for (name, has_daemon) in [("alone", false), ("with the daemon and its proxy", true)] {
        let start = |lab: &Lab| has_daemon.then(|| Daemon::start(&mut lab.command("run")));
        let _daemons = labs.each_ref().map(start);
        let [with, without] = report::medians(31, labs.each_ref(), |lab: &&Lab| {
            1e3 * seconds(|| drop(lab.limiter(&format!("deny add {}", V4.spoofed()))))
        });
        let name = format!("{name}: {with:.1} ÷ {without:.1} ms");
        report::ratio(&name, with / without, Target::AtMost(2.0));
    }
    Ok(())
}

pub fn watchers() -> Result<()> {
    /// About a second's worth, which holds a frame of `top` and a flush of the log.
    const PACKETS: u32 = 15_000_000;
    report::heading("A flood's packet while `top` and the refusal log watch ÷ while nothing does");
    let lab = protected(&rule("flood", ""))?;
    let (program, frame) = (lab.ingress(), udp(V4));
    let [watched, alone] = report::medians(7, [true, false], |&is_watched| {
        let _watchers = is_watched.then(|| {
            let mut top = lab.command("top --count 100");
            (
                top.stdout(Stdio::null()).background(),
                Daemon::start(&mut lab.command("run")),
            )
        });
        seconds(|| _ = program.repeat(&frame, PACKETS)) * 1e9 / f64::from(PACKETS)
    });
    let name = format!("one source: {watched:.1} ÷ {alone:.1} ns");
    report::ratio(&name, watched / alone, Target::AtMost(1.1));
    Ok(())
}
