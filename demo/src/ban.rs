//! A caller ignores its 429s until XDP takes over, and what each answer cost.

use std::thread;

use anyhow::{Context, Result, ensure};
use limiter_tests::address::Family::V4;
use limiter_tests::http::{App, Connection, Daemon, Message};
use limiter_tests::{Lab, cpu_nanos, cpus, eventually, napi};

use crate::show;

const PORT: u16 = 80;
const AT_ONCE: u64 = 20;
const REFUSALS: u64 = 1000;

pub fn run(lab: &Lab) -> Result<()> {
    let _app = App::serve(lab.host.listen(([127, 0, 0, 1], 3001)));
    let policy = format!(
        "[[http]]\nname = \"site\"\nrate = \"1/h\"\nburst = 1\n\
         escalate = {{ after = {}, within = \"10min\", for = \"10min\", action = \"http-429\" }}\n\n\
         [proxy]\nlisten = \"{}\"\nupstream = \"http://127.0.0.1:3001\"",
        REFUSALS + 2,
        V4.host_port(PORT),
    );
    println!("\nLast, both tiers together, against a caller who does not wait:\n");
    lab.write_policy(&policy);
    println!("{}\n$ limiter run &", lab.policy());
    let daemon = Daemon::start(&mut lab.command("run"));
    let process = daemon.http_process().context("there is no HTTP process")?;
    let receiver = napi::thread(&lab.host, cpus()[0])?;
    // Or the server's thread would do the caller's receiving too.
    napi::thread(&lab.client, cpus()[0])?;
    let microseconds_each = || {
        let spent = || [receiver, process].map(cpu_nanos);
        let before = spent();
        lab.client.run(hammer);
        let after = spent();
        [0, 1].map(|part| (after[part] - before[part]) as f64 / 1000.0 / REFUSALS as f64)
    };
    let tell = |words: &str| {
        let answer = lab.client.run(get);
        println!(
            "\n{words}\n  {}\n  {}",
            answer.first_line,
            answer.body.trim_end()
        );
        answer
    };

    ensure!(tell("Its first request:").status() == 200, "it was refused");
    tell("Its second:");
    let by_http = microseconds_each();
    tell(&format!(
        "{REFUSALS} refusals later, each on a new connection:"
    ));
    eventually("the caller is banned", || daemon.log().contains("banned"));
    show(lab, "deny list");
    let accepted = lab.host.counter("TcpPassiveOpens");
    let refusal = tell("From now on XDP answers, and the server accepts no connection:");
    println!("  (Retry-After: {})", refusal.header("retry-after"));
    let by_xdp = microseconds_each();
    ensure!(
        lab.host.counter("TcpPassiveOpens") == accepted,
        "the banned caller reached the server"
    );

    println!("\nThe server's CPU time for each of {REFUSALS} refused connections, in µs:\n");
    println!(
        "  {:<24}{:>12}{:>16}{:>10}",
        "429 from", "receiving", "HTTP process", "in all"
    );
    for (tier, [receiving, serving]) in [("the HTTP tier", by_http), ("XDP", by_xdp)] {
        let all = receiving + serving;
        println!("  {tier:<24}{receiving:>12.1}{serving:>16.1}{all:>10.1}");
    }
    Ok(())
}

fn get() -> Message {
    Connection::to(V4.host_port(PORT)).ask("GET /", &["Connection: close"])
}

fn hammer() {
    let caller = || (0..REFUSALS / AT_ONCE).for_each(|_| assert_eq!(get().status(), 429));
    thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(caller)));
}
