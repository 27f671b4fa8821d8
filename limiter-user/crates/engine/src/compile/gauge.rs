//! How a limit counts, and how its count goes on across a reload.

use limiter_common::abi::{MAX_SUB_BUCKETS, Meter};
use limiter_policy::{Algorithm, Limit, Rate};
use serde::{Deserialize, Serialize};

use super::meter;

/// Two readings of the clocks' offset differ by less than this, unless the wall clock was set.
const JITTER_NS: u64 = 100_000;

/// One instant, by the decision's clock and by the wall clock, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment {
    pub now: u64,
    pub unix: u64,
}

impl Moment {
    /// On a clock that tells Unix time.
    pub fn unix(now: u64) -> Self {
        Self { now, unix: now }
    }

    pub fn unix_at(self, time: u64) -> u64 {
        self.unix.saturating_add_signed(time.wrapping_sub(self.now) as i64)
    }

    pub fn time_at(self, unix: u64) -> u64 {
        self.now.wrapping_add(unix.wrapping_sub(self.unix))
    }
}

/// All that a [`Meter`] is made from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gauge {
    pub algorithm: Algorithm,
    pub rate: Rate,
    pub burst: u64,
    pub cost: u32,
    /// The quanta in a token, or in the leap from one window to the next. Words are written in
    /// these, so it stays for as long as they do.
    pub scale: u64,
    /// It never shrinks, since the words in a log's last lanes still count.
    pub lanes: u32,
}

impl Gauge {
    pub fn new(&Limit { algorithm, rate, burst, cost, .. }: &Limit) -> Self {
        let (scale, lanes) = match algorithm {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => (meter::token(rate), 1),
            Algorithm::FixedWindow => (meter::leap(rate), 1),
            Algorithm::SlidingWindow => (meter::leap(rate), 2),
            Algorithm::SlidingLog => (rate.period_ns, (burst / u64::from(cost)) as u32),
        };
        Self { algorithm, rate, burst, cost, scale, lanes }
    }

    /// The gauge that goes on counting in this one's words, if they can serve the new limit.
    pub fn carry(&self, limit: &Limit) -> Option<Self> {
        let new = Self::new(limit);
        let new = Self { scale: self.scale, lanes: self.lanes.max(new.lanes), ..new };
        let alike = new.algorithm == self.algorithm
            || new.algorithm.is_bucket() && self.algorithm.is_bucket();
        let fits = match new.algorithm {
            _ if new.algorithm.is_bucket() => meter::fits(new.rate, new.scale),
            Algorithm::SlidingLog => meter::fits(new.once_a_period(), new.scale),
            _ => new.burst <= new.scale && meter::fits(new.once_a_period(), new.scale),
        };
        (alike && fits && new.rate.unit == self.rate.unit).then_some(new)
    }

    fn once_a_period(&self) -> Rate {
        Rate { amount: 1, ..self.rate }
    }

    /// The most lanes that any reload can give it.
    pub fn most_lanes(&self) -> u32 {
        if self.algorithm == Algorithm::SlidingLog { MAX_SUB_BUCKETS } else { self.lanes }
    }

    pub fn needs_fine_clock(&self) -> bool {
        // CPUs that disagreed on which window it is would refuse each other's packets.
        self.algorithm != Algorithm::TokenBucket
            || meter::needs_fine_clock(self.rate, self.burst, self.cost)
    }

    /// Its meter, going on from where the `earlier` one stands. That must be one of a gauge that
    /// this was carried from.
    pub fn meter(&self, earlier: Option<&Meter>, at: Moment) -> Meter {
        let mut meter = match self.algorithm {
            _ if self.algorithm.is_bucket() => {
                line(meter::line(self.rate, self.burst, self.scale), earlier, at)
            }
            Algorithm::SlidingLog => {
                line(meter::line(self.once_a_period(), 1, self.scale), earlier, at)
            }
            _ => self.windows(earlier, at),
        };
        meter.algorithm = self.algorithm as u32;
        (meter.cost, meter.sub_buckets) = (self.cost, self.lanes);
        if self.algorithm == Algorithm::SlidingLog {
            meter.entries = (self.burst / u64::from(self.cost)) as u32;
        }
        meter
    }

    fn windows(&self, earlier: Option<&Meter>, at: Moment) -> Meter {
        let window = self.rate.period_ns;
        // A wall clock that has been set may lengthen the present window, and never cuts it short.
        let open_until = match earlier.filter(|old| old.window == window) {
            Some(old) => old.window_end(at.now).saturating_sub(JITTER_NS),
            None => at.now,
        };
        let unix = at.unix_at(open_until);
        let product_bits = 128 - (u128::from(self.burst) * u128::from(window)).leading_zeros();
        Meter {
            origin: at.time_at(unix - unix % window),
            base: earlier.map_or(self.scale, |old| old.bounds(at.now).virtual_now),
            whole: self.scale,
            token: 1,
            burst: self.burst,
            window,
            coarseness: product_bits.saturating_sub(64),
            ..Meter::default()
        }
    }
}

fn line(new: Meter, earlier: Option<&Meter>, at: Moment) -> Meter {
    let (origin, base) = match earlier {
        // The very same line loses not even a part of a quantum.
        Some(old) if (old.whole, old.fraction, old.floor) == (new.whole, new.fraction, 0) => {
            (old.origin, old.base)
        }
        Some(old) => (at.now.max(old.origin), old.bounds(at.now).virtual_now),
        None => (at.now, 0),
    };
    Meter { origin, base, ..new }
}
