//! `escalate`: from 429s in the HTTP tier to a ban in XDP, and back.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::process::Stdio;

use limiter_tests::address::Family::{self, V4, V6};
use limiter_tests::http::{App, Connection, Daemon, Message, head};
use limiter_tests::{Lab, Outcome, Packet, Tcp, Verdict, eventually, examples, installed};
use serde_json::{Value, json};

use crate::support::{assert_mentions, inbound, transfer};

const PROXY: &str = "proxy = { listen = '[::]:80', upstream = 'http://127.0.0.1:3000' }";
const AFTER: usize = 3;

/// One request an hour, and a ban at the third refusal.
fn policy(top: &str, terms: &str) -> String {
    format!(
        "{top}\n[[http]]\nname = 'site'\nrate = '1/h'\nburst = 1\n\
         escalate = {{ after = {AFTER}, within = '1h', {terms} }}"
    )
}

fn serve(lab: &Lab, top: &str, terms: &str) -> Daemon {
    App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    lab.write_policy(&policy(top, terms));
    Daemon::start(&mut lab.command("run"))
}

fn connect(lab: &Lab, caller: IpAddr) -> std::io::Result<Connection> {
    let stream = lab.client.connect(caller, Family::of(caller).host_port(80));
    stream.map(Connection::over)
}

fn get(lab: &Lab, caller: IpAddr, headers: &[&str]) -> Option<Message> {
    connect(lab, caller)
        .ok()?
        .send(&head("GET /", headers))
        .read()
        .ok()
}

/// Uses up the caller's token and then its refusals, on a connection that stays open.
#[track_caller]
fn offend(lab: &Lab, caller: IpAddr) -> Connection {
    let mut connection = connect(lab, caller).unwrap();
    let statuses = [(); AFTER + 1].map(|()| connection.ask("GET /", &[]).status());
    assert_eq!(statuses, [200, 429, 429, 429]);
    connection
}

fn bans(lab: &Lab) -> Vec<Value> {
    serde_json::from_value(lab.json("deny list")["entries"].take()).unwrap()
}

/// The daemon logs a ban once both tiers have it.
fn await_ban(daemon: &Daemon, words: &str) {
    eventually(words, || daemon.log().contains(&format!("banned {words}")));
}

fn verdict(lab: &Lab, caller: IpAddr, port: u16) -> Verdict {
    let (program, frame) = (lab.ingress(), Packet::tcp(caller, port, Tcp::syn()).frame());
    lab.host.run(|| program.verdict(&frame))
}

#[test]
fn an_offender_is_reset_on_the_http_ports_alone_until_pardoned() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let daemon = serve(&lab, PROXY, "for = '1h'");
    for (family, prefix) in [(V4, "198.51.100.7"), (V6, "2001:db8:1:7::/64")] {
        let offender = family.caller(7);
        offend(&lab, offender);
        await_ban(&daemon, &format!("{prefix} for 1h"));
        let refusal = connect(&lab, offender).err().map(|it| it.kind());
        assert_eq!(refusal, Some(ErrorKind::ConnectionRefused));
        let [ssh, sshd] = inbound(&lab, offender, 22);
        transfer(&ssh, &sshd, 100);
        assert_eq!(get(&lab, family.caller(8), &[]).unwrap().status(), 200);

        let reason = "ban 1 by the rule `site`, with a reset from XDP on port 80";
        assert_mentions(&lab.limiter("deny list"), &[prefix, " left", reason]);
        assert_mentions(
            &lab.limiter(&format!("explain {offender}")),
            &["is banned", reason],
        );
        assert_eq!(lab.json("status")["bans"], 1);

        lab.limiter(&format!("deny remove {prefix}"));
        assert_mentions(
            &get(&lab, offender, &[]).unwrap().body,
            &["You have reached"],
        );
    }
    assert_eq!(bans(&lab), [Value::Null; 0]);
}

#[test]
fn with_http_429_both_tiers_tell_the_offender_when_its_ban_ends() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let daemon = serve(&lab, PROXY, "for = '1d', action = 'http-429'");
    let assert_told = |refusal: Message| {
        let wait: u32 = refusal.header("retry-after").parse().unwrap();
        assert!(
            refusal.status() == 429 && (80_000..=86_401).contains(&wait),
            "{refusal:?}"
        );
        assert_mentions(&refusal.body, &["site"]);
    };
    let mut held = offend(&lab, V4.caller(7));
    await_ban(&daemon, "198.51.100.7");
    assert_told(held.ask("GET /", &[]));
    assert_eq!(held.until_closed(), 0);

    // Now nothing listens, so the answer can only be XDP's.
    drop(daemon);
    assert_told(get(&lab, V4.caller(7), &[]).unwrap());
}

#[test]
fn a_ban_ends_by_itself_and_the_next_lasts_longer() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let daemon = serve(&lab, PROXY, "for = '1s'");
    let offender = V4.caller(7);
    offend(&lab, offender);
    await_ban(&daemon, "198.51.100.7 for 1s: ban 1");
    eventually("it is banned again", || {
        get(&lab, offender, &[]);
        daemon.log().contains("198.51.100.7 for 2s: ban 2")
    });
    drop(daemon);
    eventually("the kernel ends the ban", || {
        verdict(&lab, offender, 80) == Verdict::Pass && bans(&lab).is_empty()
    });
}

