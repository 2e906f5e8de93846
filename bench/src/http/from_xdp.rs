//! The server's whole CPU time for a refused fresh connection that arrives over veth.

use anyhow::Result;
use limiter_tests::address::Family::V4;
use limiter_tests::pin_to_cpu;

use super::servers::{BROWSER, Rig, cpu_nanos, requests};
use crate::napi;
use crate::report::{self, Target};

pub fn run(rounds: usize) -> Result<()> {
    // The peers' host has no XDP program, which would only add to their cost.
    let (peers, ours) = (Rig::new()?, Rig::new()?);
    let (nginx, haproxy) = (peers.nginx_proxy("1r/m", ""), peers.haproxy());
    ours.lab.apply(
        "packet = [{ name = 'site', ports = [80], rate = '1/h', burst = 1, action = 'http-429' }]",
    );
    // Spends the one token.
    drop(ours.lab.client.connect(V4.client(), V4.host_port(80)));
    let mut receivers = Vec::new();
    for rig in [&peers, &ours] {
        napi::thread(&rig.lab.client, rig.client_cpu)?;
        receivers.push(napi::thread(&rig.lab.host, rig.server_cpu)?);
    }
    let contenders = [
        (&ours, receivers[1], None, 80),
        (&peers, receivers[0], Some(nginx.process.0.id()), nginx.port),
        (
            &peers,
            receivers[0],
            Some(haproxy.process.0.id()),
            haproxy.port,
        ),
    ];

    // Two cores cannot send what saturates a server. Sharing the client's core has the same
    // effect on it: work is waiting whenever it runs, so it wakes once for many packets.
    for (state, client_cpu, least) in [
        ("idle", ours.client_cpu, 4.0),
        ("saturated", ours.server_cpu, 10.0),
    ] {
        report::heading(&format!(
            "A 429 on a fresh connection, server {state}: its CPU time, kernel included"
        ));
        let [ours, nginx, haproxy] =
            report::medians(rounds, contenders, |&(rig, receiver, server, port)| {
                let spent = || cpu_nanos(receiver as u32) + server.map_or(0, cpu_nanos);
                let before = spent();
                let refused = rig.lab.client.run(|| {
                    pin_to_cpu(0, client_cpu);
                    let mut wrk = rig.lab.client.command("wrk");
                    wrk.args(
                        BROWSER
                            .iter()
                            .chain(&["Connection: close"])
                            .flat_map(|it| ["-H", it]),
                    );
                    requests(&mut wrk, &format!("http://{}/", V4.host_port(port)), true)
                });
                (spent() - before) as f64 / 1000.0 / refused as f64
            });
        for (name, cost) in [
            ("ours, from XDP", ours),
            ("nginx", nginx),
            ("HAProxy", haproxy),
        ] {
            report::figure(name, cost, "µs");
        }
        report::ratio(
            "the better peer ÷ ours",
            nginx.min(haproxy) / ours,
            Target::AtLeast(least),
        );
    }
    Ok(())
}
