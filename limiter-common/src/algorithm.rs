//! Every algorithm, as a charge on words that never fall.
//!
//! | Algorithm | Its line | A key's *lanes* |
//! |---|---|---|
//! | Token bucket | rises evenly | one |
//! | Leaky bucket | rises evenly, and a packet waits for the last to be paid off | one |
//! | Fixed window | leaps over all debts as each window opens | one |
//! | Sliding window | the same | one for even windows and one for odd |
//! | Sliding log | earns one packet a period | one for each packet that it remembers |
//!
//! A lane is a bucket of its own, so all that holds for a token bucket's word across CPUs,
//! evictions and reloads holds for these too.

use crate::{
    bucket::{Charge, Meter},
    opaque::{least, opaque},
};

/// The longest log. A power of two.
pub const MAX_LANES: u32 = 32;

/// The lane that a packet pays, and what it pays there.
#[derive(Clone, Copy, Debug)]
pub struct Stake {
    pub lane: u32,
    pub charge: Charge,
    /// A window makes no more room before this time. Zero for an even line.
    pub sure_until: u64,
}

/// Where a line stands. A word at `level` owes nothing, and one may rise to `ceiling`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub level: u64,
    pub ceiling: u64,
}

impl Meter {
    pub const TOKEN_BUCKET: u32 = 0;
    pub const LEAKY_BUCKET: u32 = 1;
    pub const FIXED_WINDOW: u32 = 2;
    pub const SLIDING_WINDOW: u32 = 3;
    pub const SLIDING_LOG: u32 = 4;

    #[inline(always)]
    pub fn lanes(&self) -> u32 {
        self.lanes
    }

    /// The whole windows since the origin, and the time into the present one. A window may have
    /// opened before the clock's zero, so the origin is signed.
    #[inline(always)]
    fn windows(&self, now: u64) -> (u64, u64) {
        let (elapsed, window) = ((now.wrapping_sub(self.origin) as i64).max(0) as u64, self.window);
        (elapsed / window.max(1), elapsed % window.max(1))
    }

    /// When the present window closes.
    #[inline(always)]
    pub fn window_end(&self, now: u64) -> u64 {
        self.origin.wrapping_add(self.windows(now).0.wrapping_add(1).wrapping_mul(self.window))
    }

    #[inline(always)]
    pub fn bounds(&self, now: u64) -> Bounds {
        self.bounds_on(match self.window {
            0 => self.line(now),
            _ => self.base.wrapping_add(self.windows(now).0.wrapping_mul(self.whole)),
        })
    }

    /// A share's line can start below zero, and has a floor.
    #[inline(always)]
    fn bounds_on(&self, line: u64) -> Bounds {
        let ceiling = line.wrapping_add(self.burst);
        Bounds { level: ceiling.saturating_sub(self.burst).max(self.floor), ceiling }
    }

    /// [`charge`](Self::charge), for a meter that may be a share.
    #[inline(always)]
    pub(crate) fn charge_share(&self, now: u64, tokens: u64) -> Charge {
        let Bounds { level, ceiling } = self.bounds_on(self.line(now));
        Charge { level, cost: tokens.wrapping_mul(self.token), ceiling }
    }

    /// The word at or under which [`stake`](Self::stake) takes a lane to be unused.
    #[inline(always)]
    pub fn horizon(&self, now: u64) -> u64 {
        let behind = if self.algorithm == Self::SLIDING_WINDOW { self.whole } else { 0 };
        self.bounds(now).level.wrapping_sub(behind)
    }

    /// What `tokens` come to for a key whose lanes hold `word`.
    #[inline(always)]
    pub fn stake(&self, now: u64, tokens: u64, mut word: impl FnMut(u32) -> u64) -> Stake {
        let Bounds { level, ceiling } = self.bounds(now);
        let mut charge = Charge { level, cost: tokens.wrapping_mul(self.token), ceiling };
        let (mut lane, mut sure_until) = (0, 0);
        match self.algorithm {
            Self::LEAKY_BUCKET => charge.ceiling = level.wrapping_add(charge.cost),
            Self::FIXED_WINDOW => sure_until = self.window_end(now),
            Self::SLIDING_WINDOW => {
                lane = (level / self.whole.max(1)) as u32 & 1;
                let before = word(lane ^ 1).saturating_sub(level.wrapping_sub(self.whole));
                let (weight, until) = self.weigh(before.min(self.burst), now);
                (charge.ceiling, sure_until) = (ceiling.wrapping_sub(weight), until);
            }
            Self::SLIDING_LOG => {
                charge.cost = self.token;
                lane = self.next_in_log(level, word);
            }
            _ => {}
        }
        Stake { lane, charge, sure_until }
    }

