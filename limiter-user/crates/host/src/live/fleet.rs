//! Makes the changes that only the fleet asks for. They leave alone what was done on this host.

use std::{collections::BTreeSet, mem, time::Duration};

use anyhow::Result;
use limiter_common::abi::{Bypass, Switches};
use limiter_engine::{
    compile::{Ban, BanEdit, Bans, Owner},
    report::{Changed, Outcome},
};
use limiter_policy::Prefix;

use super::{
    Operator,
    bans::{banned, overriding_allows},
};
use crate::{api::Caller, guard, kernel};

/// A host that joins a fleet may find thousands of commands, which the fleet's history has already.
const MAX_AUDITED: usize = 32;

/// The prefixes that one `ban --fleet` has banned.
pub struct FleetBan {
    pub prefixes: Vec<Prefix>,
    pub ban: Ban,
    /// The time that the ban has left, or `None` if it never ends.
    pub time: Option<Duration>,
    pub force: bool,
}

/// What came of following the fleet's bans.
#[derive(Default)]
pub struct Followed {
    pub outcomes: Vec<(Outcome, Caller)>,
    /// The prefixes that this host did not ban, each with the reason.
    pub refused: Vec<(Prefix, String)>,
}

impl Operator {
    /// Makes the `new` bans, and lifts the fleet's bans on prefixes that are not in `listed`.
    pub fn follow_bans(&self, listed: &BTreeSet<Prefix>, new: Vec<FleetBan>) -> Result<Followed> {
        let (generation, state) = self.pins.live()?;
        let mut writer = state.ban_writer()?;
        writer.expire(kernel::now());
        let table = writer.table();
        let (mut followed, mut edits, mut changes) = (Followed::default(), Vec::new(), Vec::new());

        let of_fleet = table.iter().filter(|(_, owner, _)| **owner == Owner::Fleet);
        let lifted = of_fleet.map(|(prefix, ..)| prefix).filter(|prefix| !listed.contains(prefix));
        let prefixes = Vec::from_iter(lifted);
        let mut room = table.room_for(&Owner::Fleet) + prefixes.len();
        if !prefixes.is_empty() {
            edits.push(BanEdit { owner: Owner::Fleet, prefixes: prefixes.clone(), ban: None });
            changes.push((Changed::Unbanned { prefixes, rule_bans: 0 }, "the fleet".into(), None));
        }

        let dependencies = guard::essential_flows(self.pins.guarded()?, None);
        let check_lock_out = |prefix| {
            let dependencies = dependencies.as_ref().map_err(|error| format!("{error:#}"))?;
            guard::check_ban(&[prefix], dependencies, || generation.classifier())
                .map_err(|error| format!("{error:#}"))
        };
        let mut all_made = Vec::new();
        for FleetBan { prefixes, ban, time, force } in new {
            let (mut accepted, mut made) = (Vec::new(), Vec::new());
            for prefix in prefixes {
                let old = table.get(prefix, &Owner::Fleet);
                let check = match old {
                    None if room == 0 => Err(format!("this host has {} bans already", Bans::MOST)),
                    _ if force => Ok(()),
                    _ => check_lock_out(prefix),
                };
                if let Err(reason) = check {
                    followed.refused.push((prefix, reason));
                    continue;
                }
                room -= usize::from(old.is_none());
                accepted.push(prefix);
                // After a restart the same ban only gets a new deadline, which is not worth a record.
                made.extend(old.is_none_or(|old| old.since != ban.since).then_some(prefix));
            }
            if !made.is_empty() {
                all_made.extend(&made);
                let by = format!("{} (fleet)", ban.by);
                changes.push((banned(made, time), by, ban.reason.clone()));
            }
            if !accepted.is_empty() {
                edits.push(BanEdit { owner: Owner::Fleet, prefixes: accepted, ban: Some(ban) });
            }
        }

        let mut warnings = Vec::from_iter(self.publish(&mut writer, &edits)?);
        warnings.extend(overriding_allows(&generation, &all_made));
        for (changed, by, reason) in changes.into_iter().take(MAX_AUDITED) {
            let outcome = Outcome { changed, warnings: mem::take(&mut warnings) };
            let outcome = self.store.audited(outcome, &by, reason.as_deref());
            followed.outcomes.push((outcome, Caller::named(&by)));
        }
        Ok(followed)
    }

    /// Undoes the kill switch. Unlike `enable`, this leaves single rules disabled.
    pub fn resume_dropping(&self) -> Result<()> {
        self.pins.update_switches(|_, old| Switches { off: old.off - Bypass::DISABLED, ..old })
    }
}
