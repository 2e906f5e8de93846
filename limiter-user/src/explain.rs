//! Where one caller stands, read from the very tables that decide on it.

use std::net::IpAddr;

use anyhow::{Context, Result};
use jiff::Timestamp;
use limiter_common::address::{Address, Family};
use limiter_common::flows::known::Rank;
use limiter_common::gcra::{Refusal, Ticks};
use limiter_common::packet::Packet;
use limiter_common::rate::{Cost, Unit};
use limiter_common::rule_mask::RuleMask;
use limiter_common::rules::acl::{self, AclResult};
use limiter_common::rules::{Maps, Rule, RuleSet};
use limiter_common::verdict::greatest_overdraft;
use limiter_policy::{Access, Mode, PacketRule, Policy, Tier};
use serde::Serialize;

use crate::control::{self, Request};
use crate::http_tier::message::{BucketState, CallerState, Concurrency, TypedCaller};
use crate::kernel::{Kernel, Pins};
use crate::paths::Paths;
use crate::recent::{History, Recent};
use crate::state::{Entry, StateDir, covering};

/// A rule of bytes refuses an ordinary frame long before its last byte is spent.
const FULL_FRAME: u64 = 1514;

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub address: IpAddr,
    pub standing: AddressStatus,
    /// The panic switch.
    pub observes: bool,
    /// The named lists that hold it.
    pub lists: Vec<String>,
    /// What in the policy's `allow` and `deny` covers it.
    pub allowed_by: Vec<String>,
    pub denied_by: Vec<String>,
    pub entries: Vec<Entry>,
    pub trusted_proxy: bool,
    /// Whether it may overdraw a shared packet rule.
    pub known: bool,
    /// Whether it has finished a handshake, and so ranks above other known callers.
    pub verified: bool,
    /// The tiers that are deciding now.
    pub tiers: Vec<Tier>,
    /// The rules that cover it.
    pub rules: Vec<Bucket>,
    pub recent: History,
    /// Those that block some of its packets, or count them by where they go.
    pub other_rules: Vec<OtherRule>,
}

#[derive(Debug, Serialize)]
pub struct OtherRule {
    pub name: String,
    /// Whether it is a block rule, and enforced.
    pub blocks: bool,
    pub shared: bool,
    pub words: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AddressStatus {
    Allowed,
    Denied,
    /// Denied, but only observed.
    WouldDeny,
    /// Refused on the HTTP ports, for having ignored refusals.
    Banned,
    Ruled,
}

#[derive(Debug, Serialize)]
pub struct Bucket {
    pub name: String,
    pub tier: Tier,
    pub mode: Mode,
    pub tokens: u64,
    pub burst: u64,
    pub counts_bytes: bool,
    /// Whether it is a packet rule in which other addresses draw on the same tokens.
    pub shared: bool,
    /// Until it is next admitted; zero if it would be now.
    pub wait_seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_flight: Option<Concurrency>,
    /// The paths that cost more tokens than are left.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub too_few_for: Vec<String>,
    pub words: String,
}

/// Where a customer or a key stands. It never holds the key.
#[derive(Debug, Serialize)]
pub struct NamedExplanation {
    pub caller: String,
    pub customer: Option<String>,
    /// The panic switch.
    pub observes: bool,
    pub rules: Vec<Bucket>,
}

impl NamedExplanation {
    pub fn gather(paths: &Paths, caller: TypedCaller) -> Result<Self> {
        let state: CallerState = control::ask_http(paths, &Request::ExplainNamed(caller))?;
        let folder = StateDir::new(&paths.state_dir);
        let stored = folder.read()?;
        let setting = stored.in_force();
        // A key has other digits under a rule that folds it. The log has those of the rule that refuses.
        let rank = |it: &&BucketState| (it.caller.is_customer(), it.wait, it.used > 0);
        let named = state.rules.iter().rev().max_by_key(rank);
        let mut explanation = Self {
            caller: named.map(|it| state.name_of(it)).unwrap_or_default(),
            customer: state.customer,
            observes: setting.observe,
            rules: state.rules.into_iter().map(Bucket::from).collect(),
        };
        if let Some(id) = setting.policy {
            add_words(&mut explanation.rules, &folder.policy(id)?.1);
        }
        Ok(explanation)
    }
}

impl From<BucketState> for Bucket {
    fn from(rule: BucketState) -> Self {
        Self {
            name: rule.name,
            tier: Tier::Http,
            mode: rule.mode,
            tokens: rule.remaining,
            burst: rule.at_once,
            counts_bytes: false,
            shared: false,
            wait_seconds: rule.wait.as_secs_f64(),
            in_flight: rule.in_flight,
            too_few_for: rule.too_few_for,
            words: String::new(),
        }
    }
}

impl Bucket {
    pub fn is_exhausted(&self) -> bool {
        self.wait_seconds > 0.0 || self.in_flight.is_some_and(|it| it.requests >= it.limit)
    }
}

fn add_words(rules: &mut [Bucket], policy: &Policy) {
    for summary in policy.summaries(1) {
        let is_its = |it: &&mut Bucket| (it.tier, &it.name) == (summary.tier, &summary.name);
        if let Some(rule) = rules.iter_mut().find(is_its) {
            rule.words = summary.words;
        }
    }
}

impl Explanation {
    pub fn gather(paths: &Paths, address: IpAddr) -> Result<Self> {
        let folder = StateDir::new(&paths.state_dir);
        let state = folder.read()?;
        let setting = state.in_force();
        let policy = setting.policy.map(|id| folder.policy(id)).transpose()?;
        let policy = policy.map(|(_, policy)| policy).unwrap_or_default();
        let lists = setting.policy.map(|id| folder.lists_holding(id, address));
        let lists = lists.transpose()?.unwrap_or_default();
        let covering = |addresses| covering(addresses, address, &lists);
        let mut explanation = Self {
            address,
            standing: match setting.access(&policy, &lists, address, Timestamp::now()) {
                Access::Allowed => AddressStatus::Allowed,
                Access::Denied => AddressStatus::Denied,
                Access::Banned => AddressStatus::Banned,
                Access::Unlisted => AddressStatus::Ruled,
            },
            observes: setting.observe,
            allowed_by: covering(&policy.allow),
            denied_by: covering(&policy.deny),
            trusted_proxy: !covering(&policy.trusted_proxies).is_empty(),
            entries: setting.covering(address).cloned().collect(),
            lists,
            known: false,
            verified: false,
            tiers: Vec::new(),
            rules: Vec::new(),
            other_rules: Vec::new(),
            // Without an answer from the daemon, the kernel's ring still has the last moments.
            recent: match control::ask(&paths.state_dir, &Request::History(address)) {
                Ok(Some(history)) => history,
                _ if !state.has_interfaces() => History::default(),
                _ => {
                    let now = Timestamp::now();
                    Recent::from_ring(&Pins::new(&paths.pin_dir), now).history(address, now)
                }
            },
        };

        if state.has_interfaces()
            && let Some(kernel) = Kernel::open(&Pins::new(&paths.pin_dir))?
        {
            explanation.add_packet_tier(&kernel, &policy)?;
        }
        let http: Option<Option<Vec<BucketState>>> =
            control::ask(&paths.state_dir, &Request::Explain(address))?;
        if let Some(rules) = http.flatten() {
            explanation.tiers.push(Tier::Http);
            explanation
                .rules
                .extend(rules.into_iter().map(Bucket::from));
        }

        let observes = explanation.observes || policy.mode == Mode::Observe;
        match explanation.standing {
            AddressStatus::Denied | AddressStatus::Banned if observes => {
                explanation.standing = AddressStatus::WouldDeny
            }
            AddressStatus::Allowed | AddressStatus::Denied => {
                explanation.rules.clear();
                explanation.other_rules.clear();
            }
            _ => {}
        }
        add_words(&mut explanation.rules, &policy);
        Ok(explanation)
    }

