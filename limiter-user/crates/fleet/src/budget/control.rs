//! The life of an allocator: it stands by, leads for an epoch, and stands by again.

use std::{pin::pin, time::Duration};

use anyhow::Result;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use super::{election::Office, records::seat_key, reign::Reign};
use crate::{
    Etcd, Live, Name, Published,
    lease::{Budget, Budgets},
};

pub struct Control {
    pub etcd: Etcd,
    pub name: String,
    /// How long a lease lasts.
    pub term: Duration,
    pub upstream: Option<Upstream>,
}

/// Where a region gets its share.
pub struct Upstream {
    pub etcd: Etcd,
    pub region: Name,
}

impl Control {
    /// Works until `stop`, whatever becomes of the store meanwhile.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let (mut stop, mut last) = (pin!(stop), None);
        tokio::select! {
            reached = self.reach() => reached?,
            () = &mut stop => return Ok(()),
        }
        let mut budgets = follow_budgets(&self.etcd);
        // A host renews after a fifth of a term, so this leaves two fifths for the new leader.
        let patience = self.term * 2 / 5;
        loop {
            let elected = async {
                let _ = budgets.wait_for(Option::is_some).await;
                Office::win(&self.etcd, &self.name, patience, last).await
            };
            let mut office = tokio::select! {
                office = elected => office,
                () = &mut stop => return Ok(()),
            };
            info!("leading, in epoch {}", office.epoch);
            last = Some(office.epoch);
            let reign = async { Reign::begin(&self, &mut office).await?.rule(&budgets).await };
            let Some(Err(error)) = (tokio::select! {
                ended = reign => Some(ended),
                () = &mut stop => None,
            }) else {
                info!("stepping down");
                if let Err(error) = office.leave().await {
                    warn!("the others must wait to take over: {error:#}");
                }
                return Ok(());
            };
            warn!("no longer leading: {error:#}");
            sleep(patience / 8).await;
        }
    }

    /// A store that is down is waited for. One that refuses our credential will go on refusing.
    async fn reach(&self) -> Result<()> {
        match self.etcd.get(&seat_key()).await {
            Err(error) if !Etcd::is_unreachable(&error) => return Err(error),
            Err(error) => warn!("{error:#}; waiting for it"),
            Ok(_) => {}
        }
        Ok(())
    }
}

fn follow_budgets(etcd: &Etcd) -> watch::Receiver<Option<Budgets>> {
    let (mut published, (sender, budgets)) = (Published::watch(etcd), watch::channel(None));
    tokio::spawn(
        async move { while sender.send(Some(budgets_of(&published.next().await))).is_ok() {} },
    );
    budgets
}

/// The version that is out to all hosts governs. The others only add the budgets that are new.
pub(super) fn budgets_of(versions: &[Live]) -> Budgets {
    versions.iter().rev().flat_map(|live| Budget::all_in(&live.policy, live.number)).collect()
}
