//! Headless Chromium, which reaches nothing but the test's own servers.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::{Background, Outcome};

/// `chromium` is that program, in the namespace where it is to run.
fn headless(mut chromium: Command, profile: &Path, url: &str) -> Command {
    // No name is looked up: those under `.example` are this host, and the others do not exist.
    let names = "MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 192.0.2.1";
    let is_root = nix::unistd::geteuid().is_root();
    chromium
        .args(["--headless", "--disable-gpu", "--disable-quic"])
        .args(["--no-first-run", "--no-proxy-server", "--disable-sync"])
        .arg("--disable-background-networking")
        .arg("--disable-component-update")
        // Chromium's sandbox refuses root.
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!("--host-resolver-rules={names}"))
        .arg(format!("--user-data-dir={}", profile.display()))
        .arg(url);
    chromium
}

/// Opens `url`, and stays open.
pub fn browse(chromium: Command, profile: &Path, url: &str) -> Background {
    let mut browser = headless(chromium, profile, url);
    // The debugging port keeps it open.
    browser.arg("--remote-debugging-port=0");
    browser.stderr(Stdio::null()).background()
}

/// The document at `url`, once it has loaded.
pub fn document(chromium: Command, profile: &Path, url: &str) -> String {
    let mut browser = headless(chromium, profile, url);
    browser.arg("--dump-dom").succeeds()
}
