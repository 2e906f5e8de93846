//! A QEMU guest on one of Debian's kernels, with a disk and with no network to the outside.

mod image;
mod kernel;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use self::image::Image;
use self::kernel::Kernel;
pub use self::kernel::Series;
use crate::process::{Run, empty};
use crate::{root, tools};

/// Each lab that is alive takes one pair.
const VIRTIO_PAIRS: usize = 4;
/// The cards of [`Series::Nics`], two pairs of each. QEMU and Linux call them the same.
pub const NICS: [&str; 2] = ["vmxnet3", "e1000e"];
/// One thread for both CPUs, so that two guests side by side need only two cores.
const EMULATION: &str = "tcg,thread=single";
const TIME_LIMIT: &str = "2h";
const SUCCESS: &str = "the guest's script succeeded";
const FAILURE: &str = "the guest's script failed";

/// The guest's kernel stopped before the script ended.
#[derive(Debug, thiserror::Error)]
#[error("the guest crashed")]
pub struct Crashed;

const BOOT: &str = r#"#!/bin/sh
/bin/busybox --install -s /bin
export PATH=/usr/bin:/usr/sbin:/sbin:/bin RUST_BACKTRACE=0 LIMITER_BINARY=/usr/bin/limiter
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t bpf bpf /sys/fs/bpf
ip link set lo up
# Debian's fq_codel reorders flows, and drops frames whenever the emulated CPU stalls.
echo pfifo_fast >/proc/sys/net/core/default_qdisc
modprobe -a virtio_pci virtio_blk virtio_net
mount -t ext4 /dev/vda /mnt/disk 2>/dev/null ||
    { mke2fs /dev/vda >/dev/null && mount -t ext4 /dev/vda /mnt/disk; }
# Has the labs use the cards of this bus and driver, which are cabled in pairs.
use_cards() {
    modprobe $2
    export LIMITER_NIC_DRIVER=/sys/bus/$1/drivers/$2
    export LIMITER_NIC_PAIRS="$(ls $LIMITER_NIC_DRIVER | grep '[0-9]$' | xargs -r -n2 | tr ' ' + | xargs)"
}
use_cards virtio virtio_net
"#;
const POWER_OFF: &str = "umount /mnt/disk\npoweroff -f\n";

pub struct Vm {
    kernel: Kernel,
    image: Image,
    /// Mounted on `/mnt/disk`. It starts empty, and is kept from one boot to the next.
    disk: PathBuf,
}

impl Vm {
    /// A guest with `limiter`, and with `programs` under their given names in `/usr/bin`.
    pub fn new(series: Series, limiter: &Path, programs: &[(&Path, &str)]) -> Result<Self> {
        Self::in_folder(series.name(), series, limiter, programs)
    }

    /// The same, in a folder by this name. Guests that run at once each need their own.
    pub fn in_folder(
        name: &str,
        series: Series,
        limiter: &Path,
        programs: &[(&Path, &str)],
    ) -> Result<Self> {
        match series {
            Series::Arm => tools::require(&[tools::VM, tools::ARM_VM])?,
            _ => tools::require(&[tools::VM, tools::LAB])?,
        }
        let kernel = Kernel::fetch(series)?;
        let folder = root().join("target/vm").join(name);
        empty(&folder)?;
        let image = Image::stage(folder.join("root"), &kernel)?;
        for (program, name) in [(limiter, "limiter")].iter().chain(programs) {
            image.add_program(program, &format!("/usr/bin/{name}"))?;
        }
        let disk = folder.join("disk");
        File::create(&disk)?.set_len(64 << 20)?;
        Ok(Self {
            kernel,
            image,
            disk,
        })
    }

    /// For adding further files before it boots.
    pub fn image(&self) -> &Image {
        &self.image
    }

    /// Boots, runs a shell script, and powers off. Each line of output is printed after `label`.
    pub fn run(&self, script: &str, label: &str) -> Result<()> {
        self.watch(script, |line| println!("{label}{line}"))
    }

