//! Carries flows and buckets over from the first layout of the maps.

use std::mem::offset_of;

use aya::maps::{ArrayOfMaps, Map, MapData};
use bytemuck::{Pod, Zeroable, bytes_of};
use limiter_common::address::Address;
use limiter_common::flows::{CoarseTime, FlowMaps, Port};
use limiter_common::gcra::Gcra;
use limiter_common::hash::Keys;
use limiter_common::packet::UDP;
use limiter_common::rules::{Maps, Rule};
use limiter_common::word::Word;

use super::mapped::{Copied, Mapped, Shareable};
use super::{Kernel, Pins};

/// Records had today's form and hash, in sets of four.
type Records<const SETS: usize> = [[Word; 4]; SETS];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rule1 {
    gcra: Gcra,
    key_masks: [Address; 2],
    table_slot: u32,
    sets: u32,
    _flags: u64,
    name: [u8; 64],
    _digest_and_counts: [u64; 6],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RuleSet1 {
    _masks: [u64; 8],
    rules: [Rule1; 32],
    _digest_and_tables: [u32; 8 + (1 << 14) + (2 << 16)],
}

#[repr(C)]
pub struct Layout1 {
    /// Its low two bits are the slot of the confirmed rules.
    selection: Word,
    _exempt: [Word; 32],
    epoch_and_secret: [Word; 6],
    _settings: [Word; 3],
    cookie_key: [Word; 2],
    _budgets_and_fragments: [Word; 196 + (1 << 16)],
    /// Zero, one for a client's port, or the time until which it is served.
    udp_ports: [Word; 1 << 16],
    _protocols_and_requests: [Word; (1 << 8) + (1 << 15)],
    conversations: Records<{ 1 << 16 }>,
    _exchanges: Records<{ 1 << 16 }>,
    handshakes: Records<{ 1 << 16 }>,
    established: Records<{ 1 << 18 }>,
    _intercepted: Records<{ 1 << 15 }>,
    known: Records<{ 1 << 17 }>,
    hints: [Word; 1 << 13],
    _samples: [Word; 1 + (6 << 15)],
}

// SAFETY: it is `repr(C)` and holds nothing but words.
unsafe impl Shareable for Layout1 {}

impl Layout1 {
    pub fn open(pins: &Pins) -> Option<Mapped<Self>> {
        let is_whole = pins.join("maps-v1/ready").exists();
        let map = Pins::open(&pins.join("maps-v1/SHARED")).ok();
        Mapped::new(&map.filter(|_| is_whole)?).ok()
    }

    /// As [`Keys::set`] takes them.
    pub fn keys(&self) -> [u64; 8] {
        let mut words = self.epoch_and_secret.iter().chain(&self.cookie_key);
        std::array::from_fn(|_| words.next().map_or(0, Word::get))
    }

    /// The table of the old rule that had this one's name and numbers. Buckets had today's form and
    /// hash, so both programs can use it until the old one is replaced.
    pub fn table_of(kernel: &Kernel, rule: &Rule) -> Option<MapData> {
        let older = Self::open(&kernel.pins)?;
        if older[0].keys() != kernel.shared().keys.get() || rule.has(Rule::PER_TARGET) {
            return None;
        }
        let map = |name| Pins::open(&kernel.pins.join("maps-v1").join(name)).ok();
        let set = Copied::<RuleSet1>::new(&map("RULES")?).ok()?.read(
            older[0].selection.get() as usize % 4,
            offset_of!(RuleSet1, _digest_and_tables),
        );
        let same = set.rules.iter().find(|old| {
            (old.name, old.key_masks, old.sets) == (rule.label.name, rule.key_masks, rule.sets)
                && bytes_of(&old.gcra) == bytes_of(&rule.gcra)
        })?;
        let tables: ArrayOfMaps<_, MapData> = Map::ArrayOfMaps(map("TABLES")?).try_into().ok()?;
        tables.get(&same.table_slot, 0).ok()
    }

    /// It may be done again, for what the old programs have learned since.
    pub fn merge_into<M: FlowMaps>(&self, flows: &M, now: CoarseTime) {
        if Keys::get(flows.keys()) != self.keys() {
            return;
        }
        let (connections, callers) = (flows.connections(), flows.callers());
        connections.handshakes.merge(&self.handshakes, now);
        connections.established.merge(&self.established, now);
        flows.conversations().begun.merge(&self.conversations, now);
        // They take the lower rank, until their connections next send.
        callers.records.merge(&self.known, now);
        for (new, old) in callers.hints.iter().zip(&self.hints) {
            if new.get() == 0 || (new.get() ^ old.get()) >> 48 == 0 {
                new.set_bits(old.get());
            }
        }
        for (number, old) in (0..=u16::MAX).zip(&self.udp_ports) {
            let port = flows.ports().get(UDP, number);
            match old.get() {
                0 => {}
                1 => port.flag::<M>(Port::CLIENT),
                until => port.serve::<M>(CoarseTime(until as u32)),
            }
        }
    }
}
