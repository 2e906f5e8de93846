//! A capture replayed, and the same frames sent through the kernel.

use std::net::IpAddr;
use std::time::Duration;

use limiter_tests::{Lab, Packet, Tcp, pcap};

/// Nothing refills while the test runs, so the verdicts do not depend on how fast it does.
const POLICY: &str = r#"
allow = ["198.51.100.3"]
deny = ["198.51.100.0/30"]
packet = [
    { name = "syn", traffic = "tcp-syn", ports = 443, rate = "1/day", burst = 2 },
    { name = "subnet", traffic = ["udp", "icmp"], per = "subnet", rate = "1/day", burst = 100 },
    { name = "bytes", traffic = "udp", except = "198.51.100.9", rate = "100B/day", burst = "2kB" },
    { name = "rest", traffic = ["tcp-stray", "other"], per = "total", rate = "1/day", burst = 50 },
]"#;

fn frames(index: usize) -> Vec<Vec<u8>> {
    let host = (index * 7 % 13) as u16;
    let source: IpAddr = match index % 5 {
        0 => [0x2001, 0xdb8, 1, host, 0, 0, 0, index as u16].into(),
        _ => [198, 51, 100, host as u8].into(),
    };
    let packet = match index % 7 {
        0 | 1 => Packet::tcp(source, [443, 80][index % 2], Tcp::syn()),
        2 => Packet::tcp(source, 443, Tcp::ack()),
        3 => Packet::ping(source),
        4 => Packet::bare(source, 47),
        5 => {
            return Packet::udp(source, 53)
                .sized(900)
                .fragments(index as u16, 400);
        }
        _ => Packet::udp(source, 53).sized(100 + index),
    };
    vec![packet.tags(index % 3).frame()]
}

#[test]
fn a_replayed_capture_gets_the_kernels_verdicts() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(POLICY);
    let (program, mut captured, mut passed) = (lab.ingress(), Vec::new(), 0);
    for round in 0..6 {
        for frame in (round * 100..round * 100 + 100).flat_map(frames) {
            passed += u64::from(program.verdict(&frame) == limiter_tests::Verdict::Pass);
            captured.push((Duration::from_millis(captured.len() as u64), frame));
        }
        lab.write("frames.pcap", pcap(1, captured.clone()));
        let replay = lab.json(&format!("replay {}", lab.path("frames.pcap").display()));
        let status = lab.json("status");
        assert_eq!(replay["admitted"], passed);
        for rule in 0..4 {
            let counts = |report: &serde_json::Value| {
                ["name", "admitted", "refused"].map(|key| report["rules"][rule][key].clone())
            };
            assert_eq!(counts(&replay), counts(&status));
            assert!(
                round < 5 || replay["rules"][rule]["refused"].as_u64() > Some(0),
                "{status}"
            );
        }
    }
}
