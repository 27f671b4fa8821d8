//! Turns a rate and a burst into the fixed-point numbers of a [`Meter`].

use limiter_common::abi::{Meter, PACE_BITS};
use limiter_policy::{DAY, FRAME, Rate, Unit};

/// A new limit earns a quantum at least this often, which is the resolution of its virtual time.
const QUANTUM_NS: u128 = 1 << 14;
/// The fastest that virtual time may run. At this speed a TAT overflows after nine years.
const MAX_QUANTA_PER_NS: u128 = 64;
/// The coarse clock lags by up to 10 ms. A limit uses it only if its burst covers several such
/// ticks.
const COARSE_TICKS_NS: u128 = 40_000_000;

/// Returns the quanta in a token for a new limit. There are few enough that a reload can raise the
/// rate a millionfold and still keep the buckets.
pub fn quanta_per_token(rate: Rate) -> u64 {
    let least = if rate.unit == Unit::Packets { 64 } else { 1 };
    let needed = u128::from(rate.period_ns).div_ceil(u128::from(rate.amount) * QUANTUM_NS);
    (needed as u64).next_power_of_two().max(least)
}

/// Returns the step that virtual time takes as each window opens. It leaves room for a reload to a
/// far larger amount, and is small enough that a TAT does not overflow.
pub fn window_step(rate: Rate) -> u64 {
    // This step is safe to take daily, so a monthly quota keeps its count if it becomes a daily
    // one.
    const MOST: u64 = MAX_QUANTA_PER_NS as u64 * DAY;
    rate.amount.saturating_mul(1 << 20).min(4 * rate.period_ns).min(MOST).max(rate.amount)
}

/// Returns whether buckets with `token` quanta in a token can run at this rate.
pub fn fits(rate: Rate, token: u64) -> bool {
    u128::from(rate.amount) * u128::from(token) <= MAX_QUANTA_PER_NS * u128::from(rate.period_ns)
}

/// Makes a meter whose virtual time starts at zero and runs evenly.
pub fn steady_meter(rate: Rate, burst: u64, token: u64) -> Meter {
    let (quanta, period) =
        (u128::from(rate.amount) * u128::from(token), u128::from(rate.period_ns));
    Meter {
        whole: (quanta / period) as u64,
        // This is rounded up, so that a token that is due at some nanosecond is there at that
        // nanosecond. The excess comes to a sixty-fourth of a quantum in nine years.
        fraction: ((quanta % period) << 64).div_ceil(period) as u64,
        token,
        burst: burst * token,
        pace: ((period << PACE_BITS) / quanta.max(1)).saturating_sub(1).min((1 << 40) - 1) as u64,
        ..Meter::default()
    }
}

pub fn tokens_per_packet(rate: Rate) -> u64 {
    if rate.unit == Unit::Bytes { FRAME } else { 1 }
}

pub fn needs_fine_clock(rate: Rate, burst: u64, cost: u32) -> bool {
    let spare = burst.saturating_sub(tokens_per_packet(rate) * u64::from(cost));
    u128::from(spare) * u128::from(rate.period_ns) < u128::from(rate.amount) * COARSE_TICKS_NS
}
