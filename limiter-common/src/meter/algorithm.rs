//! Expresses every algorithm as a GCRA charge on one of a key's TATs.
//!
//! | Algorithm | Virtual time | Sub-buckets for each key |
//! |---|---|---|
//! | Token bucket | It runs evenly. | One |
//! | Leaky bucket | It runs evenly, and a packet is admitted only once the TAT has passed. | One |
//! | Fixed window | It jumps past every TAT as a window opens. | One |
//! | Sliding window | It jumps in the same way. | One for even windows and one for odd windows |
//! | Sliding log | It earns one packet in each period. | One for each packet in the log |
//!
//! A sub-bucket is stored as a bucket of its own. All that holds for a token bucket across CPUs,
//! evictions and reloads therefore holds for the other algorithms too.

use crate::{
    abi::{Charge, MAX_SUB_BUCKETS, Meter},
    verifier::{branchless_min, opaque},
};

/// A charge, and the sub-bucket that it goes to.
#[derive(Clone, Copy, Debug)]
pub struct SubBucketCharge {
    pub sub_bucket: u32,
    pub charge: Charge,
    /// The real time before which a window makes no more room. It is zero for other algorithms.
    pub no_room_until: u64,
}

/// The TATs of a full bucket and of an empty one, at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub virtual_now: u64,
    pub max_tat: u64,
}

impl Meter {
    /// Returns the number of whole windows since the origin, and the time into the present one. A
    /// window may have opened before the clock's zero, so the origin counts as signed.
    #[inline(always)]
    fn windows(&self, now: u64) -> (u64, u64) {
        let (elapsed, window) = ((now.wrapping_sub(self.origin) as i64).max(0) as u64, self.window);
        (elapsed / window.max(1), elapsed % window.max(1))
    }

    /// Returns the time at which the present window closes.
    #[inline(always)]
    pub fn window_end(&self, now: u64) -> u64 {
        self.origin.wrapping_add(self.windows(now).0.wrapping_add(1).wrapping_mul(self.window))
    }

    #[inline(always)]
    pub fn bounds(&self, now: u64) -> Bounds {
        self.bounds_at(match self.window {
            0 => self.virtual_time(now),
            _ => self.base.wrapping_add(self.windows(now).0.wrapping_mul(self.whole)),
        })
    }

    /// A lease's virtual time can start below zero, where it wraps, so this applies the meter's floor.
    #[inline(always)]
    fn bounds_at(&self, virtual_time: u64) -> Bounds {
        let max_tat = virtual_time.wrapping_add(self.burst);
        Bounds { virtual_now: max_tat.saturating_sub(self.burst).max(self.floor), max_tat }
    }

    /// Does what [`charge`](Self::charge) does, for a token bucket whose rate may be leased.
    #[inline(always)]
    pub(super) fn charge_with_floor(&self, now: u64, tokens: u64) -> Charge {
        let Bounds { virtual_now, max_tat } = self.bounds_at(self.virtual_time(now));
        Charge { virtual_now, increment: tokens.wrapping_mul(self.token), max_tat }
    }

    /// Returns the TAT at or below which a sub-bucket has no bearing on a charge at `now`.
    #[inline(always)]
    pub fn unused_below(&self, now: u64) -> u64 {
        let previous_window = if self.algorithm == Self::SLIDING_WINDOW { self.whole } else { 0 };
        self.bounds(now).virtual_now.wrapping_sub(previous_window)
    }

    /// Returns the charge for `tokens` under any algorithm. `tat_of` reads one of the key's sub-buckets.
    #[inline(always)]
    pub fn charge_sub_bucket(
        &self,
        now: u64,
        tokens: u64,
        mut tat_of: impl FnMut(u32) -> u64,
    ) -> SubBucketCharge {
        let Bounds { virtual_now, max_tat } = self.bounds(now);
        let mut charge =
            Charge { virtual_now, increment: tokens.wrapping_mul(self.token), max_tat };
        let (mut sub_bucket, mut no_room_until) = (0, 0);
        match self.algorithm {
            Self::LEAKY_BUCKET => charge.max_tat = virtual_now.wrapping_add(charge.increment),
            Self::FIXED_WINDOW => no_room_until = self.window_end(now),
            Self::SLIDING_WINDOW => {
                sub_bucket = (virtual_now / self.whole.max(1)) as u32 & 1;
                let previous_start = virtual_now.wrapping_sub(self.whole);
                let previous_count = tat_of(sub_bucket ^ 1).saturating_sub(previous_start);
                let (weight, until) =
                    self.previous_window_weight(previous_count.min(self.burst), now);
                (charge.max_tat, no_room_until) = (max_tat.wrapping_sub(weight), until);
            }
            Self::SLIDING_LOG => {
                charge.increment = self.token;
                sub_bucket = self.next_in_log(virtual_now, tat_of);
            }
            _ => {}
        }
        SubBucketCharge { sub_bucket, charge, no_room_until }
    }

