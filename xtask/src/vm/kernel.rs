//! Debian's kernels, downloaded and unpacked but never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, which};
use crate::tools;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Series {
    /// The oldest that limiter supports
    #[value(name = "6.1")]
    Linux6_1,
    /// Its tests run over virtio-net
    #[value(name = "6.12")]
    Linux6_12,
}

impl Series {
    pub fn name(self) -> &'static str {
        match self {
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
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
        let folder = cache.join("unpacked");
        if !folder.exists() {
            fs::create_dir_all(&cache)?;
            if package_in(&cache).is_none() {
                download(series, &cache)?;
            }
            let package = package_in(&cache).context("apt-get downloaded no package")?;
            // Under another name until it is whole, in case this is interrupted.
            let partial = cache.join("partial");
            let mut unpack = Command::new("dpkg-deb");
            unpack.arg("--extract").args([&package, &partial]).run()?;
            Command::new(which("depmod").context("depmod is missing")?)
                .arg("--basedir")
                .arg(&partial)
                .arg(release_in(&partial)?)
                .run()?;
            fs::rename(partial, &folder)?;
        }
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

fn package_in(folder: &Path) -> Option<PathBuf> {
    let mut files = fs::read_dir(folder).ok()?.flatten().map(|it| it.path());
    files.find(|file| file.extension() == Some("deb".as_ref()))
}

fn release_in(folder: &Path) -> Result<String> {
    let entry = fs::read_dir(folder.join("lib/modules"))?.next();
    let name = entry.context("the kernel has no modules")??.file_name();
    Ok(name.to_string_lossy().into_owned())
}

fn download(series: Series, folder: &Path) -> Result<()> {
    let name = series.name();
    eprintln!("downloading Debian's Linux {name} to {}", folder.display());
    let newest = || {
        // Debian's meta-packages depend on the current build of each series.
        let mut query = Command::new("apt-cache");
        query.args(["depends", "linux-image-cloud-amd64"]);
        let answer = query.arg("linux-image-6.12-cloud-amd64").read().ok()?;
        let prefix = format!("linux-image-{name}.");
        let mut words = answer.split_whitespace();
        words
            .find(|word| word.starts_with(&prefix))
            .map(str::to_owned)
    };
    let attempt = || {
        let package = newest().with_context(|| {
            format!(
                "apt offers no Linux {name} here\n  \
                 try: put Debian 12's linux-image-{name}.*-cloud-amd64 package in {}",
                folder.display()
            )
        })?;
        let mut apt = Command::new("apt-get");
        apt.current_dir(folder)
            .args(["-qq", "download", &package])
            .run()
    };
    // Updating takes root, so it is done only when the lists turn out to be stale.
    attempt().or_else(|_| tools::update_package_lists().and_then(|()| attempt()))
}
