//! What there is to divide.

use std::collections::BTreeMap;

use limiter_engine::compile::{BudgetId, Share};
use limiter_policy::{Effect, Policy};
use serde::{Deserialize, Serialize};

use super::Fallbacks;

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
