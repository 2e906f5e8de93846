//! TLS in the proxy, with curl and OpenSSL as its clients.

use std::fs;
use std::process::Command;

use limiter_tests::http::{App, Connection, Daemon, head};
use limiter_tests::{Lab, Outcome, eventually, installed};

const EC: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
const ONE: &str = "{ cert_file = 'a.pem', key_file = 'a.key' }";
const S_CLIENT: &str = "openssl s_client -connect 127.0.0.1:443 -ign_eof";

struct Site {
    lab: Lab,
    app: App,
}

impl Site {
    /// Has a certificate `a` for a.example.
    fn new(tls: &str, rules: &str) -> Option<Self> {
        let lab = (installed("curl") && installed("openssl")).then(Lab::over_veth)??;
        let app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
        let listen = "['0.0.0.0:443', '[::]:443']";
        let proxy =
            format!("[proxy]\nlisten = {listen}\nupstream = '127.0.0.1:3000'\ntls = [{tls}]");
        lab.write("limiter.toml", format!("{rules}\n{proxy}"));
        let site = Self { lab, app };
        site.issue("a", "a.example", EC);
        Some(site)
    }

    fn sh(&self, script: &str) -> String {
        self.lab
            .host
            .sh(&format!("cd {:?} && {script}", self.lab.path("")))
    }

    /// Makes `file.pem` and `file.key`, which only root may read.
    fn issue(&self, file: &str, name: &str, key: &str) {
        self.sh(&format!(
            "openssl req -x509 -nodes -newkey {key} -subj /CN={file} -addext 'subjectAltName=DNS:{name}' \
             -keyout {file}.key -out {file}.pem && chmod 600 {file}.*"
        ));
    }

    fn run(&self) -> Daemon {
        Daemon::start(&mut self.lab.command("run"))
    }

    /// Trusts only the certificate in `file`, and prints the HTTP version and the status.
    fn curl(&self, file: &str, url: &str, options: &str) -> Command {
        let mut curl = self.lab.host.command("curl");
        curl.args(["-sS", "--noproxy", "*", "--connect-to", "::127.0.0.1:443"]);
        curl.arg("-o").arg(self.lab.path("body"));
        curl.arg("--cacert")
            .arg(self.lab.path(&format!("{file}.pem")));
        curl.args(["-w", "%{http_version} %{http_code}", url]);
        curl.args(options.split_whitespace());
        curl
    }

    fn serves(&self, file: &str) -> bool {
        let output = self.curl(file, "https://a.example/", "").output();
        output.unwrap().status.success()
    }
}

#[test]
fn it_serves_and_limits_both_versions_of_http_and_of_tls() {
    let rules = "http = [{ name = 'r', paths = ['/once'], rate = '1/day', burst = 1 }]";
    let Some(site) = Site::new(ONE, rules) else {
        return;
    };
    let _daemon = site.run();
    let curl = |path, options: &str| {
        site.curl("a", &format!("https://a.example{path}"), options)
            .succeeds()
    };
    let upload = "0123456789".repeat(300_000);
    site.lab.write("upload", &upload);
    assert_eq!(curl("/once", ""), "2 200");
    for (options, version) in [
        ("--http1.1", "1.1"),
        ("--http2", "2"),
        ("--tls-max 1.2", "2"),
    ] {
        assert_eq!(curl("/once", options), format!("{version} 429"));
        let post = format!(
            "{options} -H X-Forwarded-Proto:ftp -d @{}",
            site.lab.path("upload").display()
        );
        assert_eq!(curl("/", &post), format!("{version} 200"));
        let seen = site.app.seen().pop().unwrap();
        assert!(seen.body == upload);
        assert_eq!(
            [seen.header("x-forwarded-proto"), seen.header("host")],
            ["https", "a.example"]
        );
    }
    // The fast path and hyper take turns, and the stream ends with a close_notify.
    let last = head("GET /once", &["Connection: close"]);
    site.lab.write(
        "requests",
        [head("GET /once", &[]), head("GET /", &[]), last].concat(),
    );
    let responses = site.sh(&format!("{S_CLIENT} -quiet <requests"));
    let statuses = responses
        .lines()
        .filter_map(|it| it.strip_prefix("HTTP/1.1 ")?.get(..3));
    assert_eq!(Vec::from_iter(statuses), ["429", "200", "429"]);

    let said = site.sh(&format!("{S_CLIENT} -groups X448 <requests 2>&1 || true"));
    assert!(said.contains("alert handshake failure"), "{said}");

    let mut plain = site.lab.host.run(|| Connection::to(([127, 0, 0, 1], 443)));
    assert_eq!(plain.ask("GET /", &[]).body, "This port expects HTTPS.\n");
}

#[test]
fn a_large_download_arrives_whole() {
    let Some(site) = Site::new(ONE, "") else {
        return;
    };
    let upstream = site.lab.host.listen(([127, 0, 0, 1], 3001));
    site.lab
        .write("limiter.toml", site.lab.policy().replace("3000", "3001"));
    let _daemon = site.run();
    let body: String = (0..1_000_000).map(|number| format!("{number},")).collect();
    for version in ["--http1.1", "--http2"] {
        let options = format!("{version} --limit-rate 20M");
        let mut curl = site.curl("a", "https://a.example/", &options);
        let mut curl = curl.stdout(std::process::Stdio::null()).background();
        let mut served = Connection::over(upstream.accept().unwrap().0);
        served.read().unwrap();
        let length = body.len();
        served.send(&format!(
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
        ));
        assert!(curl.0.wait().unwrap().success());
        assert!(fs::read_to_string(site.lab.path("body")).unwrap() == body);
    }
}

