//! Runs an allocator, which stands by until it is elected, leads for one term, and stands by again.

use std::{pin::pin, time::Duration};

use anyhow::Result;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use super::{election::Leadership, leader_term::LeaderTerm, records::leader_key};
use crate::{
    Etcd, Name,
    lease::{Budget, Budgets},
    policy::{LimitsWatcher, PublishedLimits},
};

pub struct Control {
    pub etcd: Etcd,
    pub name: String,
    pub lease_duration: Duration,
    pub upstream: Option<Upstream>,
}

/// The store from which a region gets its share, and the region's name there.
pub struct Upstream {
    pub etcd: Etcd,
    pub region: Name,
}

impl Control {
    /// Runs until `stop` completes, and outlasts any failure of the store.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let (mut stop, mut last) = (pin!(stop), None);
        tokio::select! {
            reached = self.check_access() => reached?,
            () = &mut stop => return Ok(()),
        }
        let mut budgets = follow_budgets(&self.etcd);
        // A host renews after a fifth of a lease, so this leaves two fifths for the new leader to
        // answer.
        let election_timeout = self.lease_duration * 2 / 5;
        loop {
            let elected = async {
                let _ = budgets.wait_for(Option::is_some).await;
                Leadership::acquire(&self.etcd, &self.name, election_timeout, last).await
            };
            let mut leadership = tokio::select! {
                leadership = elected => leadership,
                () = &mut stop => return Ok(()),
            };
            info!("leading, in epoch {}", leadership.epoch);
            last = Some(leadership.epoch);
            let term =
                async { LeaderTerm::start(&self, &mut leadership).await?.run(&budgets).await };
            let Some(Err(error)) = (tokio::select! {
                ended = term => Some(ended),
                () = &mut stop => None,
            }) else {
                info!("stepping down");
                if let Err(error) = leadership.resign().await {
                    warn!("the others must wait to take over: {error:#}");
                }
                return Ok(());
            };
            warn!("no longer leading: {error:#}");
            sleep(election_timeout / 8).await;
        }
    }

    /// Fails if the store refuses our credential, which waiting would not mend. An unreachable
    /// store is only logged.
    async fn check_access(&self) -> Result<()> {
        match self.etcd.get(&leader_key()).await {
            Err(error) if !Etcd::is_unreachable(&error) => return Err(error),
            Err(error) => warn!("{error:#}; waiting for it"),
            Ok(_) => {}
        }
        Ok(())
    }
}

fn follow_budgets(etcd: &Etcd) -> watch::Receiver<Option<Budgets>> {
    let (mut published, (sender, budgets)) = (LimitsWatcher::watch(etcd), watch::channel(None));
    tokio::spawn(
        async move { while sender.send(Some(budgets_of(&published.next().await))).is_ok() {} },
    );
    budgets
}

/// Returns the budgets of all versions in use. Where several have a budget, the stable version's
/// counts.
pub(super) fn budgets_of(versions: &[PublishedLimits]) -> Budgets {
    versions.iter().rev().flat_map(|live| Budget::all_in(&live.policy, live.number)).collect()
}
