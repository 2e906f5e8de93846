//! The example action, as it is, under the real fail2ban, which has its own files and namespace.

use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use limiter_tests::address::Family::{V4, V6};
use limiter_tests::{
    Background, Lab, Outcome, Packet, Tcp, cannot_run, eventually, limiter_binary,
};
use serde_json::Value;

const ACTION: &str = include_str!("../../../examples/fail2ban/limiter.conf");

struct Fail2ban {
    server: Option<Background>,
    package: PathBuf,
    lab: Lab,
}

impl Fail2ban {
    /// Each jail has a name and its own settings, and reads the log of that name.
    fn with(jails: &[(&str, &str)]) -> Option<Self> {
        let Some(package) = env::var_os("LIMITER_FAIL2BAN") else {
            cannot_run("LIMITER_FAIL2BAN is not set; `cargo xtask test` unpacks fail2ban there");
            return None;
        };
        let lab = Lab::over_veth()?;
        lab.apply("");
        let folder = lab.path("").display().to_string();
        for part in ["action.d", "filter.d"] {
            fs::create_dir(lab.path(part)).unwrap();
        }
        lab.write("action.d/limiter.conf", ACTION);
        let limiter = limiter_binary().display();
        lab.write(
            "action.d/limiter.local",
            format!("[Init]\nlimiter = {limiter} --config {folder}limiter.toml --state-dir {folder}state"),
        );
        lab.write(
            "filter.d/guess.conf",
            "[Definition]\nfailregex = wrong password from <ADDR>$\ndatepattern = {NONE}",
        );
        lab.write(
            "fail2ban.conf",
            format!(
                "[Definition]\nloglevel = INFO\nlogtarget = {folder}fail2ban.log\nsyslogsocket = auto\n\
                 allowipv6 = yes\nsocket = {folder}socket\npidfile = {folder}pid\n\
                 dbfile = {folder}database\ndbpurgeage = 1d"
            ),
        );
        let mut text =
            "[DEFAULT]\nenabled = true\nbackend = polling\nusedns = no\nignoreself = false\n\
                        filter = guess\nmaxretry = 2\nfindtime = 1h\naction = limiter\n"
                .to_owned();
        for (name, settings) in jails {
            lab.write(name, "");
            text += &format!("[{name}]\nlogpath = {folder}{name}\n{settings}\n");
        }
        lab.write("jail.conf", text);
        let mut fail2ban = Self {
            server: None,
            package: package.into(),
            lab,
        };
        fail2ban.start();
        Some(fail2ban)
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = self
            .lab
            .host
            .command(self.package.join("usr/bin").join(program));
        command
            .env(
                "PYTHONPATH",
                self.package.join("usr/lib/python3/dist-packages"),
            )
            .env_remove("LIMITER_PIN_DIR")
            .env_remove("SSH_CONNECTION")
            .arg("-c")
            .arg(self.lab.path(""))
            .args(arguments.split(' '));
        command
    }

    fn start(&mut self) {
        let out = fs::File::create(self.lab.path("out")).unwrap();
        let mut server = self.command("fail2ban-server", "-f -x start");
        self.server = Some(server.stdin(Stdio::null()).stdout(out).background());
        let said = || fs::read_to_string(self.lab.path("out")).unwrap();
        eventually("fail2ban is ready", || said().contains("Server ready"));
    }

    fn stop(&mut self) {
        self.command("fail2ban-client", "stop").succeeds();
        self.server.take().unwrap().0.wait().unwrap();
    }

    fn log(&self) -> String {
        fs::read_to_string(self.lab.path("fail2ban.log")).unwrap()
    }

    fn guess_twice(&self, jail: &str, caller: IpAddr) {
        let mut log = fs::File::options()
            .append(true)
            .open(self.lab.path(jail))
            .unwrap();
        log.write_all(
            format!("wrong password from {caller}\n")
                .repeat(2)
                .as_bytes(),
        )
        .unwrap();
    }

    fn entry(&self, caller: IpAddr) -> Value {
        self.lab.json(&format!("deny list {caller}"))["entries"][0].take()
    }

    fn is_dropped(&self, caller: IpAddr) -> bool {
        self.lab
            .deliver(&Packet::tcp(caller, 22, Tcp::syn()).times(1))
            == 0
    }

    #[track_caller]
    fn assert_no_error(&self) {
        assert!(!self.log().contains("ERROR"), "{}", self.log());
    }
}

#[test]
fn a_jail_bans_unbans_and_restores_and_leaves_other_entries_alone() {
    let jails = [("ssh", "bantime = 1h"), ("forever", "bantime = -1")];
    let Some(mut fail2ban) = Fail2ban::with(&jails) else {
        return;
    };
    let [v4, v6, both, ours] = [V4.caller(1), V6.caller(1), V4.caller(2), V4.caller(3)];
    fail2ban
        .lab
        .limiter(&format!("deny add {ours} --note mine"));
    fail2ban.guess_twice("forever", both);
    eventually("the endless jail bans", || fail2ban.is_dropped(both));
    for caller in [ours, both, v4, v6] {
        fail2ban.guess_twice("ssh", caller);
    }
    eventually("the other jail bans", || {
        fail2ban.is_dropped(v4) && fail2ban.is_dropped(v6)
    });
    assert!(!fail2ban.is_dropped(V4.caller(4)));
    let (timed, endless) = (fail2ban.entry(v4), fail2ban.entry(both));
    assert!(
        timed["note"] == "fail2ban ssh" && timed["expires"].is_string(),
        "{timed}"
    );
    assert!(
        endless["note"] == "fail2ban forever" && endless["expires"].is_null(),
        "{endless}"
    );

    let dropped = |it: &Fail2ban| [v4, v6, both, ours].map(|caller| it.is_dropped(caller));
    let unban = format!("set ssh unbanip {v4} {both} {ours}");
    fail2ban.command("fail2ban-client", &unban).succeeds();
    assert_eq!(dropped(&fail2ban), [false, true, true, true]);

    fail2ban.stop();
    assert_eq!(dropped(&fail2ban), [false, false, false, true]);
    for (jail, _) in jails {
        fail2ban.lab.write(jail, "");
    }
    fail2ban.start();
    eventually("its bans are restored", || {
        dropped(&fail2ban) == [false, true, true, true]
    });
    fail2ban.assert_no_error();
}

#[test]
fn a_ban_ends_without_an_error_and_a_repeat_is_prolonged() {
    let settings = "bantime = 2\nbantime.increment = true\nbantime.multipliers = 1 43200";
    let Some(fail2ban) = Fail2ban::with(&[("ssh", settings)]) else {
        return;
    };
    let caller = V4.caller(1);
    let logged = |event| {
        fail2ban
            .log()
            .matches(&format!("] {event} {caller}"))
            .count()
    };
    // On a stalled machine fail2ban passes over a ban that would be over already, so this repeats.
    // But guesses during a ban lengthen it in place of the multiplier, and would do so for ever.
    let mut next_guess = Instant::now();
    let mut guess_if_free = || {
        if Instant::now() >= next_guess && logged("Ban") == logged("Unban") {
            fail2ban.guess_twice("ssh", caller);
            next_guess = Instant::now() + Duration::from_secs(3);
        }
    };
    eventually("it is banned", || {
        guess_if_free();
        logged("Ban") > 0
    });
    eventually("the first ban is over", || logged("Unban") > 0);
    eventually("the next lasts a day", || {
        guess_if_free();
        let list = fail2ban.lab.limiter("deny list");
        list.contains("23h ") || list.contains("24h ")
    });
    assert!(fail2ban.is_dropped(caller));
    fail2ban.assert_no_error();
}
