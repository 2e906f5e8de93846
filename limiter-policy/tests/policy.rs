//! Parsing a policy, describing it and editing it.

use std::path::Path;

use limiter_common::traffic::Traffic;
use limiter_policy::{Lists, Mode, Per, Policy, PolicyError, Prefix, Tier, XdpMode, edit};

const POLICY: &str = r#"# The shop's edge.
interfaces = ["eth0"]   # the uplink
mode = "observe"
allow = ["192.0.2.10", "@office"]

[lists]
office = { addresses = ["198.51.100.0/24", "2001:db8:1::/48"] }

# ---- rules ----

# Browsers open six at a time.
[[packet]]
name = "connections"
traffic = ["tcp-syn"]
ports = [80, 443, "8000-8099"]
except = ["@office"]
rate = "50/s"   # from advise
burst = 200
mode = "enforce"

# The game.
[[packet]]
name = "game"
ports = 27015
per = "subnet"
rate = "100Mbit/s"
burst = "1MB"
[packet.prefix]
v6 = 56

[metrics]
listen = "127.0.0.1:9429"
"#;

fn parse(text: &str) -> Result<Policy, PolicyError> {
    Policy::parse(text, Path::new("shop.toml"))
}

#[test]
fn every_key_reaches_the_model() {
    let policy = parse(POLICY).unwrap();
    let [connections, game] = &policy.packet[..] else {
        panic!("two rules")
    };
    assert_eq!(policy.allow.in_words(), "192.0.2.10 and @office");
    assert_eq!(policy.metrics.unwrap().listen.port(), 9429);
    let ports = connections.conditions.ports.only.iter();
    assert_eq!(
        Vec::from_iter(ports.map(|it| it.numbers.clone())),
        [80..=80, 443..=443, 8000..=8099]
    );
    assert_eq!(
        (connections.mode, game.mode),
        (Mode::Enforce, Mode::Observe)
    );
    assert_eq!(game.per, Per::Subnet(Prefix { v4: 24, v6: 56 }));
    assert_eq!(
        game.traffic,
        [Traffic::TcpSyn, Traffic::TcpStray, Traffic::Udp].into()
    );
    assert_eq!(game.limit.unwrap().burst.get(), 1_000_000);
    let from_windows = format!("\u{feff}{}", POLICY.replace('\n', "\r\n"));
    assert_eq!(parse(&from_windows).unwrap(), policy);
}

#[test]
fn a_fault_gets_its_file_line_and_suggestion() {
    for (from, to, line, expected) in [
        ("burst = 200", "brust = 200", 18, "did you mean `burst`?"),
        ("burst = 200", "", 12, "`connections` has no `burst`"),
        ("\"50/s\"", "50", 17, "\"50/s\""),
        ("\"50/s\"", "50/s", 17, "in plain quotes"),
        ("\"50/s\"", "\"500000000/s\"", 17, "highest rate"),
        (
            "[\"@office\"]",
            "[\"@ofice\"]",
            16,
            "did you mean `office`?",
        ),
        ("[\"@office\"]", "[\"office\"]", 16, "with an `@`"),
        ("\"game\"", "\"connections\"", 23, "two rules are named"),
        ("\"game\"", "\"a\\r\\nb\"", 23, "cannot be a name"),
        ("\"1MB\"", "1000", 27, "not a size"),
        ("\"1MB\"", "\"1kB\"", 27, "1514B"),
        ("burst = 200", "burst = \"1MB\"", 18, "does not count bytes"),
        ("[\"tcp-syn\"]", "[\"icmp\"]", 14, "has no ports"),
        (
            "[\"tcp-syn\"]",
            "[\"tcp_syn\"]",
            14,
            "did you mean `tcp-syn`?",
        ),
        ("ports = 27015", "ports = []", 24, "match nothing"),
        ("ports = 27015", "from = []", 24, "match nothing"),
        ("ports = 27015", "action = \"tarpit\"", 24, "`drop`"),
        (
            "ports = 27015",
            "deny = [\"192.0.2.1\"]",
            24,
            "top of the file",
        ),
        ("\"subnet\"", "\"total\"", 28, "one bucket"),
        ("v6 = 56", "v6 = 129", 29, "1 to 128"),
        ("[\"eth0\"]", "[\"../eth0\"]", 2, "interface's name"),
        (
            "mode = \"observe\"",
            "xdp_mode = { eth1 = \"generic\" }",
            3,
            "not in `interfaces`",
        ),
        (
            "office = { addresses",
            "office = { key_files",
            4,
            "holds keys",
        ),
        ("127.0.0.1:9429", "9429", 32, "with a port"),
    ] {
        let report = parse(&POLICY.replacen(from, to, 1))
            .expect_err(to)
            .to_string();
        assert!(report.contains(&format!("shop.toml:{line}:")), "{report}");
        assert!(report.contains(expected), "{report}");
    }
}