    fn add_packet_tier(&mut self, kernel: &Kernel, policy: &Policy) -> Result<()> {
        let Some(rules) = kernel.selected_rules() else {
            return Ok(());
        };
        let (family, source) = (Family::of(self.address), Address::from(self.address));
        let (selection, now) = (kernel.selection(), kernel.now());
        self.tiers.push(Tier::Packet);
        self.observes |= selection.observes();
        let rank = kernel.flows()?.rank(self.address);
        (self.known, self.verified) = (rank.is_some(), rank == Some(Rank::Verified));
        let candidates;
        (self.standing, candidates) = match acl::lookup(kernel, selection, rules, family, source) {
            AclResult::Allowed => (AddressStatus::Allowed, RuleMask::NONE),
            AclResult::Denied => (AddressStatus::Denied, RuleMask::NONE),
            AclResult::TrustedProxy => (AddressStatus::Ruled, RuleMask::NONE),
            AclResult::Banned(rules) => (self.standing, rules),
            AclResult::Ruled(rules) => (AddressStatus::Ruled, rules),
        };
        let is_exempt = self.verified || self.trusted_proxy;
        for (_, rule) in kernel
            .overlay()
            .filter(|_| !is_exempt)
            .into_iter()
            .flat_map(RuleSet::iter)
        {
            self.other_rules.push(OtherRule {
                name: rule.name().to_owned(),
                blocks: false,
                shared: true,
                words: "An automatic rule: `limiter attacks` shows its signature.".to_owned(),
            });
        }
        for (_, rule) in rules
            .iter()
            .filter(|(only, _)| !(*only & candidates).is_empty())
        {
            let written = policy.packet.iter().find(|it| it.name == rule.name());
            let PacketRule { limit, mode, .. } = written.with_context(|| {
                hint!(
                    "the kernel holds another policy than the state folder",
                    "again, or limiter status"
                )
            })?;
            // Neither has a bucket that the address alone picks.
            let Some(limit) = limit.filter(|_| !rule.has(Rule::PER_TARGET)) else {
                self.other_rules.push(OtherRule {
                    name: rule.name().to_owned(),
                    blocks: limit.is_none() && !self.observes && *mode == Mode::Enforce,
                    shared: limit.is_some() && rule.has(Rule::SHARED),
                    words: written.map(PacketRule::in_words).unwrap_or_default(),
                });
                continue;
            };
            let packet = Packet {
                family,
                source,
                ..Packet::UNREAD
            };
            let full_at = kernel.full_at(rule, &packet);
            let overdraft = greatest_overdraft(rule, rank);
            let counts_bytes = limit.rate.unit() == Unit::Bytes;
            let cost = if counts_bytes {
                Cost(FULL_FRAME.min(limit.burst.get()))
            } else {
                Cost::ONE
            };
            let wait = match rule.gcra.admit(full_at, now, cost) {
                Err(Refusal::NotYet { wait }) => wait.after(overdraft),
                _ => Ticks(0),
            };
            self.rules.push(Bucket {
                name: rule.name().to_owned(),
                tier: Tier::Packet,
                mode: if self.observes { Mode::Observe } else { *mode },
                tokens: rule.gcra.tokens(full_at, now),
                burst: limit.burst.get(),
                counts_bytes,
                shared: rule.has(Rule::SHARED),
                wait_seconds: wait.to_duration().as_secs_f64(),
                in_flight: None,
                too_few_for: Vec::new(),
                words: String::new(),
            });
        }
        Ok(())
    }
}
