//! Bans that the daemon makes of its own accord. They yield to everything that an operator does.

use std::time::Duration;

use anyhow::{Result, ensure};
use limiter_engine::{
    compile::{Ban, Bans},
    report::Outcome,
};
use limiter_policy::Prefix;

use super::{Operator, bans::manual};
use crate::{api::Caller, guard, kernel};

impl Operator {
    /// Passes over the host's lifelines and whoever is banned for longer already, and leaves half
    /// the room for bans by hand. `None` if that leaves nobody to ban.
    pub fn ban_unasked(
        &self,
        mut prefixes: Vec<Prefix>,
        time: Duration,
        reason: String,
        caller: &Caller,
    ) -> Result<Option<Outcome>> {
        let (generation, state) = self.pins.live()?;
        let (bans, deadline) = (manual(&state)?, Ban::deadline(kernel::now(), Some(time)));
        let lifelines = guard::survey(self.pins.guarded()?, None)?;
        prefixes.retain(|&prefix| {
            bans.0.get(&prefix).is_none_or(|old| old.deadline < deadline && !old.fleet)
                && guard::check_ban(&[prefix], &lifelines, || generation.classifier()).is_ok()
        });
        if prefixes.is_empty() {
            return Ok(None);
        }
        let running = bans.0.len();
        ensure!(running + prefixes.len() <= Bans::MOST / 2, "{running} bans are running already");
        let outcome = self.ban(prefixes, Some(time), Some(reason.clone()), caller)?;
        Ok(Some(self.store.audited(outcome, &caller.name, Some(&reason))))
    }
}
