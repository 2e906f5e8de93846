//! Each policy in `examples/`, unchanged, does its job against real servers and traffic.

mod api;
mod django;
mod dns_server;
mod game_server;
mod hosting;
mod on_sale;
mod scraped_shop;
mod shop;
mod under_attack;
mod vpn_gateway;

use std::fs;
use std::process::Command;

use limiter_tests::examples::example;
use limiter_tests::http::{App, Connection, Daemon};
use limiter_tests::{Lab, Outcome, limiter_binary};

/// Makes an example the lab's policy.
fn install(lab: &Lab, name: &str) {
    fs::copy(example(name), lab.path("limiter.toml")).unwrap();
}

/// Starts the application, where every example expects it, and the daemon.
fn start(lab: &Lab) -> (App, Daemon) {
    let app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    (app, Daemon::start(&mut lab.command("run")))
}

/// A connection to the proxy, as from whatever ends TLS on the host.
fn terminator(lab: &Lab) -> Connection {
    lab.host.run(|| Connection::to(([127, 0, 0, 1], 8080)))
}

#[test]
fn every_policy_passes_check_with_no_warning() {
    let files = fs::read_dir(example(".")).unwrap().flatten();
    let mut policies: Vec<_> = files.map(|file| file.path()).collect();
    policies.retain(|path| path.extension() == Some("toml".as_ref()));
    assert!(!policies.is_empty());
    policies.push(example("../packaging/limiter.toml"));
    for policy in policies {
        let mut check = Command::new(limiter_binary());
        let said = check.args(["check", "--config"]).arg(policy).says();
        assert!(!said.contains("warning"), "{said}");
    }
}
