//! Makes the changes that need no policy file, and writes them to the audit log.

use anyhow::{Context, Result, bail, ensure};
use limiter_common::layout::Switches;
use limiter_engine::{
    compile::Role,
    report::{Changed, Outcome},
};
use limiter_policy::RuleName;

use crate::{
    api::{Caller, Change},
    kernel::Pins,
    store::Store,
};

/// Whoever uses this has claimed the pins, or has the excuse of the kill switch.
pub struct Operator {
    pub pins: Pins,
    pub store: Store,
}

impl Operator {
    pub fn apply(&self, change: Change, caller: &Caller) -> Result<Outcome> {
        let reason = if let Change::Ban { reason, .. } = &change { reason.clone() } else { None };
        let outcome = match change {
            Change::Reload(_) => {
                bail!("no daemon is running; `limiter run` loads a policy, and keeps the buckets")
            }
            Change::Confirm => self.confirm()?,
            Change::Ban { prefixes, time, reason, force } => {
                if !force {
                    self.check_ban(&prefixes, caller)?;
                }
                self.ban(prefixes, time, reason, caller)?
            }
            Change::Unban { prefixes } => self.unban(prefixes)?,
            Change::Disable { rule } => self.switch(rule, true)?,
            Change::Enable { rule } => self.switch(rule, false)?,
            Change::Detach => Changed::Detached { interfaces: self.pins.remove()? }.into(),
        };
        Ok(self.store.audited(outcome, &caller.name, reason.as_deref()))
    }

    fn confirm(&self) -> Result<Outcome> {
        let (generation, _) = self.pins.live()?;
        let policy_version = generation.manifest.generation;
        ensure!(
            generation.switches()?.off & Switches::UNCONFIRMED != 0,
            "nothing awaits confirmation: policy version {policy_version} is in force. If the time ran out, reload again with --confirm-within"
        );
        self.pins.flip(|_, switches| Switches {
            off: switches.off & !Switches::UNCONFIRMED,
            ..switches
        })?;
        Ok(Changed::Confirmed { policy_version }.into())
    }

    /// Enabling with no rule named undoes every `disable`.
    fn switch(&self, name: Option<RuleName>, disable: bool) -> Result<Outcome> {
        let (generation, _) = self.pins.live()?;
        let mut warnings = Vec::new();
        if let Some(name) = &name {
            let rule = generation.manifest.written().find(|rule| rule.name == *name).with_context(
                || format!("there is no rule named \"{name}\"; `limiter status` lists them"),
            )?;
            ensure!(
                rule.role != Role::Allow,
                "\"{name}\" is an allow and drops nothing; remove it from the policy instead"
            );
            if !disable && generation.switches()?.off & Switches::DISABLED != 0 {
                warnings.push(
                    "all dropping is still disabled; `limiter enable` with no rule turns it on"
                        .into(),
                );
            }
        }
        self.pins.flip(|manifest, old| match &name {
            Some(name) => manifest.mute(old, |rule| {
                if rule.name == *name { disable } else { rule.is_disabled(&old) }
            }),
            None if disable => Switches { off: old.off | Switches::DISABLED, ..old },
            None => {
                manifest.mute(Switches { off: old.off & !Switches::DISABLED, ..old }, |_| false)
            }
        })?;
        Ok(Outcome {
            changed: if disable {
                Changed::Disabled { rule: name }
            } else {
                Changed::Enabled { rule: name }
            },
            warnings,
        })
    }
}
