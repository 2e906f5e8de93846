//! `examples/django.toml`, between `examples/nginx/tls-proxy.conf` and Django's own admin.

use std::process::Stdio;

use limiter_tests::address::Family::V4;
use limiter_tests::examples::{example, nginx_with};
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, Outcome, eventually, installed};

use crate::install;

const SETTINGS: &str = "from shop.settings import *
ALLOWED_HOSTS = ['shop.example']
SECURE_PROXY_SSL_HEADER = ('HTTP_X_FORWARDED_PROTO', 'https')
PASSWORD_HASHERS = ['django.contrib.auth.hashers.MD5PasswordHasher']
";
const SET_UP: &str = "import django
django.setup()
django.core.management.call_command('migrate')
from django.contrib.auth.models import User
for name in ['admin', 'bob']:
    User.objects.create_superuser(name, password='right')
";
const DJANGO_ADMIN: &str = "/usr/bin/django-admin";
const BURST: usize = 10;

/// curl's arguments for forms in which Django reads the account `admin`.
const SPELLINGS: [&[&str]; 6] = [
    &["-d", "username=admin"],
    &["-d", "username=%20admin%C2%A0"],
    &["-d", "username=%EF%BD%81dmin"],
    &["-d", "username=bobby&user%6Eame=admin"],
    &["-F", "username=admin"],
    &["-d", "username=%AAdmin", "-H", LATIN_1],
];
const LATIN_1: &str = "Content-Type: application/x-www-form-urlencoded; charset=iso-8859-1";

#[test]
fn sixty_addresses_get_one_burst_of_guesses_at_an_account() {
    let programs = ["nginx", "openssl", "curl", DJANGO_ADMIN];
    let Some(lab) = Lab::new().filter(|_| programs.into_iter().all(installed)) else {
        return;
    };
    install(&lab, "django.toml");
    lab.write("deployed.py", SETTINGS);
    lab.write(
        "set_up.py",
        format!("import django.core.management\n{SET_UP}"),
    );
    let folder = lab.path("");
    lab.host.sh(&format!(
        "cd {folder:?} && openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
         -subj /CN=shop.example -keyout privkey.pem -out fullchain.pem && \
         {DJANGO_ADMIN} startproject shop . && \
         DJANGO_SETTINGS_MODULE=deployed /usr/bin/python3 set_up.py"
    ));
    let mut django = lab.host.command("/usr/bin/python3");
    django.arg(lab.path("manage.py")).stdout(Stdio::null());
    django.args("runserver 127.0.0.1:3000 --noreload --settings deployed".split(' '));
    let _django = django.stderr(Stdio::null()).background();
    let _daemon = Daemon::start(&mut lab.command("run"));
    let mut nginx = nginx_with(&lab, &example("nginx/tls-proxy.conf"));
    let _nginx = nginx.stderr(Stdio::null()).background();
    eventually("Django and nginx listen", || {
        let django = || std::net::TcpStream::connect("127.0.0.1:3000").is_ok();
        lab.host.run(django) && lab.client.connect(V4.caller(1), V4.host_port(443)).is_ok()
    });

    let sign_in = |caller: usize, account: &[&str], password: &str| {
        let (url, token) = ("https://shop.example/admin/login/", "t".repeat(64));
        let mut curl = lab.client.command("curl");
        curl.args(["-sS", "--noproxy", "*", "--connect-to", "::192.0.2.1:443"]);
        curl.args(["--interface", &V4.caller(caller as _).to_string()]);
        curl.arg("--cacert").arg(lab.path("fullchain.pem"));
        curl.args(["-e", url, "-b", &format!("csrftoken={token}")]);
        curl.args(["-H", &format!("X-CSRFToken: {token}")]);
        curl.args(account);
        curl.args([account[0], &format!("password={password}")]);
        curl.args(["-o", "/dev/null", "-w", "%{http_code}", url]);
        curl.succeeds()
    };
    // Django does take each spelling for the account, and a sign-in that succeeds costs nothing.
    for account in SPELLINGS {
        assert_eq!(sign_in(100, account, "right"), "302", "{account:?}");
    }
    let guess = |caller| sign_in(caller, SPELLINGS[caller % SPELLINGS.len()], "wrong");
    let expected = [vec!["200"; BURST], vec!["429"; 60 - BURST]].concat();
    assert_eq!(Vec::from_iter((1..=60).map(guess)), expected);
    assert_eq!(sign_in(61, SPELLINGS[0], "right"), "429");
    assert_eq!(sign_in(60, &["-d", "username=bob"], "right"), "302");
}
