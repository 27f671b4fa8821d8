//! Makes a limit's meter from its parameters, and continues its virtual time across a reload.

use limiter_common::abi::{MAX_SUB_BUCKETS, Meter};
use limiter_policy::{Algorithm, Limit, Rate};
use serde::{Deserialize, Serialize};

use super::fixed_point;

/// Two readings of the offset between the clocks differ by less than this, unless the wall clock
/// has been set.
const JITTER_NS: u64 = 100_000;

/// One instant, by the decision's clock and by the wall clock, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment {
    pub now: u64,
    pub unix: u64,
}

impl Moment {
    /// Makes a moment for a decision whose clock tells Unix time.
    pub fn unix(now: u64) -> Self {
        Self { now, unix: now }
    }

    /// Converts a time on the decision's clock to Unix time.
    pub fn unix_at(self, time: u64) -> u64 {
        self.unix.saturating_add_signed(time.wrapping_sub(self.now) as i64)
    }

    /// Converts a Unix time to the decision's clock.
    pub fn time_at(self, unix: u64) -> u64 {
        self.now.wrapping_add(unix.wrapping_sub(self.unix))
    }
}

/// The parameters that a [`Meter`] is made from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeterSpec {
    pub algorithm: Algorithm,
    pub rate: Rate,
    pub burst: u64,
    pub cost: u32,
    /// The quanta in a token. For a window algorithm, this is instead the step that virtual time
    /// takes as each window opens. TATs are stored in quanta, so it is fixed for the life of the
    /// buckets.
    pub scale: u64,
    /// The number of sub-buckets for each key. A reload never lowers it, since the TATs in a
    /// sliding log's last sub-buckets still count.
    pub lanes: u32,
}

impl MeterSpec {
    pub fn new(&Limit { algorithm, rate, burst, cost, .. }: &Limit) -> Self {
        let (scale, lanes) = match algorithm {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                (fixed_point::quanta_per_token(rate), 1)
            }
            Algorithm::FixedWindow => (fixed_point::window_step(rate), 1),
            Algorithm::SlidingWindow => (fixed_point::window_step(rate), 2),
            Algorithm::SlidingLog => (rate.period_ns, (burst / u64::from(cost)) as u32),
        };
        Self { algorithm, rate, burst, cost, scale, lanes }
    }

    /// Returns the parameters for `limit` that keep the present TATs valid, or `None` if the limit
    /// needs new buckets.
    pub fn carry(&self, limit: &Limit) -> Option<Self> {
        let new = Self::new(limit);
        let new = Self { scale: self.scale, lanes: self.lanes.max(new.lanes), ..new };
        let same_algorithm = new.algorithm == self.algorithm
            || new.algorithm.is_bucket() && self.algorithm.is_bucket();
        let fits = match new.algorithm {
            _ if new.algorithm.is_bucket() => fixed_point::fits(new.rate, new.scale),
            Algorithm::SlidingLog => fixed_point::fits(new.one_per_period(), new.scale),
            _ => new.burst <= new.scale && fixed_point::fits(new.one_per_period(), new.scale),
        };
        (same_algorithm && fits && new.rate.unit == self.rate.unit).then_some(new)
    }

    fn one_per_period(&self) -> Rate {
        Rate { amount: 1, ..self.rate }
    }

    /// Returns the most sub-buckets that any reload can give the limit.
    pub fn max_sub_buckets(&self) -> u32 {
        if self.algorithm == Algorithm::SlidingLog { MAX_SUB_BUCKETS } else { self.lanes }
    }

    pub fn needs_fine_clock(&self) -> bool {
        // A window needs it because CPUs that disagreed on the current window would refuse each
        // other's packets.
        self.algorithm != Algorithm::TokenBucket
            || fixed_point::needs_fine_clock(self.rate, self.burst, self.cost)
    }

    /// Makes the meter, whose virtual time continues from that of `earlier`. The parameters of
    /// `earlier` must be those that [`carry`](Self::carry) made these from.
    pub fn meter(&self, earlier: Option<&Meter>, at: Moment) -> Meter {
        let mut meter = match self.algorithm {
            _ if self.algorithm.is_bucket() => continue_from(
                fixed_point::steady_meter(self.rate, self.burst, self.scale),
                earlier,
                at,
            ),
            Algorithm::SlidingLog => continue_from(
                fixed_point::steady_meter(self.one_per_period(), 1, self.scale),
                earlier,
                at,
            ),
            _ => self.window_meter(earlier, at),
        };
        meter.algorithm = self.algorithm as u32;
        (meter.cost, meter.sub_buckets) = (self.cost, self.lanes);
        if self.algorithm == Algorithm::SlidingLog {
            meter.entries = (self.burst / u64::from(self.cost)) as u32;
        }
        meter
    }

    fn window_meter(&self, earlier: Option<&Meter>, at: Moment) -> Meter {
        let window = self.rate.period_ns;
        // Setting the wall clock may lengthen the current window, but never cuts it short.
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

/// Starts the virtual time of `new` where that of `earlier` stands.
fn continue_from(new: Meter, earlier: Option<&Meter>, at: Moment) -> Meter {
    let (origin, base) = match earlier {
        // At an unchanged rate the origin stays, so that no fraction of a quantum is lost.
        Some(old) if (old.whole, old.fraction, old.floor) == (new.whole, new.fraction, 0) => {
            (old.origin, old.base)
        }
        Some(old) => (at.now.max(old.origin), old.bounds(at.now).virtual_now),
        None => (at.now, 0),
    };
    Meter { origin, base, ..new }
}
