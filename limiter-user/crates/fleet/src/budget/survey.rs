//! Reads from the store how every budget is divided.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::Timestamp;
use limiter_engine::compile::{BudgetId, Share};

use super::records::{
    LeaderRecord, LeaseRecord, config_key, epoch_key, leader_key, leaseholder, read_config,
    read_report,
};
use super::report::{Budget, Holding, Holdings, Leader, Member, Survey, notices};
use crate::{
    Entries, Etcd, decode, keys,
    lease::{Allocation, BudgetState, Config},
};

pub async fn survey(etcd: &Etcd) -> Result<Survey> {
    let keys = [leader_key(), epoch_key(), config_key()];
    let ((reports, _), (leases, _), leader, epoch, config) = tokio::try_join!(
        etcd.list(keys::REPORTS),
        etcd.list(keys::LEASES),
        etcd.get(&keys[0]),
        etcd.get(&keys[1]),
        etcd.get(&keys[2]),
    )?;
    let config = read_config(config.as_ref())?;
    let leader: LeaderRecord =
        leader.map(|entry| decode(&entry.value)).transpose()?.unwrap_or_default();
    let records: BTreeMap<&str, LeaseRecord> = (leases.iter())
        .filter_map(|(name, entry)| Some((leaseholder(name)?, decode(&entry.value).ok()?)))
        .collect();

    let names: BTreeSet<_> = reports.keys().chain(config.members.keys()).collect();
    let member = |name: &String| member(name, records.get(name.as_str()), &reports, &config);
    let members: Vec<_> = names.into_iter().map(member).collect();
    let budget = |(id, state)| budget(id, state, &records, &members, &config);
    let silent_for = age(leader.written);
    Ok(Survey {
        budgets: leader.states.iter().map(budget).collect(),
        notices: notices(&leader.states),
        allocator: leader.allocator.map(|name| Leader {
            name,
            epoch: epoch.map_or(0, |epoch| epoch.revision),
            silent_for,
            is_alive: silent_for * 1e3 < leader.election_timeout_ms as f64,
        }),
        members,
    })
}

fn age(time: Timestamp) -> f64 {
    Timestamp::now().duration_since(time).as_secs_f64().max(0.0)
}

/// Returns true if the allocator has marked the lease as run out, or if its time has passed with no
/// allocator to do so.
pub(super) fn has_lapsed(LeaseRecord { lease, renewed }: &LeaseRecord) -> bool {
    lease.held_ms == 0 || age(*renewed) * 1e3 > lease.duration_ms.into()
}

fn member(name: &str, record: Option<&LeaseRecord>, reports: &Entries, config: &Config) -> Member {
    let (settings, lapsed) = (config.settings(name), record.is_some_and(has_lapsed));
    let report = reports.get(name).filter(|_| !lapsed).and_then(|entry| read_report(entry).ok());
    let demands = report.unwrap_or_default().demand;
    let holding = |(id, &Allocation { grant, .. }): (&BudgetId, _)| {
        let share = if lapsed { grant.fallback } else { grant.share };
        Holding {
            limit: id.limit().into(),
            unit: id.unit(),
            demand: demands.get(id).map(|&rate| Share { rate, burst: 0 }.per_second()),
            share: share.per_second(),
            burst: share.burst,
            fallback: grant.fallback.per_second(),
            minimum: settings.minimums.get(id.limit()).map(ToString::to_string),
        }
    };
    Member {
        name: name.into(),
        weight: settings.weight.get(),
        region: settings.region,
        holdings: Holdings {
            lease_age: record.map(|record| age(record.renewed)),
            lease_epoch: record.map(|record| record.lease.serial.epoch),
            lease_policy_version: record.map(|record| record.lease.policy),
            lapsed,
            shares: record
                .iter()
                .flat_map(|record| &record.lease.allocations)
                .map(holding)
                .collect(),
        },
    }
}

fn budget(
    id: &BudgetId,
    state: &BudgetState,
    records: &BTreeMap<&str, LeaseRecord>,
    members: &[Member],
    config: &Config,
) -> Budget {
    let allocations = || records.values().filter_map(|record| record.lease.allocations.get(id));
    let holdings = members.iter().flat_map(|member| &member.holdings.shares);
    let holdings = holdings.filter(|it| it.limit == id.limit() && it.unit == id.unit());
    Budget {
        limit: id.limit().into(),
        unit: id.unit(),
        rate: state.budget.whole.per_second(),
        burst: state.budget.whole.burst,
        policy_version: state.budget.policy,
        demand: holdings.filter_map(|holding| holding.demand).fold(0.0, |sum, one| sum + one),
        lent: allocations().map(Allocation::held).sum::<Share>().per_second(),
        fallbacks: allocations().map(|it| it.grant.fallback).sum::<Share>().per_second(),
        reserve: config.reserves.get(id.limit()).map(|reserve| reserve.portion.to_string()),
        held_back: state.held_back.per_second(),
    }
}
