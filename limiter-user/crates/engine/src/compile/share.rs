//! Does arithmetic on shares. Each operation treats the rate and the burst separately.

use super::Share;

impl Share {
    pub const NONE: Self = Self { rate: 0, burst: 0 };

    pub fn at_least(self, other: Self) -> Self {
        self.each(other, u64::max)
    }

    pub fn at_most(self, other: Self) -> Self {
        self.each(other, u64::min)
    }

    pub fn plus(self, other: Self) -> Self {
        self.each(other, u64::saturating_add)
    }

    pub fn less(self, other: Self) -> Self {
        self.each(other, u64::saturating_sub)
    }

    pub fn covers(self, other: Self) -> bool {
        self.rate >= other.rate && self.burst >= other.burst
    }

    fn each(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self { rate: join(self.rate, other.rate), burst: join(self.burst, other.burst) }
    }
}

impl std::iter::Sum for Share {
    fn sum<I: Iterator<Item = Self>>(shares: I) -> Self {
        shares.fold(Self::NONE, Self::plus)
    }
}
