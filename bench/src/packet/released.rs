//! What a policy that uses nothing new pays, beside the last release.

use anyhow::{Context, Result};
use limiter_tests::address::Family::V4;
use limiter_tests::{Lab, Outcome, released_binary};

use super::test_run::{RANDOM, Rig, Trial, udp};
use super::{lab, protected, rule};
use crate::report;

pub fn run() -> Result<()> {
    report::heading("A policy with no field rules: ns a packet more than the last release");
    let released = released_binary().context("this benchmark needs the last release")?;
    let (mut rig, frame) = (Rig::new()?, udp(V4));
    let total = "[[packet]]\nname = 'all'\nper = 'total'\nrate = '100/s'\nburst = 100";
    let ample = "[[packet]]\nname = 'ample'\nrate = '100000000/s'\nburst = 100000000";
    for (name, policy, sources) in [
        ("refused, 256 sources", &*rule("flood", ""), 256),
        ("refused, spoofed", total, RANDOM),
        ("admitted, 256 sources", ample, 256),
    ] {
        let before = lab()?;
        before.write_policy(policy);
        before.command_of(&released, "apply").succeeds();
        let labs = [protected(policy)?, before];
        let programs = labs.each_ref().map(Lab::ingress);
        let [now, before] = rig.compare(programs.each_ref().map(|program| Trial {
            program: program.fd(),
            frame: &frame,
            sources,
            cores: 1,
        }))?;
        let name = format!("{name}: {now:.1} − {before:.1}");
        report::figure(&name, now - before, "ns (target: at most 2)");
    }
    Ok(())
}
