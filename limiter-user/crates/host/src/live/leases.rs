//! Lists the fleet limits of the policy in force, and the lease of each.

use anyhow::Result;
use limiter_engine::compile::{BudgetId, DynamicRate, LoadedRule, Manifest, MeterSpec, Share};

use crate::{
    kernel::{self, Generation},
    report::{HostLease, LeaseState},
};

pub struct FleetLimit<'a> {
    pub id: BudgetId,
    pub rule: &'a LoadedRule,
    pub gauge: MeterSpec,
    /// The fallback in the policy. `None` lets everything through.
    pub fallback: Option<Share>,
}

pub fn fleet_limits(manifest: &Manifest) -> impl Iterator<Item = FleetLimit<'_>> {
    manifest.policy_rules().filter_map(|rule| {
        let (Some(DynamicRate::Leased(fallback)), gauge) = (&rule.varies, rule.buckets?.gauge)
        else {
            return None;
        };
        let id = BudgetId::new(rule.name.as_str(), gauge.rate.unit);
        Some(FleetLimit { id, rule, gauge, fallback: *fallback })
    })
}

pub fn leases(generation: &Generation) -> Result<Vec<HostLease>> {
    let mut leases = Vec::new();
    for FleetLimit { id, rule, .. } in fleet_limits(&generation.manifest) {
        let Some(terms) = generation.terms(id.limit())? else { continue };
        let now = kernel::now();
        let (state, share) = match (now < terms.expiry, terms.asked) {
            (true, 0) => (LeaseState::Enrolling, Some(terms.share)),
            (true, _) => (LeaseState::Leased, Some(terms.share)),
            (false, _) => (LeaseState::Fallback, terms.fallback),
        };
        leases.push(HostLease {
            limit: rule.name.clone(),
            unit: id.unit(),
            state,
            share: share.map(Share::per_second),
            burst: share.map(|share| share.burst),
            fallback: terms.fallback.map(Share::per_second),
            lease_age: (terms.asked != 0).then(|| now.saturating_sub(terms.asked) as f64 / 1e9),
            expires_in: super::seconds_until(terms.expiry),
        });
    }
    Ok(leases)
}
