//! The current rate of an adaptive limit, and its bounds.

use std::fmt;

use limiter_engine::report::figures::rate;
use limiter_policy::{RuleName, Unit};
use serde::{Deserialize, Serialize};

/// Rates are in packets, requests or bytes a second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdaptiveRate {
    pub limit: RuleName,
    pub unit: Unit,
    pub rate: f64,
    pub floor: f64,
    pub ceiling: f64,
}

impl fmt::Display for AdaptiveRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [now, floor, ceiling] =
            [self.rate, self.floor, self.ceiling].map(|it| rate(it, self.unit));
        write!(f, "\"{}\" adapts between {floor} and {ceiling}, and is at {now}", self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_rate_is_not_shown_as_zero() {
        let (limit, floor) = ("login".parse().unwrap(), 6.0 / 3600.0);
        let report = AdaptiveRate { limit, unit: Unit::Packets, rate: 0.5, floor, ceiling: 2.0 };
        assert_eq!(report.to_string(), "\"login\" adapts between 6/h and 2/s, and is at 1.8k/h");
    }
}
