//! The files in `examples/`, as users get them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Lab;

pub fn example(name: &str) -> PathBuf {
    fs::canonicalize(format!("{}/../examples/{name}", env!("CARGO_MANIFEST_DIR"))).expect(name)
}

/// nginx on the lab's host, with the example configuration for `[decide]`.
pub fn nginx(lab: &Lab) -> Command {
    nginx_with(lab, &example("nginx/limiter.conf"))
}

/// nginx on the lab's host, with `included` in its `http` block.
pub fn nginx_with(lab: &Lab, included: &Path) -> Command {
    let pid = lab.path("pid");
    let main = "daemon off; master_process off; error_log stderr; events {}";
    let inherited = "access_log off; add_header Strict-Transport-Security max-age=60 always;";
    lab.write(
        "nginx.conf",
        format!("{main} pid {pid:?}; http {{ {inherited} include {included:?}; }}"),
    );
    let mut command = lab.host.command("nginx");
    command.arg("-c").arg(lab.path("nginx.conf"));
    command
}
