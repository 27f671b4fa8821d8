//! The changes that only the fleet asks for. They leave alone what was done on this host.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use limiter_common::layout::Switches;
use limiter_engine::{
    compile::{Ban, Bans},
    report::{Changed, Outcome},
};
use limiter_policy::Prefix;

use super::{Operator, bans::manual};
use crate::{api::Caller, guard};

/// A host that joins may find thousands of orders. The fleet's history has them all.
const MOST_RECORDED: usize = 32;

/// What one `ban --fleet` asks for.
pub struct Ordered {
    pub prefixes: Vec<Prefix>,
    pub ban: Ban,
    /// What is left of it. `None` for good.
    pub time: Option<Duration>,
    pub force: bool,
}

#[derive(Default)]
pub struct Followed {
    pub outcomes: Vec<(Outcome, Caller)>,
    /// With the reason.
    pub refused: Vec<(Prefix, String)>,
}

impl Operator {
    /// Makes the bans that are `ordered`, and lifts those of the fleet's that are not `standing`.
    pub fn follow_bans(
        &self,
        standing: &BTreeSet<Prefix>,
        ordered: Vec<Ordered>,
    ) -> Result<Followed> {
        let (generation, state) = self.pins.live()?;
        let before = manual(&state)?;
        let (mut bans, mut followed, mut changes) =
            (before.clone(), Followed::default(), Vec::new());
        let lifted = bans.0.extract_if(.., |prefix, ban| ban.fleet && !standing.contains(prefix));
        let prefixes = Vec::from_iter(lifted.map(|(prefix, _)| prefix));
        if !prefixes.is_empty() {
            changes.push((Changed::Unbanned { prefixes, rule_bans: 0 }, "the fleet".into(), None));
        }

        let lifelines = guard::survey(self.pins.guarded()?, None);
        for Ordered { prefixes, ban, time, force } in ordered {
            let mut made = Vec::new();
            for prefix in prefixes {
                let old = bans.0.get(&prefix);
                let objection = match &lifelines {
                    _ if old.is_none() && bans.0.len() >= Bans::MOST => {
                        Some(format!("this host has {} bans already", Bans::MOST))
                    }
                    _ if force => None,
                    Ok(lifelines) => {
                        guard::check_ban(&[prefix], lifelines, || generation.classifier())
                            .err()
                            .map(|error| format!("{error:#}"))
                    }
                    Err(error) => Some(format!("{error:#}")),
                };
                if let Some(objection) = objection {
                    followed.refused.push((prefix, objection));
                } else if old.is_none_or(|old| old.fleet || old.deadline < ban.deadline) {
                    // After a restart, the same order is only timed anew.
                    made.extend(old.is_none_or(|old| old.since != ban.since).then_some(prefix));
                    bans.0.insert(prefix, ban.clone());
                }
            }
            if !made.is_empty() {
                let seconds = time.map(|time| time.as_secs_f64());
                let by = format!("{} (fleet)", ban.by);
                changes.push((Changed::Banned { prefixes: made, seconds }, by, ban.reason));
            }
        }

        let mut warnings = if bans == before { Vec::new() } else { self.publish(&state, &bans)? };
        for (changed, by, reason) in changes.into_iter().take(MOST_RECORDED) {
            let outcome = Outcome { changed, warnings: std::mem::take(&mut warnings) };
            let outcome = self.store.audited(outcome, &by, reason.as_deref());
            followed.outcomes.push((outcome, Caller::named(&by)));
        }
        Ok(followed)
    }

    /// Undoes the kill switch, and unlike `enable` leaves single rules disabled.
    pub fn resume_dropping(&self) -> Result<()> {
        self.pins.flip(|_, old| Switches { off: old.off & !Switches::DISABLED, ..old })
    }
}
