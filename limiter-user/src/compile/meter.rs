//! Turns a rate and a burst into the fixed-point numbers that a bucket counts in.

use limiter_common::{
    bucket::{Meter, PACE_BITS},
    word::Word,
};

use super::Gauge;
use crate::policy::{DAY, FRAME, Rate, Unit};

/// A new limit earns a quantum at least this often, which is how finely it tells time.
const QUANTUM_NS: u128 = 1 << 14;
/// The fastest line. At this speed a word lasts nine years.
const MAX_QUANTA_PER_NS: u128 = 64;
/// The coarse clock lags by up to 10 ms. A burst must cover several such ticks to use it.
const COARSE_TICKS_NS: u128 = 40_000_000;

/// The quanta in a token for a new limit: coarse enough that a reload can raise the rate a
/// millionfold and still keep the buckets.
pub fn token(rate: Rate) -> u64 {
    let least = if rate.unit == Unit::Packets { 64 } else { 1 };
    let needed = u128::from(rate.period_ns).div_ceil(u128::from(rate.amount) * QUANTUM_NS);
    (needed as u64).next_power_of_two().max(least)
}

/// How far a window's line leaps: enough for a far larger amount, and slow enough to last.
pub fn leap(rate: Rate) -> u64 {
    // Slow enough to leap daily too, so that a monthly quota keeps its count if it becomes a day's.
    const MOST: u64 = MAX_QUANTA_PER_NS as u64 * DAY;
    rate.amount.saturating_mul(1 << 20).min(4 * rate.period_ns).min(MOST).max(rate.amount)
}

/// Whether buckets that count in `token` can go on at this rate.
pub fn fits(rate: Rate, token: u64) -> bool {
    u128::from(rate.amount) * u128::from(token) <= MAX_QUANTA_PER_NS * u128::from(rate.period_ns)
}

/// An even line, from zero.
pub fn line(rate: Rate, burst: u64, token: u64) -> Meter {
    let (quanta, period) =
        (u128::from(rate.amount) * u128::from(token), u128::from(rate.period_ns));
    Meter {
        whole: (quanta / period) as u64,
        // Rounded up, so that a token due at some nanosecond is there at that nanosecond. The
        // excess comes to a sixty-fourth of a quantum in nine years.
        fraction: ((quanta % period) << 64).div_ceil(period) as u64,
        token,
        burst: burst * token,
        pace: ((period << PACE_BITS) / quanta.max(1)).saturating_sub(1).min((1 << 40) - 1) as u64,
        ..Meter::default()
    }
}

fn tokens_per_packet(rate: Rate) -> u64 {
    if rate.unit == Unit::Bytes { FRAME } else { 1 }
}

pub fn needs_fine_clock(rate: Rate, burst: u64, cost: u32) -> bool {
    let spare = burst.saturating_sub(tokens_per_packet(rate) * u64::from(cost));
    u128::from(spare) * u128::from(rate.period_ns) < u128::from(rate.amount) * COARSE_TICKS_NS
}

/// The packets a second, each from a new source, at which one newcomer in a hundred finds its
/// cell dry. Byte rates are taken at full frames.
///
/// A cell is a queue with random arrivals, even service and room for `burst`. This solves
/// its loss for the load.
/// A window or a log is taken for a bucket that holds one period, and a log has one entry to a cell.
pub fn newcomer_capacity(gauge: &Gauge, cells: u32) -> u64 {
    let Gauge { rate, burst, .. } = *gauge;
    let cost = (tokens_per_packet(rate) * u64::from(gauge.cost)) as f64;
    let cells = cells / gauge.lanes;
    let spare = (burst as f64 / cost - 1.0).max(0.0);
    let load_at = |decay: f64| decay / decay.exp_m1();
    let (mut gentle, mut steep) = (1e-6, 30.0);
    for _ in 0..60 {
        let decay: f64 = (gentle + steep) / 2.0;
        let load = load_at(decay);
        let tail = chance_of_backlog(spare, load, decay);
        let loss = (1.0 - load) * tail / (1.0 - load * tail);
        *(if loss > 0.01 { &mut gentle } else { &mut steep }) = decay;
    }
    let per_second = rate.per_second() / cost;
    (load_at(steep) * per_second * f64::from(cells)) as u64
}

/// How often an endless queue with even service holds more than `backlog` packets' worth.
fn chance_of_backlog(backlog: f64, load: f64, decay: f64) -> f64 {
    // Erlang's sum is exact, but its terms grow and cancel. By then its asymptote is as good.
    if backlog > 8.0 {
        return (1.0 - load) / (load * decay.exp() - 1.0) * (-decay * backlog).exp();
    }
    let term = |k: i32| {
        let x = load * (f64::from(k) - backlog);
        (1..=k).fold((-x).exp(), |term, factor| term * x / f64::from(factor))
    };
    1.0 - (1.0 - load) * (0..=backlog as i32).map(term).sum::<f64>()
}

/// Forgives what a bucket owes beyond a new, smaller burst.
pub struct Cap {
    meter: Meter,
    ceiling: u64,
}

impl Cap {
    pub fn new(meter: Meter, now: u64) -> Self {
        Self { meter, ceiling: meter.bounds(now).ceiling }
    }

    /// Whether no packet under the new meter could have written this word. The clock is read after
    /// the word, since packets go on paying meanwhile.
    pub fn exceeded_by(&self, word: u64, now: impl Fn() -> u64) -> bool {
        word > self.ceiling && word > self.meter.bounds(now()).ceiling
    }

    pub fn apply(&self, words: &[Word], now: impl Fn() -> u64) {
        for word in words {
            let seen = word.load();
            if self.exceeded_by(seen, &now) {
                // A lost swap means that time has cured it and a packet has paid.
                let _ = word.swap(seen, self.ceiling);
            }
        }
    }
}
