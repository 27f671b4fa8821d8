//! Follows the fleet's bans in etcd, and has the event loop make and lift them on this host.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow};
use limiter_engine::{compile::Ban, report::figures::counted};
use limiter_fleet::{Entries, Etcd, bans::BanRecord, decode, keys};
use limiter_host::{kernel, live::FleetBan};
use limiter_policy::Prefix;
use tokio::{task::JoinSet, time::sleep};

use super::{
    Member, RETRY_DELAY,
    host_status::{Problems, Subject},
};
use crate::daemon::event_loop::{EventLoop, log};

/// How many etcd leases are asked for their remaining time at once.
const CONCURRENT_LOOKUPS: usize = 64;

/// The etcd revision of each banned prefix's key.
type Revisions = BTreeMap<Prefix, i64>;

/// The bans in etcd, compared with those that this host has applied.
#[derive(Default)]
struct Update {
    listed: Revisions,
    /// The prefixes that have yet to be applied, by their etcd lease and value. Prefixes that were
    /// banned together share both.
    new: BTreeMap<(i64, Vec<u8>), Vec<Prefix>>,
}

pub(super) async fn follow(mut member: Member, problems: Problems) {
    let (mut mirror, mut applied) = (member.etcd.mirror(keys::BANS), Revisions::new());
    mirror.changed().await;
    loop {
        let update = Update::between(&applied, &mirror.entries());
        let result = apply(&member, update, &mut applied).await;
        if result.as_ref().is_err_and(Etcd::is_unreachable) {
            sleep(RETRY_DELAY).await;
            continue;
        }
        problems.note(Subject::Bans, &result);
        tokio::select! {
            () = mirror.changed() => {}
            // A new policy may have the allow that makes a refused ban safe.
            Ok(()) = member.version.changed(), if result.is_err() => {}
        }
    }
}

impl Update {
    fn between(applied: &Revisions, entries: &Entries) -> Self {
        let mut update = Self::default();
        for (name, entry) in entries {
            let Ok(prefix) = name.parse() else { continue };
            update.listed.insert(prefix, entry.revision);
            if applied.get(&prefix) != Some(&entry.revision) {
                update.new.entry((entry.lease, entry.value.clone())).or_default().push(prefix);
            }
        }
        update
    }
}

async fn apply(member: &Member, update: Update, applied: &mut Revisions) -> Result<()> {
    let (mut bans, mut refused) = (Vec::new(), Vec::new());
    let mut new = update.new.into_iter().peekable();
    while new.peek().is_some() {
        let mut lookups = JoinSet::new();
        for ((lease, value), prefixes) in new.by_ref().take(CONCURRENT_LOOKUPS) {
            match decode(&value) {
                Ok(record) => {
                    lookups.spawn(with_deadline(member.etcd.clone(), lease, record, prefixes));
                }
                Err(error) => {
                    refused.extend(prefixes.into_iter().map(|prefix| (prefix, error.to_string())));
                }
            }
        }
        for ban in lookups.join_all().await {
            bans.push(ban?);
        }
    }
    let listed = BTreeSet::from_iter(update.listed.keys().copied());
    let work = move |event_loop: &mut EventLoop| {
        let followed = event_loop.kernel()?.operator.follow_bans(&listed, bans)?;
        followed.outcomes.iter().for_each(|(outcome, caller)| log(outcome, caller));
        Ok(followed.refused)
    };
    refused.extend(member.ask(work).await.context("cannot follow the fleet's bans")?);
    *applied = update.listed;
    for (prefix, _) in &refused {
        applied.remove(prefix);
    }
    refused.first().map_or(Ok(()), |(_, reason)| {
        let bans = counted(refused.len() as u64, "ban");
        Err(anyhow!("this host has refused {bans} of the fleet's: {reason}"))
    })
}

/// Gives a ban its deadline on this host's monotonic clock, from the time left on its etcd lease.
async fn with_deadline(
    etcd: Etcd,
    lease: i64,
    record: BanRecord,
    prefixes: Vec<Prefix>,
) -> Result<FleetBan> {
    let BanRecord { since, by, reason, time, force } = record;
    let time = match time {
        Some(time) => Some(etcd.time_left(lease).await?.min(time)),
        None => None,
    };
    let ban = Ban { deadline: Ban::deadline(kernel::now(), time), since, by, reason, fleet: true };
    Ok(FleetBan { prefixes, ban, time, force })
}
