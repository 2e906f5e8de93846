//! The programs stay well inside the verifier's limit, which a later kernel may reach sooner.

use std::fs;
use std::io::{Write, stderr};
use std::os::fd::{AsFd, AsRawFd};

use limiter_tests::Lab;

/// Half of what the kernel allows.
const MOST_STEPS: u32 = 500_000;

#[test]
fn the_programs_verify_with_room_to_spare() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("");
    for (name, program) in [("ingress", lab.ingress()), ("egress", lab.egress())] {
        let descriptor = program.fd().as_fd().as_raw_fd();
        let facts = fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).unwrap();
        let steps = facts
            .lines()
            .find_map(|it| it.strip_prefix("verified_insns:"));
        let steps: u32 = steps.expect(&facts).trim().parse().unwrap();
        // Past the harness, so that every run's log has the figure.
        writeln!(stderr(), "{name} took {steps} verifier steps").unwrap();
        assert!(steps <= MOST_STEPS);
    }
}
