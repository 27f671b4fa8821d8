//! Turns a lease into meters that take over from the previous meter without creating credit.
//!
//! Neither virtual time nor the max TAT ever falls, and the max TAT never jumps. So in any span of
//! time a bucket admits at most the burst that it began with, plus what its rates earned.

use limiter_common::abi::{ExpiringMeter, Meter};
use limiter_policy::{Fallback, Rate, Unit};
use serde::{Deserialize, Serialize};

use super::fixed_point;

/// A host's share of a limit. Unlike those in a policy, its rate and its burst may be zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The rate, in millionths of a packet or of a byte per second.
    pub rate: u64,
    /// The burst, in packets or bytes.
    pub burst: u64,
}

/// The share that a limit has until its lease expires, and the share that it has from then on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseTerms {
    pub share: Share,
    /// The time on the decision's clock at which the lease was requested, or zero if there has been
    /// no lease.
    pub asked: u64,
    pub expiry: u64,
    /// The share after the expiry. `None` lets everything through.
    pub fallback: Option<Share>,
}

impl Share {
    const PERIOD_NS: u64 = 1_000_000_000_000_000;

    /// Converts a policy's rate and burst, rounding the rate down.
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

    /// Returns a percentage of the share. Its burst still holds one packet of this `cost` if the
    /// whole share's does.
    pub(super) fn part(self, percent: u8, unit: Unit, cost: u32) -> Self {
        let part = |whole| (u128::from(whole) * u128::from(percent) / 100) as u64;
        let least = self.burst.min(unit.least_burst_at(cost));
        Self { rate: part(self.rate), burst: part(self.burst).max(least) }
    }

    /// Makes the meter that takes over from `old` at `time`. `configured` is the meter at the
    /// policy's own rate.
    fn meter_after(self, configured: &Meter, old: &Meter, time: u64) -> Meter {
        let rate = Rate { amount: self.rate, period_ns: Self::PERIOD_NS, unit: Unit::Packets };
        let Meter { whole, fraction, burst, .. } =
            fixed_point::steady_meter(rate, self.burst, configured.token);
        let bounds = old.bounds(time);
        Meter {
            origin: time.max(old.origin),
            base: bounds.max_tat.wrapping_sub(burst),
            // A floor of zero would mark the meter as not leased.
            floor: bounds.virtual_now.max(1),
            whole,
            fraction,
            burst,
            ..*configured
        }
    }
}

impl LeaseTerms {
    /// Makes the expiring meter that takes over from `old` at `now`. `configured` is the meter at
    /// the policy's own rate.
    pub fn expiring_meter(&self, configured: &Meter, old: &Meter, now: u64) -> ExpiringMeter {
        let (during, ends) = (self.share.meter_after(configured, old, now), self.expiry.max(now));
        // If the lease has expired already, its share's burst must play no part.
        let last = if ends > now { &during } else { old };
        let after = match self.fallback {
            Some(fallback) => fallback.meter_after(configured, last, ends),
            None => {
                let base = last.bounds(ends).max_tat.max(1);
                Meter { origin: ends, base, floor: base, token: 0, ..*configured }
            }
        };
        let Share { rate, burst } = self.fallback.unwrap_or_default();
        let open = self.fallback.is_none().into();
        let record =
            [self.share.rate, self.share.burst, self.expiry, rate, burst, open, self.asked];
        // A CPU's coarse clock may read a little before `now`, so an expired lease has its fallback
        // in both meters.
        ExpiringMeter { ends, record, during: if ends > now { during } else { after }, after }
    }

    /// Reads back the lease that an expiring meter was made from.
    pub fn of(expiring: &ExpiringMeter) -> Self {
        let [share_rate, share_burst, expiry, rate, burst, open, asked] = expiring.record;
        Self {
            share: Share { rate: share_rate, burst: share_burst },
            asked,
            expiry,
            fallback: (open == 0).then_some(Share { rate, burst }),
        }
    }
}

/// Makes a meter with no credit, for a limit's first share to take over from.
pub fn empty(configured: &Meter, now: u64) -> Meter {
    Meter { origin: now, base: 1, whole: 0, fraction: 0, burst: 0, ..*configured }
}
