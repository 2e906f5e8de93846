//! The permissions that the manual grants are those that limiter needs.

use std::collections::BTreeSet;

use limiter_tests::Redis;

use super::{PATIENT, THREE_AN_HOUR, report, store};
use crate::rig::{Rig, Way};

/// Those that the manual's `ACL SETUSER` line grants.
fn documented_commands() -> Vec<&'static str> {
    let (_, rest) = include_str!("../../../../docs/store.md")
        .split_once("ACL SETUSER")
        .unwrap();
    let words = rest.split("```").next().unwrap().split_whitespace();
    words.filter_map(|word| word.strip_prefix('+')).collect()
}

#[test]
fn the_manual_lists_every_command_of_every_script() {
    let scripts = [
        include_str!("../../../../limiter-http/src/store/counters.lua"),
        include_str!("../../../../limiter-http/src/store/probe.lua"),
        include_str!("../../../../limiter-http/src/store/reset.lua"),
        include_str!("../../../../limiter-http/src/store/table.lua"),
        include_str!("../../../../limiter-http/src/room/swap.lua"),
        include_str!("../../../../limiter-http/src/leases/hold.lua"),
    ];
    let calls = scripts
        .iter()
        .flat_map(|script| script.split("call('").skip(1));
    let mut used =
        BTreeSet::from_iter(calls.map(|it| it.split('\'').next().unwrap().to_lowercase()));
    used.extend(["evalsha", "script|load"].map(String::from));
    assert_eq!(
        used,
        documented_commands()
            .into_iter()
            .map(String::from)
            .collect()
    );
}

#[test]
fn the_documented_acl_is_enough_and_any_missing_command_is_a_fault() {
    let Some(redis) = Redis::start("") else {
        return;
    };
    let commands = documented_commands();
    let rig_without = |missing: &str| {
        let granted = commands.iter().filter(|it| **it != missing);
        let granted = String::from_iter(granted.map(|it| format!(" +{it}")));
        redis.ask(&format!(
            "ACL SETUSER limiter reset on >sesame ~{{limiter}}:* {granted}"
        ));
        redis.ask("SCRIPT FLUSH");
        let url = redis.url().replace("//", "//limiter:sesame@");
        Rig::new(Way::Decide, &(store(&url, PATIENT) + THREE_AN_HOUR))
    };
    for missing in &commands {
        let rig = rig_without(missing);
        // The request waits for the first attempt to connect.
        assert_eq!(rig.admits(1, "GET /", &[]), 1);
        let report = report(&rig.limiter);
        let fault = report.fault.expect(missing).to_lowercase();
        assert!(
            report.decided == 0 && fault.contains(missing),
            "{missing}: {fault}"
        );
    }
    let rig = rig_without("");
    assert_eq!(rig.admits(5, "GET /", &[]), 3);
    assert_eq!(report(&rig.limiter).failed, 0);
}

#[test]
fn a_cluster_needs_only_the_further_commands_that_the_manual_names() {
    let Some(nodes) = Redis::cluster() else {
        return;
    };
    let granted =
        documented_commands().join(" +") + " +info +cluster|slots +ping +asking +scan ~{limiter:*";
    for node in &nodes {
        node.ask(&format!(
            "ACL SETUSER limiter on >sesame ~{{limiter}}:* +{granted}"
        ));
    }
    for (node, admitted) in nodes.iter().zip([3, 0, 0]) {
        let url = node.url().replace("//", "//limiter:sesame@");
        let rig = Rig::new(Way::Decide, &(store(&url, PATIENT) + THREE_AN_HOUR));
        assert_eq!(rig.admits(5, "GET /", &[]), admitted);
        assert_eq!(report(&rig.limiter).fault, None);
    }
}
