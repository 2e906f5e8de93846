//! The server's whole CPU time for a refused fresh connection that arrives over veth.

use anyhow::Result;
use limiter_tests::address::Family::V4;
use limiter_tests::{Namespace, cpu_nanos, napi, pin_to_cpu};

use super::Load;
use super::servers::{BROWSER, Rig, requests};
use crate::programs::Programs;
use crate::report::{self, Target};

pub fn run(load: Load) -> Result<()> {
    // The peers' host has no XDP program, which would only add to their cost.
    let (peers, ours) = (Rig::new(load)?, Rig::new(load)?);
    let (nginx, haproxy) = (peers.nginx_proxy("1r/m", ""), peers.haproxy());
    ours.lab.apply(
        "packet = [{ name = 'site', ports = [80], rate = '1/h', burst = 1, action = 'http-429' }]",
    );
    // Spends the one token.
    drop(ours.lab.client.connect(V4.client(), V4.host_port(80)));
    let receiver = |rig: &Rig| {
        napi::thread(&rig.lab.client, rig.client_cpu)?;
        napi::thread(&rig.lab.host, rig.server_cpu)
    };
    let (our_receiver, their_receiver) = (receiver(&ours)?, receiver(&peers)?);
    let compare = |state: &str, [to_us, to_them]: [&Namespace; 2], cpu, target| {
        let contenders = [
            (to_us, vec![our_receiver], 80),
            (
                to_them,
                vec![their_receiver, nginx.process.0.id()],
                nginx.port,
            ),
            (
                to_them,
                vec![their_receiver, haproxy.process.0.id()],
                haproxy.port,
            ),
        ];
        let costs = report::medians(load.rounds, contenders, |(callers, server, port)| {
            cost(callers, load, cpu, server, *port)
        });
        report::heading(&format!(
            "Server CPU for a 429 on a fresh connection: {state}"
        ));
        for (name, cost) in ["ours, from XDP", "nginx", "HAProxy"].iter().zip(costs) {
            report::figure(name, cost, "µs");
        }
        report::ratio(
            "the better peer ÷ ours",
            costs[1].min(costs[2]) / costs[0],
            target,
        );
    };

    let direct = [&ours.lab.client, &peers.lab.client];
    compare(
        "idle, straight over veth",
        direct,
        ours.client_cpu,
        Target::None,
    );
    let ((to_us, _ours), (to_them, _theirs)) = (relayed(&ours)?, relayed(&peers)?);
    let as_from_a_nic = [&to_us, &to_them];
    compare("idle", as_from_a_nic, ours.client_cpu, Target::AtLeast(4.0));
    // Two cores cannot send what saturates a server. Sharing the client's core has the same
    // effect on it: work is waiting whenever it runs, so it wakes once for many packets.
    compare(
        "saturated",
        as_from_a_nic,
        ours.server_cpu,
        Target::AtLeast(10.0),
    );
    Ok(())
}

/// Microseconds a connection in the `server`'s processes, while wrk runs on `cpu`.
fn cost(callers: &Namespace, load: Load, cpu: usize, server: &[u32], port: u16) -> f64 {
    let spent = || server.iter().copied().map(cpu_nanos).sum::<u64>();
    let before = spent();
    let refused = callers.run(|| {
        pin_to_cpu(0, cpu);
        let (mut wrk, headers) = (
            callers.command("wrk"),
            BROWSER.iter().chain(&["Connection: close"]),
        );
        wrk.args(headers.flat_map(|it| ["-H", it]));
        requests(
            &mut wrk,
            load.connections,
            &format!("http://{}/", V4.host_port(port)),
            true,
        )
    });
    (spent() - before) as f64 / 1000.0 / refused as f64
}

/// Callers whose frames reach the host as from a NIC, for as long as the relays live. Straight over
/// veth, the host's thread also copies and frees each of the callers' skbs.
fn relayed(rig: &Rig) -> Result<(Namespace, [Programs; 2])> {
    let (callers, between, host) = (Namespace::create(), &rig.lab.client, &rig.lab.host);
    let [own_mac, host_mac] = [between, host].map(|it| it.sh("cat /sys/class/net/eth0/address"));
    let (own_mac, host_mac) = (own_mac.trim(), host_mac.trim());
    callers.veth("eth0", between, "inlet");
    // A relayed frame forgets that its checksum was left to the device.
    callers.sh(&format!(
        "ethtool -K eth0 gro on tx off
        ip link set eth0 address {own_mac} up
        ip address add {}/24 dev eth0
        ip neighbour replace {} lladdr {host_mac} dev eth0",
        V4.client(),
        V4.host(),
    ));
    between.sh("ip link set inlet up");
    host.sh("ethtool -K eth0 tx off");
    let relays = [
        Programs::relay(between, "inlet", "eth0")?,
        Programs::relay(between, "eth0", "inlet")?,
    ];
    Ok((callers, relays))
}
