//! Bans for every host: one key for each prefix, which ends with an etcd lease.
//!
//! A host asks the store how long a ban has left, and counts that down in its own kernel.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use etcd_client::{GetOptions, PutOptions, Txn, TxnOp};
use jiff::Timestamp;
use limiter_engine::{
    compile::Bans,
    report::{Changed, Outcome},
};
use limiter_policy::{Addresses, Prefix};
use serde::{Deserialize, Serialize};

use super::{Etcd, encode, history, keys, store::MOST_WRITES};
use crate::report::fleet::Event;

/// Leaves each host room for as many of its own.
const MOST: usize = Bans::MOST / 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub since: Timestamp,
    pub by: String,
    pub reason: Option<String>,
    /// `None` for good.
    pub time: Option<Duration>,
    /// Even where it cuts a host off from its gateway or its resolver.
    pub force: bool,
}

fn key(prefix: &Prefix) -> String {
    format!("{}{prefix}", keys::BANS)
}

pub async fn count(etcd: &Etcd) -> Result<usize> {
    let options = || Some(GetOptions::new().with_prefix().with_count_only());
    let all = etcd.retry(|mut client| async move { client.get(keys::BANS, options()).await });
    Ok(all.await?.count().try_into()?)
}

async fn banned(etcd: &Etcd) -> Result<Vec<Prefix>> {
    let (entries, _) = etcd.list(keys::BANS).await?;
    let mut prefixes = Vec::from_iter(entries.keys().filter_map(|name| name.parse().ok()));
    prefixes.sort();
    Ok(prefixes)
}

pub async fn ban(
    etcd: &Etcd,
    prefixes: Vec<Prefix>,
    time: Option<Duration>,
    reason: Option<String>,
    force: bool,
) -> Result<Outcome> {
    if count(etcd).await? + prefixes.len() > MOST {
        let old = banned(etcd).await?;
        let new = prefixes.iter().filter(|prefix| old.binary_search(prefix).is_err());
        ensure!(
            old.len() + new.count() <= MOST,
            "that would make more than {MOST} fleet bans; put long lists in a [[deny]] rule's `from`"
        );
    }
    let seconds = time.map(|time| time.as_secs_f64());
    let changed = Changed::Banned { prefixes: prefixes.clone(), seconds };
    let event = history::event("ban", changed.summary(), reason.clone());
    let order = encode(&Order { since: event.time, by: event.who.clone(), reason, time, force });
    let puts = async |batch: &[Prefix]| {
        // A timer for each batch, since etcd checks a put against every key that shares its timer.
        let until = match time {
            Some(time) => Some(PutOptions::new().with_lease(etcd.start_timer(time).await?)),
            None => None,
        };
        Ok(batch.iter().map(|prefix| TxnOp::put(key(prefix), &*order, until.clone())).collect())
    };
    write(etcd, &prefixes, puts, &event).await?;
    Ok(changed.into())
}

/// Lifts the fleet's bans that lie within `prefixes`.
pub async fn unban(etcd: &Etcd, prefixes: Vec<Prefix>) -> Result<Outcome> {
    let freed: Addresses = prefixes.into_iter().collect();
    let (lifted, kept): (Vec<_>, Vec<_>) =
        banned(etcd).await?.into_iter().partition(|prefix| freed.covers_prefix(*prefix));
    let deletions = async |batch: &[Prefix]| {
        Ok(batch.iter().map(|prefix| TxnOp::delete(key(prefix), None)).collect())
    };
    let changed = Changed::Unbanned { prefixes: lifted.clone(), rule_bans: 0 };
    write(etcd, &lifted, deletions, &history::event("unban", changed.summary(), None)).await?;
    let wider = kept.into_iter().filter(|prefix| freed.touches(*prefix));
    let warnings = wider.map(|prefix| format!("the fleet's wider ban on {prefix} still holds"));
    Ok(Outcome { changed, warnings: warnings.collect() })
}

/// The event goes with the first batch, so that no part is ever done unrecorded.
async fn write(
    etcd: &Etcd,
    prefixes: &[Prefix],
    changes: impl AsyncFn(&[Prefix]) -> Result<Vec<TxnOp>>,
    event: &Event,
) -> Result<()> {
    let mut batches = prefixes.chunks(MOST_WRITES);
    if let Some(first) = batches.next() {
        history::commit(etcd, Vec::new(), changes(first).await?, event).await?;
    }
    for batch in batches {
        let write = async { etcd.txn(&Txn::new().and_then(changes(batch).await?)).await };
        write.await.context("only a part was done; run this again")?;
    }
    Ok(())
}
