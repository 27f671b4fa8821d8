//! Runs the capture through the suggested policy, and widens any burst that falls short.
//!
//! Measuring gives each source a bucket to itself. In the decision a newcomer starts from a cell
//! that it may share with a busy source, and only the decision can tell where that happens.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use limiter_common::decide::{Action, decide};

use super::{Suggestion, size::MOST, spool::Spool};
use crate::{
    compile::{Compiled, TableSize},
    model::Model,
};

pub fn prove(suggestion: &mut Suggestion, spool: &mut Spool) -> Result<()> {
    loop {
        let short = refusing(suggestion, spool)?;
        if short.is_empty() {
            return Ok(());
        }
        for index in short {
            let limit = &mut suggestion.limits[index];
            if limit.burst == MOST {
                bail!("no burst lets \"{}\" pass this capture", limit.name);
            }
            limit.burst = (limit.burst * 3).div_ceil(2).min(MOST);
        }
    }
}

/// The positions of the limits that would drop a packet.
fn refusing(suggestion: &Suggestion, spool: &mut Spool) -> Result<Vec<usize>> {
    let compiled = Compiled::new(suggestion.to_string().parse()?)?;
    let (model, mut cpu) = (Model::new(&compiled, TableSize::default(), 0), Model::cpu());
    let mut slots = BTreeSet::new();
    spool.walk(|sighting| {
        if sighting.marked_sent() {
            return;
        }
        model.set_time(sighting.time());
        cpu.desk.packet = sighting.packet;
        let verdict = decide(&model, &mut cpu, &[0_u8; 0][..], Ok(()));
        if verdict.action != Action::Pass {
            slots.extend(verdict.reason.slot());
        }
    })?;
    let rules = model.manifest.rules.iter().enumerate();
    Ok(rules.filter(|(_, rule)| slots.contains(&rule.slot)).map(|(index, _)| index).collect())
}
