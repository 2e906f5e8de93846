//! A policy that has passed validation. Its list files are not read yet.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use ipnet::IpNet;
use limiter_common::action::Action;
use limiter_common::compile::Conditions;
use limiter_common::gcra::Gcra;
use limiter_common::rate::{Burst, Rate};
use limiter_common::traffic::Traffic;
use serde::{Deserialize, Serialize};

use crate::http::{ClientAddress, Decide, HttpRule, Jwt, Proxy, Room, Shed, Store};
use crate::{Auto, ListSource};

/// The most that a rule's `callers` may be.
pub const MAX_CALLERS: u32 = 100_000_000;

/// A valid policy. Only [`Policy::parse`] makes one, and it cannot be modified: its [`Sections`]
/// are read through `Deref`. The default is the empty policy, and a clone shares its data.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy(pub(crate) Arc<Sections>);

impl Deref for Policy {
    type Target = Sections;

    fn deref(&self) -> &Sections {
        &self.0
    }
}

impl Policy {
    /// This policy with `observe` turned into `enforce` for its packet, automatic and HTTP rules.
    #[must_use]
    pub fn enforced(&self) -> Self {
        self.derived(|it| {
            it.mode = Mode::Enforce;
            it.packet.iter_mut().for_each(|rule| rule.mode = it.mode);
            it.auto.iter_mut().for_each(|auto| auto.mode = it.mode);
            it.http.iter_mut().for_each(|rule| rule.mode = it.mode);
        })
    }

    /// This policy with its counters in memory.
    #[must_use]
    pub fn without_store(&self) -> Self {
        self.derived(|it| it.store = None)
    }

    /// `change` must keep the policy valid.
    pub(crate) fn derived(&self, change: impl FnOnce(&mut Sections)) -> Self {
        let mut sections = Sections::clone(self);
        change(&mut sections);
        Self(Arc::new(sections))
    }
}

/// What a [`Policy`] holds.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sections {
    pub interfaces: Vec<Interface>,
    pub mode: Mode,
    pub allow: Addresses,
    pub deny: Addresses,
    pub trusted_proxies: Addresses,
    pub lists: BTreeMap<String, ListSource>,
    /// The lists that nothing names.
    pub unused_lists: BTreeSet<String>,
    pub packet: Vec<PacketRule>,
    pub auto: Option<Auto>,
    pub http: Vec<HttpRule>,
    pub jwt: Option<Jwt>,
    pub client_address: ClientAddress,
    pub proxy: Option<Proxy>,
    pub decide: Option<Decide>,
    pub shed: Option<Shed>,
    pub rooms: Vec<Room>,
    pub store: Option<Store>,
    pub metrics: Option<Metrics>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metrics {
    pub listen: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// `None` asks for native, or generic where the driver has no XDP.
    pub xdp_mode: Option<XdpMode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum XdpMode {
    Native,
    Generic,
}

impl XdpMode {
    /// Its name in a policy file.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Generic => "generic",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Enforce,
    /// Count and log, but refuse nothing.
    Observe,
}

/// Where a rule is enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tier {
    Packet,
    Http,
}

impl Tier {
    pub const ALL: [Self; 2] = [Self::Packet, Self::Http];

    /// The name of its rules' header in a policy file.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Packet => "packet",
            Self::Http => "http",
        }
    }
}

impl Mode {
    /// Its name in a policy file.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Observe => "observe",
        }
    }
}

/// Addresses as a policy names them: prefixes, and lists by name (without the `@`).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Addresses {
    pub prefixes: Vec<IpNet>,
    pub lists: Vec<String>,
}

/// A rate and burst as the user gave them, and their GCRA parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub rate: Rate,
    pub burst: Burst,
    pub gcra: Gcra,
}

/// Which sources share a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Per {
    Address(Prefix),
    Subnet(Prefix),
    Total,
}

/// How many leading bits of an address make its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prefix {
    pub v4: u8,
    pub v6: u8,
}

impl Prefix {
    /// One host: it usually has a whole IPv6 /64 to rotate through.
    pub const ADDRESS: Self = Self { v4: 32, v6: 64 };
    pub const SUBNET: Self = Self { v4: 24, v6: 48 };
    pub const WHOLE: Self = Self { v4: 32, v6: 128 };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PacketRule {
    pub name: String,
    /// The rule's own mode, or else the policy's.
    pub mode: Mode,
    /// Never empty, and holds only kinds that can meet the conditions.
    pub traffic: BTreeSet<Traffic>,
    pub conditions: Conditions,
    /// `None` matches every source.
    pub from: Option<Addresses>,
    pub except: Addresses,
    /// `None` matches every destination.
    pub to: Option<Addresses>,
    pub except_to: Addresses,
    pub per: Per,
    /// The width of a destination, if each has buckets of its own.
    pub per_destination: Option<Prefix>,
    pub per_port: bool,
    /// How many callers the rule's table can track; `None` takes the default.
    pub callers: Option<u32>,
    /// `None` blocks.
    pub limit: Option<Limit>,
    pub action: Action,
}

impl PacketRule {
    /// Whether it counts all packets of its kinds, by their source alone or all together.
    pub fn is_plain(&self) -> bool {
        self.conditions == Conditions::default()
            && [&self.from, &self.to].iter().all(|it| it.is_none())
            && self.except.is_empty()
            && self.except_to.is_empty()
            && (self.per_destination, self.per_port) == (None, false)
    }
}
