//! `limiter attach`: the quick start.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use limiter_policy::{Mode, Policy, Tier, XdpMode, edit};
use limiter_user::change::{Change, Options};
use limiter_user::kernel::require_privileges;
use limiter_user::paths::Paths;

use super::report;

const RULE: &str = "default";

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "IFACE")]
    interfaces: Vec<String>,
    /// Limit each address to this rate, such as 100/s or 10Mbit/s, in a rule named `default`
    #[arg(long, requires = "burst")]
    rate: Option<String>,
    /// How much an address may send at once
    #[arg(long, requires = "rate", value_name = "N")]
    burst: Option<String>,
    /// What to count: tcp-syn, tcp-stray, tcp, session, udp, icmp, other [default: all but tcp and session]
    #[arg(long, requires = "rate", value_name = "KIND,…", num_args = 1..)]
    traffic: Vec<String>,
    /// Count only packets to these ports, such as 80,443,8000-8099
    #[arg(long, requires = "rate", value_name = "PORT,…", num_args = 1..)]
    ports: Vec<String>,
    /// Find floods and refuse them automatically, while `limiter run` runs: adds `[auto]`
    #[arg(long)]
    auto: bool,
    /// Count what would be refused, and refuse nothing
    #[arg(long)]
    observe: bool,
    /// Where XDP runs [default: native, or generic if the driver refuses]
    #[arg(long, value_name = "MODE", value_parser = PossibleValuesParser::new(["native", "generic"])
        .map(|mode| if mode == "native" { XdpMode::Native } else { XdpMode::Generic }))]
    xdp_mode: Option<XdpMode>,
    #[command(flatten)]
    options: Options,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        require_privileges()?;
        let change = Change::begin(paths, &self.options)?;
        let (applied, outcome) = change.edit(|text| self.edited(text, paths))?;
        report::applied(&self.options, &applied.policy, &outcome)
    }

    fn edited(&self, text: &str, paths: &Paths) -> Result<String> {
        // A fault in the file is named by its line there, before any edit moves that line.
        let policy = Policy::parse(text, &paths.config)?;
        let mode = match self.observe {
            true => Mode::Observe,
            false => Mode::Enforce,
        };
        let mut text = edit::add_interfaces(text, &self.interfaces, self.xdp_mode)?;
        if self.auto {
            let present = policy.auto.as_ref().map_or(policy.mode, |it| it.mode);
            text = edit::add_auto(&text, Some(mode).filter(|_| mode != present))?;
        }
        let (Some(rate), Some(burst)) = (&self.rate, &self.burst) else {
            return Ok(if self.observe && !self.auto {
                edit::set_mode(&text, Mode::Observe)?
            } else {
                text
            });
        };
        let mode = if mode == policy.mode { "" } else { mode.name() };
        let (traffic, ports) = (self.traffic.join(","), self.ports.join(","));
        let keys = [
            ("traffic", &*traffic),
            ("ports", &ports),
            ("rate", rate),
            ("burst", burst),
            ("mode", mode),
        ];
        Ok(edit::set_rule(&text, RULE, Some(Tier::Packet), &keys)?)
    }
}
