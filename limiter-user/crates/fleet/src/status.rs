//! Sets what each host says of itself beside what the store wants of it.

use anyhow::Result;

use super::{
    Etcd, bans, budget, hosts, keys,
    policy::{Audience, Head, Rollout, Stage},
    switches,
};
use crate::report::fleet::{Host, Release, State, Status};

pub async fn status(etcd: &Etcd) -> Result<Status> {
    let (head, bans, (off, _)) =
        tokio::try_join!(Head::read(etcd), bans::count(etcd), etcd.list(keys::SWITCHES))?;
    let (rollout, off) = (head.rollout, switches::read(&off));
    let release = |stage: &Stage| {
        let version = rollout.version(stage.number)?;
        let (file, to) = (version.file.clone(), stage.audience.to_string());
        Some(Release { version: stage.number, file, shadow: version.shadow, to, due: stage.due })
    };
    let stable = rollout.stable.map(|number| Stage { number, audience: Audience::All, due: None });
    let (mut hosts, survey) = tokio::try_join!(progress(etcd, &rollout), budget::survey(etcd))?;
    for host in &mut hosts {
        let member = survey.members.iter().find(|member| member.name == host.name);
        host.holdings = member.map(|member| member.holdings.clone()).unwrap_or_default();
    }
    Ok(Status {
        stable: stable.as_ref().and_then(release),
        trial: rollout.trial.as_ref().and_then(release),
        scheduled: rollout.scheduled.as_ref().and_then(release),
        disabled: off.iter().any(|switch| switch.rule.is_none()),
        disabled_rules: off.into_iter().filter_map(|switch| switch.rule).collect(),
        bans,
        hosts,
    })
}

/// How far each host has got with `rollout`.
pub async fn progress(etcd: &Etcd, rollout: &Rollout) -> Result<Vec<Host>> {
    let hosts =
        hosts::read(etcd).await?.into_iter().map(|(name, hosts::Host { account, present })| {
            let wanted = rollout.version_for(&name, &account.cohorts).map(|version| version.number);
            let stranded = account.origin.is_some() && account.origin != rollout.origin();
            let state = match &account {
                _ if !present => State::Absent,
                account if account.refused.is_some() && account.refused == wanted => State::Failed,
                _ if stranded && wanted.is_none() => State::Stranded,
                account if stranded || account.policy != wanted => State::Behind,
                account if account.overridden => State::Overridden,
                _ => State::Current,
            };
            Host {
                name: name.to_string(),
                cohorts: account.cohorts.iter().map(ToString::to_string).collect(),
                version: account.policy.filter(|_| !account.overridden),
                wanted,
                state,
                disabled: account.disabled,
                shadow: account.shadow,
                problems: account.problems,
                holdings: Default::default(),
            }
        });
    Ok(hosts.collect())
}