    /// The part of the last window's count that still weighs on this one, rounded up, and a time
    /// before which it gets no lighter.
    #[inline(always)]
    fn weigh(&self, count: u64, now: u64) -> (u64, u64) {
        let (gone, coarseness) = (self.windows(now).1, self.coarseness % 64);
        let whole = (self.window.wrapping_sub(1) >> coarseness).wrapping_add(1);
        let shed = count.wrapping_mul(gone >> coarseness) / whole.max(1);
        let next = (shed.wrapping_add(1).wrapping_mul(whole) / count.max(1)) << coarseness;
        (count.wrapping_sub(shed), now.wrapping_sub(gone).wrapping_add(next.min(self.window)))
    }

    /// A free lane while the log has room, and otherwise the one that comes free first. After a
    /// reload to a smaller count there are more lanes than may be in use.
    #[inline(always)]
    fn next_in_log(&self, level: u64, mut word: impl FnMut(u32) -> u64) -> u32 {
        // A debt and its lane in one number, so that taking the least needs no branch. With one,
        // Linux 6.1 would follow every combination of the lanes.
        const LAST: u64 = i64::MAX as u64;
        let (mut busy, mut free, mut soonest) = (0, LAST, LAST);
        for lane in 0..MAX_LANES {
            if lane as usize >= opaque(self.lanes as usize) {
                break;
            }
            let word = word(lane);
            let debt = least(word.wrapping_sub(least(word, level)), LAST / u64::from(MAX_LANES));
            let (ranked, is_busy) = (debt * u64::from(MAX_LANES) + u64::from(lane), least(debt, 1));
            busy += is_busy;
            free = least(free, ranked);
            soonest = least(soonest, ranked | is_busy.wrapping_sub(1) & LAST);
        }
        (if busy < self.entries.into() { free } else { soonest }) as u32 % MAX_LANES
    }

    /// The whole tokens that could be paid now.
    pub fn balance(&self, now: u64, word: impl Fn(u32) -> u64) -> u64 {
        let Stake { lane, charge, .. } = self.stake(now, 1, &word);
        match self.algorithm {
            _ if self.token == 0 => u64::MAX,
            Self::LEAKY_BUCKET if word(lane) > charge.level => 0,
            Self::LEAKY_BUCKET => self.burst / self.token,
            Self::SLIDING_LOG => {
                let busy = (0..self.lanes).filter(|&lane| word(lane) > charge.level).count();
                u64::from(self.entries).saturating_sub(busy as u64) * u64::from(self.cost)
            }
            _ => charge.ceiling.saturating_sub(word(lane).max(charge.level)) / self.token,
        }
    }

    /// The first instant, from `now` on, at which `tokens` fit if nothing else is paid meanwhile.
    /// `None` if that is not within two years.
    pub fn room_at(&self, now: u64, tokens: u64, word: impl Fn(u32) -> u64) -> Option<u64> {
        let fits = |wait: u64| {
            let Stake { lane, charge, .. } = self.stake(now + wait, tokens, &word);
            charge.on(word(lane)).is_ok()
        };
        if fits(0) {
            return Some(now);
        }
        let mut enough = (0..=56).map(|power| 1 << power).find(|&wait| fits(wait))?;
        let mut too_short = enough / 2;
        while enough - too_short > 1 {
            let wait = too_short.midpoint(enough);
            *(if fits(wait) { &mut enough } else { &mut too_short }) = wait;
        }
        Some(now + enough)
    }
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
            let (weight, until) = meter.weigh(count, now);
            assert!(until <= meter.window_end(now));
            if until > now {
                assert_eq!(meter.weigh(count, until - 1).0, weight);
                waited += 1;
            }
        }
        assert!(waited > 30_000);
    }
}
