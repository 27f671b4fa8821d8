//! Estimates how large a flood of new sources a limit's shared cells can take.

use super::{MeterSpec, fixed_point::tokens_per_packet};

/// Returns the packets per second, each from a new source, at which one new source in a hundred
/// finds no room in its cell. A byte limit is taken to see full frames.
///
/// A cell is an M/D/1 queue with room for `burst`, and this bisects for the load at which it loses
/// 1%. A window or a log is treated as a bucket that holds one period, and a log has one entry in
/// each cell.
pub fn newcomer_capacity(gauge: &MeterSpec, cells: u32) -> u64 {
    let MeterSpec { rate, burst, .. } = *gauge;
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

/// Returns the probability that an unbounded M/D/1 queue holds more than `backlog` packets.
fn chance_of_backlog(backlog: f64, load: f64, decay: f64) -> f64 {
    // Erlang's sum is exact, but for a long backlog its terms grow and cancel. Its asymptote is
    // accurate there.
    if backlog > 8.0 {
        return (1.0 - load) / (load * decay.exp() - 1.0) * (-decay * backlog).exp();
    }
    let term = |k: i32| {
        let x = load * (f64::from(k) - backlog);
        (1..=k).fold((-x).exp(), |term, factor| term * x / f64::from(factor))
    };
    1.0 - (1.0 - load) * (0..=backlog as i32).map(term).sum::<f64>()
}
