//! Keeps an in-memory copy of the keys under one prefix up to date.
//!
//! A watch may end with a compaction, a dead member or a restored backup. In each case the mirror
//! reads all keys again, and starts a new watch from that revision.

use std::time::Duration;

use anyhow::{Result, bail};
use etcd_client::{Error::WatchError, EventType, WatchOptions};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::debug;

use super::{
    Entries, Entry, Etcd,
    store::{CALL_TIMEOUT, LARGEST_ANSWER},
};

/// A watch that has been quiet for this long is asked for a progress report, to detect a dead
/// member.
const QUIET: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Mirror(watch::Receiver<Entries>);

impl Mirror {
    pub(super) fn start(etcd: Etcd, prefix: String) -> Self {
        let (copy, mirror) = watch::channel(Entries::new());
        tokio::spawn(async move {
            tokio::select! {
                () = copy.closed() => {}
                () = keep_following(&etcd, &prefix, &copy) => {}
            }
        });
        Self(mirror)
    }

    /// Returns after the first read of the store, and from then on whenever the copy may have
    /// changed. Changes between two calls count as one. It is safe to cancel.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Returns the keys as of one revision, or none before the first read. The result holds a lock,
    /// so do not keep it across an `await`.
    pub fn entries(&self) -> watch::Ref<'_, Entries> {
        self.0.borrow()
    }
}

async fn keep_following(etcd: &Etcd, prefix: &str, copy: &watch::Sender<Entries>) {
    let mut pause = FIRST_PAUSE;
    loop {
        let start = Instant::now();
        if let Err(error) = follow(etcd, prefix, copy).await {
            debug!("the watch on {prefix} has ended: {error:#}");
        }
        pause = if start.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { pause * 2 };
        pause = pause.min(LONGEST_PAUSE);
        // The pause is jittered, so that a whole fleet does not reconnect at once.
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}

async fn follow(etcd: &Etcd, prefix: &str, copy: &watch::Sender<Entries>) -> Result<()> {
    let (entries, revision) = etcd.list(prefix).await?;
    copy.send_replace(entries);

    let mut connections = etcd.connection();
    let connection = connections.borrow_and_update().clone();
    let mut watches = connection.client.watch_client().max_decoding_message_size(LARGEST_ANSWER);
    // From 3.4.38, 3.5.22 and 3.6.2 on, etcd reports no progress for a watch that starts at a future
    // revision. So this one starts at the revision that was read, and skips that revision's events.
    let options = WatchOptions::new().with_prefix().with_start_revision(revision);
    let mut stream =
        etcd.await_answer(&connection, CALL_TIMEOUT, watches.watch(prefix, Some(options))).await?;
    loop {
        let next = async {
            let message = loop {
                match timeout(QUIET, stream.message()).await {
                    Ok(message) => break message,
                    // etcd ignores this request while the watch is catching up, so it is repeated.
                    Err(_) => stream.request_progress().await?,
                }
            };
            message?.ok_or_else(|| WatchError("the member closed the stream".into()))
        };
        let message = tokio::select! {
            message = etcd.await_answer(&connection, QUIET + CALL_TIMEOUT, next) => message?,
            _ = connections.changed() => bail!("its member has failed to answer another request"),
        };
        if message.canceled() {
            bail!("the store has cancelled it: {:?}", message.cancel_reason());
        }
        copy.send_if_modified(|entries| {
            let mut modified = false;
            for event in message.events() {
                let Some(pair) = event.kv().filter(|pair| pair.mod_revision() > revision) else {
                    continue;
                };
                let (name, entry) = Entry::named(prefix, pair);
                match event.event_type() {
                    EventType::Put => entries.insert(name, entry),
                    EventType::Delete => entries.remove(&name),
                };
                modified = true;
            }
            modified
        });
    }
}
