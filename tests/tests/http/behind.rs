//! The example configurations, as they are, on the real nginx, Caddy, Traefik, Envoy and HAProxy.

use std::fs;
use std::process::{Command, Stdio};

use limiter_tests::address::Family::V4;
use limiter_tests::browser::browse;
use limiter_tests::examples::{self, example};
use limiter_tests::http::{App, Connection, Daemon, Message, head};
use limiter_tests::{Lab, Outcome, eventually, installed};

const ROOM: &str = "[[room]]\nname = 'sale'\npaths = ['/sale']\nadmit = '100/s'\nburst = 100";
const CHALLENGE: &str =
    "[[http]]\nname = 'search'\npaths = ['/search']\nper = 'total'\nrate = '1/d'
burst = 20\naction = 'challenge'";
const EXPORT: &str =
    "[[http]]\nname = 'export'\npaths = ['/nginx']\nrate = '1/d'\nburst = 1\nstatus = 503";

/// What a client sends to pass for another.
const FORGED: [&str; 4] = [
    "X-Forwarded-For: 192.0.2.77",
    "X-Forwarded-Host: 192.0.2.77",
    "X-Real-IP: 192.0.2.77",
    "Forwarded: for=192.0.2.77",
];

/// `policy` names an example. `headers_on_admitted` says whether the server can add the limiter's
/// headers to a response.
fn serves_and_limits(lab: &Lab, server: &mut Command, policy: &str, headers_on_admitted: bool) {
    let app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    let policy = fs::read_to_string(example(policy)).unwrap();
    lab.write(
        "limiter.toml",
        format!(
            "deny = ['{}']\n{policy}\n{ROOM}\n{CHALLENGE}\n{EXPORT}",
            V4.caller(66)
        ),
    );
    let daemon = Daemon::start(&mut lab.command("run"));
    let _server = server
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .background();
    let ask = |caller, request: &str, headers: &[&str]| -> Option<Message> {
        let stream = lab
            .client
            .connect(V4.caller(caller), V4.host_port(80))
            .ok()?;
        let request = head(request, &[headers, &["Content-Length: 2"]].concat()) + "pw";
        Connection::over(stream).send(&request).read().ok()
    };
    let status =
        |caller, request: &str| ask(caller, request, &[]).map(|response| response.status());
    // These servers give up on a slow limiter, so a stalled machine takes another caller and round.
    let mut caller = 100;
    eventually("five guesses get in, and the sixth does not", || {
        caller = 100 + (caller + 1) % 100;
        status(66, "POST /") == Some(403) && {
            let forged = [
                &FORGED[..],
                &["X-Forwarded-Uri: /", "X-Forwarded-Method: GET"],
            ]
            .concat();
            let guess = |path| ask(caller, &format!("POST {path}"), &forged).map(|it| it.status());
            let paths = [
                "/login", "/LOGIN", "/login/", "/%6cogin", "/login?x", "/login",
            ];
            paths.map(guess) == [200, 200, 200, 200, 200, 429].map(Some)
        }
    });
    assert_eq!(app.seen().last().unwrap().body, "pw");

    for (accept, content_type, words) in [
        (
            "*/*",
            "text/plain; charset=utf-8",
            "You have reached the \"sign-in\" limit of 5 an hour.",
        ),
        (
            "text/html",
            "text/html; charset=utf-8",
            "<h1>Too Many Requests</h1>",
        ),
        (
            "application/json",
            "application/problem+json",
            "\"violated-policies\":[\"sign-in\"]",
        ),
    ] {
        let mut refusal = Message::default();
        eventually("a guess is refused", || {
            let headers = [&format!("Accept: {accept}"), "Origin: https://app.example"];
            refusal = ask(caller, "POST /login", &headers).unwrap();
            refusal.status() == 429
        });
        assert!(refusal.body.contains(words), "{refusal:?}");
        let headers =
            ["content-type", "cache-control", "ratelimit-policy"].map(|name| refusal.header(name));
        assert_eq!(
            headers,
            [content_type, "no-store", "\"sign-in\";q=5;w=3600"]
        );
        assert_eq!(
            refusal.header("access-control-allow-origin"),
            "https://app.example"
        );
        assert!(
            refusal
                .header("access-control-expose-headers")
                .contains("retry-after")
        );
        let wait = refusal.header("retry-after");
        assert_eq!(
            refusal.header("ratelimit"),
            format!("\"sign-in\";r=0;t={wait}")
        );
    }
    eventually("a refusal keeps a status of 503", || {
        let response = ask(caller, "POST /nginx", &["X-Forwarded-Uri: /"]).unwrap();
        response.status() == 503 && response.body.contains("export")
    });
    let unlimited = ask(caller, "PUT /login", &[]).unwrap();
    assert_eq!(
        (&*unlimited.body, &*unlimited.header("ratelimit")),
        ("hello\n", "")
    );
    if headers_on_admitted {
        let quota = || ask(1, "POST /login", &[]).unwrap().header("ratelimit");
        eventually("an admitted guess shows its quota", || {
            quota().starts_with("\"sign-in\";r=")
        });
    }

    eventually("a room gives a pass that gets its holder in", || {
        let cookie = ask(2, "POST /sale", &[]).unwrap().header("set-cookie");
        let holder = ask(2, "POST /sale", &[&format!("Cookie: {cookie}")]);
        cookie.starts_with("limiter-room-sale=") && holder.unwrap().body == "hello\n"
    });

    let search = |cookie: &str| ask(3, "GET /search", &["Accept: text/html", cookie]).unwrap();
    let (mut pass, mut caching) = (String::new(), String::new());
    eventually("an admitted visitor is given a pass", || {
        let response = search("Cookie: theme=dark");
        pass = response.header("set-cookie");
        caching = response.header("cache-control");
        pass.starts_with("limiter-pass=00")
            && response.header("ratelimit").is_empty() != headers_on_admitted
    });
    assert_eq!(
        caching.contains("no-store"),
        headers_on_admitted,
        "{caching}"
    );
    eventually("others are challenged", || {
        search("Cookie: theme=dark").body.contains("<script>")
    });
    assert_eq!(search(&format!("Cookie: {pass}")).status(), 200);
    if installed("chromium") {
        let url = "http://shop.example/search?q=browser";
        let _browser = browse(lab.host.command("chromium"), &lab.path("chromium"), url);
        eventually("a browser earns a pass, and gets its page", || {
            (app.seen().iter()).any(|request| {
                request.first_line.contains("q=browser")
                    && request.header("cookie").contains("limiter-pass=")
            })
        });
    }

    drop(daemon);
    eventually("everyone is served while limiter is down", || {
        status(66, "POST /login") == Some(200)
    });
    let _daemon = Daemon::start(&mut lab.command("run"));
    eventually("limiter decides again", || {
        status(66, "POST /login") == Some(403)
    });
}

