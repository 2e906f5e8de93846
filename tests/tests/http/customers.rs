//! What support does for one caller: `explain`, `reset` and `usage`, and names in `top` and the log.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::process::Command;

use limiter_tests::{Outcome, Redis, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::shared::Host;

const KEYS: &str = "sk-one acme\nsk-two acme\nsk-three Globex, Inc.\nsk-four =1+1\nsk-unnamed\n";
const RULES: &str = "
    [[http]]
    name = 'burst'
    per = 'header:authorization'
    keys = { 'header:authorization' = ['@paid'] }
    rate = '1/day'
    burst = 3
    [[http]]
    name = 'yearly'
    per = 'header:authorization'
    keys = { 'header:authorization' = ['@paid'] }
    algorithm = 'fixed-window'
    rate = '5/366d'
    concurrent = 7
    [[http]]
    name = 'others'
    per = 'header:authorization'
    except_keys = { 'header:authorization' = ['@paid'] }
    rate = '1/day'
    burst = 2
    [[http]]
    name = 'all'
    per = 'total'
    rate = '1/day'
    burst = 300";

/// Runs `test` with the host that is given commands and the host that is sent requests: one host in
/// memory, and two on each kind of store.
fn each_backend(keys: &str, test: impl Fn(&Host, &Host)) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("keys.txt");
    fs::write(&file, keys).unwrap();
    let policy = format!("lists.paid.key_files = [{file:?}]\n{RULES}");
    let alone = Host::start(&policy);
    test(&alone, &alone);
    let (Some(single), Some(cluster)) = (Redis::start(""), Redis::cluster()) else {
        return;
    };
    for url in [single.url(), cluster[0].url()] {
        let policy = format!("store = {{ url = '{url}', deadline = '60s' }}\n{policy}");
        test(&Host::start(&policy), &Host::start(&policy));
    }
}

fn admitted(host: &Host, times: usize, header: &str) -> usize {
    (0..times)
        .filter(|_| host.ask(header).status() == 200)
        .count()
}

fn with_input(host: &Host, arguments: &str, input: &str) -> Command {
    let mut file: File = tempfile::tempfile().unwrap();
    file.write_all(input.as_bytes()).unwrap();
    file.rewind().unwrap();
    let mut command = host.command(arguments);
    command.stdin(file);
    command
}

fn tokens(explanation: &Value) -> Value {
    let rules = explanation["rules"].as_array().unwrap().iter();
    Value::from_iter(rules.map(|it| (it["name"].as_str().unwrap(), it["tokens"].clone())))
}

#[test]
fn a_customer_is_explained_and_reset_on_every_host() {
    const ACME: &str = "Authorization: Bearer sk-one";
    const GLOBEX: &str = "Authorization: Bearer sk-three";
    each_backend(KEYS, |support, serving| {
        assert_eq!([ACME, GLOBEX].map(|it| admitted(serving, 6, it)), [3, 3]);
        let explained = support.json("explain acme");
        assert_eq!(tokens(&explained), json!({"burst": 0, "yearly": 2}));
        assert_eq!(explained["rules"][1]["in_flight"]["limit"], 7);
        let by_key = with_input(support, "explain --key -", "Bearer sk-two\r\n").succeeds();
        assert!(by_key.starts_with("The customer acme is being refused by `burst`."));
        assert!(!by_key.contains("sk-"), "{by_key}");

        // The serving host has cached a refusal that would last for a day.
        let said = support.command("reset acme --rule burst").succeeds();
        assert_eq!(
            said.trim(),
            "Reset `burst` for customer acme, who had used 3 of 3."
        );
        eventually("it is admitted", || admitted(serving, 1, ACME) == 1);
        assert_eq!(admitted(serving, 6, ACME), 1, "`yearly` is as it was");
        with_input(support, "reset --key -", "sk-two").succeeds();
        eventually("it is admitted", || admitted(serving, 1, ACME) == 1);
        assert_eq!([ACME, GLOBEX].map(|it| admitted(serving, 6, it)), [2, 0]);
        assert_eq!(tokens(&support.json("explain 192.0.2.1"))["all"], 300 - 11);
    });
}

