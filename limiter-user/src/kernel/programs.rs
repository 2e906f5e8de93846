//! Loads this build's programs, unless they are the ones pinned.

use std::fs;

use anyhow::{Context, Result};
use aya::programs::{SchedClassifier, Xdp};
use aya::{EbpfLoader, include_bytes_aligned};
use aya_obj::programs::XdpAttachType;
use limiter_common::machine::Shared;
use sha2::{Digest, Sha256};

use super::mapped::Mapped;
use super::pins::{EGRESS, INGRESS};
use super::{Pins, require_privileges};

static OBJECT: &[u8] = include_bytes_aligned!("../../bpf/limiter.o");
const MAPS: [&str; 5] = ["SHARED", "RULES", "TREES", "TABLES", "COUNTERS"];

pub struct Programs {
    pub(super) ingress: Xdp,
    pub(super) egress: SchedClassifier,
}

impl Programs {
    /// Interfaces keep running the programs that they have until their links are updated.
    pub fn ensure(pins: &Pins) -> Result<Self> {
        require_privileges()?;
        if !Self::are_current(pins) || !pins.has_maps()? {
            pins.create()?;
            pins.remove_starting(&["build-", "ingress-", "egress-"], None)?;
            load(pins)?;
            fs::create_dir(pins.join(&build_marker()))?;
        }
        Ok(Self {
            ingress: Xdp::from_pin(pins.join(INGRESS), XdpAttachType::Interface)?,
            egress: SchedClassifier::from_pin(pins.join(EGRESS))?,
        })
    }

    pub fn are_current(pins: &Pins) -> bool {
        pins.join(&build_marker()).exists()
    }
}

fn build_marker() -> String {
    format!("build-{}", hex::encode(&Sha256::digest(OBJECT)[..8]))
}

fn load(pins: &Pins) -> Result<()> {
    let mut loader = EbpfLoader::new();
    // The programs use no kernel structure, so reading the kernel's types would be wasted.
    loader.btf(None);
    for name in MAPS {
        loader.map_pin_path(name, pins.maps().join(name));
    }
    let unsupported = "the kernel refused limiter's programs, which need Linux 6.1 or later";
    let mut object = loader.load(OBJECT).context(unsupported)?;

    if !pins.has_maps()? {
        let shared = &Mapped::<Shared>::new(&pins.map("SHARED")?)?[0];
        let mut secret = [0; 5];
        getrandom::fill(bytemuck::bytes_of_mut(&mut secret))?;
        shared.secret.set(secret);
        shared
            .epoch
            .set(crate::clock::monotonic().as_nanos() as u64);
        fs::create_dir(pins.ready_marker())?;
    }

    for name in [EGRESS, INGRESS] {
        let program = object
            .program_mut(&format!("limiter_{name}"))
            .context("the object lacks a program")?;
        match name {
            INGRESS => <&mut Xdp>::try_from(&mut *program)?.load(),
            _ => <&mut SchedClassifier>::try_from(&mut *program)?.load(),
        }
        .context(unsupported)?;
        let fresh = pins.join(&format!("{name}-new"));
        program.pin(&fresh)?;
        fs::rename(fresh, pins.join(name))?;
    }
    Ok(())
}