#[test]
fn the_certificate_is_chosen_by_name() {
    let tls = format!(
        "{ONE}, {{ cert_file = 'b.pem', key_file = 'b.key' }}, {{ cert_file = 'both', key_file = 'both' }}"
    );
    let Some(site) = Site::new(&tls, "") else {
        return;
    };
    site.issue("b", "*.b.example", "rsa:2048");
    site.issue("c", "c.example", "ed25519");
    site.sh("cat c.key c.pem | sed 's/$/\\r/' >both");
    let _daemon = site.run();
    site.lab
        .write("request", head("GET /", &["Connection: close"]));
    for (option, file) in [
        ("-servername WWW.b.example", "b"),
        ("-servername c.example", "c"),
        ("-servername other.example", "a"),
        ("-noservername", "a"),
    ] {
        let said = site
            .sh(&format!("{S_CLIENT} {option} <request"))
            .replace(' ', "");
        assert!(
            said.contains(&format!("subject=CN={file}\n")),
            "{option}: {said}"
        );
    }
}

#[test]
fn renewed_files_are_picked_up_and_bad_ones_change_nothing() {
    let Some(site) = Site::new("{ cert_file = 'live.pem', key_file = 'live.key' }", "") else {
        return;
    };
    site.issue("new", "a.example", EC);
    site.sh("ln -s a.pem live.pem && ln -s a.key live.key");
    let _daemon = site.run();
    site.lab
        .write("request", head("GET /", &["Connection: close"]));
    for version in ["-tls1_2", "-tls1_3"] {
        site.sh(&format!(
            "{S_CLIENT} {version} -sess_out session{version} <request"
        ));
    }
    let held = site.app.hold();
    let mut in_flight = site.curl("a", "https://a.example/", "--fail");
    let mut in_flight = in_flight.stdout(std::process::Stdio::null()).background();
    eventually("the request arrives", || site.app.seen().len() == 3);

    site.sh("head -c 300 new.pem >cut.pem");
    for (file, cause) in [
        ("cut.pem", "whole certificate"),
        ("new.pem", "not the key of"),
    ] {
        site.sh(&format!("ln -sf {file} live.pem"));
        let error = site.lab.command("apply").fails_with(1);
        assert!(error.contains(cause), "{error}");
        eventually("status says so", || {
            site.lab.limiter("status").contains(cause)
        });
    }
    drop(held);
    assert!(in_flight.0.wait().unwrap().success());
    assert!(site.serves("a"));

    site.sh("ln -sf new.key live.key");
    eventually("the new certificate is served", || site.serves("new"));
    site.lab.limiter("status --check");
    for version in ["-tls1_2", "-tls1_3"] {
        let said = site.sh(&format!(
            "{S_CLIENT} {version} -sess_in session{version} <request"
        ));
        assert!(said.contains("Reused, TLS"), "{said}");
    }
}

#[test]
fn a_proxy_header_comes_before_the_handshake_and_a_rooms_cookie_is_secure() {
    let rules = "trusted_proxies = ['127.0.0.1']\nclient_address = 'proxy-protocol'
        room = [{ name = 'sale', paths = ['/sale'], admit = '9/s', burst = 9, opens = 2099-01-01T00:00:00Z }]";
    let Some(site) = Site::new(ONE, rules) else {
        return;
    };
    let _daemon = site.run();
    let options = "--haproxy-protocol --interface 127.0.0.1 --include -H Accept:text/html";
    assert_eq!(
        site.curl("a", "https://a.example/", options).succeeds(),
        "2 200"
    );
    site.curl("a", "https://a.example/sale", options).succeeds();
    let response = fs::read_to_string(site.lab.path("body")).unwrap();
    assert!(response.contains("; Secure"), "{response}");
    assert!(!site.serves("a"));
}

#[test]
fn a_banned_caller_gets_no_more_handshakes_and_its_neighbour_does() {
    // curl's codes for a refused connection, which is XDP's work, and for a handshake cut short.
    for (ports, code) in [("", 7), (", ports = [8443]", 35)] {
        let rules = format!(
            "interfaces = ['eth0']\n[[http]]\nname = 'r'\nrate = '1/day'\nburst = 1
            escalate = {{ after = 2, within = '1h', for = '1h'{ports} }}"
        );
        let Some(site) = Site::new(ONE, &rules) else {
            return;
        };
        let client = &site.lab.client;
        client.sh("ethtool -K eth0 gro on; ip address add 198.51.100.7/32 dev lo");
        let daemon = site.run();
        let curl = |from: &str| {
            let mut curl = client.command("curl");
            curl.args(["-ks", "--noproxy", "*", "-o/dev/null", "-w%{http_code}"]);
            curl.args(["--interface", from, "https://192.0.2.1/"]);
            curl
        };
        let statuses = [(); 3].map(|()| curl("198.51.100.7").succeeds());
        assert_eq!(statuses, ["200", "429", "429"]);
        eventually("the ban", || daemon.log().contains("banned 198.51.100.7"));
        curl("198.51.100.7").fails_with(code);
        assert_eq!(curl("192.0.2.2").succeeds(), "200");
        site.lab.limiter("allow add 198.51.100.7");
        assert_eq!(curl("198.51.100.7").succeeds(), "200");
    }
}
