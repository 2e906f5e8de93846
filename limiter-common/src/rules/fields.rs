//! Finds the rules that a packet's fields match. Each value of each field has a mask of the rules
//! that it satisfies, so the cost is that of the fields, however many rules there are.

use core::hint::{black_box, cold_path};

use bytemuck::{Pod, Zeroable};

use super::tree::{self, Root, Trees};
use crate::address::Address;
use crate::packet::{Fields, Frame, Kind, PAYLOAD_BYTES, Packet, Payload};
use crate::rule_mask::{MAX_RULES, RuleMask};

/// How many different sets of rules the addresses, or the ports and lengths, can fall in.
pub const MAX_CLASSES: usize = 1 << 14;
pub const MAX_PATTERNS: usize = PATTERN_WORDS * MAX_RULES;
const PATTERN_WORDS: usize = 2;

/// A bit for each payload pattern.
pub type Patterns = [RuleMask; PATTERN_WORDS];
/// For each value of a 16-bit field, an index of [`FieldTables::classes`].
pub type Classes = [u16; 1 << 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FieldTables {
    /// Differs from that of any tables before them, and is not zero.
    pub id: u64,
    /// The rules that look at the destination address, at the payload, and at other IP or TCP fields.
    pub uses_destination: RuleMask,
    pub uses_payload: RuleMask,
    pub uses_headers: RuleMask,
    /// The rules that match only with one of their patterns, and only TCP.
    pub needs_pattern: RuleMask,
    pub needs_tcp: RuleMask,
    /// The destinations' tree, by [`Family`](crate::address::Family), and its slot.
    pub roots: [Root; 2],
    pub tree_slot: u32,
    /// How many bytes the longest pattern looks at.
    pub pattern_bytes: u32,
    /// By [`Fragment`](crate::packet::Fragment).
    pub by_fragment: [RuleMask; 4],
    pub by_protocol: [RuleMask; 256],
    pub by_ttl: [RuleMask; 256],
    /// Without the two ECN bits.
    pub by_tcp_flags: [RuleMask; 64],
    pub by_tcp_header: [RuleMask; 64],
    /// The patterns that fit in a payload of each length, and that accept each byte at each place.
    pub by_payload_length: [Patterns; 2 * PAYLOAD_BYTES],
    pub by_payload_byte: [[Patterns; 256]; PAYLOAD_BYTES],
    /// For each byte of [`Patterns`], the rules that its patterns satisfy, and that they except.
    pub by_patterns: [[[[RuleMask; 2]; 256]; 8]; PATTERN_WORDS],
    pub by_destination: [RuleMask; MAX_CLASSES],
    pub classes: [RuleMask; MAX_CLASSES],
    /// For TCP, then for UDP.
    pub by_port: [Classes; 2],
    pub by_source_port: [Classes; 2],
    pub by_length: Classes,
    pub by_tcp_window: Classes,
}

/// One CPU's last search of the destinations. A flood seldom has more than one.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct LastDestination {
    of: u64,
    address: Address,
    rules: RuleMask,
}

/// Linux 6.1 forgets that a byte swap gives only 16 bits, until they have been through memory.
#[inline(always)]
pub fn bounded(value: u16) -> u16 {
    black_box(value)
}

impl FieldTables {
    #[inline(always)]
    fn class(&self, classes: &Classes, value: u16) -> RuleMask {
        self.classes[usize::from(classes[usize::from(value)]) % MAX_CLASSES]
    }

    #[inline(always)]
    pub fn by_ports(&self, packet: &Packet) -> RuleMask {
        // TCP's number is even, and UDP's odd.
        let protocol = usize::from(packet.protocol & 1);
        self.class(&self.by_port[protocol], packet.destination_port)
            & self.class(&self.by_source_port[protocol], packet.source_port)
    }

    /// Those of `rules` that the packet matches on all but its source, kind and ports.
    #[inline(always)]
    pub fn narrow<F: Frame + ?Sized>(
        &self,
        trees: &impl Trees,
        frame: &F,
        packet: &Packet,
        last: &mut LastDestination,
        mut rules: RuleMask,
    ) -> RuleMask {
        let fields = &Fields::read(frame, packet);
        // Whatever hides its transport header may be evading a rule that looks there.
        let is_out_of_sight = matches!(packet.kind, Kind::HiddenL4 | Kind::LaterFragment);
        if rules.meets(self.uses_headers) {
            rules = rules
                & self.by_protocol[usize::from(packet.protocol)]
                & self.by_ttl[usize::from(packet.ttl)]
                & self.by_fragment[fields.fragment as usize]
                & self.class(&self.by_length, bounded(fields.length));
            if packet.kind == Kind::Tcp {
                rules = rules
                    & self.by_tcp_flags[usize::from(packet.tcp_flags.0) % 64]
                    & self.by_tcp_header[usize::from(packet.tcp_header_bytes) % 64]
                    & self.class(&self.by_tcp_window, bounded(fields.tcp_window));
            } else if !is_out_of_sight {
                rules = rules & !self.needs_tcp;
            }
        }
        if rules.meets(self.uses_payload) && !is_out_of_sight {
            rules = rules & self.by_payload(&Payload::read(frame, packet, fields));
        }
        if rules.meets(self.uses_destination) {
            if last.address != packet.destination || last.of != self.id {
                cold_path();
                let (family, address) = (packet.family, packet.destination);
                let root = self.roots[family as usize % 2];
                let class = tree::find(trees, self.tree_slot, root, family, address).unwrap_or(0);
                *last = LastDestination {
                    of: self.id,
                    address,
                    rules: self.by_destination[class as usize % MAX_CLASSES],
                };
            }
            rules = rules & last.rules;
        }
        rules
    }

    #[inline(always)]
    fn by_payload(&self, payload: &Payload) -> RuleMask {
        let mut patterns = self.by_payload_length[usize::from(payload.length) % 32];
        for start in [0, 4, 8, 12] {
            if self.pattern_bytes as usize <= start || (patterns[0] | patterns[1]).is_empty() {
                break;
            }
            for at in start..start + 4 {
                let [low, high] = self.by_payload_byte[at][usize::from(payload.bytes[at])];
                patterns = [patterns[0] & low, patterns[1] & high];
            }
        }
        let (mut satisfied, mut excepted) = (!self.needs_pattern, RuleMask::NONE);
        for (patterns, by_patterns) in patterns.into_iter().zip(&self.by_patterns) {
            let mut rest = patterns.0;
            for by_eight in by_patterns {
                if rest == 0 {
                    break;
                }
                let [only, except] = by_eight[usize::from(rest as u8)];
                (satisfied, excepted, rest) = (satisfied | only, excepted | except, rest >> 8);
            }
        }
        satisfied & !excepted
    }
}
