//! The generic cell rate algorithm, which keeps a token bucket in one atomic integer.
//!
//! Time refills every bucket without a write to any. A TAT only ever rises, so no order of writes from
//! several CPUs can create credit.

use crate::{
    abi::{Atomic64, Charge, Meter, PACE_BITS},
    verifier::opaque,
};

/// The quanta that a bucket lacks for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall(pub u64);

impl Meter {
    /// Returns the virtual time at `now`. It stands still before the meter's origin.
    #[inline(always)]
    pub(super) fn virtual_time(&self, now: u64) -> u64 {
        let elapsed = now.saturating_sub(self.origin);
        self.base
            .wrapping_add(elapsed.wrapping_mul(self.whole))
            .wrapping_add(high_product(elapsed, self.fraction))
    }

    /// Returns the charge for `tokens` under a plain token bucket.
    #[inline(always)]
    pub fn charge(&self, now: u64, tokens: u64) -> Charge {
        let virtual_now = self.virtual_time(now);
        Charge {
            virtual_now,
            increment: tokens.wrapping_mul(self.token),
            max_tat: virtual_now.wrapping_add(self.burst),
        }
    }

    /// Returns nanoseconds in which a bucket with this shortfall surely gets no room.
    #[inline(always)]
    pub(crate) fn wait(&self, Shortfall(quanta): Shortfall) -> u64 {
        // The first quantum may be almost earned already.
        let whole_quanta = quanta.saturating_sub(1).min(1 << 23);
        (whole_quanta.wrapping_mul(self.pace) >> PACE_BITS).max(quanta.min(1))
    }
}

impl Charge {
    /// A charge that always has room, and changes nothing.
    pub(super) const FREE: Self = Self { virtual_now: 0, increment: 0, max_tat: u64::MAX };

    /// Returns the TAT that follows `tat` if the packet is admitted, or what the bucket lacks.
    #[inline(always)]
    pub fn next_tat(&self, tat: u64) -> Result<u64, Shortfall> {
        self.within_burst(tat.max(self.virtual_now).wrapping_add(self.increment))
    }

    /// Advances a TAT that CPUs share, and returns its new value. A packet that loses every
    /// `compare_exchange` is refused with a shortfall of zero.
    #[inline(always)]
    pub fn commit(&self, tat: &Atomic64) -> Result<u64, Shortfall> {
        let seen = tat.load();
        let next = self.next_tat(seen)?;
        if tat.compare_exchange(seen, next).is_ok() {
            return Ok(next);
        }
        match tat.bounded_add(self.virtual_now, self.increment, self.max_tat) {
            0 => Err(Shortfall(0)),
            next => self.within_burst(next),
        }
    }

    #[inline(always)]
    fn within_burst(&self, tat: u64) -> Result<u64, Shortfall> {
        if tat <= self.max_tat { Ok(tat) } else { Err(Shortfall(tat - self.max_tat)) }
    }
}

/// Returns the upper half of a 128-bit product, which BPF has no instruction for.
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
