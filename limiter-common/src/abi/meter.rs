//! A limit's rate and burst in fixed point. A reload reads the old program's meters to continue them.

use bytemuck::{Pod, Zeroable};

use super::MAX_RULES;
use crate::verifier::at;

/// The parameters of one limit, for the generic cell rate algorithm (GCRA).
///
/// GCRA keeps one number for each bucket: its theoretical arrival time (TAT), at which the bucket will
/// be full again. A packet adds an increment to the TAT, and is refused if that would put the TAT more
/// than a burst ahead of the present.
///
/// Here each limit tells time by its own *virtual time*: all the credit that it has ever earned, which
/// is `elapsed × rate`. The unit is the *quantum*, a fraction of a token. A new rate only changes how
/// fast virtual time runs, so every TAT keeps its meaning across a reload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Meter {
    /// The real time, in nanoseconds, at which virtual time was `base`.
    pub origin: u64,
    pub base: u64,
    /// `whole` and `fraction` are the quanta per nanosecond, in 64.64 fixed point. For a window
    /// algorithm, `whole` is instead the step that virtual time takes as each window opens.
    pub whole: u64,
    pub fraction: u64,
    /// The quanta in one packet, or in one byte.
    pub token: u64,
    /// The burst, in quanta.
    pub burst: u64,
    /// The nanoseconds per quantum, rounded down, with [`PACE_BITS`] fraction bits. It is under 2^40.
    pub pace: u64,

    // A plain token bucket reads none of the fields below.
    /// The least that virtual time counts as, so that a lease's larger burst starts out empty.
    pub floor: u64,
    /// The length of a window in nanoseconds, or zero if virtual time runs evenly.
    pub window: u64,
    /// The quanta of a parent's burst that its children may not borrow.
    pub headroom: u64,
    /// This is [`Meter::TOKEN_BUCKET`] or one of the constants beside it.
    pub algorithm: u32,
    /// The tokens that a packet, or a byte, costs.
    pub cost: u32,
    /// The number of TATs that each key has.
    pub sub_buckets: u32,
    /// The distance from one sub-bucket's cell to the next one's.
    pub stride: u32,
    /// The number of a sliding log's sub-buckets that may be in use at once.
    pub entries: u32,
    /// The low bits of time that a sliding window ignores, so that its product fits in 64 bits.
    pub coarseness: u32,
    /// The rule index of a child's parent.
    pub parent: u32,
    pub _reserved: [u32; 5],
}

/// The number of fraction bits in [`Meter::pace`].
pub const PACE_BITS: u32 = 8;

/// The most sub-buckets for one key, and so the longest sliding log. It is a power of two.
pub const MAX_SUB_BUCKETS: u32 = 32;

impl Meter {
    pub const TOKEN_BUCKET: u32 = 0;
    pub const LEAKY_BUCKET: u32 = 1;
    pub const FIXED_WINDOW: u32 = 2;
    pub const SLIDING_WINDOW: u32 = 3;
    pub const SLIDING_LOG: u32 = 4;
}

/// The meters of a policy, by rule index. They are apart from the tables because a reload adjusts them
/// after the program has been attached.
pub type Meters = [Meter; MAX_RULES];

/// A meter that expires, with the meter that then takes over without help from user space. A lease
/// gives way to its fallback, and a quota's period to the next period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ExpiringMeter {
    pub ends: u64,
    /// The lease that the two meters were made from. Only user space reads this.
    pub record: [u64; 7],
    pub during: Meter,
    pub after: Meter,
}

impl ExpiringMeter {
    /// Returns the meter that is in force at `now`.
    #[inline(always)]
    pub fn at(&self, now: u64) -> &Meter {
        if now < self.ends { &self.during } else { &self.after }
    }
}

/// A ring of one limit's expiring meters. User space fills the next element and then increments
/// `current`, so no packet reads a half-written meter.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Schedule {
    pub current: u64,
    pub _padding: [u64; 7],
    pub ring: [ExpiringMeter; Schedule::LEN],
}

impl Schedule {
    pub const LEN: usize = 4;

    #[inline(always)]
    pub fn latest(&self) -> &ExpiringMeter {
        at(&self.ring, self.current as usize)
    }
}
