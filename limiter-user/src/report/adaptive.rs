//! Where an adaptive limit's rate stands.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::figures::scaled;
use crate::policy::{RuleName, Unit};

/// Rates are packets, requests or bytes a second.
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
        let unit = if self.unit == Unit::Bytes { "B" } else { "" };
        let [rate, floor, ceiling] =
            [self.rate, self.floor, self.ceiling].map(|it| scaled(it) + unit);
        write!(f, "\"{}\" adapts between {floor}/s and {ceiling}/s, and is at {rate}/s", self.limit)
    }
}
