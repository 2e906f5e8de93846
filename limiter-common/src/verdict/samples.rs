//! A sample of the packets, for `top`, the refusal log and `advise`.
//!
//! The ring overwrites itself and readers take nothing out, so any number of them can follow it,
//! and the packet path costs the same with or without them.

use bytemuck::{Pod, Zeroable};

use crate::address::Address;
use crate::gcra::Ticks;
use crate::hash::Hash;
use crate::packet::PAYLOAD_BYTES;
use crate::word::{Atomics, Word};

pub const RING_SAMPLES: u64 = 1 << 15;
/// Each second a CPU samples this many packets one for one, then as many at one in four, then at
/// one in sixteen, and so on: about 7,000 samples for ten million packets.
const SAMPLES_A_STEP: u64 = 1024;
const WINDOW: Ticks = Ticks::from_nanos(1_000_000_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub at: Ticks,
    pub source: Address,
    pub destination: Address,
    /// The first bytes after the UDP or TCP header, and zeros past `payload_bytes`.
    pub payload: [u8; PAYLOAD_BYTES],
    /// How many packets this one stands for.
    pub weight: u32,
    /// Of the whole frame.
    pub bytes: u32,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u8,
    /// An index of [`Traffic::ALL`](crate::traffic::Traffic::ALL).
    pub traffic: u8,
    /// An index of [`Reason::ALL`](super::Reason::ALL).
    pub reason: u8,
    /// The table slot of the rule that refused it, or would have.
    pub table_slot: u8,
    /// Of the IP packet.
    pub length: u16,
    pub tcp_window: u16,
    pub tcp_flags: u8,
    pub tcp_header_bytes: u8,
    pub ttl: u8,
    /// An index of [`Fragment::ALL`](crate::packet::Fragment::ALL).
    pub fragment: u8,
    /// How many bytes of `payload` the packet has.
    pub payload_bytes: u8,
    /// Zero for a stranger, or one more than the source's [`Rank`](crate::flows::known::Rank).
    pub rank: u8,
    /// Nonzero if automatic rules leave it alone, as they do the later fragments of a reply.
    pub is_exempt: u8,
    pub unused: [u8; 5],
}

const SAMPLE_WORDS: usize = size_of::<Sample>() / 8;

/// One CPU's choice of packets.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sampler {
    skip: u64,
    window_ends: Ticks,
    taken: u64,
}

impl Sampler {
    /// Passes over a packet, unless it is due. `now` may be early: that only delays the start of a
    /// window.
    #[inline(always)]
    pub fn skips(&mut self, now: Ticks) -> bool {
        let skips = self.skip != 0 && now <= self.window_ends;
        if skips {
            self.skip -= 1;
        }
        skips
    }

    /// Takes the packet that was due, and gives its weight.
    #[inline(always)]
    pub fn take(&mut self, now: Ticks) -> u32 {
        if now > self.window_ends {
            (self.window_ends, self.taken) = (Ticks(now.0 + WINDOW.0), 0);
        }
        let stride = |taken: u64| 1u32 << (2 * (taken / SAMPLES_A_STEP % 16));
        let weight = stride(self.taken);
        self.taken += 1;
        // A fixed stride would see only one of two alternating senders.
        self.skip = Hash::of(now.0).below(2 * stride(self.taken) - 1).into();
        weight
    }
}

#[derive(Zeroable)]
#[repr(C)]
pub struct SampleRing {
    written: Word,
    places: [Place; RING_SAMPLES as usize],
}

#[derive(Zeroable)]
#[repr(C)]
struct Place {
    /// One more than the number of the sample here; zero while it is being written.
    stamp: Word,
    words: [Word; SAMPLE_WORDS],
}

impl SampleRing {
    #[inline(always)]
    pub fn push<A: Atomics>(&self, sample: Sample) {
        let number = A::fetch_add(&self.written, 1);
        let place = &self.places[(number % RING_SAMPLES) as usize];
        // The atomic operations order the plain stores between them.
        A::compare_swap(&place.stamp, place.stamp.get(), 0);
        let words: [u64; SAMPLE_WORDS] = bytemuck::must_cast(sample);
        for (word, value) in place.words.iter().zip(words) {
            word.set(value);
        }
        A::compare_swap(&place.stamp, 0, number + 1);
    }

    /// The number that the next sample will get.
    pub fn written(&self) -> u64 {
        self.written.get()
    }

    /// `None` if that sample is overwritten, or still being written.
    pub fn get(&self, number: u64) -> Option<Sample> {
        let place = &self.places[(number % RING_SAMPLES) as usize];
        let before = place.stamp.get();
        let words = place.words.each_ref().map(Word::get);
        (before == number + 1 && place.stamp.get() == before).then(|| bytemuck::must_cast(words))
    }
}
