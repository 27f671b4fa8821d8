//! A member's line to its allocator: reports go out, and leases come in.

use std::time::Duration;

use anyhow::Result;
use limiter_host::kernel;
use limiter_policy::printable;
use tokio::{task::JoinSet, time::sleep};
use tracing::{debug, warn};

use super::records::{Page, lease_key, report_key};
use crate::{
    Etcd, Mirror, Name, decode, encode,
    lease::{Demand, Fallbacks, Holder, Tenure},
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub struct Uplink {
    etcd: Etcd,
    name: Name,
    holder: Holder,
    lease: Mirror,
    /// At most one report.
    sending: JoinSet<Result<()>>,
    answered: bool,
    /// The last thing that was logged, so as not to log it again.
    complaint: String,
}

impl Uplink {
    pub fn new(etcd: Etcd, name: Name) -> Self {
        Self {
            holder: Holder::new(getrandom::u32().expect("Linux has getrandom")),
            lease: etcd.mirror(lease_key(name.as_str())),
            etcd,
            name,
            sending: JoinSet::new(),
            answered: false,
            complaint: String::new(),
        }
    }

    /// Sends a report if one is due, without waiting for the store.
    pub fn report(&mut self, demand: &Demand, keeps: &Fallbacks) {
        if !self.sending.is_empty() {
            return;
        }
        let Some(report) = self.holder.report(kernel::now(), demand, keeps) else { return };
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
    pub async fn next(&mut self) -> Option<Tenure> {
        tokio::select! {
            () = self.lease.changed() => self.read(),
            Some(sent) = self.sending.join_next() => {
                if let Ok(Err(error)) = sent {
                    self.holder.lost();
                    match Etcd::is_unreachable(&error) {
                        true => debug!("cannot report demand: {error:#}"),
                        false => self.complain(format!("cannot report demand: {error:#}")),
                    }
                }
                None
            }
        }
    }

    pub fn enforced(&mut self, tenure: Tenure) {
        self.holder.enforced(tenure);
    }

    fn read(&mut self) -> Option<Tenure> {
        let page = decode::<Page>(&self.lease.entries().get("")?.value);
        match page {
            Ok(Page { lease, .. }) if self.holder.is_ours(&lease) => {
                self.answered = true;
                return self.holder.accept(&lease);
            }
            Ok(_) if self.answered => self.complain(format!(
                "another member is also named {}, and both use its share; rename one",
                self.name
            )),
            Ok(_) => {}
            Err(error) => self.complain(format!("cannot read the lease: {error:#}")),
        }
        None
    }

    /// Logs a warning, unless it was the last.
    pub(super) fn complain(&mut self, complaint: String) {
        if complaint != self.complaint {
            warn!("{}", printable(&complaint));
            self.complaint = complaint;
        }
    }
}
