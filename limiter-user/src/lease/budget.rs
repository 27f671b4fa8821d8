//! What there is to divide.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Fallbacks;
use crate::{
    compile::Share,
    policy::{Effect, Policy, Unit},
};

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

impl Budget {
    /// Those of a policy that has this `version`.
    pub fn all_in(policy: &Policy, version: u64) -> impl Iterator<Item = (BudgetId, Self)> {
        policy.rules.iter().filter_map(move |rule| {
            let Effect::Limit(limit) = &rule.effect else { return None };
            let budget = Self {
                whole: Share::of(limit.rate, limit.burst),
                fallback: Share::of_fallback(limit.fleet?).unwrap_or_default(),
                packet: limit.burst.min(limit.rate.unit.least_burst_at(limit.cost)),
                policy: version,
            };
            Some((BudgetId::new(rule.name.as_str(), limit.rate.unit), budget))
        })
    }
}

pub type Budgets = BTreeMap<BudgetId, Budget>;

/// What a region may divide: of each budget, the part that is `granted` to it for good.
pub fn regional(budgets: &Budgets, granted: &Fallbacks) -> Budgets {
    let part = |(id, budget): (&BudgetId, &Budget)| {
        Some((id.clone(), Budget { whole: budget.whole.at_most(*granted.get(id)?), ..*budget }))
    };
    budgets.iter().filter_map(part).collect()
}
