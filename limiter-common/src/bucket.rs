//! A token bucket in one word.
//!
//! Each limit has a *line*: all the credit it has ever earned, `now × rate`, in *quanta*, which
//! are fractions of a token. A bucket's word is a point on that line. At or under the line the
//! bucket is full, and the height above it is what has been spent. Time refills every bucket
//! without touching any, and a word never falls, so no order of writes can mint credit.

use bytemuck::{Pod, Zeroable};

use crate::{
    opaque::opaque,
    word::{Word, contend},
};

/// The longest that a dry bucket is believed dry without another look.
pub const LONGEST_WAIT_NS: u64 = 1_000_000;

/// Fraction bits in [`Meter::pace`].
pub const PACE_BITS: u32 = 8;

/// A limit's rate and burst, in quanta.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Meter {
    /// When the line stood at `base`. A new rate starts where the old one had got to.
    pub origin: u64,
    pub base: u64,
    /// Quanta per nanosecond, as 64.64 fixed point. For windows, `whole` is the leap between two.
    pub whole: u64,
    pub fraction: u64,
    /// Quanta in one packet, or in one byte.
    pub token: u64,
    pub burst: u64,
    /// Nanoseconds per quantum, rounded down; under 2^40.
    pub pace: u64,

    // A plain token bucket reads nothing below.
    /// The least that the level counts as, so that a burst that grows arrives empty.
    pub floor: u64,
    /// Nanoseconds. Zero for an even line.
    pub window: u64,
    /// The part of a parent's burst that is not for borrowing.
    pub headroom: u64,
    /// [`Meter::TOKEN_BUCKET`] or its like.
    pub algorithm: u32,
    /// What a packet, or a byte, weighs in tokens.
    pub cost: u32,
    /// The words that each key has.
    pub lanes: u32,
    /// From one lane's cell to the next's.
    pub stride: u32,
    /// How many of a log's lanes may be in use.
    pub entries: u32,
    /// The bits of time that a sliding window ignores, to keep its product in a word.
    pub coarseness: u32,
    /// A child's parent, by seat.
    pub parent: u32,
    pub _reserved: [u32; 5],
}

/// The quanta that a bucket lacks for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall(pub u64);

/// One packet's claim on a bucket, at one instant.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Charge {
    pub level: u64,
    pub cost: u64,
    pub ceiling: u64,
}

impl Meter {
    /// Where the line stands. A clock that reads before the origin earns nothing.
    #[inline(always)]
    pub(crate) fn line(&self, now: u64) -> u64 {
        let elapsed = now.saturating_sub(self.origin);
        self.base
            .wrapping_add(elapsed.wrapping_mul(self.whole))
            .wrapping_add(high_product(elapsed, self.fraction))
    }

    /// A plain token bucket's [`stake`](Self::stake).
    #[inline(always)]
    pub fn charge(&self, now: u64, tokens: u64) -> Charge {
        let level = self.line(now);
        Charge {
            level,
            cost: tokens.wrapping_mul(self.token),
            ceiling: level.wrapping_add(self.burst),
        }
    }

    /// Nanoseconds for which a bucket that lacks this much surely stays dry.
    #[inline(always)]
    pub fn wait(&self, Shortfall(quanta): Shortfall) -> u64 {
        // The first quantum may be all but earned already.
        let whole_quanta = quanta.saturating_sub(1).min(1 << 23);
        (whole_quanta.wrapping_mul(self.pace) >> PACE_BITS).clamp(quanta.min(1), LONGEST_WAIT_NS)
    }
}

impl Charge {
    /// Always has room, and changes nothing.
    pub const FREE: Self = Self { level: 0, cost: 0, ceiling: u64::MAX };

    /// The word that a bucket holds after paying.
    #[inline(always)]
    pub fn on(&self, word: u64) -> Result<u64, Shortfall> {
        self.within_burst(word.max(self.level).wrapping_add(self.cost))
    }

    /// Pays from a shared bucket. A packet that loses every swap is refused, short of nothing.
    #[inline(always)]
    pub fn pay(&self, bucket: &Word) -> Result<u64, Shortfall> {
        let seen = bucket.load();
        let paid = self.on(seen)?;
        if bucket.swap(seen, paid).is_ok() {
            return Ok(paid);
        }
        match contend(bucket, self.level, self.cost, self.ceiling) {
            0 => Err(Shortfall(0)),
            paid => self.within_burst(paid),
        }
    }

    #[inline(always)]
    fn within_burst(&self, paid: u64) -> Result<u64, Shortfall> {
        if paid <= self.ceiling { Ok(paid) } else { Err(Shortfall(paid - self.ceiling)) }
    }
}

/// The upper half of a 128-bit product, which BPF has no instruction for.
#[inline(always)]
fn high_product(a: u64, b: u64) -> u64 {
    const LOW: u64 = u32::MAX as u64;
    // The optimiser knows this idiom, and would turn it into a call to a library that BPF lacks.
    let lowest = opaque((((a & LOW) * (b & LOW)) >> 32) as usize) as u64;
    let middle = (a >> 32) * (b & LOW) + lowest;
    let carry = ((a & LOW) * (b >> 32) + (middle & LOW)) >> 32;
    (a >> 32) * (b >> 32) + (middle >> 32) + carry
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_high_product_equals_wide_multiplication() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut number = || match rng.u8(..4) {
            0 => u64::MAX - rng.u64(..3),
            _ => rng.u64(..) >> rng.u32(..64),
        };
        for _ in 0..100_000 {
            let (a, b) = (number(), number());
            assert_eq!(u128::from(high_product(a, b)), (u128::from(a) * u128::from(b)) >> 64);
        }
    }
}
