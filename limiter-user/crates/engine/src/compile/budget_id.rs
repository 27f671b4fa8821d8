//! Names the budgets that a fleet shares.

use limiter_policy::Unit;
use serde::{Deserialize, Serialize};

/// Identifies a fleet's budget by its limit's name and unit. Packets and bytes do not add up, so a
/// new unit makes a new budget.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BudgetId(String);

impl BudgetId {
    pub fn new(limit: &str, unit: Unit) -> Self {
        Self(match unit {
            Unit::Packets => format!("packets:{limit}"),
            Unit::Bytes => format!("bytes:{limit}"),
        })
    }

    pub fn limit(&self) -> &str {
        self.0.split_once(':').map_or(&self.0, |(_, limit)| limit)
    }

    pub fn unit(&self) -> Unit {
        if self.0.starts_with("bytes:") { Unit::Bytes } else { Unit::Packets }
    }
}
