//! Keeps the fleet's audit log. A change and its entry are one transaction, so neither exists
//! without the other.

use std::fmt;

use anyhow::{Context, Result};
use etcd_client::{Compare, GetOptions, GetResponse, SortOrder, SortTarget, Txn, TxnOp};
use jiff::Timestamp;
use limiter_engine::report::table::Table;
use limiter_host::api::Caller;
use limiter_policy::printable;
use serde::{Deserialize, Serialize};

use super::{Etcd, decode, encode, keys};

/// The history keeps at least this many of the latest events.
pub const KEPT: u32 = 10_000;

/// A change to the fleet, as its command reports it and as the history keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// When the change was made, by the operator's clock.
    pub time: Timestamp,
    pub who: String,
    /// The command's name.
    pub action: String,
    pub what: String,
    pub policy_version: Option<u64>,
    pub reason: Option<String>,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.what))
    }
}

#[derive(Serialize)]
pub struct History {
    pub events: Vec<Event>,
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.events.is_empty() {
            return writeln!(f, "Nothing has been changed yet");
        }
        let mut table = Table::new(&["TIME", "WHO", "WHAT", "REASON"]);
        for Event { time, who, what, reason, .. } in &self.events {
            table.row([&format!("{time:.0}"), who, what, reason.as_deref().unwrap_or_default()]);
        }
        table.fmt(f)
    }
}

/// Returns an event by this process's user, at the present time. `action` is the command's name.
pub fn event(action: &str, what: String, reason: Option<String>) -> Event {
    let mut who = Caller::this_process().name;
    if let Ok(machine) = std::fs::read_to_string("/proc/sys/kernel/hostname") {
        who = format!("{who} on {}", machine.trim());
    }
    Event { time: Timestamp::now(), who, action: action.into(), what, policy_version: None, reason }
}

/// Makes `changes` and records `event`, if all of `conditions` hold. Returns false if they do not.
pub(crate) async fn commit(
    etcd: &Etcd,
    conditions: Vec<Compare>,
    mut changes: Vec<TxnOp>,
    event: &Event,
) -> Result<bool> {
    let key = format!("{}{:016x}", keys::HISTORY, fastrand::u64(..));
    changes.push(TxnOp::put(&*key, encode(event), None));
    let txn = Txn::new().when(conditions).and_then(changes);
    // If a try succeeded and its answer was lost, the retry's conditions fail. The entry's key then
    // shows that the change was made.
    let made =
        async { anyhow::Ok(etcd.txn(&txn).await?.succeeded() || etcd.get(&key).await?.is_some()) };
    let made = made.await.map_err(|error| match Etcd::is_unreachable(&error) {
        true => error.context("this may or may not have been done; `limiter fleet history` tells"),
        false => error,
    })?;
    // A failure to prune can be ignored, since the next change prunes again.
    let _ = prune(etcd).await;
    Ok(made)
}

/// Returns the latest `count` events, oldest first. They are in the store's order, whatever the
/// operators' clocks said.
pub async fn read(etcd: &Etcd, count: u32) -> Result<Vec<Event>> {
    let latest = range(etcd, in_order(SortOrder::Descend, count.into())).await?;
    let events = latest.kvs().iter().rev().map(|pair| decode(pair.value()));
    events.collect::<Result<_>>().context("cannot read the history")
}

async fn prune(etcd: &Etcd) -> Result<()> {
    /// Sorting the log is costly, so it is cut many entries at a time.
    const AT_ONCE: i64 = 100;
    if range(etcd, GetOptions::new().with_count_only()).await?.count() >= i64::from(KEPT) + AT_ONCE
    {
        let oldest = range(etcd, in_order(SortOrder::Ascend, AT_ONCE)).await?;
        let deletions = oldest.kvs().iter().map(|pair| TxnOp::delete(pair.key(), None));
        etcd.txn(&Txn::new().and_then(Vec::from_iter(deletions))).await?;
    }
    Ok(())
}

fn in_order(order: SortOrder, count: i64) -> GetOptions {
    GetOptions::new().with_sort(SortTarget::Create, order).with_limit(count)
}

async fn range(etcd: &Etcd, options: GetOptions) -> Result<GetResponse> {
    let options = &options.with_prefix();
    etcd.retry(|client| async move {
        let mut pairs = client.kv_client().max_decoding_message_size(super::store::LARGEST_ANSWER);
        pairs.get(keys::HISTORY, Some(options.clone())).await
    })
    .await
}
