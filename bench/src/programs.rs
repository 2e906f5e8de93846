//! Loads the programs of `bench/ebpf`.

use std::env;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, Map};
use aya::programs::{ProgramFd, Xdp, XdpMode};
use limiter_tests::Namespace;

/// One copy of the programs, with maps of its own. Dropping it detaches them.
pub struct Programs(Ebpf);

impl Programs {
    pub fn open() -> Result<Self> {
        let object = env::current_exe()?.with_file_name("limiter-bench.o");
        let ebpf = Ebpf::load_file(object).context("run this through `cargo xtask bench`")?;
        Ok(Self(ebpf))
    }

    /// Passes the frames that arrive on `from` out of `to`. They then have no skb, as from a NIC.
    pub fn relay(namespace: &Namespace, from: &str, to: &str) -> Result<Self> {
        let mut relay = Self::open()?;
        let exit = namespace.sh(&format!("cat /sys/class/net/{to}/ifindex"));
        relay.set("EXIT", exit.trim().parse()?)?;
        relay.attach("relay", namespace, from)?;
        Ok(relay)
    }

    pub fn load(&mut self, name: &str) -> Result<&mut Xdp> {
        let program: &mut Xdp = self
            .0
            .program_mut(name)
            .context("no such program")?
            .try_into()?;
        if program.fd().is_err() {
            program.load()?;
        }
        Ok(program)
    }

    pub fn fd(&mut self, name: &str) -> Result<ProgramFd> {
        Ok(self.load(name)?.fd()?.try_clone()?)
    }

    pub fn attach(&mut self, name: &str, namespace: &Namespace, interface: &str) -> Result<()> {
        let program = self.load(name)?;
        namespace.run(|| program.attach(interface, XdpMode::Driver))?;
        Ok(())
    }

    pub fn map(&mut self, name: &str) -> Result<&mut Map> {
        self.0.map_mut(name).context("no such map")
    }

    /// Sets a map that holds one number.
    pub fn set(&mut self, name: &str, value: u32) -> Result<()> {
        Ok(Array::try_from(self.map(name)?)?.set(0, value, 0)?)
    }
}
