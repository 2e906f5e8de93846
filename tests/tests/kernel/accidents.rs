//! Kills, races and full disks leave the old state or the new, whole.

use std::fs::File;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use limiter_tests::address::Family::{V4, V6};
use limiter_tests::http::Daemon;
use limiter_tests::{Lab, Outcome, Packet};
use serde_json::{Value, json};

use crate::support::{PORT, assert_mentions, quota};

/// What the files say, what the commands report, and what packets meet.
fn everything(lab: &Lab) -> Value {
    static STRANGERS: AtomicU32 = AtomicU32::new(0);
    let stranger = std::net::Ipv4Addr::from_bits(0x6440_0001 + STRANGERS.fetch_add(1, Relaxed));
    let status = lab.json("status");
    let rules = status["rules"].as_array().unwrap().iter();
    json!({
        "file": lab.policy(),
        "interfaces": status["interfaces"],
        "rules": Vec::from_iter(rules.map(|rule| [&rule["name"], &rule["mode"]])),
        "on trial": !status["undone_in_seconds"].is_null(),
        "drift": status["drift"],
        "denied": lab.json("deny list"),
        "allowed": lab.json("allow list"),
        "a stranger's packets": lab.deliver(&Packet::udp(stranger.into(), PORT).times(20)),
        "a listed caller's": lab.deliver(&Packet::udp(V6.caller(1), PORT + 1).times(1)),
    })
}

/// Kills `command` at random moments. `setup` leads to the old state from either.
fn kill_at_random(lab: &Lab, kills: usize, setup: &[&str], command: &str) {
    let policy = lab.policy();
    let prepare = || {
        for step in setup {
            match step.strip_prefix("write ") {
                Some(burst) => lab.write_policy(&site(burst.parse().unwrap())),
                // It fails if there is nothing to undo.
                None => drop(lab.command(step).output().unwrap()),
            }
        }
    };
    prepare();
    let (old, start) = (everything(lab), Instant::now());
    lab.limiter(command);
    let (mut span, new) = (start.elapsed(), everything(lab));
    assert_ne!(old, new, "{command}");

    for _ in 0..kills {
        prepare();
        let victim = lab
            .command(command)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .background();
        thread::sleep(span.mul_f64(fastrand::f64()));
        drop(victim);
        File::open(lab.path("state/lock")).unwrap().lock().unwrap();
        let found = everything(lab);
        assert!(
            found == old || found == new,
            "`{command}` left {found:#}\nnot {old:#}\nor {new:#}"
        );
        // This draws the kills to the moment of the change.
        span = span.mul_f64(if found == old { 1.15 } else { 0.85 });
    }
    lab.command("confirm").output().unwrap();
    lab.write("limiter.toml", policy);
    lab.limiter("apply");
}

fn site(burst: u64) -> String {
    quota("site", burst, "ports = [5000]")
}

#[test]
fn host_only_a_kill_leaves_the_old_state_or_the_new() {
    let Some(lab) = Lab::new() else { return };
    lab.host.veth("eth1", &lab.client, "eth1");
    lab.apply(&site(5));
    let (deny, undeny) = ("deny add 2001:db8:1::/48", "deny remove 2001:db8:1::/48");
    let (allow, disallow) = ("allow add 100.64.0.0/10", "allow remove 100.64.0.0/10");
    let on_trial = "limit set site --burst 9 --confirm-within 1h";
    let changes: [(&[&str], &str); 13] = [
        (&["write 5", "apply", "write 9"], "apply"),
        (&["limit set site --burst 5"], "limit set site --burst 9"),
        (&["write 5", "apply"], "limit remove site"),
        (&["confirm", "limit set site --burst 5"], on_trial),
        (
            &["confirm", "limit set site --burst 5", on_trial],
            "confirm",
        ),
        (&[undeny], deny),
        (&[deny], undeny),
        (&[disallow], allow),
        (&[allow], disallow),
        (&["mode observe"], "mode policy"),
        (&["write 5", "apply"], "attach eth1"),
        (&["attach eth1"], "detach eth1"),
        (&["apply"], "detach"),
    ];
    for (setup, command) in changes {
        kill_at_random(&lab, 12, setup, command);
        for cleanup in [undeny, disallow, "mode policy"] {
            lab.command(cleanup).output().unwrap();
        }
    }
    kill_at_random(
        &lab,
        12,
        &["detach", "write 5"],
        "attach eth0 --rate 1/h --burst 3",
    );
}

#[test]
fn host_only_ten_commands_at_once_all_take_effect() {
    let Some(lab) = Lab::new() else { return };
    lab.apply("");
    thread::scope(|scope| {
        for n in 1..=5 {
            let lab = &lab;
            scope.spawn(move || lab.limiter(&format!("deny add {}", V4.caller(n))));
            scope.spawn(move || {
                lab.limiter(&format!(
                    "limit set r{n} --rate 1/h --burst {n} --ports {n} --callers 100"
                ))
            });
        }
    });
    lab.limiter("status --check");
    for n in 1..=5 {
        assert_eq!(lab.deliver(&Packet::udp(V4.caller(n), PORT).times(1)), 0);
        assert_eq!(
            lab.deliver(&Packet::udp(V4.caller(9), n.into()).times(10)),
            usize::from(n)
        );
    }
}

/// Mounts a small disk on `folder`, as the host sees it. Calling the result fills it.
fn small_disk<'a>(lab: &'a Lab, folder: &str) -> impl Fn() + 'a {
    let folder = lab.path(folder).display().to_string();
    lab.host.sh(&format!(
        "mkdir -p {folder}; mount -t tmpfs -o size=256k small {folder}"
    ));
    move || _ = lab.host.sh(&format!("! cat /dev/zero >{folder}/filling"))
}

#[test]
fn host_only_a_full_disk_changes_nothing_and_stops_neither_the_panic_switch_nor_a_boot_nor_detach()
{
    let Some(lab) = Lab::new() else { return };
    let fill = small_disk(&lab, "state");
    lab.apply(&site(5));
    fill();
    let old = everything(&lab);
    for command in ["limit set site --burst 9", "deny add 2001:db8:1::/48"] {
        assert_mentions(&lab.command(command).fails_with(1), &["No space left"]);
        assert_eq!(everything(&lab), old, "{command}");
    }

    assert_mentions(
        &lab.command("mode observe").fails_with(1),
        &["nothing is refused now"],
    );
    assert_eq!(everything(&lab)["a stranger's packets"], 20);

    lab.host.sh(
        "rm -r /sys/fs/bpf/limiter; while ip link show eth0 | grep -q xdp; do sleep 0.05; done",
    );
    let _daemon = Daemon::start(&mut lab.command("run"));
    assert_eq!(everything(&lab), old);

    assert_mentions(&lab.limiter("detach"), &["Detached", "could not be saved"]);
    assert_eq!(everything(&lab)["a stranger's packets"], 20);
}

#[test]
fn host_only_a_full_disk_under_the_policy_file_changes_nothing() {
    let Some(lab) = Lab::new() else { return };
    let fill = small_disk(&lab, "etc");
    let config = format!("--config {}", lab.path("etc/limiter.toml").display());
    lab.limiter(&format!("attach eth0 --rate 1/h --burst 5 {config}"));
    fill();
    let error = lab
        .command(&format!("limit set default --burst 9 {config}"))
        .fails_with(1);
    assert_mentions(&error, &["etc/limiter.toml", "No space left"]);
    lab.limiter(&format!("status --check {config}"));
    assert_eq!(lab.deliver(&Packet::udp(V4.caller(1), PORT).times(20)), 5);
}
