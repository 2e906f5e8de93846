//! The first sequence number of a connection that XDP accepts only to say 429. Whoever returns it
//! has proved their address, so nothing need be kept until then.
//!
//! ```text
//!     31    30       6 5       0
//! | period | signature | refuser |
//! ```

use core::hash::Hasher;

use bytemuck::Zeroable;
use siphasher::sip::SipHasher13;

use crate::memory::Seconds;
use crate::packet::Packet;
use crate::word::Word;

const REFUSER: u32 = 0x3f;
/// A cookie holds for the period of its making and the next: one to two minutes.
const PERIOD_BITS: u32 = 6;

/// Who refused a packet: a rule, by its place, or the source's ban.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
pub struct Refuser(pub u8);

impl Refuser {
    pub const BAN: Self = Self(crate::rules::MAX_RULES as u8);
}

/// Callers see these signatures, so they have a key of their own and a hash made to be seen.
#[derive(Zeroable)]
#[repr(C)]
pub struct Cookies {
    key: [Word; 2],
    /// When the last one made runs out.
    in_use_until: Word,
}

impl Cookies {
    pub fn set_key(&self, random: [u64; 2]) {
        self.key
            .iter()
            .zip(random)
            .for_each(|(word, random)| word.set(random));
    }

    /// While this is false, no segment need be checked.
    #[inline(always)]
    pub fn are_in_use(&self, now: Seconds) -> bool {
        self.in_use_until.get() > now.0.into()
    }

    #[inline(always)]
    pub fn make(&self, syn: &Packet, refuser: Refuser, now: Seconds) -> u32 {
        let period = now.0 >> PERIOD_BITS;
        let until = u64::from(period + 2) << PERIOD_BITS;
        if self.in_use_until.get() != until {
            self.in_use_until.set(until);
        }
        self.sign(syn, syn.sequence, refuser, period)
    }

    /// Holds for a segment that starts right after the SYN and acknowledges only the cookie.
    #[inline(always)]
    pub fn check(&self, packet: &Packet, now: Seconds) -> Option<Refuser> {
        let (cookie, syn) = (
            packet.acknowledged.wrapping_sub(1),
            packet.sequence.wrapping_sub(1),
        );
        let refuser = Refuser((cookie & REFUSER) as u8);
        // The cookie's top bit says which of the two periods it is of.
        let latest = now.0 >> PERIOD_BITS;
        let period = latest.wrapping_sub((latest ^ cookie >> 31) & 1);
        (self.sign(packet, syn, refuser, period) == cookie).then_some(refuser)
    }

    #[inline(always)]
    fn sign(&self, packet: &Packet, syn: u32, refuser: Refuser, period: u32) -> u32 {
        let mut hasher = SipHasher13::new_with_keys(self.key[0].get(), self.key[1].get());
        let ports = u64::from(packet.source_port) << 16 | u64::from(packet.destination_port);
        hasher.write_u64(packet.source.high);
        hasher.write_u64(packet.source.low);
        hasher.write_u64(packet.destination.high);
        hasher.write_u64(packet.destination.low);
        hasher.write_u64(ports << 32 | u64::from(syn));
        hasher.write_u64(u64::from(period) << 8 | u64::from(refuser.0));
        period << 31 | (hasher.finish() as u32 >> 1) & !REFUSER | u32::from(refuser.0)
    }
}