#[test]
fn an_address_and_a_key_with_no_name_are_reset() {
    each_backend(KEYS, |support, serving| {
        for (header, limit, caller) in [
            ("X-Forwarded-For: 2001:db8::1", 2, "2001:db8::/64"),
            ("Authorization: Bearer made-up", 2, "made-up"),
            ("Authorization: Bearer sk-unnamed", 3, "sk-unnamed"),
        ] {
            assert_eq!(admitted(serving, 5, header), limit);
            let said = support.command("reset").arg(caller).succeeds();
            assert!(!said.contains("made-up") && !said.contains("sk-"), "{said}");
            eventually("it is admitted", || admitted(serving, 1, header) == 1);
            assert_eq!(admitted(serving, 5, header), limit - 1);
        }
    });
}

#[test]
fn a_mistake_is_an_error_that_repeats_no_key() {
    let Some(mut redis) = Redis::start("") else {
        return;
    };
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("keys.txt");
    fs::write(&file, KEYS).unwrap();
    let store = format!("store = {{ url = '{}', deadline = '60s' }}", redis.url());
    let host = Host::start(&format!(
        "{store}\nlists.paid.key_files = [{file:?}]\n{RULES}"
    ));
    let fails = |arguments: &str, cause: &str| {
        let said = host.command(arguments).fails_with(1);
        assert!(said.contains(cause) && !said.contains("sk-"), "{said}");
    };
    fails("reset sk-mistyped", "no customer's name");
    with_input(&host, "explain --key -", "sk-unused").succeeds();
    fails("explain --key sk-one", "takes only `-`");
    fails("reset acme --rule all", "does not give this caller");
    fails("reset acme --rule none", "no HTTP rule in force");
    let said = host.command("reset 192.0.2.300").fails_with(2);
    assert!(said.contains("not an address"), "{said}");
    fails("usage --rule others", "no named customer");
    redis.stop();
    for command in ["usage --csv", "reset acme", "explain acme"] {
        fails(command, "the store is unavailable");
    }
}

#[test]
fn usage_lists_each_customer_under_each_rule() {
    // More rows than one page holds.
    let many = String::from_iter((0..1500).map(|it| format!("sk-{it} zz{it}\n")));
    each_backend(&format!("{KEYS}{many}"), |support, serving| {
        for key in ["one", "two", "three", "1499"] {
            assert_eq!(admitted(serving, 1, &format!("Authorization: sk-{key}")), 1);
        }
        let all = support.json("usage");
        let rows = all["usage"].as_array().unwrap();
        let used: u64 = rows.iter().map(|it| it["used"].as_u64().unwrap()).sum();
        assert_eq!((rows.len(), used), (2 * 1503, 2 * 4));
        let ends = rows[1]["window_ends"].as_str().unwrap();
        assert!(ends.ends_with("T00:00:00Z"), "{ends}");
        let csv = support.command("usage --rule yearly --csv").succeeds();
        assert_eq!(
            Vec::from_iter(csv.lines().take(4)),
            [
                "customer,rule,rate,used,limit,remaining,window_ends".to_owned(),
                format!("'=1+1,yearly,5/366d,0,5,5,{ends}"),
                format!("\"Globex, Inc.\",yearly,5/366d,1,5,4,{ends}"),
                format!("acme,yearly,5/366d,2,5,3,{ends}"),
            ]
        );
    });
}

#[test]
fn top_and_the_log_name_customers_and_show_no_key() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("keys.txt");
    fs::write(&file, "sk-one acme\nsk-two evil\u{1b}[2J\n").unwrap();
    let host = Host::start(&format!("lists.paid.key_files = [{file:?}]\n{RULES}"));
    let mut shown = String::new();
    eventually("both are named", || {
        for key in ["one", "two"] {
            admitted(&host, 10, &format!("Authorization: Bearer sk-{key}"));
        }
        shown = host.command("top --interval 200ms").succeeds() + &host.refusal_log();
        [
            "MOST REFUSED CUSTOMERS",
            "\nacme ",
            r#""caller":"customer acme","customer":"acme""#,
            r#""customer":"evil\u001b[2J""#,
        ]
        .iter()
        .all(|it| shown.contains(it))
    });
    assert!(
        !shown.contains("sk-") && !shown.contains('\u{1b}'),
        "{shown}"
    );
}

