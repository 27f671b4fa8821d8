//! Lists, makes and lifts bans.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use limiter_common::abi::{Entry, Switches, Table};
use limiter_engine::{
    compile::{Ban, BanEdit, Bans, LoadedRule, Manifest, Owner},
    report::{BanList, Changed, ListedBan, Outcome, first_of},
};
use limiter_policy::{Addresses, Mode, Prefix, printable};

use super::{Operator, seconds_until};
use crate::{
    api::{Caller, Change},
    guard,
    kernel::{self, BanWriter, Generation, Pins, State, Written},
};

/// Returns the running bans that packet rules have made, each with its key in the offenders' table.
fn packet_rule_bans<'a>(
    manifest: &'a Manifest,
    state: &State,
) -> Result<Vec<(u64, Prefix, &'a LoadedRule, Entry)>> {
    let (mut bans, now) = (Vec::new(), kernel::now());
    state.entries(Table::Offenders, |key, entry| {
        if let Some((rule, buckets)) = manifest.limit(entry.rule)
            && let Some(prefix) = buckets.source_of(&entry.flow_key)
            && buckets.ban.is_some()
            && entry.tat > now
        {
            bans.push((key, prefix, rule, *entry));
        }
    })?;
    bans.sort_by_key(|(_, prefix, ..)| *prefix);
    Ok(bans)
}

/// Lists the manual bans, and then those of packet rules.
pub fn list(pins: &Pins) -> Result<BanList> {
    let (generation, state) = pins.live()?;
    let switches = generation.switches()?;
    let dropping = !switches.are_off(kernel::now);
    let mut list =
        BanList::manual(&state.ban_table()?.unwrap_or_default(), kernel::now(), dropping);
    for (_, prefix, rule, entry) in packet_rule_bans(&generation.manifest, &state)? {
        list.bans.push(ListedBan {
            prefix,
            seconds_left: Some(seconds_until(entry.tat)),
            rule: Some(rule.name.clone()),
            enforced: dropping && rule.mode == Mode::Enforce && !rule.is_disabled(&switches),
            by: None,
            reason: None,
            owners: Vec::new(),
        });
    }
    Ok(list)
}

impl Operator {
    /// Carries out a `ban` or an `unban`, and writes it to the audit log.
    pub(super) fn change_bans(&self, change: Change, caller: &Caller) -> Result<Outcome> {
        let (outcome, owner, reason) = match change {
            Change::Ban { prefixes, time, reason, force, owner } => {
                if !force {
                    self.check_lock_out(&prefixes, caller)?;
                }
                let ban = new_ban(time, reason.clone(), caller);
                (self.ban(owner.clone().unwrap_or_default(), prefixes, ban, time)?, owner, reason)
            }
            Change::Unban { prefixes, owner } => {
                (self.unban(owner.as_ref(), prefixes)?, owner, None)
            }
            _ => bail!("that is neither a ban nor an unban"),
        };
        let name = &caller.name;
        let who = owner.map_or(name.clone(), |owner| format!("{name} (owner {owner})"));
        Ok(self.store.audited(outcome, &who, reason.as_deref()))
    }

    /// Refuses a ban that would cut the host off from something that it depends on.
    fn check_lock_out(&self, prefixes: &[Prefix], caller: &Caller) -> Result<()> {
        let dependencies = guard::essential_flows(self.pins.guarded()?, caller.ssh)
            .context("this ban needs --force")?;
        guard::check_ban(prefixes, &dependencies, || self.pins.live()?.0.classifier())
    }

    /// Replaces the owner's own bans on `prefixes`, and leaves those of other owners running.
    fn ban(
        &self,
        owner: Owner,
        prefixes: Vec<Prefix>,
        ban: Ban,
        time: Option<Duration>,
    ) -> Result<Outcome> {
        ensure!(
            matches!(owner, Owner::Operator | Owner::Named(_)),
            "the owner \"{}\" is reserved for limiter's own bans; choose another name",
            printable(&owner.to_string())
        );
        let (generation, state) = self.pins.live()?;
        let mut writer = state.ban_writer()?;
        ensure!(
            take_excess(&mut writer, &owner, &mut prefixes.clone()).is_empty(),
            "that would make more than {} bans; put long lists in a [[deny]] rule's `from`",
            Bans::MOST
        );
        // An operator who bans a prefix again may mean to shorten its ban, which a jail never does.
        let others = prefixes.iter().flat_map(|&prefix| writer.table().on(prefix));
        let longer = others.filter(|&(_, other, its)| {
            owner == Owner::Operator && *other != owner && its.deadline > ban.deadline
        });
        let mut warnings = still_banned("a longer ban", longer.map(|(prefix, by, _)| (prefix, by)));

        let edit = BanEdit { owner, prefixes: prefixes.clone(), ban: Some(ban) };
        warnings.extend(self.publish(&mut writer, &[edit])?);
        warnings.extend(overriding_allows(&generation, &prefixes));
        Ok(Outcome { changed: banned(prefixes, time), warnings })
    }

