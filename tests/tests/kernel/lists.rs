//! `allow`, `deny`, `from` and `except`, from the policy, from files and live.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ipnet::IpNet;
use limiter_tests::address::Family::{self, V4, V6};
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, Outcome, Packet, Program, corpus, eventually};

use crate::support::{PORT, assert_mentions, quota, tally};

pub const DENY_A_FILE: &str = "deny = ['@bad']\n[lists]\nbad = { files = ['bad.txt'] }";

fn passes(program: &Program, source: IpAddr) -> bool {
    program.passes(&Packet::udp(source, PORT).frame())
}

#[test]
fn a_denied_20_refuses_all_4096_addresses_and_no_neighbour() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("deny = ['100.64.16.0/20']");
    let first = Ipv4Addr::new(100, 64, 16, 0).to_bits();
    let frame = |bits| Packet::udp(Ipv4Addr::from_bits(bits).into(), PORT).frame();
    assert_eq!(
        lab.deliver(&(first..first + 4096).map(frame).collect::<Vec<_>>()),
        0
    );
    assert_eq!(lab.deliver(&[first - 1, first + 4096].map(frame)), 2);
    assert_eq!(lab.status().packets.denied, 4096);
}

#[test]
fn allow_wins_over_deny_whichever_prefix_is_longer() {
    let Some(lab) = Lab::new() else { return };
    let lists = "allow = ['100.64.0.5', '100.65.0.0/16', '2001:db8:1:5::/64', '2001:db8:2::/48']
        deny = ['100.64.0.0/16', '100.65.0.5', '2001:db8:1::/48', '2001:db8:2::5']\n";
    lab.apply(&(lists.to_owned() + &quota("site", 2, "")));
    for (source, expected) in [
        ("100.64.0.5", 10),
        ("100.64.0.6", 0),
        ("100.65.0.5", 10),
        ("100.66.0.5", 2),
        ("2001:db8:1:5::1", 10),
        ("2001:db8:1:6::1", 0),
        ("2001:db8:2::5", 10),
        ("2001:db8:3::5", 2),
    ] {
        let frames = Packet::udp(source.parse().unwrap(), PORT).times(10);
        assert_eq!(lab.deliver(&frames), expected, "from {source}");
    }
}

#[test]
fn overlapping_lists_each_narrow_their_rules() {
    let Some(lab) = Lab::new() else { return };
    let lists = "[lists]
        wide = { addresses = ['100.64.0.0/16', '2001:db8:1::/48'] }
        narrow = { addresses = ['100.64.1.0/24', '100.65.0.0/24', '2001:db8:1:1::/64'] }\n";
    let rules = [
        ("wide", "from = ['@wide']"),
        ("narrow", "from = ['@narrow']"),
        ("ring", "from = ['@wide']\nexcept = ['@narrow']"),
        ("outside", "except = ['@wide', '@narrow']"),
    ];
    lab.apply(&(lists.to_owned() + &rules.map(|(name, keys)| tally(name, keys)).concat()));
    // Powers of two, so that each count says which sources made it.
    let sources = [
        "100.64.0.1",
        "100.64.1.1",
        "100.65.0.1",
        "100.66.0.1",
        "2001:db8:1::1",
        "2001:db8:1:1::1",
    ];
    for (bit, source) in sources.iter().enumerate() {
        lab.deliver(&Packet::udp(source.parse().unwrap(), PORT).times(1 << bit));
    }
    let status = lab.status();
    let counts = rules.map(|(name, _)| status.rule(name).admitted);
    assert_eq!(counts, [0b110011, 0b100110, 0b010001, 0b001000]);
}

#[test]
fn live_entries_are_listed_kept_across_apply_and_removed() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("");
    let program = lab.ingress();
    let verdicts = || [V4.caller(1), V4.caller(2), V6.caller(1)].map(|it| passes(&program, it));
    lab.limiter("deny add 198.51.100.0/24 2001:db8:1::/48 --note scanners");
    lab.limiter("allow add 198.51.100.2");
    assert_mentions(
        &lab.limiter("deny list"),
        &["198.51.100.0/24", "2001:db8:1::/48", "scanners"],
    );
    assert_mentions(&lab.limiter("allow list"), &["198.51.100.2"]);
    assert_eq!(verdicts(), [false, true, false]);

    lab.apply(&tally("site", ""));
    assert_eq!(verdicts(), [false, true, false]);
    lab.limiter("allow remove 198.51.100.2");
    lab.limiter("deny remove 2001:db8:1::/48");
    assert_eq!(verdicts(), [false, false, true]);
}

#[test]
fn timed_entries_expire_with_no_process_running() {
    const LIFETIME: Duration = Duration::from_secs(3);
    let Some(lab) = Lab::new() else { return };
    lab.apply("deny = ['198.51.100.3']");
    let program = lab.ingress();
    lab.limiter("deny add 198.51.100.2 --for 1h");
    let start = Instant::now();
    // The short ban covers the long one, which has to outlast it.
    lab.limiter("deny add 198.51.100.0/24 2001:db8:1::/48 --for 3s");
    lab.limiter("allow add 198.51.100.3 --for 3s");
    let settled = [
        (V4.caller(1), true),
        (V6.caller(1), true),
        (V4.caller(3), false),
    ];
    eventually("they have all expired", || {
        let expired = settled.map(|(source, verdict)| passes(&program, source) == verdict);
        let early = start.elapsed() < LIFETIME - Duration::from_secs(1);
        assert!(
            !(early && expired.contains(&true)),
            "expired early: {expired:?}"
        );
        expired == [true; 3]
    });
    assert!(!passes(&program, V4.caller(2)));
    assert!(!lab.limiter("deny list").contains("198.51.100.0/24"));
}

