//! Applies the fleet's `disable` and `enable` commands to this host.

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
    host_status::{Problems, Subject},
};
use crate::daemon::event_loop::EventLoop;

/// The name under which the state directory holds the switches.
const FILE: &str = "switches";

#[derive(Clone, Default, Serialize, Deserialize)]
struct Saved {
    switches: Vec<Switch>,
}

pub(super) async fn follow(mut member: Member, problems: Problems) {
    let mut mirror = member.etcd.mirror(keys::SWITCHES);
    // A reboot clears the kernel's switches, and etcd may be down, so they are kept on disk too.
    let saved = member.ask(|event_loop| event_loop.store().fleet_state::<Saved>(FILE)).await;
    let mut wanted = saved.ok().flatten().unwrap_or_default().switches;
    let (mut saved, mut applied) = (wanted.clone(), Vec::new());
    loop {
        let (file, before, save) =
            (Saved { switches: wanted.clone() }, applied.clone(), saved != wanted);
        let work = move |event_loop: &mut EventLoop| {
            let applied = apply(event_loop, &file.switches, before)?;
            let store = event_loop.store();
            Ok((applied, if save { store.save_fleet_state(FILE, &file) } else { Ok(()) }))
        };
        let result = member.ask(work).await.and_then(|(after, written)| {
            applied = after;
            written.context("they are in force, but will not outlast a reboot")?;
            saved.clone_from(&wanted);
            Ok(())
        });
        problems.note(Subject::Switches, &result.context("the fleet's switches"));
        tokio::select! {
            () = mirror.changed() => wanted = read(&mirror.entries()),
            // The new policy may add a rule that the fleet has disabled.
            Ok(()) = member.version.changed() => {}
        }
    }
}

/// Applies the difference between `wanted` and `applied`. Returns the switches that are now applied.
fn apply(
    event_loop: &mut EventLoop,
    wanted: &[Switch],
    applied: Vec<Switch>,
) -> Result<Vec<Switch>> {
    if wanted.is_empty() && applied.is_empty() {
        return Ok(applied);
    }
    let Status { tally, requests, .. } = event_loop.overview.status()?;
    let is_relevant = |switch: &&Switch| {
        let drops = |name: &RuleName| {
            tally.rule(name.as_str()).is_some_and(|rule| rule.kind != Role::Allow)
                || requests.as_ref().is_some_and(|it| it.rule(name.as_str()).is_some())
        };
        switch.rule.as_ref().is_none_or(drops)
    };
    for switch in wanted.iter().filter(is_relevant).filter(|switch| !applied.contains(switch)) {
        let caller = Caller::named(&format!("{} (fleet)", switch.by));
        event_loop.apply(Change::Disable { rule: switch.rule.clone() }, &caller)?;
    }
    let caller = Caller::named("the fleet");
    for removed in applied.iter().filter(is_relevant) {
        match &removed.rule {
            rule if wanted.iter().any(|switch| switch.rule == *rule) => {}
            None => event_loop.resume_dropping(&caller)?,
            rule => drop(event_loop.apply(Change::Enable { rule: rule.clone() }, &caller)?),
        }
    }
    Ok(wanted.iter().filter(is_relevant).cloned().collect())
}
