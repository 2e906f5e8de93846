//! The one word that selects the rules, lists and live entries for a packet.
//!
//! ```text
//!  63            32 31       16 15        0
//! | deadline       | on trial  | confirmed |
//! ```
//!
//! The deadline is the high half of a time in ticks (steps of 67 ms), or zero if no change is on
//! trial. Past it the confirmed selection holds again, so an undo needs no process.

use bytemuck::{Pod, Zeroable};

use crate::gcra::Ticks;
use crate::word::Word;

/// Room for what is confirmed and what is on trial, and for the successor of each.
pub const SLOTS: u32 = 4;
/// A rule set's lists are in the tree slot of the same number. Recent live entries come after
/// them, then archived ones, and then the two overlays.
pub const TREE_SLOTS: u32 = 3 * SLOTS + 2;
/// The policies, one that is always empty, and the two overlays.
pub const RULE_SETS: u32 = SLOTS + 3;
pub const FIRST_OVERLAY: u32 = SLOTS + 1;
pub const FIRST_OVERLAY_TREE: u32 = 3 * SLOTS;
/// How many interfaces a change on trial can add, or remove.
pub const MAX_EXEMPT: usize = 16;

/// ```text
///      10       9    8         7        6       5      4   3       2      1   0
/// | archive | archive slot | exempt | observe | live | live slot | rules | rule slot |
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Selection(u16);

impl Selection {
    const RULES: u16 = SLOTS as u16;
    const LIVE: u16 = 1 << 5;
    const OBSERVE: u16 = 1 << 6;
    const EXEMPTS: u16 = 1 << 7;
    const ARCHIVE: u16 = 1 << 10;

    pub fn new(rule_slot: Option<u32>, live_slot: Option<u32>) -> Self {
        let rules = rule_slot.map_or(0, |slot| Self::RULES | (slot % SLOTS) as u16);
        let live = live_slot.map_or(0, |slot| Self::LIVE | ((slot % SLOTS) as u16) << 3);
        Self(rules | live)
    }

    /// An archive counts only beside a live slot.
    pub fn with_archive(self, slot: u32) -> Self {
        Self(self.0 | Self::ARCHIVE | ((slot % SLOTS) as u16) << 8)
    }

    pub fn observing(self, observe: bool) -> Self {
        Self(self.0 & !Self::OBSERVE | if observe { Self::OBSERVE } else { 0 })
    }

    /// `None` refuses nothing.
    #[inline(always)]
    pub fn rule_slot(self) -> Option<u32> {
        (self.0 & Self::RULES != 0).then_some(u32::from(self.0) % SLOTS)
    }

    /// The rule slot or, without one, [`SLOTS`], where the rule set is always empty.
    #[inline(always)]
    pub fn rules_or_none(self) -> u32 {
        (u32::from(self.0) % (2 * SLOTS)) ^ SLOTS
    }

    /// The tree slot of the bans and the recent live entries, if there are any entries.
    #[inline(always)]
    pub fn live_slot(self) -> Option<u32> {
        (self.0 & Self::LIVE != 0).then_some(SLOTS + u32::from(self.0 >> 3) % SLOTS)
    }

    /// The tree slot of the older allow and deny entries, if there are so many.
    #[inline(always)]
    pub fn archive_slot(self) -> Option<u32> {
        (self.0 & Self::ARCHIVE != 0).then_some(2 * SLOTS + u32::from(self.0 >> 8) % SLOTS)
    }

    /// The panic switch.
    #[inline(always)]
    pub fn observes(self) -> bool {
        self.0 & Self::OBSERVE != 0
    }
}

/// A selection, and the interfaces that carry the program but are not its to limit.
#[derive(Clone, Copy, Debug)]
pub struct Side<'a> {
    pub selection: Selection,
    pub exempt: &'a [u32],
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Generation {
    word: Word,
    /// How often it has been published.
    changes: Word,
    /// Interface indexes, for the confirmed side and the one on trial.
    exempt: [[Word; MAX_EXEMPT]; 2],
}

impl Generation {
    /// The selection in force for a packet that came in on `interface`.
    #[inline(always)]
    pub fn select(
        &self,
        now: impl FnOnce() -> Ticks,
        interface: impl FnOnce() -> u32,
    ) -> Selection {
        let word = self.word.get();
        if word >> 32 == 0 {
            return Selection(word as u16);
        }
        core::hint::cold_path();
        let on_trial = now().0 >> 32 < word >> 32;
        let (selection, exempt) = match on_trial {
            true => (Selection((word >> 16) as u16), &self.exempt[1]),
            false => (Selection(word as u16), &self.exempt[0]),
        };
        if selection.0 & Selection::EXEMPTS != 0 {
            let interface = u64::from(interface());
            if exempt.iter().any(|exempt| exempt.get() == interface) {
                return Selection::default();
            }
        }
        selection
    }

    /// Tells `selection` from any earlier one that named the same slots.
    #[inline(always)]
    pub fn version(&self, selection: Selection) -> u64 {
        self.changes.get() << 16 | u64::from(selection.0)
    }

    /// The confirmed selection and the one on trial, whether or not its deadline has passed.
    pub fn selections(&self) -> [Selection; 2] {
        let word = self.word.get();
        [Selection(word as u16), Selection((word >> 16) as u16)]
    }

    /// Switches every CPU over in one store. A side exempts at most [`MAX_EXEMPT`] interfaces.
    pub fn publish(&self, confirmed: Side<'_>, trial: Option<(Side<'_>, Ticks)>) {
        let bits = |index: usize, side: Side<'_>| {
            for (place, word) in self.exempt[index].iter().enumerate() {
                word.set(side.exempt.get(place).copied().unwrap_or(0).into());
            }
            let exempts = if side.exempt.is_empty() {
                0
            } else {
                Selection::EXEMPTS
            };
            u64::from(side.selection.0 | exempts)
        };
        let trial = trial.map_or(0, |(side, deadline)| {
            (deadline.0 >> 32).max(1) << 32 | bits(1, side) << 16
        });
        self.changes.set(self.changes.get() + 1);
        self.word.set(trial | bits(0, confirmed));
    }

    /// Throws the panic switch on both sides, and changes nothing else.
    #[cfg(not(target_arch = "bpf"))]
    pub fn observe(&self) {
        let both = u64::from(Selection::OBSERVE) << 16 | u64::from(Selection::OBSERVE);
        self.word.set_bits(both);
    }
}
