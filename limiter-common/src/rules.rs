//! Packet rules, compiled so that finding those that match takes a few table reads.

use core::ops::{BitAnd, BitOrAssign, Not};

use bytemuck::{Pod, Zeroable};

use crate::address::{Address, Family};
use crate::bucket::{Pace, Ticks};
use crate::counters::RuleCounts;
use crate::hash::Hash;
use crate::machine::Machine;
use crate::memory::MOST_FRAGMENTS;
use crate::packet::Packet;
use crate::rate::Cost;
use crate::table::Set;
use crate::traffic::Traffic;
use crate::tree::Root;

pub const MAX_RULES: usize = 32;
/// Room for the tables of all four rule sets.
pub const TABLE_SLOTS: usize = 128;
/// How many different combinations of `from` and `except` the listed addresses can fall in.
pub const MAX_CLASSES: usize = 1 << 14;
pub const MAX_NAME_BYTES: usize = 64;

/// A bit for each rule, in the policy's order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct RuleMask(pub u32);

impl RuleMask {
    pub const NONE: Self = Self(0);

    pub const fn only(rule: usize) -> Self {
        Self(1 << rule)
    }

    #[inline(always)]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Removes the first rule, or the first of `preferred`, and gives a mask of it alone.
    #[inline(always)]
    pub const fn take_first(&mut self, preferred: Self) -> Self {
        let among = match self.0 & preferred.0 {
            0 => self.0,
            preferred => preferred,
        };
        let first = among & among.wrapping_neg();
        self.0 ^= first;
        Self(first)
    }

    /// Where a mask's one rule is stored. BPF cannot count zeros, so rules are kept in the order
    /// of this de Bruijn product, which differs for each bit.
    #[inline(always)]
    pub const fn place(self) -> usize {
        (self.0.wrapping_mul(0x077c_b531) >> 27) as usize
    }
}

impl BitAnd for RuleMask {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOrAssign for RuleMask {
    #[inline(always)]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl Not for RuleMask {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(!self.0)
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Rule {
    pub pace: Pace,
    /// What is kept of a source address to make its key, by [`Family`].
    pub key_masks: [Address; 2],
    /// The slot of its buckets and counters.
    pub table_slot: u32,
    pub sets: u32,
    pub flags: u16,
    /// An [`Action`](crate::reply::Action).
    pub action: u8,
    pub name_bytes: u8,
    pub unused: u32,
    pub label: Label,
}

/// Lets a later command tell whose table and counters these are.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    /// UTF-8, padded with zeros.
    pub name: [u8; MAX_NAME_BYTES],
    /// Equal for rules that are the same, and so keep their buckets.
    pub digest: [u8; 16],
    /// What the slot's counters held before this rule got it.
    pub counted_before: RuleCounts,
}

impl Rule {
    pub const OBSERVES: u16 = 1;
    pub const COUNTS_BYTES: u16 = 2;
    /// Many callers share a bucket, so known ones may overdraw it.
    pub const SHARED: u16 = 4;

    #[inline(always)]
    pub const fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    pub fn name(&self) -> &str {
        let name = core::str::from_utf8(&self.label.name).unwrap_or_default();
        name.trim_end_matches('\0')
    }

    /// How far past empty a known caller may take a bucket: a shared one by one more burst. It
    /// still pays, so the rate stays a hard cap, but a spoofed flood cannot starve it.
    #[inline(always)]
    pub const fn overdraft(&self) -> Ticks {
        match self.has(Self::SHARED) {
            true => self.pace.capacity(),
            false => Ticks(0),
        }
    }

    /// How far past empty a later fragment may take a bucket: far enough to finish
    /// a datagram, but in a shared one never so far that known callers find nothing to overdraw.
    #[inline(always)]
    pub fn credit_for_fragments(&self) -> Ticks {
        const FULL_FRAME: Cost = Cost(1514);
        let price = match self.has(Self::COUNTS_BYTES) {
            true => self.pace.price(FULL_FRAME),
            false => self.pace.event_price(),
        };
        match self.has(Self::SHARED) {
            true => Ticks(self.overdraft().0 / 2),
            false => Ticks(price.0.min(u64::MAX / MOST_FRAGMENTS) * MOST_FRAGMENTS),
        }
    }

    /// The set that holds the bucket of `source`, and its key there.
    #[inline(always)]
    pub fn bucket<'m>(
        &self,
        machine: &'m impl Machine,
        family: Family,
        source: Address,
    ) -> Option<(&'m Set, Hash)> {
        let key = source.masked(self.key_masks[family as usize]);
        let key = machine.shared().secret.address(key);
        Some((machine.set(self.table_slot, key.below(self.sets))?, key))
    }
}

/// A whole policy's packet rules. It does not change while a selection names it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RuleSet {
    /// The lists' tree, by [`Family`].
    pub roots: [Root; 2],
    /// Nonzero where the family has listed addresses. Otherwise all are of class 0.
    pub listed: [u16; 2],
    /// Nonzero if denied sources are only counted.
    pub observes: u16,
    /// Nonzero if [`FloodClock`](crate::flood_clock::FloodClock) suits every rule.
    pub shares_clock: u16,
    pub all: RuleMask,
    /// The `total` rules that drop. They need no search, and refuse most of a spoofed flood.
    pub checked_first: RuleMask,
    pub by_traffic: [RuleMask; 8],
    /// Indexed by [`RuleMask::place`].
    pub rules: [Rule; MAX_RULES],
    /// Names the policy and lists that this was compiled from. Only userspace reads it.
    pub digest: [u8; 32],
    pub by_class: [RuleMask; MAX_CLASSES],
    pub by_port: [RuleMask; 1 << 16],
    pub by_source_port: [RuleMask; 1 << 16],
}

impl RuleSet {
    /// The rules that count `packet` as `traffic`, whatever its source.
    #[inline(always)]
    pub fn matching(&self, traffic: Traffic, packet: &Packet) -> RuleMask {
        let rules = self.by_traffic[traffic as usize];
        if !traffic.has_ports() {
            return rules;
        }
        rules
            & self.by_port[usize::from(packet.destination_port)]
            & self.by_source_port[usize::from(packet.source_port)]
    }

    /// The rules that a [concealed](crate::packet::Kind::Concealed) packet may be meant to dodge.
    #[inline(always)]
    pub fn matching_concealed(&self) -> RuleMask {
        let of = |traffic: Traffic| self.by_traffic[traffic as usize].0;
        let tcp = of(Traffic::TcpSyn) | of(Traffic::TcpStray);
        RuleMask(tcp | of(Traffic::Udp) | of(Traffic::Icmp) | of(Traffic::Other))
    }

    #[inline(always)]
    pub fn rule(&self, only: RuleMask) -> &Rule {
        &self.rules[only.place()]
    }

    /// Each rule with its bit, in the policy's order.
    pub fn iter(&self) -> impl Iterator<Item = (RuleMask, &Rule)> {
        (0..MAX_RULES)
            .map(RuleMask::only)
            .filter(|&only| !(self.all & only).is_empty())
            .map(|only| (only, self.rule(only)))
    }
}
