//! One epoch of one allocator: read the ledger, then hear, divide and commit, round after round.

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
    Control, Uplink,
    election::{Change, Office},
    records::{Page, config_key, lease_key, leaseholder, read_config, read_report},
};
use crate::{
    Mirror, Name, decode, encode, keys,
    lease::{Allocator, Ask, Budgets, Config, Write, regional},
    report::budgets::notices,
};

/// The rest between rounds, in which reports gather.
const PACE: Duration = Duration::from_millis(50);
const HEARTBEATS_A_TERM: u32 = 10;

pub struct Reign<'a> {
    office: &'a mut Office,
    allocator: Allocator,
    reports: Mirror,
    /// The revision of each report that has been heard, and whether it could be read.
    heard: BTreeMap<String, (i64, bool)>,
    renewals: BTreeMap<String, (Ask, Timestamp)>,
    settings: Mirror,
    /// With its revision.
    config: (Config, i64),
    upstream: Option<Uplink>,
    heartbeat: Duration,
    next_heartbeat: Instant,
    /// Those that have been logged, and still hold.
    notices: Vec<String>,
}

impl<'a> Reign<'a> {
    pub async fn begin(control: &Control, office: &'a mut Office) -> Result<Self> {
        let Control { etcd, term, upstream, .. } = control;
        let (mut reports, mut settings) = (etcd.mirror(keys::REPORTS), etcd.mirror(config_key()));
        let (entries, _) = etcd.list(keys::LEASES).await?;
        tokio::join!(reports.changed(), settings.changed());

        let (mut ledger, mut renewals) = (Vec::new(), BTreeMap::new());
        for (name, entry) in &entries {
            let Some(name) = leaseholder(name) else { continue };
            let page = match decode::<Page>(&entry.value) {
                Err(_) if !reports.entries().contains_key(name) => continue,
                page => page.with_context(|| {
                    let name = printable(name);
                    format!("cannot tell what {name} holds; use a newer limiter, or forget {name}")
                })?,
            };
            renewals.insert(name.to_owned(), (page.lease.ask, page.renewed));
            ledger.push((name.to_owned(), page.lease));
        }
        Ok(Self {
            allocator: Allocator::new(office.epoch as u64, *term, ledger, kernel::now()),
            office,
            reports,
            heard: BTreeMap::new(),
            renewals,
            settings,
            config: Default::default(),
            upstream: upstream.as_ref().map(|it| Uplink::new(it.etcd.clone(), it.region.clone())),
            heartbeat: *term / HEARTBEATS_A_TERM,
            next_heartbeat: Instant::now(),
            notices: Vec::new(),
        })
    }

    pub async fn rule(mut self, budgets: &watch::Receiver<Option<Budgets>>) -> Result<Infallible> {
        loop {
            let budgets = budgets.borrow().clone().unwrap_or_default();
            self.hear();
            self.round(&budgets).await?;
            self.rest(&budgets).await?;
        }
    }

    fn hear(&mut self) {
        let (entries, now) = (self.reports.entries(), kernel::now());
        self.heard.retain(|name, _| {
            let enrolled = entries.contains_key(name);
            if !enrolled {
                info!("{name} is forgotten");
                self.allocator.forget(name);
            }
            enrolled
        });
        for (name, entry) in entries.iter() {
            let (revision, was_readable) = self.heard.get(name).copied().unwrap_or((0, true));
            if revision == entry.revision || name.parse::<Name>().is_err() {
                continue;
            }
            let report = read_report(entry);
            self.heard.insert(name.clone(), (entry.revision, report.is_ok()));
            match report {
                Ok(report) => self.allocator.hear(name, report, now),
                Err(error) => {
                    self.allocator.mishear(name);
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
            Some(_) => &regional(budgets, &self.office.seat.granted),
            None => budgets,
        };
        let (writes, outlooks) = self.allocator.round(ours, &self.config.0, kernel::now());
        let mut changes: Vec<_> = writes.into_iter().map(|write| self.change(write)).collect();

        self.office.seat.outlooks = outlooks;
        if Instant::now() >= self.next_heartbeat {
            self.next_heartbeat = Instant::now() + self.heartbeat;
            changes.push(self.office.heartbeat());
            let notices = notices(&self.office.seat.outlooks);
            notices.iter().filter(|it| !self.notices.contains(it)).for_each(|it| warn!("{it}"));
            self.notices = notices;
        }
        self.office.commit(changes).await
    }

    fn change(&mut self, (name, lease): Write) -> Change {
        let key = lease_key(&name);
        let Some(lease) = lease else {
            self.renewals.remove(&name);
            return (key, None);
        };
        let renewal = self.renewals.entry(name).or_default();
        if renewal.0 != lease.ask {
            *renewal = (lease.ask, Timestamp::now());
        }
        (key, Some(encode(&Page { lease, renewed: renewal.1 })))
    }

    /// A region spends its rest on its upstream. It tells only what its own store has committed, and
    /// commits its share before it uses it, so that the next epoch keeps this one's word.
    async fn rest(&mut self, budgets: &Budgets) -> Result<()> {
        let until = Instant::now() + PACE;
        let Some(upstream) = &mut self.upstream else {
            sleep_until(until).await;
            return Ok(());
        };
        upstream.report(&self.allocator.demand(budgets, kernel::now()), &self.allocator.held());
        if let Ok(Some(tenure)) = timeout_at(until, upstream.next()).await {
            if tenure.fallbacks() != self.office.seat.granted {
                self.office.seat.granted = tenure.fallbacks();
                let change = self.office.heartbeat();
                self.office.commit([change]).await?;
            }
            if tenure.grants.values().any(|grant| grant.share != grant.fallback) {
                let advice = "the upstream takes this region for a host, so it gets only a fallback; \
                              run `limiter fleet region` there";
                upstream.complain(advice.into());
            }
            upstream.enforced(tenure);
        }
        Ok(())
    }
}
