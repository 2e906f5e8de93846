//! Who is reported for ignoring refusals, and what a banned caller is told.

use limiter_http::internal::{Ban, Offence, Overrides};
use limiter_policy::Mode;

use crate::rig::{Rig, Way, each_way};

const POLICY: &str = "[[http]]\nname = 'site'\nrate = '1/h'\nburst = 1\n\
                      escalate = { after = 3, within = '10s', for = '10min' }";

/// Sends `times` requests with this `X-Forwarded-For`, and gives the addresses then reported.
fn reported_after(rig: &Rig, times: usize, hops: &str) -> Vec<String> {
    rig.admits(times, "GET /", &[&format!("X-Forwarded-For: {hops}")]);
    reported(rig)
}

fn reported(rig: &Rig) -> Vec<String> {
    let address = |offence: Offence| {
        assert_eq!(offence.rule, "site");
        offence.address.to_string()
    };
    rig.limiter
        .take_offences()
        .into_iter()
        .map(address)
        .collect()
}

fn banning(rig: &Rig, prefixes: &[&str]) -> Overrides {
    let ban = |prefix: &&str| Ban {
        prefix: prefix.parse().unwrap(),
        rule: "site".into(),
        until_utc_nanos: rig.limiter.clock().now().utc_nanos + 600_000_000_000,
    };
    Overrides {
        bans: prefixes.iter().map(ban).collect(),
        ..Overrides::default()
    }
}

#[test]
fn exactly_so_many_refusals_within_the_time_are_an_offence() {
    each_way(POLICY, |rig| {
        let caller = "198.51.100.7";
        assert!(reported_after(rig, 2, caller).is_empty());
        rig.advance_ms(6000);
        assert!(reported_after(rig, 1, caller).is_empty());
        // The first refusal is now too old to count.
        rig.advance_ms(4000);
        assert!(reported_after(rig, 1, caller).is_empty());
        assert_eq!(reported_after(rig, 1, caller), [caller]);
        assert_eq!(reported_after(rig, 20, caller), [caller]);
    });
}

#[test]
fn an_ipv6_host_cannot_spread_its_refusals_over_its_network() {
    each_way(POLICY, |rig| {
        let ask = |host| reported_after(rig, 1, &format!("2001:db8::{host}")).len();
        assert_eq!([1, 2, 3, 4].map(ask), [0, 0, 0, 1]);
    });
}

#[test]
fn a_nat64_client_is_reported_and_banned_by_its_ipv4_address() {
    each_way(POLICY, |rig| {
        assert_eq!(reported_after(rig, 4, "64:ff9b::192.0.2.1"), ["192.0.2.1"]);
        rig.limiter.set_overrides(banning(rig, &["192.0.2.1/32"]));
        let ask = |client| rig.ask("GET /", &[&format!("X-Forwarded-For: {client}")]);
        assert!(ask("64:ff9b::192.0.2.1").body.contains("banned"));
        assert_eq!(ask("64:ff9b::192.0.2.2").status(), 200);
    });
}

#[test]
fn only_a_caller_whose_packets_reach_this_host_is_reported() {
    each_way(POLICY, |rig| {
        for (hops, offender) in [
            ("198.51.100.1", Some("198.51.100.1")),
            ("198.51.100.2, 127.0.0.1", Some("198.51.100.2")),
            ("192.0.2.77, 198.51.100.3", Some("198.51.100.3")),
            ("::ffff:198.51.100.4", Some("198.51.100.4")),
            // Through a trusted proxy elsewhere, that proxy itself, and this host.
            ("198.51.100.5, 198.18.0.1", None),
            ("198.18.0.1", None),
            ("127.0.0.2", None),
            ("nonsense", None),
        ] {
            let expected = Vec::from_iter(offender);
            assert_eq!(reported_after(rig, 5, hops), expected, "{hops}");
        }
    });
}

#[test]
fn a_proxy_header_from_this_host_names_the_offender() {
    let trust = "trusted_proxies = ['127.0.0.1']\nclient_address = 'proxy-protocol'";
    let rig = Rig::new(Way::Proxy, &format!("{trust}\n{POLICY}"));
    let mut connection = rig.connect();
    connection.send("PROXY TCP4 198.51.100.7 192.0.2.1 1234 80\r\n");
    for _ in 0..4 {
        connection.ask("GET /", &["X-Forwarded-For: 192.0.2.77"]);
    }
    assert_eq!(reported(&rig), ["198.51.100.7"]);
}

#[test]
fn a_rule_that_only_observes_reports_nobody() {
    each_way(&format!("{POLICY}\nmode = 'observe'"), |rig| {
        assert!(reported_after(rig, 9, "198.51.100.7").is_empty());
    });
}

#[test]
fn a_banned_caller_is_told_when_the_ban_ends_and_then_starts_afresh() {
    each_way(POLICY, |rig| {
        let caller = "2001:db8::7";
        assert_eq!(reported_after(rig, 4, caller), [caller]);
        rig.limiter.set_overrides(banning(rig, &["2001:db8::/64"]));
        rig.advance_ms(1000);
        let refusal = rig.ask("GET /", &["X-Forwarded-For: 2001:db8::8"]);
        assert_eq!(
            (refusal.status(), &*refusal.header("retry-after")),
            (429, "599")
        );
        assert!(refusal.body.contains("banned") && refusal.body.contains("\"site\""));
        assert!(reported_after(rig, 5, caller).is_empty());

        rig.limiter.set_overrides(Overrides::default());
        assert!(reported_after(rig, 2, caller).is_empty());
        assert_eq!(reported_after(rig, 1, caller), [caller]);
    });
}

#[test]
fn a_ban_yields_to_allow_to_trust_and_to_the_panic_switch() {
    each_way("allow = ['198.51.100.1']", |rig| {
        let bans = banning(rig, &["198.51.100.0/24", "198.18.0.1/32"]);
        rig.limiter.set_overrides(bans.clone());
        let admits = |caller| rig.admits(1, "GET /", &[&format!("X-Forwarded-For: {caller}")]);
        assert_eq!(
            ["198.51.100.1", "198.18.0.1", "198.51.100.2"].map(admits),
            [1, 1, 0]
        );
        let mode = Some(Mode::Observe);
        rig.limiter.set_overrides(Overrides { mode, ..bans });
        assert_eq!(admits("198.51.100.2"), 1);
    });
}

#[test]
fn a_banned_caller_loses_its_own_connection() {
    let rig = Rig::new(Way::Proxy, "");
    rig.limiter.set_overrides(banning(&rig, &["127.0.0.1/32"]));
    for request in ["GET /", "DELETE /"] {
        let mut connection = rig.connect();
        assert_eq!(connection.ask(request, &[]).header("connection"), "close");
        assert_eq!(connection.until_closed(), 0);
    }
}

#[test]
fn limiters_own_failure_is_no_offence() {
    let rig = Rig::new(Way::Layer, &format!("{POLICY}\nper = 'form:user'"));
    for _ in 0..5 {
        // This origin is not given the body that the rule needs.
        let origin = limiter_http::Origin::new([192, 0, 2, 1].into());
        let application = async |_| Ok::<_, ()>(http::Response::new(()));
        let answer = rig
            .limiter
            .handle(http::Request::new(()), origin, application);
        assert_eq!(crate::rig::block_on(answer).unwrap().status(), 500);
    }
    assert!(reported(&rig).is_empty());
}