fn lab_with(program: &str) -> Option<Lab> {
    installed(program).then(Lab::over_veth)?
}

#[test]
fn nginx() {
    let Some(lab) = lab_with("nginx") else { return };
    serves_and_limits(&lab, &mut examples::nginx(&lab), "decide.toml", true);
}

#[test]
fn caddy() {
    let Some(lab) = lab_with("caddy") else { return };
    let mut caddy = lab.host.command("caddy");
    caddy
        .args(["run", "--config"])
        .arg(example("caddy/Caddyfile"));
    caddy.envs(["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, lab.path("caddy"))));
    serves_and_limits(&lab, &mut caddy, "decide.toml", true);
}

#[test]
fn traefik() {
    let Some(lab) = lab_with("traefik") else {
        return;
    };
    let mut traefik = lab.host.command("env");
    traefik
        .arg("-C")
        .arg(example("traefik"))
        .args(["traefik", "--configfile=traefik.toml"]);
    serves_and_limits(&lab, &mut traefik, "decide.toml", false);
}

#[test]
fn envoy() {
    let Some(lab) = lab_with("envoy") else { return };
    let mut envoy = lab.host.command("envoy");
    envoy
        .args(["--disable-hot-restart", "--config-path"])
        .arg(example("envoy/envoy.yaml"));
    serves_and_limits(&lab, &mut envoy, "decide.toml", true);
}

#[test]
fn haproxy() {
    let Some(lab) = lab_with("haproxy") else {
        return;
    };
    let mut haproxy = lab.host.command("haproxy");
    haproxy.arg("-f").arg(example("haproxy/haproxy.cfg"));
    serves_and_limits(&lab, &mut haproxy, "proxy.toml", true);
}

#[test]
fn nginx_keeps_inherited_headers_and_the_locations_body_limit() {
    let Some(lab) = lab_with("nginx") else { return };
    App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    lab.write(
        "limiter.toml",
        fs::read_to_string(example("decide.toml")).unwrap(),
    );
    let _daemon = Daemon::start(&mut lab.command("run"));
    let raised = "location / {\n client_max_body_size 10m;";
    let config = fs::read_to_string(example("nginx/limiter.conf")).unwrap();
    lab.write("site.conf", config.replace("location / {", raised));
    let mut nginx = examples::nginx_with(&lab, &lab.path("site.conf"));
    let _nginx = nginx.stderr(Stdio::null()).background();
    let connect = || lab.client.connect(V4.caller(1), V4.host_port(80));
    eventually("nginx listens", || connect().is_ok());
    let upload = head("POST /login", &["Content-Length: 2000000"]) + &"x".repeat(2_000_000);
    let response = Connection::over(connect().unwrap())
        .send(&upload)
        .response();
    assert_eq!(response.status(), 200);
    assert_eq!(response.header("strict-transport-security"), "max-age=60");
    assert_eq!(
        response.header("cache-control") + &response.header("retry-after"),
        ""
    );
    eventually("a refusal has the header too", || {
        let response = Connection::over(connect().unwrap()).ask("POST /login", &[]);
        assert_eq!(response.header("strict-transport-security"), "max-age=60");
        response.status() == 429
    });
    lab.limiter("status --check");
}

#[test]
fn nginx_terminates_tls_in_front_of_the_proxy() {
    let Some(lab) = lab_with("nginx").filter(|_| installed("openssl") && installed("curl")) else {
        return;
    };
    let app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    fs::copy(example("proxy.toml"), lab.path("limiter.toml")).unwrap();
    lab.host.sh(&format!(
        "cd {:?} && openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
         -subj /CN=shop.example -keyout privkey.pem -out fullchain.pem",
        lab.path("")
    ));
    let daemon = Daemon::start(&mut lab.command("run"));
    let mut nginx = examples::nginx_with(&lab, &example("nginx/tls-proxy.conf"));
    let _nginx = nginx.stderr(Stdio::null()).background();
    eventually("nginx listens", || {
        lab.client.connect(V4.caller(1), V4.host_port(443)).is_ok()
    });
    let sign_in = |caller, version: &str| {
        let mut curl = lab.client.command("curl");
        curl.args(["-sS", "--noproxy", "*", "--connect-to", "::192.0.2.1:443"]);
        curl.args(["--interface", &V4.caller(caller).to_string(), version]);
        curl.arg("--cacert").arg(lab.path("fullchain.pem"));
        curl.args(FORGED.iter().flat_map(|header| ["-H", header]));
        curl.args(["-o", "/dev/null", "-w", "%{http_version} %{http_code}"]);
        curl.args(["-d", "pw", "https://shop.example/login"]);
        curl.succeeds()
    };

    let guesses = [(); 6].map(|()| sign_in(1, "--http2"));
    assert_eq!(guesses[..], [&["2 200"; 5][..], &["2 429"]].concat());
    assert_eq!(sign_in(1, "--http1.1"), "1.1 429");
    assert_eq!(sign_in(2, "--http1.1"), "1.1 200");
    let seen = app.seen().pop().unwrap();
    assert_eq!(
        ["host", "x-forwarded-proto", "x-forwarded-for"].map(|name| seen.header(name)),
        ["shop.example", "https", "198.51.100.2, 127.0.0.1"]
    );
    assert!(!format!("{seen:?}").contains("192.0.2.77"), "{seen:?}");
    lab.limiter("status --check");

    drop(daemon);
    eventually("everyone is served while limiter is down", || {
        sign_in(1, "--http2") == "2 200"
    });
    let _daemon = Daemon::start(&mut lab.command("run"));
    eventually("limiter decides again", || sign_in(1, "--http2") == "2 429");
}
