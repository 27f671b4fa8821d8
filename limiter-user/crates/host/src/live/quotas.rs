//! Reads how much of each quota has been used.

use anyhow::Result;
use limiter_common::abi::Packet;
use limiter_engine::{
    compile::{Buckets, DynamicRate, LoadedRule, Usage},
    report::Key,
};

use crate::kernel::{self, Generation, State};

pub struct Quota<'a> {
    pub rule: &'a LoadedRule,
    pub buckets: &'a Buckets,
    pub usage: Usage,
}

pub fn quotas<'a>(generation: &'a Generation, state: &State) -> Result<Vec<Quota<'a>>> {
    let is_quota =
        |(rule, _): &(&LoadedRule, _)| matches!(rule.varies, Some(DynamicRate::Calendar(_)));
    let limits: Vec<_> = generation.manifest.limits().filter(is_quota).collect();
    if limits.is_empty() {
        return Ok(Vec::new());
    }
    let metering = generation.metering()?;
    let read = |(rule, buckets)| {
        let (cells, at) = (state.cells(buckets)?, kernel::moment());
        let usage = Usage::read(buckets, metering.in_force(rule, at.now), &cells, at);
        Ok(Quota { rule, buckets, usage })
    };
    limits.into_iter().map(read).collect()
}

impl Quota<'_> {
    /// Returns the fraction of the quota that the heaviest key has used.
    pub fn ratio(&self) -> f64 {
        self.usage.most() as f64 / self.buckets.gauge.burst as f64
    }

    /// Returns the keys that are charged to the `wanted` cells, as far as they still have entries.
    pub fn keys(&self, state: &State, wanted: impl Fn(u32) -> bool) -> Result<Vec<Key>> {
        let (rule, mut keys) = (self.rule.to_abi(), Vec::new());
        state.entries(rule.table(), |hash, entry| {
            let packet = Packet { ends: entry.flow_key.ends, ..Packet::default() };
            if entry.rule == rule.id && wanted(rule.cell(hash, &packet)) {
                keys.push(Key::new(self.buckets, &entry.flow_key));
            }
        })?;
        Ok(keys)
    }
}
