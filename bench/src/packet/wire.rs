//! The whole receive path over veth: the receiving thread's CPU time for each packet.

use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use limiter_tests::address::Family::V4;
use limiter_tests::{Flood, Lab, Namespace, Packet, cpu_nanos, cpus, napi, pin_to_cpu};

use super::terms::{BURST, CALLERS, RATE};
use super::{lab, nftables, protected, rule};
use crate::programs::Programs;
use crate::report::{self, Target};

const PORT: u16 = 5000;
/// All that veth's ring holds.
const BATCH: u64 = 256;
const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(150);

/// A host whose frames arrive as from a NIC: without an skb, in batches, on a thread of its own.
pub struct Receiver {
    lab: Lab,
    /// Sends to the lab's client, which relays to the host.
    sender: Namespace,
    thread: u32,
    _relay: Programs,
    /// Never read, so admitted packets end at its full buffer.
    _sink: UdpSocket,
}

impl Receiver {
    pub fn new(lab: Lab) -> Result<Self> {
        let sender = Namespace::create();
        sender.veth("eth0", &lab.client, "inlet");
        sender.sh("ip link set eth0 up");
        lab.client.sh("ip link set inlet up");
        let relay = Programs::relay(&lab.client, "inlet", "eth0")?;

        // It takes turns with the sender on one CPU. On another it would wake for every few
        // frames and free them remotely, as no NIC's does.
        let thread = napi::thread(&lab.host, cpus()[0])?;
        let sink = lab.host.run(|| UdpSocket::bind(V4.host_port(PORT)))?;
        Ok(Self {
            lab,
            sender,
            thread,
            _relay: relay,
            _sink: sink,
        })
    }

    /// Floods it for a moment, and returns nanoseconds of its CPU time a packet.
    pub fn cost(&self, next_frame: fn() -> Vec<u8>) -> f64 {
        let (time_before, packets_before) = self.totals().expect("the receiver's counters");
        // The flood's thread inherits its CPU from the one that starts it.
        let flood = self.sender.run(|| {
            pin_to_cpu(0, cpus()[0]);
            let mut sent = 0;
            Flood::start(&self.sender, move || {
                sent += 1;
                if sent % BATCH == 0 {
                    thread::yield_now();
                }
                next_frame()
            })
        });
        thread::sleep(ROUND);
        flood.stop();
        let (time, packets) = self.totals().expect("the receiver's counters");
        (time - time_before) / (packets - packets_before)
    }

    fn totals(&self) -> Option<(f64, f64)> {
        let statistics = self.lab.host.sh("ethtool -S eth0");
        let (_, packets) = statistics.split_once("rx_queue_0_xdp_packets:")?;
        let packets = packets.split_whitespace().next()?.parse().ok()?;
        Some((cpu_nanos(self.thread) as f64, packets))
    }
}

pub fn run() -> Result<()> {
    let (mut programs, labs) = (Programs::open()?, [lab()?, lab()?, lab()?, lab()?]);
    let [empty, textbook, meter, hashlimit] = &labs;
    programs.attach("drop_all", &empty.host, "eth0")?;
    programs.attach("textbook", &textbook.host, "eth0")?;
    // Both peers sit in the raw table, ahead of routing and conntrack.
    nftables(meter, &format!(
        "table ip bench {{
            set callers {{ type ipv4_addr; size {CALLERS}; flags dynamic, timeout; timeout 10s; }}
            chain early {{
                type filter hook prerouting priority raw
                update @callers {{ ip saddr limit rate over {RATE}/second burst {BURST} packets }} drop
            }}
        }}"
    ));
    hashlimit.host.sh(&format!(
        "iptables -t raw -A PREROUTING -m hashlimit --hashlimit-name bench --hashlimit-mode srcip \
         --hashlimit-above {RATE}/second --hashlimit-burst {BURST} \
         --hashlimit-htable-size {CALLERS} --hashlimit-htable-max {CALLERS} -j DROP"
    ));
    let [empty, textbook, meter, hashlimit] = labs.map(Receiver::new);
    let [empty, textbook, meter, hashlimit] = [empty?, textbook?, meter?, hashlimit?];
    let ours = Receiver::new(protected(&rule("flood", ""))?)?;
    let generic = "xdp_mode = { eth0 = 'generic' }\n".to_owned() + &rule("flood", "");
    let generic = Receiver::new(protected(&generic)?)?;
    let total = "[[packet]]\nname = 'total'\nper = 'total'\nrate = '1000/s'\nburst = 1000";
    let capped = Receiver::new(protected(&(rule("flood", "") + total))?)?;

    report::heading("Over veth, one source: the receiver's CPU time a packet");
    let one_source = || Packet::udp(V4.caller(1), PORT).payload([0; 22]).frame();
    let contenders = [&empty, &textbook, &ours, &generic, &meter, &hashlimit];
    let costs = report::medians(ROUNDS, contenders, |it| it.cost(one_source));
    let names = [
        "empty program",
        "textbook limiter",
        "ours",
        "ours, in generic mode",
        "nftables meter",
        "iptables hashlimit",
    ];
    for (name, cost) in names.iter().zip(costs) {
        report::figure(name, cost, "ns");
    }
    let [_, _, our_cost, _, meter_cost, hashlimit_cost] = costs;
    report::ratio(
        "nftables ÷ ours",
        meter_cost / our_cost,
        Target::AtLeast(5.0),
    );
    report::ratio(
        "hashlimit ÷ ours",
        hashlimit_cost / our_cost,
        Target::AtLeast(5.0),
    );

    report::heading("Over veth, random sources: the receiver's CPU time a packet");
    let spoofed = || Packet::udp(V4.spoofed(), PORT).payload([0; 22]).frame();
    let [our_cost, meter_cost] = report::medians(ROUNDS, [&capped, &meter], |it| it.cost(spoofed));
    report::figure(
        "ours, with a total rule beside the per-source one",
        our_cost,
        "ns",
    );
    report::figure("nftables meter, which admits them all", meter_cost, "ns");
    report::ratio(
        "nftables ÷ ours",
        meter_cost / our_cost,
        Target::AtLeast(5.0),
    );
    Ok(())
}
