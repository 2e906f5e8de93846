//! Gives a veth's receive work a kernel thread of its own, whose CPU time can then be read.

use std::collections::HashSet;
use std::fs;

use anyhow::{Context, Result};

use crate::{Namespace, pin_to_cpu};

/// The id of the thread for `side`'s `eth0`. As a batch task it does not cut in on `cpu`.
pub fn thread(side: &Namespace, cpu: usize) -> Result<u32> {
    let others = threads()?;
    // GRO gives veth a NAPI context even with no XDP program. With TSO off, the peer's frames use it.
    side.sh("ethtool -K eth0 gro on tso off; echo 1 >/sys/class/net/eth0/threaded");
    let ours = threads()?.into_iter().find(|it| !others.contains(it));
    let thread = ours.context("the kernel's NAPI threads cannot be seen from here")?;
    pin_to_cpu(thread.try_into()?, cpu);
    side.sh(&format!("chrt --batch --pid 0 {thread}"));
    Ok(thread)
}

fn threads() -> Result<HashSet<u32>> {
    let id = |entry: fs::DirEntry| {
        let name = fs::read_to_string(entry.path().join("comm")).ok()?;
        name.starts_with("napi/eth0-")
            .then(|| entry.file_name().to_str()?.parse().ok())?
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(id).collect())
}
