//! Bans the clients that ignore a request rule's refusals.

use std::time::Duration;

use anyhow::{Result, ensure};
use limiter_engine::{
    compile::{BanEdit, Bans, Owner},
    report::{Outcome, figures::counted},
};
use limiter_policy::{Prefix, RuleName};

use super::{
    Operator,
    bans::{banned, new_ban, overriding_allows, take_excess},
};
use crate::{api::Caller, guard};

impl Operator {
    /// Bans `prefixes` with the request rule as their owner. Skips those that the host depends on,
    /// and those that are banned for longer already. Returns `None` if that leaves none.
    pub fn ban_offenders(
        &self,
        rule: &RuleName,
        mut prefixes: Vec<Prefix>,
        time: Duration,
        reason: &str,
        caller: &Caller,
    ) -> Result<Option<Outcome>> {
        let (generation, state) = self.pins.live()?;
        let mut writer = state.ban_writer()?;
        let owner = Owner::RequestRule(rule.as_str().into());
        let ban = new_ban(Some(time), Some(reason.into()), caller);
        let dependencies = guard::essential_flows(self.pins.guarded()?, None)?;
        prefixes.retain(|&prefix| {
            writer.table().on(prefix).all(|(.., running)| running.deadline < ban.deadline)
                && guard::check_ban(&[prefix], &dependencies, || generation.classifier()).is_ok()
        });
        let excess = take_excess(&mut writer, &owner, &mut prefixes).len();
        let no_room = format!(
            "request rules have {} bans running, which leaves no room for {}",
            Bans::MOST,
            counted(excess as u64, "ban")
        );
        if prefixes.is_empty() {
            ensure!(excess == 0, no_room);
            return Ok(None);
        }
        let edit = BanEdit { owner, prefixes: prefixes.clone(), ban: Some(ban) };
        let mut warnings = Vec::from_iter(self.publish(&mut writer, &[edit])?);
        warnings.extend((excess > 0).then_some(no_room));
        warnings.extend(overriding_allows(&generation, &prefixes));
        let outcome = Outcome { changed: banned(prefixes, Some(time)), warnings };
        Ok(Some(self.store.audited(outcome, &caller.name, Some(reason))))
    }
}