    /// Lifts the owner's bans that lie within `prefixes`. With no owner, lifts every owner's, and
    /// also the packet rules' bans that overlap `prefixes`.
    fn unban(&self, owner: Option<&Owner>, mut prefixes: Vec<Prefix>) -> Result<Outcome> {
        let (generation, state) = self.pins.live()?;
        // A rule bans a client behind NAT64 under its IPv4 address, while a log shows its IPv6 one.
        if owner.is_none() && prefixes.iter().any(|prefix| prefix.network().is_ipv6()) {
            let classifier = generation.classifier()?;
            let carried = prefixes.iter().filter_map(|&prefix| classifier.carried_ipv4(prefix));
            prefixes.extend(Vec::from_iter(carried.filter(|prefix| prefix.length() > 0)));
        }
        let (mut writer, now) = (state.ban_writer()?, kernel::now());
        let freed: Addresses = prefixes.iter().copied().collect();
        let overlapping = (prefixes.iter())
            .flat_map(|prefix| writer.table().overlapping(prefix.first()..=prefix.last()))
            .filter(|(.., ban)| ban.deadline > now)
            .map(|(prefix, owner, _)| (prefix, owner));

        let (mut lifted, mut kept, mut wider) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (prefix, its_owner) in BTreeSet::from_iter(overlapping) {
            if !freed.covers_prefix(prefix) {
                wider.insert(prefix);
            } else if owner.is_none_or(|owner| owner == its_owner) {
                lifted.push((prefix, its_owner));
            } else {
                kept.push((prefix, its_owner));
            }
        }
        let mut warnings = still_banned("a ban", kept);
        warnings.extend(wider.into_iter().map(|prefix| {
            format!("the wider ban on {prefix} still holds; `limiter unban {prefix}` lifts it")
        }));
        let mut prefixes = Vec::from_iter(lifted.iter().map(|&(prefix, _)| prefix));
        prefixes.dedup();
        let lift = |(owner, prefixes)| BanEdit { owner, prefixes, ban: None };
        let edits = Vec::from_iter(by_owner(lifted).into_iter().map(lift));
        warnings.extend(self.publish(&mut writer, &edits)?);

        let mut rule_bans = 0;
        if owner.is_none() {
            for (key, prefix, ..) in packet_rule_bans(&generation.manifest, &state)? {
                let removed = freed.touches(prefix) && state.remove_entry(Table::Offenders, key)?;
                rule_bans += usize::from(removed);
            }
        }
        Ok(Outcome { changed: Changed::Unbanned { prefixes, rule_bans }, warnings })
    }

    /// Writes all manual bans to the state directory.
    pub fn save_bans(&self) -> Result<()> {
        let (_, state) = self.pins.live()?;
        let mut writer = state.ban_writer()?;
        writer.expire(kernel::now());
        self.store.save_bans(writer.table())
    }

    /// Puts `edits` in force, and then stores them, so that a full disk cannot stop a ban. Returns a
    /// warning if they could not be stored.
    pub(super) fn publish(
        &self,
        writer: &mut BanWriter,
        edits: &[BanEdit],
    ) -> Result<Option<String>> {
        if edits.is_empty() {
            return Ok(None);
        }
        let written = writer.apply(edits, kernel::now())?;
        let banning = writer.table().len() as u64;
        self.pins.update_switches(|manifest, old| {
            manifest.mute(Switches { banning, ..old }, |rule| rule.is_disabled(&old))
        })?;
        // The journal on disk is compacted whenever the pinned log is.
        let saved = match written {
            Written::Edits => self.store.save_ban_edits(writer.table(), edits),
            Written::Whole => self.store.save_bans(writer.table()),
        };
        let warning = |error| format!("this is in force, but will not outlast a reboot: {error:#}");
        Ok(saved.err().map(warning))
    }
}

pub(super) fn new_ban(time: Option<Duration>, reason: Option<String>, caller: &Caller) -> Ban {
    let deadline = Ban::deadline(kernel::now(), time);
    Ban { deadline, since: Timestamp::now(), by: caller.name.clone(), reason, fleet: false }
}

pub(super) fn banned(prefixes: Vec<Prefix>, time: Option<Duration>) -> Changed {
    Changed::Banned { prefixes, seconds: time.map(|time| time.as_secs_f64()) }
}

/// Removes from `prefixes`, and returns, those that `owner` has no room to ban.
pub(super) fn take_excess(
    writer: &mut BanWriter,
    owner: &Owner,
    prefixes: &mut Vec<Prefix>,
) -> Vec<Prefix> {
    if prefixes.len() > writer.table().room_for(owner) {
        writer.expire(kernel::now());
    }
    let (table, mut new) = (writer.table(), 0);
    let is_excess = |prefix: &mut Prefix| {
        table.get(*prefix, owner).is_none() && {
            new += 1;
            new > table.room_for(owner)
        }
    };
    prefixes.extract_if(.., is_excess).collect()
}

/// Returns a warning for each allow that wins over a ban on any of `prefixes`.
pub(super) fn overriding_allows(generation: &Generation, prefixes: &[Prefix]) -> Vec<String> {
    let warnings = generation.manifest.allows_over_bans(prefixes, || generation.classifier());
    warnings.unwrap_or_else(|error| vec![format!("cannot tell whether an allow wins: {error:#}")])
}

fn by_owner<'a>(
    bans: impl IntoIterator<Item = (Prefix, &'a Owner)>,
) -> BTreeMap<Owner, Vec<Prefix>> {
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    for (prefix, owner) in bans {
        owners.entry(owner.clone()).or_default().push(prefix);
    }
    owners
}

/// Returns a warning for each owner of these bans, which a command has left running.
fn still_banned<'a>(
    kind: &str,
    bans: impl IntoIterator<Item = (Prefix, &'a Owner)>,
) -> Vec<String> {
    let warning = |(owner, prefixes): (Owner, Vec<Prefix>)| {
        let (owner, prefixes) = (printable(&owner.to_string()), first_of(&prefixes)?);
        Some(format!(
            "the owner \"{owner}\" still has {kind} on {prefixes}; \
             `limiter unban` without --owner lifts every owner's ban"
        ))
    };
    by_owner(bans).into_iter().filter_map(warning).collect()
}
