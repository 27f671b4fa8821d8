//! Runs one leader term of an allocator. It reads all leases, and then in each round reads the
//! reports, divides the budgets and commits the new leases.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use limiter_host::kernel;
use limiter_policy::printable;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout_at},
};
use tracing::{info, warn};

use super::{
    Control, LeaseClient,
    election::{Change, Leadership},
    records::{LeaseRecord, config_key, lease_key, leaseholder, read_config, read_report},
    report::notices,
};
use crate::{
    Mirror, Name, decode, encode, keys,
    lease::{Allocator, Budgets, Config, RequestId, Write, regional},
};

/// The pause between rounds, in which reports gather.
const ROUND_INTERVAL: Duration = Duration::from_millis(50);
const HEARTBEATS_PER_LEASE: u32 = 10;

pub(crate) struct LeaderTerm<'a> {
    leadership: &'a mut Leadership,
    allocator: Allocator,
    reports: Mirror,
    /// The revision of each report that has been seen, and whether the report could be decoded.
    seen: BTreeMap<String, (i64, bool)>,
    renewals: BTreeMap<String, (RequestId, Timestamp)>,
    settings: Mirror,
    /// The operators' configuration, and its revision.
    config: (Config, i64),
    upstream: Option<LeaseClient>,
    heartbeat: Duration,
    next_heartbeat: Instant,
    /// The notices that have been logged, and still apply.
    notices: Vec<String>,
}

impl<'a> LeaderTerm<'a> {
    pub(crate) async fn start(control: &Control, leadership: &'a mut Leadership) -> Result<Self> {
        let Control { etcd, lease_duration, upstream, .. } = control;
        let (mut reports, mut settings) = (etcd.mirror(keys::REPORTS), etcd.mirror(config_key()));
        let (entries, _) = etcd.list(keys::LEASES).await?;
        tokio::join!(reports.changed(), settings.changed());

        let (mut ledger, mut renewals) = (Vec::new(), BTreeMap::new());
        for (name, entry) in &entries {
            let Some(name) = leaseholder(name) else { continue };
            let record = match decode::<LeaseRecord>(&entry.value) {
                Err(_) if !reports.entries().contains_key(name) => continue,
                record => record.with_context(|| {
                    let name = printable(name);
                    format!("cannot tell what {name} holds; use a newer limiter, or forget {name}")
                })?,
            };
            renewals.insert(name.to_owned(), (record.lease.request, record.renewed));
            ledger.push((name.to_owned(), record.lease));
        }
        Ok(Self {
            allocator: Allocator::new(
                leadership.epoch as u64,
                *lease_duration,
                ledger,
                kernel::now(),
            ),
            leadership,
            reports,
            seen: BTreeMap::new(),
            renewals,
            settings,
            config: Default::default(),
            upstream: upstream
                .as_ref()
                .map(|it| LeaseClient::new(it.etcd.clone(), it.region.clone())),
            heartbeat: *lease_duration / HEARTBEATS_PER_LEASE,
            next_heartbeat: Instant::now(),
            notices: Vec::new(),
        })
    }

    pub(crate) async fn run(
        mut self,
        budgets: &watch::Receiver<Option<Budgets>>,
    ) -> Result<Infallible> {
        loop {
            let budgets = budgets.borrow().clone().unwrap_or_default();
            self.read_reports();
            self.round(&budgets).await?;
            self.pause(&budgets).await?;
        }
    }

    fn read_reports(&mut self) {
        let (entries, now) = (self.reports.entries(), kernel::now());
        self.seen.retain(|name, _| {
            let enrolled = entries.contains_key(name);
            if !enrolled {
                info!("{name} is forgotten");
                self.allocator.forget(name);
            }
            enrolled
        });
        for (name, entry) in entries.iter() {
            let (revision, was_readable) = self.seen.get(name).copied().unwrap_or((0, true));
            if revision == entry.revision || name.parse::<Name>().is_err() {
                continue;
            }
            let report = read_report(entry);
            self.seen.insert(name.clone(), (entry.revision, report.is_ok()));
            match report {
                Ok(report) => self.allocator.receive(name, report, now),
                Err(error) => {
                    self.allocator.receive_unreadable(name);
                    if was_readable {
                        let why: String = error.to_string().chars().take(200).collect();
                        warn!("ignoring the report of {name}: {}", printable(&why));
                    }
                }
            }
        }
    }

    async fn round(&mut self, budgets: &Budgets) -> Result<()> {
        if let Some(entry) = self.settings.entries().get("") {
            if entry.revision != self.config.1 {
                self.config = (read_config(Some(entry))?, entry.revision);
            }
        } else {
            self.config = Default::default();
        }
        let ours = match self.upstream {
            Some(_) => &regional(budgets, &self.leadership.record.granted),
            None => budgets,
        };
        let (writes, states) = self.allocator.round(ours, &self.config.0, kernel::now());
        let mut changes: Vec<_> = writes.into_iter().map(|write| self.change(write)).collect();

        self.leadership.record.states = states;
        if Instant::now() >= self.next_heartbeat {
            self.next_heartbeat = Instant::now() + self.heartbeat;
            changes.push(self.leadership.heartbeat());
            let notices = notices(&self.leadership.record.states);
            notices.iter().filter(|it| !self.notices.contains(it)).for_each(|it| warn!("{it}"));
            self.notices = notices;
        }
        self.leadership.commit(changes).await
    }

    fn change(&mut self, (name, lease): Write) -> Change {
        let key = lease_key(&name);
        let Some(lease) = lease else {
            self.renewals.remove(&name);
            return (key, None);
        };
        let renewal = self.renewals.entry(name).or_default();
        if renewal.0 != lease.request {
            *renewal = (lease.request, Timestamp::now());
        }
        (key, Some(encode(&LeaseRecord { lease, renewed: renewal.1 })))
    }

    /// Pauses between rounds. A region talks to its upstream meanwhile. It reports only what its
    /// own store has committed, and commits a new share before using it, so that the next leader
    /// honours what this one has acknowledged.
    async fn pause(&mut self, budgets: &Budgets) -> Result<()> {
        let until = Instant::now() + ROUND_INTERVAL;
        let Some(upstream) = &mut self.upstream else {
            sleep_until(until).await;
            return Ok(());
        };
        upstream.report(&self.allocator.demand(budgets, kernel::now()), &self.allocator.held());
        if let Ok(Some(held)) = timeout_at(until, upstream.next()).await {
            if held.fallbacks() != self.leadership.record.granted {
                self.leadership.record.granted = held.fallbacks();
                let change = self.leadership.heartbeat();
                self.leadership.commit([change]).await?;
            }
            if held.grants.values().any(|grant| grant.share != grant.fallback) {
                let advice = "the upstream treats this region as a host, so it gets only a fallback; \
                              run `limiter fleet region` there";
                upstream.warn_once(advice.into());
            }
            upstream.enforced(held);
        }
        Ok(())
    }
}
