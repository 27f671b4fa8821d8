//! Elects the leading allocator, and fences all others off from writing.
//!
//! The leader rewrites its record as a heartbeat, and an allocator that sees the heartbeat stop may
//! take over. Timing decides only how soon that happens: the fencing token alone keeps the fleet
//! bound. An etcd lease would not do for this, since any host may keep one alive.

use std::time::Duration;

use anyhow::{Result, ensure};
use etcd_client::{Compare, CompareOp::Equal, Txn, TxnOp};
use jiff::Timestamp;
use limiter_policy::printable;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::records::{EPOCH, LEADER, LeaderRecord, epoch_key, leader_key};
use crate::{Entry, Etcd, Mirror, decode, encode, keys, store::MOST_WRITES};

/// The most bytes in one transaction. etcd's default limit is 1.5 MiB.
const MOST_BYTES: usize = 1 << 20;

/// A key and its new value, or `None` to delete the key.
pub(crate) type Change = (String, Option<Vec<u8>>);

/// The right to write for one leader term. Its `epoch` is the fencing token.
pub(crate) struct Leadership {
    etcd: Etcd,
    pub epoch: i64,
    pub record: LeaderRecord,
}

impl Leadership {
    /// Takes over once there is no leader, the leader has timed out, or the record is still that of
    /// our own `last` epoch.
    pub(crate) async fn acquire(
        etcd: &Etcd,
        name: &str,
        election_timeout: Duration,
        last: Option<i64>,
    ) -> Self {
        let (mut mirror, mut warned) = (etcd.mirror(keys::ELECTION), false);
        mirror.changed().await;
        loop {
            let (record, revision) =
                await_free_leadership(&mut mirror, election_timeout, last).await;
            let record = LeaderRecord {
                allocator: Some(name.into()),
                election_timeout_ms: election_timeout.as_millis() as u64,
                written: Timestamp::now(),
                ..record
            };
            match Self::try_acquire(etcd, record, revision).await {
                Ok(Some(leadership)) => return leadership,
                Err(error) if !warned => {
                    warn!("cannot stand for election: {error:#}");
                    warned = true;
                }
                _ => {}
            }
            sleep(election_timeout / 16).await;
        }
    }

    /// Starts a new epoch. Returns `None` if the leader's record has been written since `revision`.
    async fn try_acquire(etcd: &Etcd, record: LeaderRecord, revision: i64) -> Result<Option<Self>> {
        let txn =
            Txn::new().when([Compare::mod_revision(leader_key(), Equal, revision)]).and_then([
                TxnOp::put(epoch_key(), [], None),
                TxnOp::put(leader_key(), encode(&record), None),
            ]);
        let answer = etcd.call(|mut client| async move { client.txn(txn).await }).await?;
        let won = answer.header().filter(|_| answer.succeeded());
        Ok(won.map(|header| Self { etcd: etcd.clone(), epoch: header.revision(), record }))
    }

    /// Writes `changes`, which must be to distinct keys, in as many transactions as it takes. None
    /// is retried, since the first try could be applied after later writes. For the same reason an
    /// error must end the term.
    pub(crate) async fn commit(&self, changes: impl IntoIterator<Item = Change>) -> Result<()> {
        let (mut changes, mut sent) = (changes.into_iter().peekable(), JoinSet::new());
        let size = |(key, value): &Change| key.len() + value.as_ref().map_or(0, Vec::len);
        while changes.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(change) = changes.next_if(|change| {
                batch.is_empty() || batch.len() < MOST_WRITES && bytes + size(change) <= MOST_BYTES
            }) {
                bytes += size(&change);
                batch.push(match change {
                    (key, Some(value)) => TxnOp::put(key, value, None),
                    (key, None) => TxnOp::delete(key, None),
                });
            }
            let fence = Compare::mod_revision(epoch_key(), Equal, self.epoch);
            let (etcd, txn) = (self.etcd.clone(), Txn::new().when([fence]).and_then(batch));
            sent.spawn(async move {
                etcd.call(|mut client| async move { client.txn(txn).await }).await
            });
        }
        while let Some(answer) = sent.join_next().await {
            ensure!(answer??.succeeded(), "another allocator has taken over, and fenced us off");
        }
        Ok(())
    }

    /// Returns the write that shows the other allocators that this one is alive.
    pub(crate) fn heartbeat(&mut self) -> Change {
        self.record.written = Timestamp::now();
        (leader_key(), Some(encode(&self.record)))
    }

    /// Steps down, so that another allocator can take over at once.
    pub(crate) async fn resign(mut self) -> Result<()> {
        self.record.allocator = None;
        let change = self.heartbeat();
        self.commit([change]).await
    }
}

/// Waits until the leadership is free to take. Returns the last leader's record and its revision.
async fn await_free_leadership(
    mirror: &mut Mirror,
    election_timeout: Duration,
    last: Option<i64>,
) -> (LeaderRecord, i64) {
    let mut leader = None;
    loop {
        let [record, epoch] = [LEADER, EPOCH].map(|name| mirror.entries().get(name).cloned());
        let Some(Entry { value, revision, .. }) = record else {
            return (LeaderRecord::default(), 0);
        };
        let unreadable = || LeaderRecord {
            allocator: Some("another version".into()),
            election_timeout_ms: election_timeout.as_millis() as u64,
            ..LeaderRecord::default()
        };
        let record = decode(&value).unwrap_or_else(|_| unreadable());
        let ours = epoch.is_some_and(|epoch| Some(epoch.revision) == last);
        let Some(holder) = record.allocator.as_ref().filter(|_| !ours) else {
            return (record, revision);
        };
        if leader.replace(holder.clone()).as_ref() != Some(holder) {
            info!("standing by while {} leads", printable(holder));
        }
        if timeout(Duration::from_millis(record.election_timeout_ms), mirror.changed())
            .await
            .is_err()
        {
            return (record, revision);
        }
    }
}
