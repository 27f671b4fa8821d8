//! Carries out operators' changes to weights, minimums, regions, reserves and membership.

use std::{num::NonZeroU16, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Compare, CompareOp::Equal, TxnOp};
use limiter_engine::compile::{BudgetId, Share};
use limiter_policy::{
    RuleName,
    text::{quoted, series},
};
use tokio::time::timeout;

use super::{
    control::budgets_of,
    records::{LeaseRecord, config_key, lease_key, read_config, report_key},
    survey::has_lapsed,
};
use crate::{
    Etcd, Name, decode, encode,
    history::{self, Event},
    keys,
    lease::{Budgets, Config, MemberConfig, Portion, Reserve},
    policy::LimitsWatcher,
};

const READ_TIMEOUT: Duration = Duration::from_secs(10);
const NOTHING: Portion = Portion::Percent(0);

pub enum Command {
    Weight(Name, NonZeroU16),
    Minimum(Name, RuleName, Portion),
    Region(Name, bool),
    Reserve(RuleName, Portion),
    Release(RuleName),
    /// The flag forgets the member even if its lease still runs.
    Forget(Name, bool),
}

impl Command {
    /// Makes the change, and records it in the fleet's history.
    pub async fn execute(&self, etcd: &Etcd, reason: Option<String>) -> Result<Event> {
        loop {
            let entry = etcd.get(&config_key()).await?;
            let (mut config, mut changes) = (read_config(entry.as_ref())?, Vec::new());
            let (action, what) = self.apply(etcd, &mut config, &mut changes).await?;
            config.members.retain(|_, settings| *settings != MemberConfig::default());
            changes.push(TxnOp::put(config_key(), encode(&config), None));

            let revision = entry.map_or(0, |entry| entry.revision);
            let unchanged = Compare::mod_revision(config_key(), Equal, revision);
            let event = history::event(action, what, reason.clone());
            if history::commit(etcd, vec![unchanged], changes, &event).await? {
                return Ok(event);
            }
        }
    }

    /// Edits `config`, and adds any other `changes`. Returns the command's name and a description.
    async fn apply(
        &self,
        etcd: &Etcd,
        config: &mut Config,
        changes: &mut Vec<TxnOp>,
    ) -> Result<(&'static str, String)> {
        Ok(match self {
            Self::Weight(name, weight) => {
                settings_of(config, name).weight = *weight;
                ("weight", format!("Gave {name} a weight of {weight}"))
            }
            Self::Minimum(name, limit, NOTHING) => {
                let minimum = settings_of(config, name).minimums.remove(limit.as_str());
                ensure!(minimum.is_some(), "{name} has no minimum of \"{limit}\"");
                ("minimum", format!("Removed the minimum of \"{limit}\" that {name} had"))
            }
            Self::Minimum(name, limit, portion) => {
                settings_of(config, name).minimums.insert(limit.to_string(), *portion);
                let (id, whole) = budget_for(etcd, limit, *portion).await?;
                let all = config.members.values().filter_map(|it| it.minimums.get(id.limit()));
                ensure!(
                    all.map(|minimum| minimum.of(&id, whole)).sum::<Share>().rate <= whole.rate,
                    "the minimums of \"{limit}\" would come to more than its budget; lower some"
                );
                ("minimum", format!("Guaranteed {name} {portion} of \"{limit}\""))
            }
            Self::Region(name, region) => {
                settings_of(config, name).region = *region;
                let role = if *region { "a region, whose share never expires" } else { "a host" };
                ("region", format!("Made {name} {role}"))
            }
            Self::Reserve(limit, NOTHING) => {
                config.reserves.remove(limit.as_str()).with_context(|| no_reserve(limit))?;
                ("reserve", format!("Removed the reserve of \"{limit}\""))
            }
            Self::Reserve(limit, portion) => {
                budget_for(etcd, limit, *portion).await?;
                let reserve = Reserve { portion: *portion, released: false };
                config.reserves.insert(limit.to_string(), reserve);
                ("reserve", format!("Held back {portion} of \"{limit}\" for an emergency"))
            }
            Self::Release(limit) => {
                let reserve = config.reserves.get_mut(limit.as_str());
                let reserve = reserve.with_context(|| no_reserve(limit))?;
                reserve.released = true;
                ("release", format!("Released the {} of \"{limit}\" in reserve", reserve.portion))
            }
            Self::Forget(name, force) => {
                let known = config.members.remove(name.as_str()).is_some();
                changes.extend(forget(etcd, name, known, *force).await?);
                ("forget", format!("Forgot {name}, and freed what was set aside for it"))
            }
        })
    }
}

fn settings_of<'a>(config: &'a mut Config, name: &Name) -> &'a mut MemberConfig {
    config.members.entry(name.to_string()).or_default()
}

fn no_reserve(limit: &RuleName) -> String {
    format!("\"{limit}\" has no reserve; `limiter fleet budgets` shows which do")
}

/// Finds the published budget of `limit`, and checks that `portion` can be a part of it.
async fn budget_for(etcd: &Etcd, limit: &RuleName, portion: Portion) -> Result<(BudgetId, Share)> {
    let versions = timeout(READ_TIMEOUT, LimitsWatcher::watch(etcd).next()).await;
    let budgets: Budgets = budgets_of(&versions.context("cannot read the published policy")?);
    let mut named = budgets.iter().filter(|(id, _)| id.limit() == limit.as_str()).peekable();
    if named.peek().is_none() {
        let remedy = match budgets.is_empty() {
            true => "push a policy that has one with scope = \"fleet\"".into(),
            false => format!("write {}", series(budgets.keys().map(|id| quoted(id.limit())), "or")),
        };
        bail!("no fleet limit is named \"{limit}\"; {remedy}");
    }
    let Portion::Rate(rate) = portion else {
        return Ok(named.next().map(|(id, budget)| (id.clone(), budget.whole)).expect("peeked"));
    };
    let (id, budget) = named.find(|(id, _)| id.unit() == rate.unit).with_context(|| {
        format!(
            "{rate} is not in the unit of \"{limit}\"; write a percentage, or a rate like its own"
        )
    })?;
    ensure!(
        Share::of(rate, 0).rate <= budget.whole.rate,
        "{rate} is more than the whole budget of \"{limit}\""
    );
    Ok((id.clone(), budget.whole))
}

/// Returns the deletions that forget a member. The allocator drops a member whose report is gone,
/// once its lease has run out.
async fn forget(etcd: &Etcd, name: &Name, configured: bool, force: bool) -> Result<Vec<TxnOp>> {
    let traces = [report_key(name), format!("{}{name}", keys::HOSTS)];
    let (lease, present) = (lease_key(name.as_str()), format!("{}{name}", keys::PRESENT));
    let (report, status, lease, present) = tokio::try_join!(
        etcd.get(&traces[0]),
        etcd.get(&traces[1]),
        etcd.get(&lease),
        etcd.get(&present)
    )?;
    ensure!(
        configured || report.or(status).is_some(),
        "the fleet has no member named {name}; `limiter fleet budgets` lists them"
    );
    let record = lease.and_then(|lease| decode::<LeaseRecord>(&lease.value).ok());
    ensure!(
        force || present.is_none() && record.as_ref().is_none_or(has_lapsed),
        "{name} was connected moments ago, and would enrol again; \
         stop it with SIGINT or `limiter detach` and wait for its lease to run out, or add --force"
    );
    Ok(traces.map(|key| TxnOp::delete(key, None)).into())
}
