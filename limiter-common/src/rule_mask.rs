//! Sets of packet rules.

use core::ops::{BitAnd, BitOr, BitOrAssign, Not};

use bytemuck::{Pod, Zeroable};

pub const MAX_RULES: usize = 64;

/// A bit for each rule, in the policy's order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct RuleMask(pub u64);

impl RuleMask {
    pub const NONE: Self = Self(0);

    pub const fn only(rule: usize) -> Self {
        Self(1 << rule)
    }

    #[inline(always)]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub const fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub const fn when(self, holds: bool) -> Self {
        if holds { self } else { Self::NONE }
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
        (self.0.wrapping_mul(0x03f7_9d71_b4cb_0a89) >> 58) as usize
    }
}

impl BitAnd for RuleMask {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for RuleMask {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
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

/// What refused a packet: a rule, by its [place](RuleMask::place), or the source's ban.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Refuser(pub u8);

impl Refuser {
    pub const BAN: Self = Self(MAX_RULES as u8);
    /// Of a packet that passes.
    pub const NONE: Self = Self::BAN;
    const OVERLAY: u8 = 0x80;

    #[inline(always)]
    pub const fn rule(only: RuleMask) -> Self {
        Self(only.place() as u8)
    }

    #[inline(always)]
    pub const fn overlay(only: RuleMask) -> Self {
        Self(Self::OVERLAY | only.place() as u8)
    }

    /// Whether it is an automatic rule.
    #[inline(always)]
    pub const fn is_overlay(self) -> bool {
        self.0 & Self::OVERLAY != 0
    }

    /// The rule's index in its policy, or in the overlay.
    pub fn index(self) -> Option<usize> {
        (0..MAX_RULES).find(|&index| RuleMask::only(index).place() as u8 == self.0 & !Self::OVERLAY)
    }
}
