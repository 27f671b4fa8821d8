//! A few packets from every tick, kept for whoever wants to look.
//!
//! Each CPU overwrites a ring of its own, and readers only read it. So any number of them cost
//! the packets nothing, and there is nothing to switch on. A sample carries the number of packets
//! that it stands for, and passed and refused packets are sampled apart, so that a flood does not
//! hide the traffic beside it.

use bytemuck::{Pod, Zeroable};

use crate::{
    decide::{Action, Reason, Verdict},
    opaque::at_mut,
    packet::Packet,
    word::Word,
};

pub const RING: usize = 512;
/// The bytes kept from the start of a refused frame.
pub const SNAP: usize = 144;
/// The samples aimed for in a tick of steady traffic.
const PER_TICK: u64 = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    /// Monotonic nanoseconds.
    pub time: u64,
    pub weight: u64,
    /// As [`Verdict::packed`].
    verdict: u64,
    pub interface: u32,
    _padding: u32,
    /// How much of `head` is filled.
    pub captured: u64,
    /// Holds only the length for a frame that was exempt or malformed.
    pub packet: Packet,
    pub head: [u8; SNAP],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Pace {
    /// Packets still to skip.
    countdown: u64,
    tick: u64,
    /// What `countdown` started from.
    gap: u64,
    /// Packets in this tick, and in the last one.
    seen: u64,
    seen_before: u64,
    /// Packets that no sample stands for yet.
    unclaimed: u64,
    _reserved: [u64; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Samples {
    paces: [Pace; 2],
    /// All samples ever written. The next goes to this index, modulo [`RING`].
    pub written: u64,
    _reserved: [u64; 7],
    pub ring: [Sample; RING],
}

const _: () = assert!(size_of::<Sample>() == 256);

impl Samples {
    /// Counts a packet, and tells whether it is one to [`take`](Self::take).
    #[inline(always)]
    pub fn is_due(&mut self, refused: bool, tick: u64) -> bool {
        let pace = &mut self.paces[usize::from(refused)];
        if pace.countdown == 0 || pace.tick != tick {
            return true;
        }
        pace.countdown -= 1;
        false
    }

    /// `fill` adds what the packed verdict does not say. The gaps are `random`, so that no rhythm in the
    /// traffic can fall between them.
    #[inline(always)]
    pub fn take(&mut self, verdict: u64, tick: u64, random: u32, fill: impl FnOnce(&mut Sample)) {
        let pace = at_mut(&mut self.paces, usize::from(is_refusal(verdict)));
        let since = pace.gap.wrapping_sub(pace.countdown).wrapping_add(1);
        // A gap that a new tick cut short held other traffic, perhaps from before a long pause. It
        // is spread over the next samples, so that no one packet takes the blame for it.
        let share = pace.unclaimed.min(since);
        let (weight, unclaimed) = if pace.tick == tick {
            (since + share, pace.unclaimed - share)
        } else {
            (1, since - 1)
        };
        pace.unclaimed = unclaimed;
        pace.seen = pace.seen.wrapping_add(since);
        if pace.tick != tick {
            pace.seen_before = if tick.wrapping_sub(pace.tick) == 1 { pace.seen } else { 0 };
            (pace.tick, pace.seen) = (tick, 0);
        }
        let longest = pace.seen.max(pace.seen_before) / (PER_TICK / 2);
        pace.gap = longest.wrapping_mul(random.into()) >> 32;
        pace.countdown = pace.gap;

        let written = self.written;
        let sample = at_mut(&mut self.ring, written as usize);
        (sample.weight, sample.verdict) = (weight, verdict);
        fill(sample);
        // An atomic, for its ordering: a reader that sees the count sees the sample.
        let _ = Word::of(&mut self.written).swap(written, written.wrapping_add(1));
    }
}

impl Verdict {
    /// The action, the reason above it, and the slot in the upper half.
    #[inline(always)]
    pub fn packed(self) -> u64 {
        let reason = match self.reason {
            Reason::Exempt => 0,
            Reason::Admitted => 1,
            Reason::Allowed(_) => 2,
            Reason::Malformed => 3,
            Reason::Denied(_) => 4,
            Reason::Limited(_) => 5,
            Reason::Banned => 6,
            Reason::BannedBy(_) => 7,
            Reason::Challenged(_) => 8,
        };
        self.action as u64 | reason << 8 | u64::from(self.reason.slot().unwrap_or(0)) << 32
    }
}

#[inline(always)]
pub fn is_refusal(packed: u64) -> bool {
    packed as u8 != Action::Pass as u8
}

impl Sample {
    pub fn verdict(&self) -> Verdict {
        use Reason::*;
        let (action, reason, slot) =
            (self.verdict as u8, (self.verdict >> 8) as u8, (self.verdict >> 32) as u32);
        let reasons = [
            Exempt,
            Admitted,
            Allowed(slot),
            Malformed,
            Denied(slot),
            Limited(slot),
            Banned,
            BannedBy(slot),
            Challenged(slot),
        ];
        let actions = [Action::Pass, Action::Drop, Action::WouldDrop];
        Verdict {
            action: actions[usize::from(action) % actions.len()],
            reason: reasons[usize::from(reason) % reasons.len()],
        }
    }
}