#[test]
fn an_account_and_a_combination_are_typed_as_people_would() {
    let host = Host::start(
        "http = [
        { name = 'account', paths = ['/login'], per = 'query:user', fold_case = true, rate = '1/day', burst = 1 },
        { name = 'pair', paths = ['/v1/*'], per = ['header:tenant', 'path'], rate = '1/day', burst = 1 }]",
    );
    let status = |request| host.connect().ask(request, &["Tenant: acme"]).status();
    for (request, caller) in [
        ("GET /login?user=alice%40example.com", "Alice@Example.com"),
        ("GET /v1/search", "acme + /v1/search"),
    ] {
        assert_eq!([status(request), status(request)], [200, 429]);
        let explained = host.command("explain").arg(caller).succeeds();
        assert!(explained.contains("is being refused"), "{explained}");
        host.command("reset").arg(caller).succeeds();
        assert_eq!(status(request), 200);
    }
}

fn with_list(keys: &str, rules: &str) -> (Host, TempDir) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("keys.txt");
    fs::write(&file, keys).unwrap();
    let policy = format!("lists.paid.key_files = [{file:?}]\n{rules}");
    (Host::start(&policy), folder)
}

#[test]
fn a_customer_is_found_under_a_host_and_a_path() {
    let (host, _folder) = with_list(
        "acme.example Acme\n/acme Acme",
        "http = [
        { name = 'host', per = 'host', keys = { host = '@paid' }, rate = '1/day', burst = 3 },
        { name = 'path', per = 'path', keys = { path = '@paid' }, rate = '1/day', burst = 3 }]",
    );
    assert_eq!(host.connect().ask("GET /acme", &[]).status(), 200);
    let left = tokens(&host.json("explain Acme"));
    assert_eq!(left, json!({"host": 3, "path": 2}));
    assert_eq!(host.json("usage")["usage"].as_array().unwrap().len(), 2);
}

#[test]
fn costly_paths_and_combinations_are_named() {
    let (host, _folder) = with_list(
        KEYS,
        "http = [
        { name = 'budget', per = 'header:key', keys = { 'header:key' = '@paid' }, rate = '1/h', burst = 700, costs = { '/chat' = 500 } },
        { name = 'pair', per = ['header:key', 'path'], keys = { 'header:key' = '@paid' }, rate = '1/day', burst = 9 }]",
    );
    let explained = || host.command("explain acme").succeeds();
    assert!(explained().contains("within its limits"));
    assert_eq!(
        host.connect().ask("GET /chat", &["Key: sk-one"]).status(),
        200
    );
    assert!(explained().contains("has too few tokens left in `budget` for /chat."));
    let said = host.command("reset acme").succeeds();
    assert!(said.contains("`pair` was not reset"), "{said}");
    let said = host.command("reset acme --rule pair").fails_with(1);
    assert!(said.contains("one for each combination"), "{said}");
}

#[test]
fn a_keys_requests_in_flight_are_explained_beside_its_customer() {
    let (host, _folder) = with_list(
        KEYS,
        "http = [
        { name = 'plan', per = 'header:key', keys = { 'header:key' = '@paid' }, rate = '1/day', burst = 9 },
        { name = 'exports', per = 'header:key', concurrent = 1 }]",
    );
    let (_held, mut client) = (host.app.hold(), host.connect());
    client.send(&limiter_tests::http::head("GET /", &["Key: sk-one"]));
    eventually("it is in flight", || {
        let explained = with_input(&host, "explain --key -", "sk-one").succeeds();
        explained.contains("is being refused by `exports`")
    });
}

