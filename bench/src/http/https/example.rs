//! The CPU time of nginx and limiter together, set up as in the nginx example.

use std::fs;
use std::process::Command;

use anyhow::Result;
use limiter_tests::examples::example;
use limiter_tests::{Outcome, eventually};

use super::kept::Requests;
use crate::http::Load;
use crate::http::servers::{Rig, Server};
use crate::report::{self, Target};

/// The commit whose example is the baseline. Both run with today's `limiter`.
const RELEASE: &str = "f2d8b36";
const RULES: &str = "
[[http]]\nname = 'site'\nrate = '1000000/s'\nburst = 1000000
[[http]]\nname = 'once'\npaths = ['/once']\nrate = '1/min'\nburst = 1";

struct Site {
    nginx: Server,
    limiter: Server,
    _upstream: Server,
    rig: Rig,
}

impl Site {
    /// `read` gives a file of `examples/`.
    fn start(load: Load, read: impl Fn(&str) -> String) -> Result<Self> {
        let rig = Rig::new(load)?;
        let nginx = rig.nginx_with(rig.server_cpu, 80, &read("nginx/limiter.conf"));
        let limiter = rig.run_limiter(80, &(read("decide.toml") + RULES));
        let upstream = rig.upstream();
        let status = "curl -s --noproxy '*' -o /dev/null -w '%{http_code}' 127.0.0.1/once";
        eventually("nginx asks limiter", || rig.lab.host.sh(status) == "429");
        Ok(Self {
            nginx,
            limiter,
            _upstream: upstream,
            rig,
        })
    }
}

pub fn run(load: Load) -> Result<()> {
    let released = |name: &str| {
        let mut git = Command::new("git");
        // The clone may be another user's.
        git.args(["-c", "safe.directory=*", "show"]);
        git.arg(format!("{RELEASE}:examples/{name}"));
        git.current_dir(example("")).succeeds()
    };
    let current = |name: &str| fs::read_to_string(example(name)).expect("the example");
    let sites = [Site::start(load, released)?, Site::start(load, current)?];
    for (words, are_refused) in [("a request for 4 kB", false), ("a 429", true)] {
        let [before, now] = report::medians(load.rounds, sites.each_ref(), |site| {
            let file = site.rig.file_of(4000);
            let requests = Requests {
                path: if are_refused { "once" } else { &file },
                connections: load.connections,
                streams: None,
                are_refused,
            };
            requests.cost(&site.rig, &[&site.nginx, &site.limiter])
        });
        report::heading(&format!(
            "CPU of both servers in the nginx example: {words}"
        ));
        report::figure("the last release's example", before, "µs");
        report::figure("today's", now, "µs");
        report::ratio(
            "the last release's ÷ today's",
            before / now,
            Target::AtLeast(1.3),
        );
    }
    Ok(())
}
