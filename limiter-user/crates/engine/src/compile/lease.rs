//! Turns a share of a rate into meters that take over from the last without minting anything.
//!
//! Neither a bucket's level nor its ceiling ever falls, and the ceiling never jumps. So in any span
//! a bucket admits at most the burst that it began with, plus what its rates earned.

use limiter_common::abi::{ExpiringMeter, Meter};
use limiter_policy::{Fallback, Rate, Unit};
use serde::{Deserialize, Serialize};

use super::meter;

/// A rate and a burst, which unlike a policy's may be zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// Millionths of a packet, or of a byte, a second.
    pub rate: u64,
    /// Packets or bytes.
    pub burst: u64,
}

/// What a limit may admit until a time, and from then on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub share: Share,
    /// When the lease was asked for, on the decision's clock. Zero if there has been none.
    pub asked: u64,
    pub expiry: u64,
    /// `None` lets everything through.
    pub fallback: Option<Share>,
}

impl Share {
    const PERIOD_NS: u64 = 1_000_000_000_000_000;

    /// Rounded down.
    pub fn of(rate: Rate, burst: u64) -> Self {
        let scaled = u128::from(rate.amount) * u128::from(Self::PERIOD_NS);
        Self { rate: (scaled / u128::from(rate.period_ns)) as u64, burst }
    }

    pub fn of_fallback(fallback: Fallback) -> Option<Self> {
        match fallback {
            Fallback::Rate(rate, burst) => Some(Self::of(rate, burst)),
            Fallback::Closed => Some(Self::default()),
            Fallback::Open => None,
        }
    }

    pub fn per_second(self) -> f64 {
        self.rate as f64 / 1e6
    }

    /// No more than `whole`, whose meter the words are fit for.
    pub(super) fn within(self, whole: Self) -> Self {
        Self { rate: self.rate.min(whole.rate), burst: self.burst.min(whole.burst) }
    }

    /// A percentage of it, which still holds a packet of this `cost` if this does.
    pub(super) fn part(self, percent: u8, unit: Unit, cost: u32) -> Self {
        let part = |whole| (u128::from(whole) * u128::from(percent) / 100) as u64;
        let least = self.burst.min(unit.least_burst_at(cost));
        Self { rate: part(self.rate), burst: part(self.burst).max(least) }
    }

    /// The meter that takes over from `old` at `time`. `whole` is the limit's own.
    fn succeed(self, whole: &Meter, old: &Meter, time: u64) -> Meter {
        let rate = Rate { amount: self.rate, period_ns: Self::PERIOD_NS, unit: Unit::Packets };
        let Meter { whole: quanta, fraction, burst, .. } =
            meter::line(rate, self.burst, whole.token);
        let bounds = old.bounds(time);
        Meter {
            origin: time.max(old.origin),
            base: bounds.max_tat.wrapping_sub(burst),
            // Never zero, which marks a meter that is no share.
            floor: bounds.virtual_now.max(1),
            whole: quanta,
            fraction,
            burst,
            ..*whole
        }
    }
}

impl Terms {
    /// These terms, taking over from `old` now. `whole` is the limit's own meter.
    pub fn term(&self, whole: &Meter, old: &Meter, now: u64) -> ExpiringMeter {
        let (during, ends) = (self.share.succeed(whole, old, now), self.expiry.max(now));
        // Terms that have already run out must not pass through their share's burst.
        let last = if ends > now { &during } else { old };
        let after = match self.fallback {
            Some(fallback) => fallback.succeed(whole, last, ends),
            None => {
                let base = last.bounds(ends).max_tat.max(1);
                Meter { origin: ends, base, floor: base, token: 0, ..*whole }
            }
        };
        let Share { rate, burst } = self.fallback.unwrap_or_default();
        let open = self.fallback.is_none().into();
        let record =
            [self.share.rate, self.share.burst, self.expiry, rate, burst, open, self.asked];
        // A CPU's coarse clock may read a little before `now`.
        ExpiringMeter { ends, record, during: if ends > now { during } else { after }, after }
    }

    pub fn of(term: &ExpiringMeter) -> Self {
        let [share_rate, share_burst, expiry, rate, burst, open, asked] = term.record;
        Self {
            share: Share { rate: share_rate, burst: share_burst },
            asked,
            expiry,
            fallback: (open == 0).then_some(Share { rate, burst }),
        }
    }
}

/// A meter with nothing in it, for a first share to take over from.
pub fn empty(whole: &Meter, now: u64) -> Meter {
    Meter { origin: now, base: 1, whole: 0, fraction: 0, burst: 0, ..*whole }
}