#[test]
fn host_only_a_restart_forgets_no_earlier_ban() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let daemon = serve(&lab, PROXY, "for = '1s'");
    offend(&lab, V4.caller(7));
    await_ban(&daemon, "198.51.100.7 for 1s: ban 1");
    drop(daemon);
    eventually("the ban ends, and the port is free", || {
        bans(&lab).is_empty() && connect(&lab, V4.caller(8)).is_err()
    });
    let daemon = Daemon::start(&mut lab.command("run"));
    // Its bucket may have been saved too, so the first request may be refused or not.
    for _ in 0..4 {
        get(&lab, V4.caller(7), &[]);
    }
    await_ban(&daemon, "198.51.100.7 for 2s: ban 2");
}

#[test]
fn a_ban_yields_to_allow_to_trust_and_to_the_panic_switch_but_outlasts_its_rule() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let daemon = serve(
        &lab,
        PROXY,
        "for = '1h', action = 'drop', ports = [80, '8000-8099']",
    );
    let offender = V4.caller(7);
    offend(&lab, offender);
    await_ban(&daemon, "198.51.100.7");
    let is_banned = || verdict(&lab, offender, 8050) == Verdict::Drop;
    assert!(is_banned() && verdict(&lab, offender, 443) == Verdict::Pass);

    for (there, back) in [
        ("allow add 198.51.100.0/24", "allow remove 198.51.100.0/24"),
        ("mode observe", "mode policy"),
    ] {
        lab.limiter(there);
        assert_eq!(get(&lab, offender, &[]).unwrap().status(), 200);
        lab.limiter(back);
        assert!(is_banned());
    }
    lab.apply(&format!(
        "trusted_proxies = ['@near']\nlists.near.addresses = ['{offender}']\n{PROXY}"
    ));
    assert_eq!(get(&lab, offender, &[]).unwrap().status(), 200);
    lab.apply(PROXY);
    assert!(is_banned());

    // A denial stands beside the ban, though it ends sooner.
    lab.limiter(&format!("deny add {offender} --for 30min"));
    assert_eq!(verdict(&lab, offender, 22), Verdict::Drop);
    assert_eq!(bans(&lab).len(), 2);
}

#[test]
fn nobody_is_banned_for_what_a_header_or_a_distant_proxy_says() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let [proxy, framer, relay] = [1, 2, 3].map(|n| V4.caller(n));
    let top =
        format!("trusted_proxies = ['{proxy}', '{relay}']\nclient_address = 'x-real-ip'\n{PROXY}");
    let daemon = serve(&lab, &top, "for = '1h'");
    for (peer, named) in [
        (proxy, "100.64.0.1"),
        (proxy, "nobody"),
        (framer, "100.64.0.2"),
    ] {
        let mut connection = connect(&lab, peer).unwrap();
        let header = format!("X-Real-IP: {named}");
        let statuses = [(); AFTER + 1].map(|()| connection.ask("GET /", &[&header]).status());
        assert_eq!(statuses[AFTER], 429);
    }
    await_ban(&daemon, "198.51.100.2");

    lab.apply(&policy(
        &top.replace("x-real-ip", "proxy-protocol"),
        "for = '1h'",
    ));
    let mut connection = connect(&lab, relay).unwrap();
    connection.send("PROXY TCP4 100.64.0.3 192.0.2.1 1234 80\r\n");
    let statuses = [(); AFTER + 1].map(|()| connection.ask("GET /", &[]).status());
    assert_eq!(statuses[AFTER], 429);
    // Offences are judged in order, so a later one's ban shows that the others were passed over.
    offend(&lab, V4.caller(9));
    await_ban(&daemon, "198.51.100.9");
    let banned = Vec::from_iter(bans(&lab).iter().map(|it| it["prefix"].clone()));
    assert_eq!(banned, ["198.51.100.2/32", "198.51.100.9/32"]);
}

#[test]
fn host_only_top_shows_a_ban_at_work() {
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let daemon = serve(&lab, PROXY, "for = '1h'");
    offend(&lab, V4.caller(7));
    await_ban(&daemon, "198.51.100.7");
    assert_mentions(
        &lab.limiter("top --interval 200ms"),
        &["1 ban in", "the latest: 198.51.100.7"],
    );
    eventually("top shows its refusals", || {
        assert!(connect(&lab, V4.caller(7)).is_err());
        let frame = lab.json("top --interval 200ms");
        let mut refused = frame["sources"]["most_refused"].as_array().unwrap().iter();
        refused.any(|it| {
            json!([it["source"], it["tier"], it["rule"]])
                == json!(["198.51.100.7", "packet", "(banned)"])
        })
    });
}

#[test]
fn host_only_an_offender_behind_nginx_is_banned_at_nginxs_port() {
    let Some(lab) = installed("nginx").then(Lab::for_replies).flatten() else {
        return;
    };
    let top = "trusted_proxies = ['127.0.0.1']\ndecide.listen = 'unix:/run/limiter/decide.sock'";
    let daemon = serve(&lab, top, "for = '1h'");
    let _nginx = examples::nginx(&lab).stderr(Stdio::null()).background();

    eventually("the offender is banned", || {
        get(&lab, V4.caller(7), &["X-Forwarded-For: 198.51.100.8"]);
        daemon.log().contains("banned 198.51.100.7 ")
    });
    assert!(connect(&lab, V4.caller(7)).is_err());
    assert_eq!(get(&lab, V4.caller(8), &[]).unwrap().status(), 200);
    assert_eq!(bans(&lab).len(), 1);
}
