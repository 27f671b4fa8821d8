//! Spans of time that the store counts down, so that nobody's calendar matters. They are etcd's
//! leases, under another name than the leases of a budget.

use std::time::Duration;

use anyhow::Result;
use etcd_client::{Error::LeaseKeepAliveError, PutOptions};

use super::Etcd;

impl Etcd {
    /// Runs for `time`, rounded up to whole seconds and to etcd's least, which is about two.
    pub async fn start_timer(&self, time: Duration) -> Result<i64> {
        /// etcd's most, which is 285 years.
        const LONGEST: i64 = 9_000_000_000;
        let seconds = (time.as_secs_f64().ceil() as i64).clamp(1, LONGEST);
        let timer = self.retry(|mut client| async move { client.lease_grant(seconds, None).await });
        Ok(timer.await?.id())
    }

    /// Rounded up to whole seconds.
    pub async fn time_left(&self, timer: i64) -> Result<Duration> {
        let ask = |mut client: etcd_client::Client| async move {
            client.lease_time_to_live(timer, None).await
        };
        let answer = self.retry(ask).await?;
        // etcd rounds down, says -1 of one that has ended, and says for ever while it has no leader.
        let seconds = answer.ttl().saturating_add(1).min(answer.granted_ttl());
        Ok(Duration::from_secs(seconds.try_into().unwrap_or(0)))
    }

    /// False if it has ended.
    pub async fn restart_timer(&self, timer: i64) -> Result<bool> {
        self.retry(|mut client| async move {
            match client.lease_keep_alive(timer).await {
                Err(LeaseKeepAliveError(_)) => Ok(false),
                result => result.map(|_| true),
            }
        })
        .await
    }

    /// The key goes when `timer` ends.
    pub async fn put_until(&self, key: &str, value: &[u8], timer: i64) -> Result<()> {
        let until = || Some(PutOptions::new().with_lease(timer));
        self.retry(|mut client| async move { client.put(key, value, until()).await })
            .await
            .map(drop)
    }
}
