//! Derives the budgets from a policy's fleet limits.

use std::collections::BTreeMap;

use limiter_engine::compile::{BudgetId, Share};
use limiter_policy::{Effect, Policy};
use serde::{Deserialize, Serialize};

use super::Fallbacks;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Budget {
    pub whole: Share,
    /// The share to set aside for each member. It is zero if the policy's fallback is open or
    /// closed.
    pub fallback: Share,
    /// The smallest burst that any one packet fits in. A smaller burst is of no use to a host.
    pub packet: u64,
    /// The version of the policy that defines this budget.
    pub policy: u64,
}

impl Budget {
    /// Returns the budgets of `policy`, which was published as `version`.
    pub(crate) fn all_in(policy: &Policy, version: u64) -> impl Iterator<Item = (BudgetId, Self)> {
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

pub(crate) type Budgets = BTreeMap<BudgetId, Budget>;

/// Returns the budgets that a region may divide: of each, the part that its upstream has `granted`
/// to it without expiry.
pub(crate) fn regional(budgets: &Budgets, granted: &Fallbacks) -> Budgets {
    let part = |(id, budget): (&BudgetId, &Budget)| {
        Some((id.clone(), Budget { whole: budget.whole.at_most(*granted.get(id)?), ..*budget }))
    };
    budgets.iter().filter_map(part).collect()
}
