//! Lists, makes and lifts bans.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use limiter_common::layout::{Entry, Switches, Table};
use limiter_engine::{
    compile::{Ban, Bans, Manifest, Placed},
    report::{BanList, Changed, ListedBan, Outcome},
};
use limiter_policy::{Addresses, Mode, Prefix};

use super::{Operator, seconds_until};
use crate::{
    api::{Caller, Change},
    guard,
    kernel::{self, Pins, State},
};

pub(super) fn manual(state: &State) -> Result<Bans> {
    let mut bans = state.bans()?.unwrap_or_default();
    bans.expire(kernel::now());
    Ok(bans)
}

/// The running bans that rules have made, each with its key in the table.
fn by_rules<'a>(
    manifest: &'a Manifest,
    state: &State,
) -> Result<Vec<(u64, Prefix, &'a Placed, Entry)>> {
    let (mut bans, now) = (Vec::new(), kernel::now());
    state.entries(Table::Offenders, |key, entry| {
        if let Some((rule, buckets)) = manifest.limit(entry.rule)
            && let Some(prefix) = buckets.source_of(&entry.who)
            && buckets.ban.is_some()
            && entry.word > now
        {
            bans.push((key, prefix, rule, *entry));
        }
    })?;
    bans.sort_by_key(|(_, prefix, ..)| *prefix);
    Ok(bans)
}

pub fn list(pins: &Pins) -> Result<BanList> {
    let (generation, state) = pins.live()?;
    let switches = generation.switches()?;
    let on = !switches.are_off(kernel::now);
    let manual = manual(&state)?.0.into_iter().map(|(prefix, ban)| ListedBan {
        prefix,
        seconds_left: (ban.deadline != Ban::FOREVER).then(|| seconds_until(ban.deadline)),
        rule: None,
        enforced: on,
        by: Some(if ban.fleet { ban.by + " (fleet)" } else { ban.by }),
        reason: ban.reason,
    });
    let automatic =
        by_rules(&generation.manifest, &state)?.into_iter().map(|(_, prefix, rule, entry)| {
            ListedBan {
                prefix,
                seconds_left: Some(seconds_until(entry.word)),
                rule: Some(rule.name.clone()),
                enforced: on && rule.mode == Mode::Enforce && !rule.is_disabled(&switches),
                by: None,
                reason: None,
            }
        });
    Ok(BanList { bans: manual.chain(automatic).collect() })
}

impl Operator {
    /// Carries out a `ban` or an `unban`, and writes it to the audit log.
    pub fn change_bans(&self, change: Change, caller: &Caller) -> Result<Outcome> {
        let (outcome, reason) = match change {
            Change::Ban { prefixes, time, reason, force } => {
                if !force {
                    self.check_ban(&prefixes, caller)?;
                }
                (self.ban(prefixes, time, reason.clone(), caller)?, reason)
            }
            Change::Unban { prefixes } => (self.unban(prefixes)?, None),
            _ => bail!("that is neither a ban nor an unban"),
        };
        Ok(self.store.audited(outcome, &caller.name, reason.as_deref()))
    }

    /// Refuses a ban that would lock the host out.
    pub(super) fn check_ban(&self, prefixes: &[Prefix], caller: &Caller) -> Result<()> {
        let lifelines =
            guard::survey(self.pins.guarded()?, caller.ssh).context("this ban needs --force")?;
        guard::check_ban(prefixes, &lifelines, || self.pins.live()?.0.classifier())
    }

    /// A prefix that is banned already gets the new time and reason.
    pub(super) fn ban(
        &self,
        prefixes: Vec<Prefix>,
        time: Option<Duration>,
        reason: Option<String>,
        caller: &Caller,
    ) -> Result<Outcome> {
        let (_, state) = self.pins.live()?;
        let mut bans = manual(&state)?;
        let deadline = Ban::deadline(kernel::now(), time);
        let by = caller.name.clone();
        let ban = Ban { deadline, since: Timestamp::now(), by, reason, fleet: false };
        bans.0.extend(prefixes.iter().map(|&prefix| (prefix, ban.clone())));
        ensure!(
            bans.0.len() <= Bans::MOST,
            "that would make more than {} bans; put long lists in a [[deny]] rule's `from`",
            Bans::MOST
        );
        let warnings = self.publish(&state, &bans)?;
        Ok(Outcome {
            changed: Changed::Banned { prefixes, seconds: time.map(|time| time.as_secs_f64()) },
            warnings,
        })
    }

    /// Lifts the manual bans that lie within `prefixes`, and the rules' bans that reach into them.
    pub(super) fn unban(&self, prefixes: Vec<Prefix>) -> Result<Outcome> {
        let (generation, state) = self.pins.live()?;
        let freed: Addresses = prefixes.into_iter().collect();
        let mut bans = manual(&state)?;
        let lifted: Vec<_> = bans
            .0
            .extract_if(.., |prefix, _| freed.covers_prefix(*prefix))
            .map(|(prefix, _)| prefix)
            .collect();
        let mut rule_bans = 0;
        for (key, prefix, ..) in by_rules(&generation.manifest, &state)? {
            rule_bans +=
                usize::from(freed.touches(prefix) && state.remove_entry(Table::Offenders, key)?);
        }
        let mut warnings = self.publish(&state, &bans)?;
        let wider = bans.0.keys().filter(|prefix| freed.touches(**prefix));
        warnings.extend(wider.map(|prefix| {
            format!("the wider ban on {prefix} still holds; `limiter unban {prefix}` lifts it")
        }));
        Ok(Outcome { changed: Changed::Unbanned { prefixes: lifted, rule_bans }, warnings })
    }

    /// Stores the manual bans that are in force.
    pub fn save_bans(&self) -> Result<()> {
        self.store.save_bans(&manual(&self.pins.live()?.1)?)
    }

    /// The kernel comes first, so that a full disk cannot stop a ban.
    pub(super) fn publish(&self, state: &State, bans: &Bans) -> Result<Vec<String>> {
        state.set_bans(bans)?;
        self.pins.flip(|manifest, old| {
            manifest.mute(Switches { banning: bans.0.len() as u64, ..old }, |rule| {
                rule.is_disabled(&old)
            })
        })?;
        let unsaved = self.store.save_bans(bans).err();
        Ok(unsaved
            .map(|error| format!("this is in force, but will not outlast a reboot: {error:#}"))
            .into_iter()
            .collect())
    }
}
