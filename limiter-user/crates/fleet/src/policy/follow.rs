//! Follows the rollout as it changes, for hosts and for allocators.

use std::time::Duration;

use anyhow::{Context, Result};
use limiter_policy::Policy;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tracing::warn;

use super::{ROLLOUT, Rollout, TIMER, Version, data, live, read_rollout};
use crate::{Entry, Etcd, Mirror};

const RETRY: Duration = Duration::from_secs(1);

/// Watches the rollout, and applies a scheduled version when it is due.
///
/// A version is due when the store's timer ends, or when the time that the timer had left has
/// passed on this machine, whichever is first. Both are needed, since etcd restarts its timers when
/// it changes leader, and may be down when the time comes.
pub struct RolloutWatcher {
    etcd: Etcd,
    mirror: Mirror,
    /// The timer that was last queried, and when it ends by this machine's monotonic clock.
    timer: Option<(Entry, Instant)>,
    /// When to look again even if the store has not changed.
    alarm: Option<Instant>,
}

impl RolloutWatcher {
    pub fn start(etcd: &Etcd) -> Self {
        Self { etcd: etcd.clone(), mirror: etcd.mirror(live("")), timer: None, alarm: None }
    }

    /// Returns the rollout once it is first known, and then whenever it may have changed. It is
    /// safe to cancel.
    pub async fn next(&mut self) -> Result<Rollout> {
        tokio::select! {
            () = self.mirror.changed() => {}
            () = sleep_until(self.alarm.unwrap_or_else(Instant::now)), if self.alarm.is_some() => {}
        }
        // If this call is cancelled from here on, the next must not wait for another change.
        self.alarm = Some(Instant::now());
        let [rollout, timer] = {
            let entries = self.mirror.entries();
            [ROLLOUT, TIMER].map(|name| entries.get(name).cloned())
        };
        self.alarm = match timer {
            None => None,
            Some(timer) => Some(self.end_of(timer).await).filter(|&end| end > Instant::now()),
        };
        let mut rollout = read_rollout(rollout.as_ref())?;
        if self.alarm.is_none() {
            rollout.apply_scheduled();
        }
        Ok(rollout)
    }

    /// Returns when `timer` ends or, if the store does not answer, when to ask again.
    async fn end_of(&mut self, timer: Entry) -> Instant {
        if let Some((_, end)) = self.timer.as_ref().filter(|(known, _)| *known == timer) {
            return *end;
        }
        let left = self.etcd.time_left(timer.lease).await.ok();
        match left.and_then(|left| Instant::now().checked_add(left)) {
            Some(end) => self.timer.insert((timer, end)).1,
            None => Instant::now() + RETRY,
        }
    }
}

/// A version's limits, without their addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct PublishedLimits {
    pub number: u64,
    pub policy: Policy,
}

/// Follows the published limits, and fetches no list.
pub struct LimitsWatcher(watch::Receiver<Vec<PublishedLimits>>);

impl LimitsWatcher {
    pub fn watch(etcd: &Etcd) -> Self {
        let (versions, receiver) = watch::channel(Vec::new());
        let mut watcher = RolloutWatcher::start(etcd);
        tokio::spawn(async move {
            let publish = async {
                loop {
                    match next_versions(&mut watcher).await {
                        Ok(next) => drop(versions.send_replace(next)),
                        Err(error) => warn!("{error:#}"),
                    }
                }
            };
            tokio::select! {
                () = versions.closed() => {}
                () = publish => {}
            }
        });
        Self(receiver)
    }

    /// Returns the stable version, then any on trial, then any that is scheduled. It returns once
    /// they are first known, and then whenever they may have changed. It is safe to cancel.
    pub async fn next(&mut self) -> Vec<PublishedLimits> {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
        self.0.borrow_and_update().clone()
    }
}

async fn next_versions(watcher: &mut RolloutWatcher) -> Result<Vec<PublishedLimits>> {
    let mut versions = Vec::new();
    for version in watcher.next().await?.in_use() {
        versions.push(read(&watcher.etcd, version).await?);
    }
    Ok(versions)
}

async fn read(etcd: &Etcd, version @ &Version { number, .. }: &Version) -> Result<PublishedLimits> {
    loop {
        match data::outline(etcd, version).await {
            Err(error) if Etcd::is_unreachable(&error) => sleep(RETRY).await,
            outline => {
                let policy = outline.and_then(|outline| Ok(outline.limits.parse()?));
                let policy = policy.with_context(|| format!("cannot read version {number}"))?;
                return Ok(PublishedLimits { number, policy });
            }
        }
    }
}
