//! What there is to divide.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Fallbacks, Share};
use crate::policy::Unit;

/// A full frame with two VLAN tags.
const FRAME: u64 = 1522;

/// A limit's name and unit. Packets and bytes do not add up, so a new unit makes a new budget.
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

    /// The tokens in a full packet.
    pub fn packet(&self) -> u64 {
        if self.unit() == Unit::Bytes { FRAME } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    pub whole: Share,
    /// What to set aside for each member: nothing where the policy says open or closed.
    pub fallback: Share,
    /// The least burst that lets every packet through. A smaller one is of no use to a host.
    pub packet: u64,
    /// The version of the policy that says so.
    pub policy: u64,
}

pub type Budgets = BTreeMap<BudgetId, Budget>;

/// What a region may divide: of each budget, the part that is `granted` to it for good.
pub fn regional(budgets: &Budgets, granted: &Fallbacks) -> Budgets {
    let part = |(id, budget): (&BudgetId, &Budget)| {
        Some((id.clone(), Budget { whole: budget.whole.at_most(*granted.get(id)?), ..*budget }))
    };
    budgets.iter().filter_map(part).collect()
}
