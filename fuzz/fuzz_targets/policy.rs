//! A policy compiles and can be put into words, and an edit changes only what it was asked to.

#![no_main]

use std::path::Path;

use limiter_fuzz::assert_printable;
use limiter_policy::{Lists, Mode, Policy, Tier, compile, edit};

const ADDED: &str = "a-rule-that-the-fuzz-target-adds-and-then-removes";

fn parse(text: &str) -> Policy {
    Policy::parse(text, Path::new("policy")).unwrap_or_else(|error| panic!("{error}"))
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let policy = match Policy::parse(text, Path::new("policy")) {
        Ok(policy) => policy,
        Err(error) => return assert_printable(error),
    };
    // The files that the input names are never opened.
    let lists = Lists::default();
    compile::compile(&policy, &lists).unwrap();
    for rule in policy.summaries(u32::MAX.into()) {
        assert_printable(rule.words + &rule.worst_instant);
    }
    policy.sections_in_words().iter().for_each(assert_printable);
    policy.warnings(&lists).iter().for_each(assert_printable);

    let observing = edit::set_mode(text, Mode::Observe).unwrap();
    assert_eq!(parse(&observing).mode, Mode::Observe);
    let restored = edit::set_mode(&observing, policy.mode).unwrap();
    assert_eq!(parse(&restored), policy);

    if !text.contains(ADDED) {
        let settings = [("rate", "1/s"), ("burst", "1")];
        let longer = edit::set_rule(text, ADDED, Some(Tier::Http), &settings).unwrap();
        assert_eq!(parse(&longer).http.len(), policy.http.len() + 1);
        assert_eq!(parse(&edit::remove_rule(&longer, ADDED).unwrap()), policy);
    }
    if let Some(first) = policy.http.first() {
        let shorter = parse(&edit::remove_rule(text, &first.name).unwrap());
        assert_eq!(shorter.http, policy.http[1..]);
        assert_eq!(shorter.packet, policy.packet);
    }
});