#[test]
fn the_forty_ninth_packet_rule_is_refused() {
    let rules = |count| -> String {
        let rule = |index| format!("[[packet]]\nname = \"r{index}\"\nrate = \"1/s\"\nburst = 1\n");
        (0..count).map(rule).collect()
    };
    assert_eq!(parse(&rules(48)).unwrap().packet.len(), 48);
    assert!(matches!(
        parse(&rules(49)),
        Err(PolicyError::Invalid { line: 193, .. })
    ));
}

#[test]
fn a_rule_is_one_sentence_with_its_worst_instant() {
    let summaries = parse(POLICY).unwrap().summaries(1000);
    assert_eq!(
        summaries[0].words,
        "Each address may send 200 packets at once, then 50 a second, counting TCP connection \
         attempts to port 80, 443 or 8000-8099, except from @office; the excess is dropped."
    );
    assert_eq!(
        summaries[0].worst_instant,
        "200,000 packets at once, from 1,000 addresses, then 50,000 a second."
    );
    assert_eq!(
        summaries[1].worst_instant,
        "1GB at once, from 1,000 subnets, then 100Gbit a second."
    );
}

#[test]
fn likely_mistakes_are_warned_of() {
    let rule = |name, rest| {
        format!("interfaces = \"eth0\"\n[[packet]]\nname = \"{name}\"\nburst = 5\n{rest}\n")
    };
    let slow = rule("slow", "rate = \"5/min\"");
    let cap =
        "[[packet]]\nname = \"cap\"\nper = \"total\"\nrate = \"9/s\"\nburst = 9\nexcept_ports = 22";
    for (text, expected) in [
        (POLICY.to_owned(), &[][..]),
        ("deny = \"192.168.7.0/24\"".to_owned(), &["denies-private"]),
        (
            "trusted_proxies = \"0.0.0.0/0\"".to_owned(),
            &["everyone-exempt"],
        ),
        ("lists.spare.addresses = []".to_owned(), &["unused-list"]),
        (POLICY.replace("[\"eth0\"]", "[]"), &["no-interfaces"]),
        (format!("{slow}{cap}"), &[]),
        (slow, &["slow-without-total"]),
        (
            rule("all", "rate = \"9/s\"\nper = \"total\""),
            &["ssh-shares-total"],
        ),
    ] {
        let policy = parse(&text).unwrap();
        let warnings = policy.warnings(&Lists::load(&policy, Path::new("")).unwrap());
        assert_eq!(
            warnings.iter().map(|w| w.kind).collect::<Vec<_>>(),
            expected,
            "{text}"
        );
    }
}

#[test]
fn an_edit_changes_only_its_own_values() {
    for text in [POLICY.to_owned(), POLICY.replace('\n', "\r\n")] {
        let edited = edit::set_rule(&text, "connections", None, &[("rate", "9/s")]).unwrap();
        assert_eq!(edited, text.replace("50/s", "9/s"));
        let edited = edit::add_interfaces(&text, &["eth0", "eth1"], None).unwrap();
        assert_eq!(edited, text.replace("[\"eth0\"]", "[\"eth0\", \"eth1\"]"));
    }
}

