//! Damaged files, unwritable disks, lost pins and wrong clocks.

use std::fs;

use limiter_tests::http::Daemon;
use limiter_tests::{Lab, Outcome, eventually, installed, limiter_binary};

use crate::support::{DECIDE, PORT, assert_mentions, passed, quota};

fn protected_lab() -> Option<Lab> {
    let lab = Lab::new()?;
    lab.apply(&quota("site", 5, ""));
    Some(lab)
}

/// Drops what a reboot drops.
fn reboot(lab: &Lab) {
    lab.host.sh("rm -rf /sys/fs/bpf/limiter /run/limiter
        while ip link show eth0 | grep -q xdp; do sleep 0.05; done");
}

fn start(lab: &Lab) -> Daemon {
    Daemon::start(&mut lab.command("run --drain-apart"))
}

#[test]
fn host_only_only_an_explicit_empty_list_of_interfaces_detaches() {
    let Some(lab) = protected_lab() else { return };
    for (caller, text, words) in [
        (1, "", "is empty"),
        (2, "mode = 'enforce'", "no `interfaces`"),
    ] {
        lab.write("limiter.toml", text);
        for command in [
            "apply",
            "apply --dry-run",
            "limit set site --rate 1/s --burst 1",
        ] {
            assert_mentions(&lab.command(command).fails_with(1), &[words]);
        }
        reboot(&lab);
        let daemon = start(&lab);
        daemon.process.signal("HUP");
        eventually("the reload fails", || {
            daemon.log().matches(words).count() == 2
        });
        assert_eq!(passed(&lab, caller, PORT), 5);
    }
    lab.write("limiter.toml", "# nothing");
    assert_mentions(&lab.command("check").fails_with(1), &["is empty"]);
    lab.write("limiter.toml", "interfaces = []");
    lab.limiter("apply");
    assert_eq!(passed(&lab, 3, PORT), 50);
}

#[test]
fn host_only_a_boot_protects_from_whichever_file_is_intact() {
    let Some(lab) = protected_lab() else { return };
    let (folder, policy) = (lab.path("").display().to_string(), lab.policy());
    for (caller, damage) in (1..).zip([
        ": >state/state.json",
        "truncate -s 22 state/policies/*.toml",
        ": >state/state.json; : >limiter.toml",
        "rm state/state.json limiter.toml",
    ]) {
        lab.host.sh(&format!("cd {folder}; {damage}"));
        assert!(!lab.is_as_written(), "{damage}");
        reboot(&lab);
        let _daemon = start(&lab);
        assert_eq!(passed(&lab, caller, PORT), 5, "{damage}");
        lab.write("limiter.toml", &policy);
        lab.limiter("status --check");
    }
    lab.write("state/state.json", "");
    lab.limiter("detach");
    assert_eq!(passed(&lab, 1, PORT), 50);
}

#[test]
fn host_only_a_read_only_disk_stops_neither_a_boot_nor_detach() {
    let Some(lab) = protected_lab() else { return };
    let state = lab.path("state").display().to_string();
    lab.host.sh(&format!("mount --bind {state} {state}"));
    let remount = |how| lab.host.sh(&format!("mount -o remount,bind,{how} {state}"));
    for (caller, damage) in [(1, "true"), (2, ": >state.json"), (3, "rm -r *")] {
        lab.host.sh(&format!("cd {state}; {damage}"));
        remount("ro");
        reboot(&lab);
        let burst = 5 + usize::from(caller);
        // The last daemon's HTTP process holds its port for a while.
        let decide = DECIDE.replace("8429", &format!("900{caller}"));
        lab.write_policy(&(decide + &quota("site", burst as u64, "")));
        let daemon = start(&lab);
        assert_eq!(passed(&lab, caller, PORT), burst, "{damage}");
        assert_eq!(lab.json("status")["daemon"], true);
        assert_mentions(
            &lab.command("status --check").fails_with(1),
            &["could not be saved"],
        );
        assert_mentions(
            &lab.command("deny add 192.0.2.9").fails_with(1),
            &["Read-only"],
        );
        lab.limiter("detach");
        assert_eq!(passed(&lab, caller, PORT), 50);

        remount("rw");
        lab.limiter("apply");
        drop(daemon);
        lab.host.sh("rm -r /run/limiter");
        assert_eq!(lab.json("apply")["changed"], false);
    }
}

#[test]
fn host_only_lost_map_pins_are_reported_and_repaired() {
    let Some(lab) = protected_lab() else { return };
    for (caller, pins) in [(1, "maps-*"), (2, "maps-*/*"), (3, "maps-*/COUNTERS")] {
        lab.host.sh(&format!("rm -r /sys/fs/bpf/limiter/{pins}"));
        assert_eq!(passed(&lab, caller, PORT), 5);
        assert_mentions(
            &lab.limiter("status"),
            &["Attached to eth0", "pins are gone"],
        );
        assert!(!lab.is_as_written());
        lab.limiter("apply");
        lab.limiter("status --check");
    }
    let _daemon = start(&lab);
    lab.host.sh("rm -r /sys/fs/bpf/limiter/maps-*");
    eventually("the daemon repairs it", || lab.is_as_written());
}

#[test]
fn host_only_a_second_state_folder_cannot_touch_the_pins_of_the_first() {
    let Some(lab) = protected_lab() else { return };
    lab.host.veth("eth1", &lab.client, "eth1");
    let second = lab.path("second").display().to_string();
    let paths = format!("--state-dir {second} --config {second}.toml");
    for command in ["attach eth1", "attach eth0", "detach"] {
        let error = lab.command(&format!("{command} {paths}")).fails_with(1);
        assert_mentions(&error, &[lab.path("state").to_str().unwrap(), "--pin-dir"]);
    }
    lab.write("second.toml", "interfaces = []");
    lab.limiter(&format!("apply {paths}"));
    lab.limiter(&format!("mode observe {paths}"));
    lab.limiter("status --check");
    assert_eq!(passed(&lab, 1, PORT), 5);

    // A folder that was moved takes its pins along.
    fs::rename(lab.path("state"), lab.path("moved")).unwrap();
    lab.limiter(&format!(
        "detach --state-dir {}",
        lab.path("moved").display()
    ));
    assert_eq!(passed(&lab, 1, PORT), 50);
}

#[test]
fn host_only_a_wrong_date_neither_deletes_nor_revives_timed_entries() {
    let Some(lab) = protected_lab().filter(|_| installed("faketime")) else {
        return;
    };
    lab.limiter("deny add 198.51.100.1 --for 1h");
    lab.limiter("deny add 198.51.100.2 --for 1s");
    eventually("the short entry ends", || {
        !lab.limiter("deny list").contains("100.2")
    });
    for (caller, offset) in [(3, "-2d"), (4, "+2d")] {
        let mut command = lab.host.command("faketime");
        command.args(["-f", offset]).arg(limiter_binary());
        command.args([
            "deny",
            "add",
            &format!("198.51.100.{caller}"),
            "--for",
            "1h",
        ]);
        command.arg("--state-dir").arg(lab.path("state")).succeeds();
    }
    lab.limiter("allow add 192.0.2.9");
    assert_eq!(
        [1, 2, 3, 4].map(|caller| passed(&lab, caller, PORT)),
        [0, 5, 0, 0]
    );
    let list = lab.limiter("deny list");
    let is_an_hour = |line: &str| line.contains("  1h ") || line.contains("  59m ");
    assert!(list.lines().all(is_an_hour), "{list}");
}