#[test]
fn a_mistyped_name_a_token_a_folded_key_and_a_new_name_are_told_apart() {
    let folder = TempDir::new().unwrap();
    let [keys, secret] = ["keys", "secret"].map(|name| folder.path().join(name));
    fs::write(&keys, "sk-one ada\n").unwrap();
    fs::write(&secret, "first\n").unwrap();
    let host = Host::start(&format!(
        "lists.paid.key_files = [{keys:?}]\njwt.key_file = {secret:?}\nhttp = [
        {{ name = 'paid', per = 'header:key', keys = {{ 'header:key' = '@paid' }}, rate = '9/month' }},
        {{ name = 'user', per = 'jwt:sub', without_key = 'skip', rate = '1/day', burst = 1 }},
        {{ name = 'login', per = 'header:user', without_key = 'skip', fold_case = true, rate = '1/day', burst = 1 }}]"
    ));
    for command in ["explain", "reset"] {
        let said = |name| host.command(command).arg(name).fails_with(1);
        assert!(said("Ada").contains("no customer has this name, but one is named `ada`"));
        assert!(said("adb").contains("no customer's name"));
    }

    let token = limiter_tests::jwt("first", &json!({ "sub": "ann" }));
    assert_eq!(
        admitted(&host, 2, &format!("Authorization: Bearer {token}")),
        1
    );
    let said = with_input(&host, "explain --key -", &format!("Bearer {token}\n")).succeeds();
    assert!(said.contains("is being refused by `user`"), "{said}");

    assert_eq!(admitted(&host, 2, "User: Bob"), 1);
    let caller = host.json("explain BOB")["caller"].to_string();
    eventually("the log has its digits", || {
        admitted(&host, 1, "User: Bob") == 0 && host.refusal_log().contains(&caller)
    });

    fs::write(&keys, "sk-one lovelace\n").unwrap();
    eventually("the log warns", || {
        host.daemon().log().contains("`ada` is now `lovelace`")
    });
}

#[test]
fn a_customer_who_changes_plan_keeps_the_old_plans_row() {
    let folder = TempDir::new().unwrap();
    let [free, pro] = ["free", "pro"].map(|name| folder.path().join(name));
    fs::write(&free, "sk-one ada\nsk-unnamed\n").unwrap();
    fs::write(&pro, "sk-two bob\n").unwrap();
    let mut host = Host::start(&format!(
        "lists.free.key_files = [{free:?}]\nlists.pro.key_files = [{pro:?}]\nhttp = [
        {{ name = 'free', per = 'header:key', keys = {{ 'header:key' = '@free' }}, rate = '1/day', burst = 9 }},
        {{ name = 'pro', per = 'header:key', keys = {{ 'header:key' = '@pro' }}, rate = '1/day', burst = 99 }}]"
    ));
    assert_eq!(admitted(&host, 3, "Key: sk-one"), 3);
    fs::write(&free, "sk-unnamed\n").unwrap();
    fs::write(&pro, "sk-one ada\nsk-two bob\n").unwrap();
    host.restart();
    let rows = |command| {
        let row = |it: &Value| json!([it["customer"], it["rule"], it["used"]]);
        Value::from_iter(
            host.json(command)["usage"]
                .as_array()
                .unwrap()
                .iter()
                .map(row),
        )
    };
    let expected = json!([["ada", "free", 3], ["ada", "pro", 0], ["bob", "pro", 0]]);
    assert_eq!(rows("usage"), expected);
    assert_eq!(rows("usage --rule free"), json!([expected[0]]));
}

#[test]
fn a_token_is_explained_and_reset_only_under_its_own_plan() {
    let folder = TempDir::new().unwrap();
    let secret = folder.path().join("secret");
    fs::write(&secret, "first\n").unwrap();
    let host = Host::start(&format!(
        "jwt.key_file = {secret:?}\nhttp = [
        {{ name = 'pro', per = 'jwt:sub', keys = {{ 'jwt:plan' = 'pro' }}, rate = '1/day', burst = 9 }},
        {{ name = 'free', per = 'jwt:sub', except_keys = {{ 'jwt:plan' = 'pro' }}, rate = '1/day', burst = 1 }}]"
    ));
    let [free, pro] = ["free", "pro"]
        .map(|plan| limiter_tests::jwt("first", &json!({ "sub": "ann", "plan": plan })));
    let ask = |token| admitted(&host, 2, &format!("Authorization: Bearer {token}"));
    assert_eq!([&free, &pro].map(ask), [1, 2]);
    let left = |token: &String| {
        let said = with_input(&host, "explain --json --key -", token).succeeds();
        tokens(&serde_json::from_str(&said).unwrap())
    };
    assert_eq!(
        [&free, &pro].map(left),
        [json!({"free": 0}), json!({"pro": 7})]
    );
    with_input(&host, "reset --key -", &free).succeeds();
    assert_eq!(
        [&free, &pro].map(left),
        [json!({"free": 1}), json!({"pro": 7})]
    );
    eventually("the log has what was reset", || {
        host.daemon().log().contains("had used 1 of 1")
    });
}
