//! Debian's kernels, downloaded and unpacked but never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::debian::{self, ArmApt};
use crate::process::{Run, which};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Series {
    /// The oldest that limiter supports
    #[value(name = "6.1")]
    Linux6_1,
    /// Its tests run over virtio-net
    #[value(name = "6.12")]
    Linux6_12,
    /// Linux 6.12 with all of Debian's drivers, and with vmxnet3 and e1000e cards
    Nics,
    /// Linux 6.1 for arm64
    Arm,
}

impl Series {
    pub fn name(self) -> &'static str {
        match self {
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
            Self::Nics => "nics",
            Self::Arm => "arm",
        }
    }
}

pub struct Kernel {
    pub series: Series,
    /// What `uname -r` prints.
    pub release: String,
    /// Has `boot` and `lib/modules`.
    pub folder: PathBuf,
}

impl Kernel {
    pub fn fetch(series: Series) -> Result<Self> {
        let cache = crate::cache("kernels").join(series.name());
        let index_modules = |files: &Path| {
            Command::new(which("depmod").context("depmod is missing")?)
                .arg("--basedir")
                .arg(files)
                .arg(release_in(files)?)
                .run()
        };
        let fetch = || {
            if series != Series::Arm {
                let name = || newest(series, Command::new("apt-cache"), &cache);
                return debian::download(&cache, name);
            }
            let apt = ArmApt::updated()?;
            apt.download(
                &[&newest(series, apt.command("apt-cache"), &cache)?],
                &cache,
            )
        };
        let folder = debian::unpacked(&cache, fetch, index_modules)?;
        let release = release_in(&folder)?;
        Ok(Self {
            series,
            release,
            folder,
        })
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join(format!("boot/vmlinuz-{}", self.release))
    }
}

fn release_in(folder: &Path) -> Result<String> {
    let entry = fs::read_dir(folder.join("lib/modules"))?.next();
    let name = entry.context("the kernel has no modules")??.file_name();
    Ok(name.to_string_lossy().into_owned())
}

/// The name of the series' current package.
fn newest(series: Series, mut apt_cache: Command, cache: &Path) -> Result<String> {
    let (name, flavour) = match series {
        Series::Nics => ("6.12", "amd64"),
        Series::Arm => ("6.1", "cloud-arm64"),
        series => (series.name(), "cloud-amd64"),
    };
    // Debian's meta-packages depend on the current build of each series.
    apt_cache
        .arg("depends")
        .args(["", "-6.12"].map(|it| format!("linux-image{it}-{flavour}")));
    let answer = apt_cache.read().unwrap_or_default();
    let prefix = format!("linux-image-{name}.");
    let package = answer.split_whitespace().find(|it| it.starts_with(&prefix));
    package.map(str::to_owned).with_context(|| {
        format!(
            "apt offers no Linux {name} here\n  \
             try: put Debian 12's linux-image-{name}.*-{flavour} package in {}",
            cache.display()
        )
    })
}
