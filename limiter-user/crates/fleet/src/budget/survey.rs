//! Reads how every budget is divided.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::Timestamp;
use limiter_engine::compile::{BudgetId, Share};

use super::records::{
    Page, Seat, config_key, epoch_key, leaseholder, read_config, read_report, seat_key,
};
use crate::{
    Entries, Etcd, decode, keys,
    lease::{Account, Config, Outlook},
    report::budgets::{Budget, Holding, Holdings, Leader, Member, Survey, notices},
};

pub async fn survey(etcd: &Etcd) -> Result<Survey> {
    let keys = [seat_key(), epoch_key(), config_key()];
    let ((reports, _), (leases, _), seat, epoch, config) = tokio::try_join!(
        etcd.list(keys::REPORTS),
        etcd.list(keys::LEASES),
        etcd.get(&keys[0]),
        etcd.get(&keys[1]),
        etcd.get(&keys[2]),
    )?;
    let config = read_config(config.as_ref())?;
    let seat: Seat = seat.map(|seat| decode(&seat.value)).transpose()?.unwrap_or_default();
    let pages: BTreeMap<&str, Page> = (leases.iter())
        .filter_map(|(name, entry)| Some((leaseholder(name)?, decode(&entry.value).ok()?)))
        .collect();

    let names: BTreeSet<_> = reports.keys().chain(config.members.keys()).collect();
    let member = |name: &String| member(name, pages.get(name.as_str()), &reports, &config);
    let members: Vec<_> = names.into_iter().map(member).collect();
    let budget = |(id, outlook)| budget(id, outlook, &pages, &members, &config);
    let silent_for = age(seat.written);
    Ok(Survey {
        budgets: seat.outlooks.iter().map(budget).collect(),
        notices: notices(&seat.outlooks),
        allocator: seat.allocator.map(|name| Leader {
            name,
            epoch: epoch.map_or(0, |epoch| epoch.revision),
            silent_for,
            at_work: silent_for * 1e3 < seat.patience_ms as f64,
        }),
        members,
    })
}

fn age(time: Timestamp) -> f64 {
    Timestamp::now().duration_since(time).as_secs_f64().max(0.0)
}

/// Whether the allocator has seen it run out, or it has with no allocator there to see.
pub(super) fn has_lapsed(Page { lease, renewed }: &Page) -> bool {
    lease.held_ms == 0 || age(*renewed) * 1e3 > lease.term_ms.into()
}

fn member(name: &str, page: Option<&Page>, reports: &Entries, config: &Config) -> Member {
    let (standing, lapsed) = (config.standing(name), page.is_some_and(has_lapsed));
    let report = reports.get(name).filter(|_| !lapsed).and_then(|entry| read_report(entry).ok());
    let demands = report.unwrap_or_default().demand;
    let holding = |(id, &Account { grant, .. }): (&BudgetId, _)| {
        let share = if lapsed { grant.fallback } else { grant.share };
        Holding {
            limit: id.limit().into(),
            unit: id.unit(),
            demand: demands.get(id).map(|&rate| Share { rate, burst: 0 }.per_second()),
            share: share.per_second(),
            burst: share.burst,
            fallback: grant.fallback.per_second(),
            minimum: standing.minimums.get(id.limit()).map(ToString::to_string),
        }
    };
    Member {
        name: name.into(),
        weight: standing.weight.get(),
        region: standing.region,
        holdings: Holdings {
            lease_age: page.map(|page| age(page.renewed)),
            lease_epoch: page.map(|page| page.lease.serial.epoch),
            lease_policy_version: page.map(|page| page.lease.policy),
            lapsed,
            shares: page.iter().flat_map(|page| &page.lease.accounts).map(holding).collect(),
        },
    }
}

fn budget(
    id: &BudgetId,
    outlook: &Outlook,
    pages: &BTreeMap<&str, Page>,
    members: &[Member],
    config: &Config,
) -> Budget {
    let accounts = || pages.values().filter_map(|page| page.lease.accounts.get(id));
    let holdings = members.iter().flat_map(|member| &member.holdings.shares);
    let holdings = holdings.filter(|it| it.limit == id.limit() && it.unit == id.unit());
    Budget {
        limit: id.limit().into(),
        unit: id.unit(),
        rate: outlook.budget.whole.per_second(),
        burst: outlook.budget.whole.burst,
        policy_version: outlook.budget.policy,
        demand: holdings.filter_map(|holding| holding.demand).fold(0.0, |sum, one| sum + one),
        lent: accounts().map(Account::held).sum::<Share>().per_second(),
        fallbacks: accounts().map(|it| it.grant.fallback).sum::<Share>().per_second(),
        reserve: config.reserves.get(id.limit()).map(|reserve| reserve.portion.to_string()),
        held_back: outlook.held_back.per_second(),
    }
}