/// Address `n` of a list of addresses that do not touch, so that none merge.
fn listed(n: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + 2 * n)
}

fn write_list(lab: &Lab, numbers: impl Iterator<Item = u32>) {
    let mut text = String::new();
    numbers.for_each(|n| writeln!(text, "{}", listed(n)).unwrap());
    lab.write("bad.txt", text);
}

/// Swaps the even-numbered addresses for the odd, keeping every third, under constant probing.
fn swap_lists_under_traffic(length: u32) {
    let Some(lab) = Lab::new() else { return };
    let is_listed = |parity, n: u32| n.is_multiple_of(3) || n % 2 == parity;
    write_list(&lab, (0..length).filter(|n| is_listed(0, *n)));
    lab.apply(DENY_A_FILE);
    write_list(&lab, (0..length).filter(|n| is_listed(1, *n)));
    let (program, applied) = (lab.ingress(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let outcome = lab.command("apply").output();
            applied.store(true, SeqCst);
            assert!(outcome.unwrap().status.success());
        });
        let (mut seen_new, mut probes_after) = (false, 0);
        while probes_after < 1000 {
            let is_over = applied.load(SeqCst);
            let n = fastrand::u32(..length);
            let refused = !passes(&program, listed(n).into());
            let (fits_old, fits_new) = (refused == is_listed(0, n), refused == is_listed(1, n));
            assert!(
                fits_new || (fits_old && !seen_new && !is_over),
                "{} was misjudged",
                listed(n)
            );
            seen_new |= !fits_old;
            probes_after += u32::from(is_over);
        }
    });
}

#[test]
fn no_packet_sees_a_half_loaded_list() {
    swap_lists_under_traffic(30_000);
}

#[test]
fn host_only_nor_a_half_loaded_list_of_a_million() {
    swap_lists_under_traffic(1_500_000);
}

#[test]
fn host_only_more_than_five_million_prefixes_are_refused() {
    let Some(lab) = Lab::new() else { return };
    write_list(&lab, 0..1);
    lab.apply(DENY_A_FILE);
    write_list(&lab, 1..=5_000_001);
    assert_mentions(&lab.command("apply").fails_with(1), &["bad", "5"]);
    assert!(!passes(&lab.ingress(), listed(0).into()));
}

/// These addresses are other people's, so their frames never touch a wire.
#[test]
fn host_only_every_prefix_of_a_published_list_is_refused() {
    let Some(folder) = corpus("lists") else {
        return;
    };
    let Some(lab) = Lab::new() else { return };
    for file in folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        lab.write_policy(&format!(
            "deny = ['@bad']\n[lists]\nbad = {{ files = [{file:?}] }}"
        ));
        lab.limiter("apply --force");
        let (program, text) = (lab.ingress(), fs::read_to_string(&file).unwrap());
        let lines = text.lines().filter(|line| !line.starts_with(['#', ';']));
        let words = lines.flat_map(|line| line.split(['"', ' ']));
        let prefixes: Vec<IpNet> = words.filter_map(|word| word.parse().ok()).collect();
        assert!(!prefixes.is_empty(), "{file:?} has no prefixes");
        for prefix in &prefixes {
            for edge in [prefix.network(), prefix.broadcast()] {
                assert!(!passes(&program, edge), "{edge} of {file:?} passed");
            }
        }
        for bystander in Family::BOTH.map(|family| family.caller(1)) {
            let is_listed = prefixes.iter().any(|prefix| prefix.contains(&bystander));
            assert_eq!(
                passes(&program, bystander),
                !is_listed,
                "{bystander} under {file:?}"
            );
        }
    }
}

#[test]
fn archived_and_recent_entries_hold_together_in_both_tiers() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("trusted_proxies = '127.0.0.1'\n[decide]\nlisten = '127.0.0.1:8081'");
    let address = |n: u32| IpAddr::from(Ipv4Addr::from_bits(0x6440_0000 + 2 * n));
    let many = String::from_iter((0..600).map(|n| format!(" {}", address(n))));
    lab.limiter(&format!("allow add {}", address(1000)));
    lab.limiter(&format!("deny add{many}"));
    let archive = || fs::read_dir(lab.path("state/entries")).unwrap().next();
    let archive = || archive().unwrap().unwrap().path();
    let (first, _daemon) = (archive(), Daemon::start(&mut lab.command("run")));

    let already = lab.limiter(&format!("deny add {}", address(5)));
    assert_mentions(&already, &["already"]);
    lab.limiter(&format!("allow add {}", address(6)));
    lab.limiter(&format!("deny add {}", address(700)));
    let allowed = lab.limiter(&format!("deny add {}", address(1000)));
    assert_mentions(&allowed, &["Allow wins"]);
    assert_eq!(archive(), first);

    let program = lab.ingress();
    let is_let_in = |n| {
        let status = lab.host.sh(&format!(
            "curl -so /dev/null -w '%{{http_code}}' -H 'X-Forwarded-Uri: /' \
             -H 'X-Forwarded-For: {}' 127.0.0.1:8081/check",
            address(n)
        ));
        assert_eq!(passes(&program, address(n)), status != "403", "{n}");
        status != "403"
    };
    let verdicts = || [5, 6, 700, 701, 1000].map(is_let_in);
    assert_eq!(verdicts(), [false, true, false, true, true]);
    lab.limiter(&format!("deny remove {}", address(5)));
    assert_eq!(verdicts(), [true, true, false, true, true]);
}
