//! The folder of pins.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use aya::programs::ProgramInfo;
use limiter_common::rules::LAYOUT_VERSION;
use rustix::mount::{MountFlags, mount};

use super::programs;

const USUAL_MOUNT: &str = "/sys/fs/bpf";
pub(super) const INGRESS: &str = "ingress";
pub(super) const EGRESS: &str = "egress";
/// Ends the name of a program's pin until it takes the old one's place.
pub(super) const FRESH: &str = "-new";
/// A digest follows the first, and a version the second.
pub(super) const BUILD: &str = "build-";
pub(super) const MAPS: &str = "maps-v";

/// A symbolic link to the state folder whose state the programs carry out.
const OWNER: &str = "state-dir";

#[derive(Debug, PartialEq, Eq)]
pub enum Owner {
    This,
    Other(PathBuf),
    /// There are no pins, or their state folder is not recorded or is gone.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct Pins(PathBuf);

impl Pins {
    pub fn new(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub(super) fn maps(&self) -> PathBuf {
        self.join(&format!("{MAPS}{LAYOUT_VERSION}"))
    }

    pub(super) fn flows(&self) -> PathBuf {
        self.join("flows")
    }

    pub(super) fn links(&self) -> PathBuf {
        self.join("links")
    }

    pub(super) fn map(&self, name: &str) -> Result<MapData> {
        Self::open(&self.maps().join(name))
    }

    pub(super) fn open(path: &Path) -> Result<MapData> {
        MapData::from_pin(path).with_context(|| format!("opening {}", path.display()))
    }

    /// Marks the maps as all made, and given their secret.
    pub(super) fn ready_marker(&self) -> PathBuf {
        self.maps().join("ready")
    }

    pub fn has_maps(&self) -> Result<bool> {
        match fs::exists(self.ready_marker()) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                super::require_privileges().and(Err(error.into()))
            }
            exists => Ok(exists?
                && super::Flows::are_pinned(self)
                && programs::MAPS
                    .iter()
                    .all(|it| self.maps().join(it).exists())),
        }
    }

    /// Whether another version of limiter has its maps here.
    pub fn has_other_layout(&self) -> bool {
        let mut entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.any(|it| {
            it.path() != self.maps() && it.file_name().to_string_lossy().starts_with(MAPS)
        })
    }

    pub fn owner(&self, state_dir: &Path) -> Owner {
        let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
        match fs::read_link(self.join(OWNER)) {
            Ok(owner) if owner == state_dir => Owner::This,
            Ok(owner) if owner.exists() => match identity(&owner) == identity(state_dir) {
                true => Owner::This,
                false => Owner::Other(owner),
            },
            _ => Owner::Unknown,
        }
    }

    /// Makes `state_dir` the owner, if there is none.
    pub fn claim(&self, state_dir: &Path) -> Result<()> {
        if self.owner(state_dir) == Owner::Unknown {
            let _ = fs::remove_file(self.join(OWNER));
            symlink(state_dir, self.join(OWNER)).context("recording the pins' state folder")?;
        }
        Ok(())
    }

    /// Whether any build has pinned programs here, as far as this user can see.
    pub fn exist(&self) -> bool {
        is_bpf(&self.0) && self.join(INGRESS).exists()
    }

    /// The kernel's id for the pinned XDP program.
    pub fn ingress_id(&self) -> Result<u32> {
        Ok(ProgramInfo::from_pin(self.join(INGRESS))?.id())
    }

    /// Whether a BPF file system has to be mounted first. Fails if that would not help.
    pub fn needs_mount(&self) -> Result<bool> {
        let folder = std::path::absolute(&self.0)?;
        let existing = folder.ancestors().find(|it| it.exists()).unwrap_or(&folder);
        if is_bpf(existing) {
            return Ok(false);
        }
        // The parent of a container's command is outside its PID namespace.
        let above = folder.parent().unwrap_or(&folder).display();
        ensure!(
            parent_id() != 0,
            hint!(
                "this container lacks the host's BPF file system, so the protection would end with it",
                "run it with --volume {USUAL_MOUNT}:{above}"
            )
        );
        let folder = folder.display();
        ensure!(
            existing == Path::new(USUAL_MOUNT),
            hint!(
                "{folder} is not on a BPF file system, so nothing can be pinned there",
                "mkdir -p {folder} && mount -t bpf bpf {folder}"
            )
        );
        let mounts = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
        ensure!(
            mounts(&parent_id().to_string()).is_none_or(|it| Some(it) == mounts("self")),
            hint!(
                "no BPF file system is mounted at {USUAL_MOUNT}, and here, as under `ip netns exec`, a \
             mount would end with this command and take the protection with it",
                "mkdir \
             /run/pins && mount -t bpf bpf /run/pins, then add --pin-dir /run/pins"
            )
        );
        Ok(true)
    }

    pub(super) fn create(&self) -> Result<()> {
        if self.needs_mount()? {
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            mount("bpf", USUAL_MOUNT, "bpf", flags, c"mode=0700")
                .with_context(|| format!("mounting the BPF file system at {USUAL_MOUNT}"))?;
        }
        // Maps that a killed command half made or half removed hold times of another epoch.
        if self.maps().exists() && !self.has_maps()? {
            fs::remove_dir_all(self.maps())?;
        }
        [self.maps(), self.links()]
            .iter()
            .try_for_each(fs::create_dir_all)
            .with_context(|| format!("creating {}", self.0.display()))
    }

    /// Removes the folders named `prefix` and a number, but for `kept`.
    pub(super) fn remove_numbered(&self, prefix: &str, kept: Option<&Path>) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            let name = entry.file_name();
            let number = name.to_str().and_then(|it| it.strip_prefix(prefix));
            let is_ours = number.is_some_and(|it| u64::from_str_radix(it, 16).is_ok());
            if is_ours && kept != Some(&entry.path()) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    /// Removes the programs' pins whose names end in `suffix`.
    pub(super) fn remove_programs(&self, suffix: &str) -> io::Result<()> {
        for name in [INGRESS, EGRESS] {
            match fs::remove_file(self.join(&format!("{name}{suffix}"))) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed?,
            }
        }
        Ok(())
    }

    /// Removes all of limiter's pins, and nothing else that shares the folder. The links are detached
    /// by now.
    pub fn remove(&self) -> Result<()> {
        if !is_bpf(&self.maps()) && !self.exist() && !self.join(OWNER).is_symlink() {
            return Ok(());
        }
        // In this order, what a kill leaves behind is never taken for a whole installation.
        let _ = fs::remove_dir(self.ready_marker());
        let _ = fs::remove_dir(self.links());
        let _ = fs::remove_dir_all(self.flows());
        self.remove_numbered(BUILD, None)
            .and_then(|()| self.remove_programs(FRESH))
            .and_then(|()| self.remove_programs(""))
            .and_then(|()| self.remove_numbered(MAPS, None))
            .with_context(|| format!("removing the pins in {}", self.0.display()))?;
        let _ = fs::remove_file(self.join(OWNER));
        // It stays if it is a mount point, or holds something else.
        let _ = fs::remove_dir(&self.0);
        Ok(())
    }
}

fn is_bpf(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|it| it.f_type == libc::BPF_FS_MAGIC)
}
