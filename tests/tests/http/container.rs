//! The container image, built and run by buildah with the options that docs/containers.md gives.

use std::process::Command;
use std::{env, fs};

use limiter_tests::address::Family::V4;
use limiter_tests::http::{App, Connection, Daemon};
use limiter_tests::{Lab, Outcome, Packet, cannot_run, installed};
use serde_json::Value;

const PACKET_TIER: &str = "--cap-add CAP_NET_ADMIN --cap-add CAP_SYS_ADMIN";
const PINS: &str = "--volume /sys/fs/bpf:/run/bpf";

struct Image {
    lab: Lab,
    entrypoint: String,
}

/// On the lab's host, with storage of its own.
fn buildah(lab: &Lab, arguments: &str) -> Command {
    let mut buildah = lab.host.command("buildah");
    buildah.args(["--storage-driver=vfs", "--runroot=/run/containers"]);
    buildah.arg("--root").arg(lab.path("storage"));
    buildah.args(arguments.split_whitespace());
    buildah
}

impl Image {
    fn build() -> Option<Self> {
        let Some(context) = env::var_os("LIMITER_IMAGE") else {
            cannot_run("LIMITER_IMAGE is not set; `cargo xtask test` sets it");
            return None;
        };
        let lab = installed("buildah").then(Lab::over_veth).flatten()?;
        // crun wants to see the cgroups, even when told to make none. Mounted from the machine's own
        // cgroup namespace, they would lose the options that it had given them.
        lab.host
            .sh("unshare --cgroup mount -t cgroup2 -o ro cgroup /sys/fs/cgroup");
        let mut build = buildah(&lab, "build --pull-never --tag limiter");
        build.arg(context).succeeds();
        buildah(&lab, "from --pull-never --name edge limiter").succeeds();
        let image = buildah(&lab, "inspect --type image limiter").succeeds();
        let image: Value = serde_json::from_str(&image).unwrap();
        let config = &image["OCIv1"]["config"];
        assert_eq!(config["Cmd"][0], "run");
        let entrypoint = config["Entrypoint"][0].as_str().unwrap().to_owned();
        for volume in ["etc", "state"] {
            fs::create_dir(lab.path(volume)).unwrap();
        }
        Some(Self { lab, entrypoint })
    }

    /// `limiter ARGUMENTS` in a new container, on the network of the lab's host.
    fn run(&self, options: &str, arguments: &str) -> Command {
        let [policy, state] = ["etc", "state"].map(|it| self.lab.path(it));
        let (policy, state, limiter) = (policy.display(), state.display(), &self.entrypoint);
        let volumes = format!("--volume {policy}:/etc/limiter --volume {state}:/var/lib/limiter");
        let runtime =
            "--runtime crun --runtime-flag root=/run/crun --runtime-flag cgroup-manager=disabled";
        let run =
            format!("run {runtime} --network host {volumes} {options} edge {limiter} {arguments}");
        buildah(&self.lab, &run)
    }
}

#[test]
fn the_http_tier_runs_with_the_usual_capabilities() {
    let Some(image) = Image::build() else { return };
    let lab = &image.lab;
    let _app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    lab.write(
        "etc/limiter.toml",
        "proxy = { listen = '0.0.0.0:80', upstream = 'http://localhost:3000' }
         http = [{ name = 'site', rate = '1/day', burst = 2 }]",
    );
    let statuses = || {
        let mut daemon = Daemon::start(&mut image.run("", "run"));
        let stream = lab.client.connect(V4.caller(1), V4.host_port(80)).unwrap();
        let mut client = Connection::over(stream);
        let statuses = [(); 3].map(|()| client.ask("GET /", &[]).status());
        // As `docker stop` does. A signal to buildah would kill it.
        let crun = "crun --root /run/crun";
        lab.host
            .sh(&format!("{crun} kill $({crun} list --quiet) TERM"));
        assert!(daemon.process.0.wait().unwrap().success());
        statuses
    };
    assert_eq!(statuses(), [200, 200, 429]);
    assert_eq!(statuses(), [429; 3], "the next container has the counts");
}

#[test]
fn the_packet_tier_outlasts_its_container() {
    let Some(image) = Image::build() else { return };
    let flood = || {
        let frames = Packet::udp(V4.caller(1), 5000).times(100);
        image.lab.deliver(&frames)
    };
    let attach = "attach eth0 --rate 1/h --burst 20";
    let refusal = image.run(PACKET_TIER, attach).fails_with(1);
    assert!(refusal.contains(PINS), "{refusal}");

    let limiter = |arguments| {
        image
            .run(&format!("{PACKET_TIER} {PINS}"), arguments)
            .says()
    };
    limiter(attach);
    assert_eq!(flood(), 20);
    limiter("status --check");
    limiter("detach");
    assert_eq!(flood(), 100);
}
