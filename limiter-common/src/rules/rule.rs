//! Packet rules, compiled so that finding those that match takes a few table reads.

use bytemuck::{Pod, Zeroable};

use super::fields::{FieldTables, MAX_CLASSES};
use super::tree::Root;
use crate::address::Address;
use crate::flows::MAX_FRAGMENTS;
use crate::gcra::{Gcra, Ticks};
use crate::packet::{ICMP, ICMPV6, Packet, TCP, UDP};
use crate::rate::Cost;
use crate::rule_mask::{MAX_RULES, Refuser, RuleMask};
use crate::traffic::Traffic;

/// Of a policy, and of the overlay.
pub const MAX_POLICY_RULES: usize = 48;
pub const MAX_OVERLAY_RULES: usize = 16;
pub const TABLE_SLOTS: usize = 256;
/// The slots from here on are the two overlays'. Those before hold four policies' tables.
pub const FIRST_OVERLAY_TABLE: usize = TABLE_SLOTS - 2 * MAX_OVERLAY_RULES;
pub const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Rule {
    pub gcra: Gcra,
    /// What is kept of a source address to make its key, by [`Family`].
    pub key_masks: [Address; 2],
    /// The same of its destination.
    pub destination_masks: [Address; 2],
    /// The slot of its buckets and counters.
    pub table_slot: u32,
    pub sets: u32,
    pub flags: u16,
    /// An [`Action`](crate::action::Action).
    pub action: u8,
    pub name_bytes: u8,
    /// What is kept of the destination port.
    pub port_mask: u32,
    pub label: Label,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RuleCounts {
    pub admitted: u64,
    pub refused: u64,
    pub would_refuse: u64,
    /// Charges that found no free slot in the rule's table.
    pub crowded: u64,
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
    /// Its key holds the destination address, the port, or both.
    pub const PER_TARGET: u16 = 8;
    /// It has no buckets, and never a token.
    pub const BLOCKS: u16 = 16;
    /// It has one bucket, in which every packet costs the same.
    pub const TOTAL_EVENTS: u16 = 32;
    /// It drops, and a source's packets all cost the same in that source's own bucket. So its
    /// refusals can be cached.
    pub const REPEATS: u16 = 64;

    #[inline(always)]
    pub const fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    pub fn name(&self) -> &str {
        let name = core::str::from_utf8(&self.label.name).unwrap_or_default();
        name.trim_end_matches('\0')
    }

    /// How far past empty a later fragment may take a bucket: far enough to finish
    /// a datagram, but in a shared one never so far that known callers find nothing to overdraw.
    #[inline(always)]
    pub fn credit_for_fragments(&self) -> Ticks {
        const FULL_FRAME: Cost = Cost(1514);
        let price = match self.has(Self::COUNTS_BYTES) {
            true => self.gcra.price(FULL_FRAME),
            false => self.gcra.event_price(),
        };
        match self.has(Self::SHARED | Self::BLOCKS) {
            true => Ticks(self.gcra.capacity().0 / 2),
            false => Ticks(price.0.min(u64::MAX / MAX_FRAGMENTS) * MAX_FRAGMENTS),
        }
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
    /// Nonzero if [`FloodClock`](crate::verdict::FloodClock) suits every rule.
    pub shares_clock: u16,
    pub all: RuleMask,
    /// The rules that drop, and have no bucket for each source. They refuse most of a spoofed flood.
    pub checked_first: RuleMask,
    /// The rules that limit all sources together.
    pub totals: RuleMask,
    /// The rules that count every port.
    pub any_port: RuleMask,
    /// The rules that need no transport header, and those that name later fragments.
    pub ip_only: RuleMask,
    pub names_later: RuleMask,
    /// The rules that [`FieldTables::narrow`] has a say in.
    pub uses_fields: RuleMask,
    pub by_traffic: [RuleMask; 8],
    /// Indexed by [`RuleMask::place`].
    pub rules: [Rule; MAX_RULES],
    /// Names the policy and lists that this was compiled from. Only userspace reads it.
    pub digest: [u8; 32],
    pub by_class: [RuleMask; MAX_CLASSES],
    /// Last, since it is most of the size, and commands have no use for it.
    pub fields: FieldTables,
}

impl RuleSet {
    /// The rules that count `packet` as `traffic`, whatever its source.
    #[inline(always)]
    pub fn matching(&self, traffic: Traffic, packet: &Packet) -> RuleMask {
        let rules = self.by_traffic[traffic as usize];
        if !traffic.has_ports() || self.any_port == self.all {
            return rules;
        }
        rules & self.fields.by_ports(packet)
    }

    /// The rules that a packet with a [hidden](crate::packet::Kind::HiddenL4) header may be evading.
    #[inline(always)]
    pub fn matching_hidden(&self) -> RuleMask {
        let of = |traffic: Traffic| self.by_traffic[traffic as usize];
        let tcp = of(Traffic::TcpSyn) | of(Traffic::TcpStray);
        tcp | of(Traffic::Udp) | of(Traffic::Icmp) | of(Traffic::Other)
    }

    /// The rules that count a fragment which arrives before its first one, and so has no ports.
    #[inline(always)]
    pub fn matching_orphan(&self, packet: &Packet) -> RuleMask {
        let of = |traffic: Traffic| self.by_traffic[traffic as usize];
        of(Traffic::Other)
            | match packet.protocol {
                // The rules for its port or payload are charged when the first fragment arrives.
                UDP => of(Traffic::Udp) & self.ip_only,
                TCP => of(Traffic::TcpSyn) | of(Traffic::TcpStray) | of(Traffic::Tcp),
                ICMP | ICMPV6 => of(Traffic::Icmp),
                _ => RuleMask::NONE,
            }
    }

    #[inline(always)]
    pub fn refuser(&self, refuser: Refuser) -> &Rule {
        &self.rules[usize::from(refuser.0) % MAX_RULES]
    }

    #[inline(always)]
    pub fn rule(&self, only: RuleMask) -> &Rule {
        &self.rules[only.place()]
    }

    /// Each rule with its bit, in the policy's order.
    pub fn iter(&self) -> impl Iterator<Item = (RuleMask, &Rule)> {
        (0..MAX_RULES)
            .map(RuleMask::only)
            .filter(|&only| self.all.meets(only))
            .map(|only| (only, self.rule(only)))
    }
}