    /// Returns the part of the previous window's `count` that still counts in this window, rounded up,
    /// and a time before which that part gets no smaller.
    #[inline(always)]
    fn previous_window_weight(&self, count: u64, now: u64) -> (u64, u64) {
        let (elapsed, coarseness) = (self.windows(now).1, self.coarseness % 64);
        let window = (self.window.wrapping_sub(1) >> coarseness).wrapping_add(1);
        let expired = count.wrapping_mul(elapsed >> coarseness) / window.max(1);
        let next = (expired.wrapping_add(1).wrapping_mul(window) / count.max(1)) << coarseness;
        (count.wrapping_sub(expired), now.wrapping_sub(elapsed).wrapping_add(next.min(self.window)))
    }

    /// Returns a free sub-bucket while the log has room, and otherwise the one that becomes free first.
    /// After a reload to a smaller count, there are more sub-buckets than may be in use.
    #[inline(always)]
    fn next_in_log(&self, virtual_now: u64, mut tat_of: impl FnMut(u32) -> u64) -> u32 {
        // A rank holds a wait above the sub-bucket's index, so finding the least needs no branch. With
        // a branch, Linux 6.1 would follow every combination of the sub-buckets.
        const LAST: u64 = i64::MAX as u64;
        const COUNT: u64 = MAX_SUB_BUCKETS as u64;
        let (mut busy, mut free, mut soonest) = (0, LAST, LAST);
        for index in 0..MAX_SUB_BUCKETS {
            if index as usize >= opaque(self.sub_buckets as usize) {
                break;
            }
            let tat = tat_of(index);
            let wait = tat.wrapping_sub(branchless_min(tat, virtual_now));
            let wait = branchless_min(wait, LAST / COUNT);
            let (rank, is_busy) = (wait * COUNT + u64::from(index), branchless_min(wait, 1));
            busy += is_busy;
            free = branchless_min(free, rank);
            soonest = branchless_min(soonest, rank | is_busy.wrapping_sub(1) & LAST);
        }
        (if busy < self.entries.into() { free } else { soonest }) as u32 % MAX_SUB_BUCKETS
    }

    /// Returns the whole tokens that a key could spend at `now`. This is for user space.
    pub fn balance(&self, now: u64, tat_of: impl Fn(u32) -> u64) -> u64 {
        let SubBucketCharge { sub_bucket, charge, .. } = self.charge_sub_bucket(now, 1, &tat_of);
        let is_busy = |index: &u32| tat_of(*index) > charge.virtual_now;
        match self.algorithm {
            _ if self.token == 0 => u64::MAX,
            Self::LEAKY_BUCKET if is_busy(&sub_bucket) => 0,
            Self::LEAKY_BUCKET => self.burst / self.token,
            Self::SLIDING_LOG => {
                let busy = (0..self.sub_buckets).filter(is_busy).count();
                u64::from(self.entries).saturating_sub(busy as u64) * u64::from(self.cost)
            }
            _ => {
                let tat = tat_of(sub_bucket).max(charge.virtual_now);
                charge.max_tat.saturating_sub(tat) / self.token
            }
        }
    }

    /// Returns the first instant, from `now` on, at which `tokens` fit if the key spends nothing
    /// meanwhile. This is for user space.
    pub fn room_at(&self, now: u64, tokens: u64, tat_of: impl Fn(u32) -> u64) -> Option<u64> {
        first_instant(now, |time| {
            let SubBucketCharge { sub_bucket, charge, .. } =
                self.charge_sub_bucket(time, tokens, &tat_of);
            charge.next_tat(tat_of(sub_bucket)).is_ok()
        })
    }
}

/// Searches for the first instant, from `now` on, at which `fits` becomes true and stays so. Returns
/// `None` if that is not within two years.
pub fn first_instant(now: u64, mut fits: impl FnMut(u64) -> bool) -> Option<u64> {
    if fits(now) {
        return Some(now);
    }
    let mut enough = (0..=56).map(|power| 1 << power).find(|&wait| fits(now + wait))?;
    let mut too_short = enough / 2;
    while enough - too_short > 1 {
        let wait = too_short.midpoint(enough);
        *(if fits(now + wait) { &mut enough } else { &mut too_short }) = wait;
    }
    Some(now + enough)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sliding_window_gets_no_lighter_before_the_time_that_it_gives() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut upto = |bits: u32| 1 + (rng.u64(..1 << bits) >> rng.u32(..bits));
        let mut waited = 0;
        for _ in 0..100_000 {
            let (window, burst, now) = (upto(50), upto(44), upto(60));
            let bits = 128 - (u128::from(burst) * u128::from(window)).leading_zeros();
            let meter = Meter { window, coarseness: bits.saturating_sub(64), ..Meter::default() };
            let count = upto(44) % (burst + 1);
            let (weight, until) = meter.previous_window_weight(count, now);
            assert!(until <= meter.window_end(now));
            if until > now {
                assert_eq!(meter.previous_window_weight(count, until - 1).0, weight);
                waited += 1;
            }
        }
        assert!(waited > 30_000);
    }
}