    /// The same, but each line goes to `each_line`.
    pub fn watch(&self, script: &str, mut each_line: impl FnMut(&str)) -> Result<()> {
        let init = format!(
            "{BOOT}(set -e\n{script}\n)\n[ $? = 0 ] && echo \"{SUCCESS}\" || echo \"{FAILURE}\"\n{POWER_OFF}"
        );
        let qemu = self.qemu(&init)?;
        // QEMU warns there that the hubs have no way out, which is the intent.
        let log = self.disk.with_file_name("qemu.log");
        let mut guest = Command::new("timeout")
            .args(["--foreground", TIME_LIMIT])
            .arg(qemu.get_program())
            .args(qemu.get_args())
            .args(["-serial", "stdio"])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn()
            .context("cannot start QEMU")?;
        let mut succeeded = None;
        for line in BufReader::new(guest.stdout.take().context("no console")?).split(b'\n') {
            match String::from_utf8_lossy(&line?).trim_end() {
                SUCCESS => succeeded = Some(true),
                FAILURE => succeeded = Some(false),
                line => each_line(line),
            }
        }
        let status = guest.wait()?;
        ensure!(
            status.success(),
            "QEMU failed or ran past {TIME_LIMIT} ({status}):\n{}",
            fs::read_to_string(log)?
        );
        ensure!(
            succeeded.ok_or(Crashed)?,
            "the run on Linux {} failed",
            self.kernel.release
        );
        Ok(())
    }

    /// Boots into a shell on this terminal.
    pub fn shell(&self) -> Result<()> {
        let greeting = "echo \"Linux $(uname -r), with limiter. Type exit to power off.\"";
        let init = format!("{BOOT}{greeting}\nsetsid cttyhack /bin/sh\n{POWER_OFF}");
        let mut qemu = self.qemu(&init)?;
        qemu.args(["-serial", "mon:stdio"]).stdin(Stdio::inherit());
        qemu.run()
    }

    fn qemu(&self, init: &str) -> Result<Command> {
        let (mut qemu, accelerator, options);
        if self.kernel.series == Series::Arm {
            qemu = Command::new("qemu-system-aarch64");
            // The core of AWS's Graviton 2 and of Ampere's Altra.
            qemu.args(["-machine", "virt", "-cpu", "neoverse-n1"]);
            (accelerator, options) = (EMULATION, "console=ttyAMA0");
        } else {
            qemu = Command::new("qemu-system-x86_64");
            // A starved guest fails the timer check, and measures its TSC's speed so wrongly that
            // by that clock its time can run fifty times too fast.
            options = "console=ttyS0 no_timer_check tsc=unstable";
            accelerator = if has_kvm() { "kvm" } else { EMULATION };
        }
        qemu.args(["-nodefaults", "-no-reboot", "-display", "none"])
            .args(["-smp", "2", "-m", "3G", "-accel", accelerator])
            .arg("-kernel")
            .arg(self.kernel.image())
            .arg("-initrd")
            .arg(self.image.pack(init)?)
            .arg("-append")
            .arg(format!("{options} loglevel=1 panic=-1 oops=panic"))
            .arg("-drive")
            .arg(format!("file={},format=raw,if=virtio", self.disk.display()));
        let cards = match self.kernel.series {
            Series::Linux6_1 | Series::Arm => vec![],
            // With VLAN control, the card drops the tags that the guest has no device for.
            Series::Linux6_12 => vec!["virtio-net-pci,ctrl_vlan=off"; 2 * VIRTIO_PAIRS],
            Series::Nics => NICS.iter().flat_map(|card| [*card; 4]).collect(),
        };
        for (port, card) in cards.iter().enumerate() {
            let hub = format!("hubport,id=port{port},hubid={}", port / 2);
            let device = format!("{card},netdev=port{port},romfile=");
            qemu.args(["-netdev", &hub, "-device", &device]);
        }
        Ok(qemu)
    }
}

fn has_kvm() -> bool {
    // Some machines have /dev/kvm without the CPU feature that makes it work.
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let capable = cpu.split_whitespace().any(|it| it == "vmx" || it == "svm");
    capable && File::options().write(true).open("/dev/kvm").is_ok()
}
