//! The keeper's side of leases: it puts them in the kernel, and their fallbacks on disk.

use std::time::Duration;

use anyhow::Result;
use limiter_fleet::{
    Name, enrolment,
    lease::{Fallbacks, Tenure},
};
use limiter_host::{
    kernel::{self, Generation},
    live::fleet_limits,
    store::Store,
};
use tracing::warn;

/// How long a limit stays closed while nothing is known to be set aside for it.
const GRACE: Duration = Duration::from_secs(5);
/// Longer than any load takes. The grace must not be spent before the limit is in force.
const LOAD: Duration = Duration::from_secs(120);

pub struct Tenancy {
    store: Store,
    host: Name,
    tenure: Tenure,
    /// What a reboot would find.
    stored: Fallbacks,
    storing_failed: bool,
}

impl Tenancy {
    pub fn open(store: &Store, host: &Name) -> Self {
        let stored = enrolment::read(&store, host.as_str()).inspect_err(|error| warn!("{error:#}"));
        let stored = stored.unwrap_or_default();
        let tenure = Tenure::remembered(&stored);
        Self { store: store.clone(), host: host.clone(), tenure, stored, storing_failed: false }
    }

    pub fn stored(&self) -> Fallbacks {
        self.stored.clone()
    }

    /// When a limit that is loaded now stops waiting to be enrolled, at the latest. Once the load
    /// is over, [`enforce`](Self::enforce) brings that forward.
    pub fn end_of_grace(&self) -> u64 {
        kernel::now() + (LOAD + GRACE).as_nanos() as u64
    }

    /// A full disk stops no lease. The allocator then goes on counting the fallbacks that are stored.
    pub fn take(&mut self, tenure: Tenure, generation: &Generation) -> Result<()> {
        self.tenure = tenure;
        self.enforce(generation)?;
        let fallbacks = self.tenure.fallbacks();
        if fallbacks != self.stored {
            let result = enrolment::save(&self.store, self.host.as_str(), &fallbacks);
            match &result {
                Ok(()) => self.stored = fallbacks,
                Err(_) if self.storing_failed => {}
                Err(error) => warn!("a reboot would find older fallbacks: {error:#}"),
            }
            self.storing_failed = result.is_err();
        }
        Ok(())
    }

    /// Brings every fleet limit under the tenure.
    pub fn enforce(&self, generation: &Generation) -> Result<()> {
        let mut changed = Vec::new();
        for limit in fleet_limits(&generation.manifest) {
            let name = limit.rule.name.as_str();
            let Some(current) = generation.terms(name)? else { continue };
            let mut terms = self.tenure.terms(&limit.id, limit.fallback, current);
            if terms.asked == 0 {
                terms.expiry = terms.expiry.min(kernel::now() + GRACE.as_nanos() as u64);
            }
            if terms != current {
                changed.push((name, terms));
            }
        }
        generation.lease_each(&changed, kernel::now())
    }
}
