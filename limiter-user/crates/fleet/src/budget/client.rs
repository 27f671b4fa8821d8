//! Sends a member's reports to its allocator, and receives its leases.

use std::time::Duration;

use anyhow::Result;
use limiter_host::kernel;
use limiter_policy::printable;
use tokio::{task::JoinSet, time::sleep};
use tracing::{debug, warn};

use super::records::{LeaseRecord, lease_key, report_key};
use crate::{
    Etcd, Mirror, Name, decode, encode,
    lease::{Demand, Fallbacks, HeldLease, Holder},
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub struct LeaseClient {
    etcd: Etcd,
    name: Name,
    holder: Holder,
    lease: Mirror,
    /// The report that is being sent, if there is one.
    sending: JoinSet<Result<()>>,
    answered: bool,
    /// The last warning that was logged, so that it is not repeated.
    warning: String,
}

impl LeaseClient {
    pub fn new(etcd: Etcd, name: Name) -> Self {
        Self {
            holder: Holder::new(getrandom::u32().expect("Linux has getrandom")),
            lease: etcd.mirror(lease_key(name.as_str())),
            etcd,
            name,
            sending: JoinSet::new(),
            answered: false,
            warning: String::new(),
        }
    }

    /// Sends a report if one is due, without waiting for the store.
    pub fn report(&mut self, demand: &Demand, retained: &Fallbacks) {
        if !self.sending.is_empty() {
            return;
        }
        let Some(report) = self.holder.report(kernel::now(), demand, retained) else { return };
        let (etcd, key) = (self.etcd.clone(), report_key(&self.name));
        self.sending.spawn(async move {
            let put =
                etcd.call(|mut client| async move { client.put(key, encode(&report), None).await });
            let result = put.await.map(drop);
            if result.is_err() {
                sleep(PAUSE_AFTER_FAILURE).await;
            }
            result
        });
    }

    /// Returns when there is a new lease, or when a report may be due. It is safe to cancel.
    pub async fn next(&mut self) -> Option<HeldLease> {
        tokio::select! {
            () = self.lease.changed() => self.read(),
            Some(sent) = self.sending.join_next() => {
                if let Ok(Err(error)) = sent {
                    self.holder.lost();
                    match Etcd::is_unreachable(&error) {
                        true => debug!("cannot report demand: {error:#}"),
                        false => self.warn_once(format!("cannot report demand: {error:#}")),
                    }
                }
                None
            }
        }
    }

    pub fn enforced(&mut self, held: HeldLease) {
        self.holder.enforced(held);
    }

    fn read(&mut self) -> Option<HeldLease> {
        let record = decode::<LeaseRecord>(&self.lease.entries().get("")?.value);
        match record {
            Ok(LeaseRecord { lease, .. }) if self.holder.is_ours(&lease) => {
                self.answered = true;
                return self.holder.accept(&lease);
            }
            Ok(_) if self.answered => self.warn_once(format!(
                "another member is also named {}, and both use its share; rename one",
                self.name
            )),
            Ok(_) => {}
            Err(error) => self.warn_once(format!("cannot read the lease: {error:#}")),
        }
        None
    }

    /// Logs a warning, unless it is the same as the last one.
    pub(super) fn warn_once(&mut self, warning: String) {
        if warning != self.warning {
            warn!("{}", printable(&warning));
            self.warning = warning;
        }
    }
}
