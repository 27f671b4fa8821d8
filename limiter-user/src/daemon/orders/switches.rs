//! Throws the switches that the fleet has thrown.

use anyhow::{Context, Result};
use limiter_engine::compile::Role;
use limiter_fleet::{
    keys,
    switches::{Switch, read},
};
use limiter_host::{
    api::{Caller, Change},
    report::Status,
};
use limiter_policy::RuleName;
use serde::{Deserialize, Serialize};

use super::{
    Member,
    account::{Subject, Troubles},
};
use crate::daemon::keeper::Keeper;

const NOTE: &str = "switches";

#[derive(Clone, Default, Serialize, Deserialize)]
struct Off {
    switches: Vec<Switch>,
}

pub async fn follow(mut member: Member, troubles: Troubles) {
    let mut mirror = member.etcd.mirror(keys::SWITCHES);
    // A reboot clears the kernel's switches, and the store may be down.
    let saved = member.ask(|keeper| keeper.store().fleet_note::<Off>(NOTE)).await;
    let mut wanted = saved.ok().flatten().unwrap_or_default().switches;
    let (mut saved, mut heeded) = (wanted.clone(), Vec::new());
    loop {
        let (off, before, save) =
            (Off { switches: wanted.clone() }, heeded.clone(), saved != wanted);
        let work = move |keeper: &mut Keeper| {
            let heeded = heed(keeper, &off.switches, before)?;
            let store = keeper.store();
            Ok((heeded, if save { store.save_fleet_note(NOTE, &off) } else { Ok(()) }))
        };
        let result = member.ask(work).await.and_then(|(after, written)| {
            heeded = after;
            written.context("they are in force, but will not outlast a reboot")?;
            saved.clone_from(&wanted);
            Ok(())
        });
        troubles.note(Subject::Switches, &result.context("the fleet's switches"));
        tokio::select! {
            () = mirror.changed() => wanted = read(&mirror.entries()),
            // The new policy may have a rule that is to be off.
            Ok(()) = member.version.changed() => {}
        }
    }
}

/// Returns the switches that have now been heeded.
fn heed(keeper: &mut Keeper, wanted: &[Switch], heeded: Vec<Switch>) -> Result<Vec<Switch>> {
    if wanted.is_empty() && heeded.is_empty() {
        return Ok(heeded);
    }
    let Status { tally, requests, .. } = keeper.overview.status()?;
    let applies = |switch: &&Switch| {
        let drops = |name: &RuleName| {
            tally.rule(name.as_str()).is_some_and(|rule| rule.kind != Role::Allow)
                || requests.as_ref().is_some_and(|it| it.rule(name.as_str()).is_some())
        };
        switch.rule.as_ref().is_none_or(drops)
    };
    for switch in wanted.iter().filter(applies).filter(|switch| !heeded.contains(switch)) {
        let caller = Caller::named(&format!("{} (fleet)", switch.by));
        keeper.apply(Change::Disable { rule: switch.rule.clone() }, &caller)?;
    }
    let caller = Caller::named("the fleet");
    for lifted in heeded.iter().filter(applies) {
        match &lifted.rule {
            rule if wanted.iter().any(|switch| switch.rule == *rule) => {}
            None => keeper.resume_dropping(&caller)?,
            rule => drop(keeper.apply(Change::Enable { rule: rule.clone() }, &caller)?),
        }
    }
    Ok(wanted.iter().filter(applies).cloned().collect())
}
