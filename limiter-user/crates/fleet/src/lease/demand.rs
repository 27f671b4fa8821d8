//! Estimates a limit's demand from its counters.

use std::collections::VecDeque;

use super::SECOND;

/// Demand is averaged over the time that the budget takes to earn this many packets. With a slow
/// budget, a pause between two packets would otherwise look like no demand at all.
const PACKETS: u128 = 100;
/// A rate is in millionths of a token a second, and time in nanoseconds.
const SCALE: u128 = 1_000_000 * SECOND as u128;

/// Estimates the rate at which a limit is asked for tokens. The estimate rises at once if packets
/// are being refused, and falls over a second or more.
pub struct DemandEstimator {
    window: u64,
    readings: VecDeque<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: u64,
    asked: u64,
    refused: u64,
}

impl DemandEstimator {
    /// Makes an estimator for a budget of this `rate`, in which one packet costs `packet` tokens.
    pub fn new(rate: u64, packet: u64) -> Self {
        let window = PACKETS * u128::from(packet) * SCALE / u128::from(rate.max(1));
        let window = window.clamp(SECOND.into(), (60 * SECOND).into()) as u64;
        Self { window, readings: VecDeque::new() }
    }

    /// Takes the totals of tokens `admitted` and `refused` so far, and returns the demand.
    pub fn read(&mut self, now: u64, admitted: u64, refused: u64) -> u64 {
        let new = Reading { at: now, asked: admitted.saturating_add(refused), refused };
        if self.readings.back().is_some_and(|last| last.asked > new.asked) {
            self.readings.clear();
        }
        while self.readings.get(1).is_some_and(|next| now - next.at >= self.window) {
            self.readings.pop_front();
        }
        let rate_since = |old: &Reading| {
            let rate = u128::from(new.asked - old.asked) * SCALE / u128::from(now - old.at).max(1);
            rate.try_into().unwrap_or(u64::MAX)
        };
        let usual = self.readings.front().map_or(0, rate_since);
        let refusing = self.readings.back().filter(|last| last.refused < refused);
        let demand = usual.max(refusing.map_or(0, rate_since));
        self.readings.push_back(new);
        demand
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PER_SECOND: u64 = 1_000_000;

    fn demands<const N: usize>(budget: u64, counts: [(u64, u64); N]) -> [u64; N] {
        let (mut estimator, mut now) = (DemandEstimator::new(budget * PER_SECOND, 1), 0);
        counts.map(|(admitted, refused)| {
            now += SECOND / 2;
            estimator.read(now, admitted, refused) / PER_SECOND
        })
    }

    #[test]
    fn a_flood_shows_at_once_and_is_gone_a_second_after_its_end() {
        let counts = [(0, 0), (5, 0), (10, 0), (20, 490), (20, 490), (20, 490)];
        assert_eq!(demands(1000, counts), [0, 10, 10, 1000, 500, 0]);
    }

    #[test]
    fn a_slow_budget_remembers_demand_through_a_pause() {
        assert_eq!(demands(1, [(0, 0), (6, 0), (6, 0), (6, 0), (6, 0)]), [0, 12, 6, 4, 3]);
    }

    #[test]
    fn counters_that_start_again_are_no_demand() {
        assert_eq!(demands(1000, [(900, 900), (0, 0), (5, 0)]), [0, 0, 10]);
    }
}
