//! Bursts and sustained rates.

use std::thread;
use std::time::{Duration, Instant};

use limiter_tests::address::Family::{self, V4};
use limiter_tests::{Flood, Lab, Namespace, Packet, cpus, pin_to_cpu};

use crate::support::{PORT, assert_rate, drain, outlast, quota, rule};

const ONE_PERCENT: f64 = 0.01;

fn frame() -> Vec<u8> {
    Packet::udp(V4.caller(1), PORT).frame()
}

#[test]
fn a_full_bucket_admits_exactly_its_burst() {
    let Some(lab) = Lab::new() else { return };
    let bursts = [1, 2, 20, 333];
    let rules = bursts.map(|n| quota(&format!("burst-{n}"), n.into(), &format!("ports = [{n}]")));
    lab.apply(&(rules.concat() + &rule("daily", "1/day", 3, "ports = [3]")));
    for family in Family::BOTH {
        for burst in bursts.into_iter().chain([3]) {
            let server = lab.host.udp(family.host_port(burst));
            let client = lab.client.udp((family.caller(1), 0));
            for _ in 0..burst + 50 {
                client.send_to(b"x", family.host_port(burst)).unwrap();
            }
            lab.deliver(&[]);
            assert_eq!(drain(&server), u64::from(burst));
        }
    }
}

#[test]
fn a_byte_rule_charges_each_frame_its_length() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("[[packet]]\nname = 'bytes'\nrate = '1bit/s'\nburst = '10kB'");
    for (caller, length, fit) in [(1, 1400, 7), (2, 300, 33)] {
        let frames = Packet::udp(V4.caller(caller), PORT).sized(length).times(50);
        assert_eq!(lab.deliver(&frames), fit);
    }
}

#[test]
fn the_sustained_rate_is_within_one_percent_on_the_wire() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(&rule("site", "500/s", 30_000, ""));
    let server = lab.host.udp(V4.host_port(PORT));
    assert_rate(&lab, "site", &frame(), 500.0, ONE_PERCENT, || {
        let before = lab.status().rule("site").admitted;
        outlast([Flood::start(&lab.client, frame)], 500.0);
        lab.deliver(&[]);
        assert_eq!(drain(&server), lab.status().rule("site").admitted - before);
    });
}

/// The first and the last, which are the same on a machine with one.
fn two_cpus() -> [usize; 2] {
    let cpus = cpus();
    [cpus[0], cpus[cpus.len() - 1]]
}

#[test]
fn two_links_on_two_cores_share_one_rate() {
    let Some(lab) = Lab::new() else { return };
    let second = Namespace::create();
    lab.host.veth("eth1", &second, "eth0");
    lab.host.sh("ip link set eth1 up");
    second.sh("ip link set eth0 up");
    lab.limiter("attach eth0 eth1 --rate 500/s --burst 30000");
    assert_rate(&lab, "default", &frame(), 500.0, ONE_PERCENT, || {
        // veth receives on the CPU that sends, and a thread inherits its parent's CPU.
        let floods = [&lab.client, &second]
            .into_iter()
            .zip(two_cpus())
            .map(|(side, cpu)| {
                side.run(|| {
                    pin_to_cpu(0, cpu);
                    Flood::start(side, frame)
                })
            });
        outlast(floods, 500.0);
    });
}

/// Test runs are many times faster than any wire here, so the cores really race.
#[test]
fn two_cores_racing_for_one_bucket_hold_its_rate() {
    let Some(lab) = Lab::new() else { return };
    lab.apply(&rule("site", "2000/s", 100_000, ""));
    let program = &lab.ingress();
    assert_rate(&lab, "site", &frame(), 2000.0, ONE_PERCENT, || {
        let start = Instant::now();
        thread::scope(|scope| {
            for cpu in two_cpus() {
                scope.spawn(move || {
                    pin_to_cpu(0, cpu);
                    while start.elapsed() < Duration::from_secs(2) {
                        program.repeat(&frame(), 20_000);
                    }
                });
            }
        });
    });
}

/// Empties a bucket, leaves it idle for a second, and counts what it earned.
fn assert_refills(lab: &Lab, limit: &str, frame: &[u8], frames_a_second: f64) {
    lab.apply(&format!("[[packet]]\nname = 'site'\n{limit}"));
    let idle = || thread::sleep(Duration::from_secs(1));
    assert_rate(lab, "site", frame, frames_a_second, 0.001, idle);
}

#[test]
fn awkward_rates_are_within_a_tenth_of_a_percent() {
    let Some(lab) = Lab::new() else { return };
    for (rate, a_second) in [
        ("1999/s", 1999.0),
        ("2000/s", 2000.0),
        ("7001/3s", 7001.0 / 3.0),
    ] {
        assert_refills(
            &lab,
            &format!("rate = '{rate}'\nburst = 100000"),
            &frame(),
            a_second,
        );
    }
}

/// An emulated CPU on a busy machine may be too slow to empty these buckets.
#[test]
fn host_only_so_are_high_rates() {
    let Some(lab) = Lab::new() else { return };
    assert_refills(
        &lab,
        "rate = '25000/s'\nburst = 1000000",
        &frame(),
        25_000.0,
    );
    let huge = Packet::udp(V4.caller(1), PORT).sized(62_500).frame();
    assert_refills(&lab, "rate = '5Gbit/s'\nburst = '25GB'", &huge, 10_000.0);
}
