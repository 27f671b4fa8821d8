//! Writes leases to the kernel, and their fallbacks to disk. It runs in the event loop.

use std::time::Duration;

use anyhow::Result;
use limiter_fleet::{
    Name, enrolment,
    lease::{Fallbacks, HeldLease},
};
use limiter_host::{
    kernel::{self, Generation},
    live::fleet_limits,
    store::Store,
};
use tracing::warn;

/// How long a limit stays closed while nothing is known to be set aside for it.
const GRACE: Duration = Duration::from_secs(5);
/// This is longer than any load takes. It is added so that the grace period is not spent before the
/// limit is in force.
const LOAD: Duration = Duration::from_secs(120);

pub(crate) struct LeaseEnforcer {
    store: Store,
    host: Name,
    lease: HeldLease,
    /// The fallbacks on disk, which are what the host would use after a reboot.
    stored: Fallbacks,
    storing_failed: bool,
}

impl LeaseEnforcer {
    pub(crate) fn open(store: &Store, host: &Name) -> Self {
        let stored = enrolment::read(store, host.as_str()).inspect_err(|error| warn!("{error:#}"));
        let stored = stored.unwrap_or_default();
        let lease = HeldLease::remembered(&stored);
        Self { store: store.clone(), host: host.clone(), lease, stored, storing_failed: false }
    }

    pub(crate) fn stored(&self) -> Fallbacks {
        self.stored.clone()
    }

    /// Returns the latest time at which a limit that is loaded now stops waiting for its first
    /// lease. Once the load is over, [`enforce`](Self::enforce) brings that forward.
    pub(crate) fn end_of_grace(&self) -> u64 {
        kernel::now() + (LOAD + GRACE).as_nanos() as u64
    }

    /// Puts a lease in force, and saves its fallbacks. If they cannot be saved the lease still
    /// applies, and the allocator goes on counting the older fallbacks.
    pub(crate) fn take(&mut self, lease: HeldLease, generation: &Generation) -> Result<()> {
        self.lease = lease;
        self.enforce(generation)?;
        let fallbacks = self.lease.fallbacks();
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

    /// Applies the current lease to every fleet limit.
    pub(crate) fn enforce(&self, generation: &Generation) -> Result<()> {
        let mut changed = Vec::new();
        for limit in fleet_limits(&generation.manifest) {
            let name = limit.rule.name.as_str();
            let Some(current) = generation.terms(name)? else { continue };
            let mut terms = self.lease.terms(&limit.id, limit.fallback, current);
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
