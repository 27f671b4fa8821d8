//! Which allocator leads, and the fence that stops all others from writing.
//!
//! The leader rewrites its seat as part of its work, and whoever sees that stop may take it. Timing
//! decides only how soon: the fence alone keeps the bound. An etcd lease would not do, since any
//! host may keep one alive.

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

use super::records::{EPOCH, SEAT, Seat, epoch_key, seat_key};
use crate::{Entry, Etcd, Mirror, decode, encode, keys, store::MOST_WRITES};

/// Under etcd's default of 1.5 MiB for a transaction.
const MOST_BYTES: usize = 1 << 20;

/// A key, and its new value if it is to have one.
pub type Change = (String, Option<Vec<u8>>);

/// The right to write, for one epoch.
pub struct Office {
    etcd: Etcd,
    pub epoch: i64,
    pub seat: Seat,
}

impl Office {
    /// Waits until the seat is vacant, or neglected, or still that of our own `last` epoch.
    pub async fn win(etcd: &Etcd, name: &str, patience: Duration, last: Option<i64>) -> Self {
        let (mut mirror, mut warned) = (etcd.mirror(keys::ELECTION), false);
        mirror.changed().await;
        loop {
            let (seat, revision) = await_vacancy(&mut mirror, patience, last).await;
            let seat = Seat {
                allocator: Some(name.into()),
                patience_ms: patience.as_millis() as u64,
                written: Timestamp::now(),
                ..seat
            };
            match Self::take(etcd, seat, revision).await {
                Ok(Some(office)) => return office,
                Err(error) if !warned => {
                    warn!("cannot stand for election: {error:#}");
                    warned = true;
                }
                _ => {}
            }
            sleep(patience / 16).await;
        }
    }

    /// `None` if the seat has been written since `revision`.
    async fn take(etcd: &Etcd, seat: Seat, revision: i64) -> Result<Option<Self>> {
        let txn = Txn::new().when([Compare::mod_revision(seat_key(), Equal, revision)]).and_then([
            TxnOp::put(epoch_key(), [], None),
            TxnOp::put(seat_key(), encode(&seat), None),
        ]);
        let answer = etcd.call(|mut client| async move { client.txn(txn).await }).await?;
        let won = answer.header().filter(|_| answer.succeeded());
        Ok(won.map(|header| Self { etcd: etcd.clone(), epoch: header.revision(), seat }))
    }

    /// Writes to distinct keys, in as many transactions as it takes. None is tried twice, since the
    /// first try could land after later writes. For the same reason an error ends the epoch.
    pub async fn commit(&self, changes: impl IntoIterator<Item = Change>) -> Result<()> {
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

    /// The change that shows the others that we are at work.
    pub fn heartbeat(&mut self) -> Change {
        self.seat.written = Timestamp::now();
        (seat_key(), Some(encode(&self.seat)))
    }

    /// Lets another take over at once.
    pub async fn leave(mut self) -> Result<()> {
        self.seat.allocator = None;
        let change = self.heartbeat();
        self.commit([change]).await
    }
}

/// The seat as its last holder left it, and its revision.
async fn await_vacancy(mirror: &mut Mirror, patience: Duration, last: Option<i64>) -> (Seat, i64) {
    let mut leader = None;
    loop {
        let [seat, epoch] = [SEAT, EPOCH].map(|name| mirror.entries().get(name).cloned());
        let Some(Entry { value, revision, .. }) = seat else { return (Seat::default(), 0) };
        let unreadable = || Seat {
            allocator: Some("another version".into()),
            patience_ms: patience.as_millis() as u64,
            ..Seat::default()
        };
        let seat = decode(&value).unwrap_or_else(|_| unreadable());
        let ours = epoch.is_some_and(|epoch| Some(epoch.revision) == last);
        let Some(holder) = seat.allocator.as_ref().filter(|_| !ours) else {
            return (seat, revision);
        };
        if leader.replace(holder.clone()).as_ref() != Some(holder) {
            info!("standing by while {} leads", printable(holder));
        }
        if timeout(Duration::from_millis(seat.patience_ms), mirror.changed()).await.is_err() {
            return (seat, revision);
        }
    }
}
