//! Gives up every privilege, for good.

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process;
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// `nobody`, which owns no files.
const NOBODY: u32 = 65_534;

/// These calls change only the calling thread, so there must be no other yet.
pub fn drop_privileges() -> Result<()> {
    // A proxied connection takes two descriptors, and the usual soft limit is 1,024.
    let files = process::getrlimit(Resource::Nofile);
    process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    )?;

    let held = thread::capabilities(None)?.effective;
    if held.contains(CapabilitySet::SETPCAP) {
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match thread::remove_capability_from_bounding_set(capability) {
                // Past the last that this kernel has.
                Err(Errno::INVAL) => break,
                dropped => dropped?,
            }
        }
    }
    // A root with no capabilities cannot become anyone else.
    if process::geteuid().is_root() && !held.is_empty() {
        become_nobody().with_context(|| {
            hint!(
                "cannot leave root",
                "grant CAP_SETUID and CAP_SETGID, or run as another user"
            )
        })?;
    }
    let none = CapabilitySet::empty();
    let sets = CapabilitySets {
        effective: none,
        permitted: none,
        inheritable: none,
    };
    thread::set_capabilities(None, sets)?;
    thread::set_no_new_privs(true)?;
    // Keeps the user's other processes from reading the requests in this one's memory.
    Ok(process::set_dumpable_behavior(
        DumpableBehavior::NotDumpable,
    )?)
}

fn become_nobody() -> rustix::io::Result<()> {
    let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    match thread::set_thread_res_gid(group, group, group) {
        // A user namespace that maps a single user, as an ordinary user makes one.
        Err(Errno::INVAL) => return Ok(()),
        changed => changed?,
    }
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_uid(user, user, user)
}
