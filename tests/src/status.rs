//! The fields of `limiter status --json` that tests rely on.

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct Status {
    pub interfaces: Vec<Interface>,
    pub rules: Vec<Rule>,
    #[serde(default)]
    pub packets: Packets,
    #[serde(default)]
    pub memory_bytes: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Interface {
    pub name: String,
    pub xdp_mode: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Rule {
    pub name: String,
    pub tier: String,
    pub mode: String,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Counts {
    pub admitted: u64,
    pub refused: u64,
    pub would_refuse: u64,
}

impl Counts {
    pub fn seen(self) -> u64 {
        self.admitted + self.refused + self.would_refuse
    }
}

/// Packets that were decided before any rule, and all that the rules refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Packets {
    pub allowed: u64,
    pub denied: u64,
    pub refused: u64,
    pub housekeeping: u64,
    pub housekeeping_refused: u64,
}

impl Status {
    #[track_caller]
    pub fn rule(&self, name: &str) -> Counts {
        let rule = self.rules.iter().find(|rule| rule.name == name);
        rule.unwrap_or_else(|| panic!("no rule {name} in {self:?}"))
            .counts
    }
}
