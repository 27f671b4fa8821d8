//! Reads the current rates of the kernel's adaptive limits.

use anyhow::Result;
use limiter_engine::compile::DynamicRate;

use crate::{
    kernel::{self, Generation},
    report::AdaptiveRate,
};

pub fn rates(generation: &Generation) -> Result<Vec<AdaptiveRate>> {
    let mut rates = Vec::new();
    for rule in generation.manifest.policy_rules() {
        let (Some(DynamicRate::Adaptive { floor }), Some(buckets)) = (&rule.varies, rule.buckets)
        else {
            continue;
        };
        let terms = generation.terms(rule.name.as_str())?.filter(|it| kernel::now() < it.expiry);
        let ceiling = buckets.gauge.rate.per_second();
        rates.push(AdaptiveRate {
            limit: rule.name.clone(),
            unit: floor.unit,
            rate: terms.map_or(ceiling, |terms| terms.share.per_second()),
            floor: floor.per_second(),
            ceiling,
        });
    }
    Ok(rates)
}
