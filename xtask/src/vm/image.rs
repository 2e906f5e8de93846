//! The guest's file system: an initramfs with a few programs, and kernel modules.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::kernel::{Kernel, Series};
use crate::debian::{self, ArmApt};
use crate::process::{Run, which};
use crate::tools;

/// Carried with their dependencies. The guest's kernel loads each when it is first needed.
const MODULES: &[&str] = &[
    "8021q",
    "bonding",
    "bridge",
    "cls_bpf",
    "cls_matchall",
    "cls_u32",
    "act_gact",
    "act_nat",
    "dummy",
    "esp4",
    "geneve",
    "inet_diag",
    "ip_gre",
    "ip_vs_rr",
    "ipip",
    "nf_conntrack_netlink",
    "nft_chain_nat",
    "nft_ct",
    "nft_masq",
    "nft_nat",
    "sch_ingress",
    "tcp_diag",
    "tun",
    "udp_diag",
    "veth",
    "virtio_blk",
    "virtio_net",
    "virtio_pci",
    "vxlan",
    "xfrm_user",
    // ESP's cipher, and what it draws on.
    "ctr",
    "drbg",
    "gcm",
    "ghash_generic",
    "jitterentropy_rng",
    "seqiv",
    "sha512_generic",
];

/// Only the full kernel has these as modules.
const NIC_MODULES: &[&str] = &["crc32c_generic", "e1000e", "ext4", "vmxnet3"];

fn installed(name: &str) -> Result<PathBuf> {
    which(name).with_context(|| format!("{name} is missing"))
}

pub struct Image {
    folder: PathBuf,
    /// It cannot run this machine's programs, so it has whole packages, with all their libraries.
    is_arm: bool,
}

impl Image {
    /// A shell, the lab's tools and the modules, staged in `folder`.
    pub fn stage(folder: PathBuf, kernel: &Kernel) -> Result<Self> {
        let is_arm = kernel.series == Series::Arm;
        let image = Self { folder, is_arm };
        for empty in ["dev", "etc", "mnt/disk", "proc", "run", "sys", "tmp", "var"] {
            fs::create_dir_all(image.inside(empty))?;
        }
        match is_arm {
            true => image.add_arm_tools()?,
            false => image.add_tools()?,
        }
        symlink("/proc/mounts", image.inside("etc/mtab"))?;
        image.add_modules(kernel, &installed("modprobe")?)?;
        Ok(image)
    }

    fn add_tools(&self) -> Result<()> {
        self.add_program(&installed("busybox")?, "/bin/busybox")?;
        self.add_program(&installed("modprobe")?, "/sbin/modprobe")?;
        // Not busybox's shell, which prefers its own `ip` and `tc` to the real ones.
        self.add_program(Path::new("/bin/sh"), "/bin/sh")?;
        for tool in tools::LAB {
            self.add_program(&installed(tool.0)?, &format!("/usr/bin/{}", tool.0))?;
        }
        Ok(())
    }

    fn add_arm_tools(&self) -> Result<()> {
        let mut names = vec!["busybox-static", "dash", "kmod", "libgcc-s1"];
        names.extend(tools::LAB.iter().map(|tool| tool.1));
        let cache = crate::cache("arm-tools");
        let fetch = || ArmApt::updated()?.download_with_dependencies(&names, &cache);
        let trim = |files: &Path| Ok(fs::remove_dir_all(files.join("usr/share"))?);
        let files = debian::unpacked(&cache, fetch, trim)?.join(".");
        let mut copy = Command::new("cp");
        copy.arg("-a").args([&files, &self.folder]).run()
    }

    fn inside(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.folder.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn add_file(&self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        let to = self.inside(to);
        if !to.exists() {
            fs::create_dir_all(to.with_file_name(""))?;
            fs::copy(from, to).with_context(|| format!("copying {}", from.display()))?;
        }
        Ok(())
    }

    /// Adds a program, and the shared libraries that it loads.
    pub fn add_program(&self, from: &Path, to: &str) -> Result<()> {
        self.add_file(from, to)?;
        if self.is_arm {
            return Ok(());
        }
        // ldd fails on a static program, and then lists nothing.
        let listing = Command::new("ldd").arg(from).output()?.stdout;
        String::from_utf8(listing)?
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .try_for_each(|library| self.add_file(library.as_ref(), library))
    }

    fn add_modules(&self, kernel: &Kernel, modprobe: &Path) -> Result<()> {
        let steps = Command::new(modprobe)
            .args(["--show-depends", "--all", "--config=/dev/null"])
            .args(["--set-version", &kernel.release, "--dirname"])
            .arg(&kernel.folder)
            .args(MODULES)
            .args(NIC_MODULES.iter().filter(|_| kernel.series == Series::Nics))
            .read()?;
        let modules = steps.lines().filter_map(|it| it.strip_prefix("insmod "));
        let indexes = fs::read_dir(kernel.folder.join("lib/modules").join(&kernel.release))?;
        let indexes = indexes.flatten().map(|it| it.path());
        modules
            .map(|module| PathBuf::from(module.trim()))
            .chain(indexes.filter(|path| path.is_file()))
            .try_for_each(|file| self.add_file(&file, file.strip_prefix(&kernel.folder)?))
    }

    /// Packs it, with `init` as the first process's script.
    pub fn pack(&self, init: &str) -> Result<PathBuf> {
        fs::write(self.inside("init"), init)?;
        fs::set_permissions(self.inside("init"), fs::Permissions::from_mode(0o755))?;
        let (names, archive) = (
            self.folder.with_extension("list"),
            self.folder.with_extension("cpio"),
        );
        fs::write(
            &names,
            Command::new("find").current_dir(&self.folder).read()?,
        )?;
        Command::new("busybox")
            .current_dir(&self.folder)
            .args(["cpio", "-o", "-H", "newc", "-R", "0:0"])
            .stdin(Stdio::from(File::open(names)?))
            .stdout(File::create(&archive)?)
            .read()?;
        Ok(archive)
    }
}
