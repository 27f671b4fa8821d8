//! Decides when a member requests a lease, which leases it accepts, and what it puts in force.

use std::collections::{BTreeMap, VecDeque};

use super::{
    BudgetId, Demand, Grant, Lease, LeaseTerms, MILLISECOND, RENEWALS, Report, RequestId, SECOND,
    Serial, Share,
};

/// An answer is ignored unless it is to one of this many latest requests.
const REMEMBERED_REQUESTS: usize = 64;

pub type Fallbacks = BTreeMap<BudgetId, Share>;

/// A lease that its holder has accepted, with times on the holder's clock.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HeldLease {
    pub serial: Serial,
    pub policy: u64,
    pub asked: u64,
    pub expiry: u64,
    pub grants: BTreeMap<BudgetId, Grant>,
    /// The sequence number of the latest reduction that the allocator wants acknowledged.
    cut: Serial,
}

impl HeldLease {
    /// Returns what a member has when it starts: the fallbacks that were last set aside for it.
    pub fn remembered(fallbacks: &Fallbacks) -> Self {
        let grant =
            |(id, &fallback): (&BudgetId, _)| (id.clone(), Grant { share: fallback, fallback });
        Self { grants: fallbacks.iter().map(grant).collect(), ..Self::default() }
    }

    pub(crate) fn is_lease(&self) -> bool {
        self.serial != Serial::default()
    }

    pub fn fallbacks(&self) -> Fallbacks {
        self.grants.iter().map(|(id, grant)| (id.clone(), grant.fallback)).collect()
    }

    /// Returns the new terms for a limit that has the `current` ones, and whose policy names the
    /// fallback `own`.
    pub fn terms(&self, id: &BudgetId, own: Option<Share>, current: LeaseTerms) -> LeaseTerms {
        // An open fallback promises nothing, so there is no reason to wait for a first lease.
        let skip_grace = own.is_none() && current.asked == 0;
        let current = if skip_grace { LeaseTerms { expiry: 0, ..current } } else { current };
        let Some(grant) = self.grants.get(id) else {
            return LeaseTerms { fallback: own, ..current };
        };
        let fallback = own.map(|own| own.at_most(grant.fallback));
        match self.is_lease() {
            true => {
                LeaseTerms { share: grant.share, asked: self.asked, expiry: self.expiry, fallback }
            }
            // An earlier process may have left a lease running.
            false => {
                LeaseTerms { share: current.share.at_least(grant.fallback), fallback, ..current }
            }
        }
    }
}

/// The lease state of one run of a host's daemon, or of one leader term of a region's allocator.
pub(crate) struct Holder {
    /// The last report that was made.
    report: Report,
    /// When each of the latest requests was made, oldest first.
    request_times: VecDeque<u64>,
    /// The number of the last request that was made before the newest lease arrived.
    last_before_newest: u64,
    newest: Serial,
    enforced: HeldLease,
    /// Whether the last report may not have arrived.
    lost: bool,
}

impl Holder {
    pub(crate) fn new(session: u32) -> Self {
        Self {
            report: Report { request: RequestId { session, number: 0 }, ..Report::default() },
            request_times: VecDeque::new(),
            last_before_newest: 0,
            newest: Serial::default(),
            enforced: HeldLease::default(),
            lost: true,
        }
    }

    /// Accepts a lease. Returns `None` unless it answers one of our requests and is the newest so
    /// far.
    pub(crate) fn accept(&mut self, lease: &Lease) -> Option<HeldLease> {
        let last = self.report.request;
        let age = last.number.checked_sub(lease.request.number).filter(|_| self.is_ours(lease))?;
        let asked = *self.request_times.iter().rev().nth(age.try_into().ok()?)?;
        // An answer to a later request also counts as newer, since a store that was rebuilt starts
        // its epochs again.
        if lease.serial <= self.newest && lease.request.number <= self.last_before_newest {
            return None;
        }
        (self.newest, self.last_before_newest) = (lease.serial, last.number);
        let cuts = lease.allocations.values().filter_map(|allocation| allocation.cut);
        Some(HeldLease {
            serial: lease.serial,
            policy: lease.policy,
            asked,
            expiry: asked + u64::from(lease.duration_ms) * MILLISECOND,
            grants: lease.allocations.iter().map(|(id, it)| (id.clone(), it.grant)).collect(),
            cut: cuts.map(|cut| cut.serial).max().unwrap_or_default(),
        })
    }

    pub(crate) fn is_ours(&self, lease: &Lease) -> bool {
        lease.request.session == self.report.request.session
    }

    /// Notes that `held` is in force. Leases must go into force in the order in which they were
    /// accepted.
    pub(crate) fn enforced(&mut self, held: HeldLease) {
        self.enforced = held;
    }

    /// Notes that the last report may not have reached the store.
    pub(crate) fn lost(&mut self) {
        self.lost = true;
    }

    /// Returns the report to send now, if one is due. `retained` is the most that the member could
    /// use with no lease. For a host that is what it would find on disk after a reboot, and for a
    /// region it is all that it has lent.
    pub(crate) fn report(
        &mut self,
        now: u64,
        demand: &Demand,
        retained: &Fallbacks,
    ) -> Option<Report> {
        let (last, held) = (&self.report, &self.enforced);
        let granted = |id| held.grants.get(id).copied().unwrap_or_default();
        let retained: Fallbacks = (retained.iter())
            .filter(|&(id, &kept)| !granted(id).fallback.covers(kept))
            .map(|(id, &kept)| (id.clone(), kept))
            .collect();
        let renewal = match held.is_lease() {
            true => (held.expiry - held.asked) / RENEWALS,
            false => SECOND,
        };
        let has_changed = |(id, &demand)| match last.demand.get(id) {
            Some(&told) => changes_share(told, demand, granted(id).share.rate),
            None => true,
        };
        let due = self.lost
            || self.request_times.back().is_none_or(|&asked| now >= asked + renewal)
            || held.cut > last.enforced
            || retained != last.retained
            || demand.iter().any(has_changed);
        if !due {
            return None;
        }
        if self.request_times.len() == REMEMBERED_REQUESTS {
            self.request_times.pop_front();
        }
        self.request_times.push_back(now);
        let request = RequestId { number: last.request.number + 1, ..last.request };
        self.report = Report { request, demand: demand.clone(), enforced: held.serial, retained };
        self.lost = false;
        Some(self.report.clone())
    }
}

/// Returns true if the allocator, which was last `told` another demand, would act on this one.
fn changes_share(told: u64, demand: u64, share: u64) -> bool {
    let outgrown = told <= share && demand > share.saturating_add(share / 8);
    outgrown || demand < told.min(share) / 2
}