#[test]
fn a_policy_can_be_built_from_nothing() {
    let text = edit::add_interfaces("# Mine.\n", &["eth0.7"], Some(XdpMode::Generic)).unwrap();
    let settings = [
        ("rate", "9/s"),
        ("burst", "5"),
        ("ports", "80,90-99"),
        ("ports", "443"),
        ("prefix", "v4=30"),
    ];
    let text = edit::set_rule(&text, "default", None, &settings).unwrap();
    assert_eq!(
        text,
        "# Mine.\ninterfaces = [\"eth0.7\"]\nxdp_mode = { \"eth0.7\" = \"generic\" }\n\n[[packet]]\n\
         name = \"default\"\nrate = \"9/s\"\nburst = 5\nports = [80, \"90-99\", 443]\nprefix = { v4 = 30 }\n"
    );
    let cleared = edit::set_rule(&text, "default", None, &[("ports", "")]).unwrap();
    let policy = parse(&cleared).unwrap();
    assert_eq!(policy.interfaces[0].xdp_mode, Some(XdpMode::Generic));
    assert_eq!(policy.packet[0].conditions.ports.only, []);
}

#[test]
fn a_new_rule_leaves_the_others_whole() {
    let text = edit::set_rule(POLICY, "new", None, &[("rate", "1/s"), ("burst", "1")]).unwrap();
    assert_eq!(
        parse(&text).unwrap().packet[..2],
        parse(POLICY).unwrap().packet
    );
    assert_eq!(edit::remove_rule(&text, "new").unwrap(), POLICY);
}

#[test]
fn http_keys_choose_the_http_tier() {
    let settings = [
        ("except-keys", "header:x-api-key=@pro,@staff"),
        ("costs", "/api/search=30"),
        ("user_agents", r#"["*KHTML, like*"]"#),
        ("message", "Slow down, \"please\""),
    ];
    assert_eq!(
        edit::set_rule("", "api", None, &settings).unwrap(),
        "[[http]]\nname = \"api\"\nexcept_keys = { \"header:x-api-key\" = [\"@pro\", \"@staff\"] }\n\
         costs = { \"/api/search\" = 30 }\nuser_agents = [\"*KHTML, like*\"]\nmessage = 'Slow down, \"please\"'\n"
    );
    assert!(edit::set_rule(POLICY, "game", None, &settings).is_err());
    assert!(edit::set_rule(POLICY, "game", Some(Tier::Http), &settings).is_err());
}

#[test]
fn a_rule_whose_name_is_a_number_can_be_edited() {
    let text = "[[packet]]\nname = 443\nrate = '1/s'\nburst = 1\n";
    let edited = edit::set_rule(text, "443", None, &[("burst", "2")]).unwrap();
    assert_eq!(edited, text.replace("burst = 1", "burst = 2"));
    assert_eq!(edit::remove_rule(text, "443").unwrap().trim(), "");
}

#[test]
fn a_removed_rule_takes_only_its_own_comments() {
    let text = edit::remove_rule(POLICY, "connections").unwrap();
    assert!(
        text.contains("# ---- rules ----\n\n# The game.\n"),
        "{text}"
    );
    let text = edit::remove_rule(&text, "game").unwrap();
    assert!(text.contains("# ---- rules ----\n\n[metrics]"), "{text}");
    assert_eq!(
        edit::remove_rule(POLICY, "gane").unwrap_err().help,
        "did you mean `game`?"
    );
    let inline = "packet = [{ name = \"a\", rate = \"1/s\", burst = 1 }]\nmode = \"observe\"\n";
    assert_eq!(
        edit::remove_rule(inline, "a").unwrap(),
        "mode = \"observe\"\n"
    );
}
