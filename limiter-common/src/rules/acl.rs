//! Access control: what the lists, the live entries and the bans say of a source.

use bytemuck::{Pod, Zeroable};

use super::fields::MAX_CLASSES;
use super::generation::Selection;
use super::maps::Maps;
use super::rule::RuleSet;
use super::tree::{self, Root};
use crate::address::{Address, Family};
use crate::gcra::Ticks;
use crate::rule_mask::RuleMask;

/// Values in the lists' tree. A smaller one indexes [`RuleSet::by_class`].
pub const ALLOWED: u32 = MAX_CLASSES as u32;
pub const DENIED: u32 = ALLOWED + 1;
/// A proxy carries many callers, whom only the HTTP tier can tell apart. No rule or ban holds it.
pub const TRUSTED_PROXY: u32 = ALLOWED + 2;

/// The live entries' tree, by [`Family`]. Its values are zero, or the index of a [`Live`].
pub const LIVE_ROOTS: [Root; 2] = [
    Root { first: 0, bits: 12 },
    Root {
        first: 1 << 12,
        bits: 0,
    },
];

pub const MAX_BAN_PORTS: usize = 8;

/// What all the live entries that cover a range come to. It takes the place of one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Live {
    pub allowed_until: Ticks,
    pub denied_until: Ticks,
    pub banned_until: Ticks,
    /// The node that holds the name of the rule that gave the ban.
    pub ban_name: u32,
    pub ban_name_bytes: u8,
    /// An [`Action`](crate::action::Action).
    pub ban_action: u8,
    pub unused: u16,
    /// The first and last of each range. Spare places repeat one.
    pub ban_ports: [[u16; 2]; MAX_BAN_PORTS],
}

impl Live {
    /// What holds where both do. Of two bans, that is the one that ends later.
    pub fn joined(self, other: Self) -> Self {
        Self {
            allowed_until: self.allowed_until.max(other.allowed_until),
            denied_until: self.denied_until.max(other.denied_until),
            ..if other.banned_until > self.banned_until {
                other
            } else {
                self
            }
        }
    }

    #[inline(always)]
    pub fn bans(&self, port: u16) -> bool {
        self.ban_ports
            .iter()
            .any(|&[first, last]| (first..=last).contains(&port))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AclResult {
    Allowed,
    Denied,
    TrustedProxy,
    /// Subject to these rules, where they match the packet.
    Ruled(RuleMask),
    /// Likewise, but on some ports it is under the ban in its [`live`] entry.
    Banned(RuleMask),
}

/// Allow wins over deny, wherever each comes from.
#[inline(always)]
pub fn lookup(
    maps: &impl Maps,
    selection: Selection,
    rules: &RuleSet,
    family: Family,
    source: Address,
) -> AclResult {
    let mut class = 0;
    if rules.listed[family as usize] != 0 {
        let (slot, root) = (selection.rules_or_none(), rules.roots[family as usize]);
        class = tree::find(maps, slot, root, family, source).unwrap_or(ALLOWED);
    }
    if class == ALLOWED {
        return AclResult::Allowed;
    }
    let mut held = Held::NOTHING;
    if let Some(slot) = selection.live_slot() {
        held = maps.held(slot, family, source);
        if let Some(slot) = selection.archive_slot() {
            held.0 |= maps.held(slot, family, source).0;
        }
    }
    if held.has(Held::ALLOWED) {
        return AclResult::Allowed;
    }
    if class == DENIED || held.has(Held::DENIED) {
        return AclResult::Denied;
    }
    if class == TRUSTED_PROXY {
        return AclResult::TrustedProxy;
    }
    let rules = rules.by_class[class as usize % MAX_CLASSES];
    if held.has(Held::BANNED) {
        AclResult::Banned(rules)
    } else {
        AclResult::Ruled(rules)
    }
}

/// Which kinds of live entry hold for an address now.
#[derive(Clone, Copy)]
pub struct Held(pub u32);

impl Held {
    const NOTHING: Self = Self(0);
    const ALLOWED: u32 = 1;
    const DENIED: u32 = 2;
    const BANNED: u32 = 4;

    #[inline(always)]
    pub fn find(maps: &impl Maps, slot: u32, family: Family, source: Address) -> Self {
        let Some(live) = live(maps, slot, family, source) else {
            return Self::NOTHING;
        };
        let now = maps.now();
        let flag = |until: Ticks, flag| if until > now { flag } else { 0 };
        Self(
            flag(live.allowed_until, Self::ALLOWED)
                | flag(live.denied_until, Self::DENIED)
                | flag(live.banned_until, Self::BANNED),
        )
    }

    #[inline(always)]
    fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}

#[inline(always)]
pub fn live(maps: &impl Maps, slot: u32, family: Family, source: Address) -> Option<&Live> {
    let root = match family {
        Family::V4 => LIVE_ROOTS[0],
        Family::V6 => LIVE_ROOTS[1],
    };
    match tree::find(maps, slot, root, family, source)? {
        0 => None,
        index => maps.node(slot, index).map(bytemuck::must_cast_ref),
    }
}
