//! Moves credit between members, a round at a time, without ever lending the same credit twice.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Allocation, Budget, BudgetId, Budgets, Config, Demand, Fallbacks, Grant, Lease, MILLISECOND,
    RENEWALS, Report, Serial, Share,
    divide::{Claim, divide},
};

/// A change of less than one part in this many waits for the member's next request.
const SLIGHT: u64 = 16;

/// Returns how long to count a lease that runs for `duration` on another machine's clock. This
/// allows for clocks that differ by 3%, which is thirty times what NTP may slew them, and for the
/// kernel's coarse tick.
fn with_margin(duration: u64) -> u64 {
    duration + duration / 32 + 20 * MILLISECOND
}

/// The allocator's state for one leader term.
pub(crate) struct Allocator {
    serial: Serial,
    duration: u64,
    members: BTreeMap<String, Member>,
}

#[derive(Default)]
struct Member {
    /// The member's lease, as it is in the store.
    lease: Lease,
    /// The member's latest report, or `None` once the member is forgotten.
    report: Option<Report>,
    /// Whether that report is yet to be answered.
    requesting: bool,
    /// When every lease that the member may have has run out.
    until: u64,
    /// When the member's share may next be cut by a slight amount.
    trim_after: u64,
}

/// A member's name and its new lease, or `None` to remove its lease.
pub(crate) type Write = (String, Option<Lease>);

/// The state of one budget after a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BudgetState {
    pub budget: Budget,
    pub held_back: Share,
    /// Whether the fallbacks do not all fit, so that members get smaller ones.
    #[serde(rename = "crowded")]
    pub fallbacks_do_not_fit: bool,
    /// Whether the burst is too small to give every member a packet.
    #[serde(rename = "thin")]
    pub burst_too_small: bool,
}

impl Allocator {
    /// Takes over the ledger, and counts every lease in it as just granted. The members' reports
    /// must be received before the first round, since a member without one is forgotten.
    pub(crate) fn new(
        epoch: u64,
        duration: Duration,
        ledger: impl IntoIterator<Item = (String, Lease)>,
        now: u64,
    ) -> Self {
        let duration = duration.as_nanos() as u64;
        let member = |mut lease: Lease| {
            let until = match u64::from(lease.held_ms) * MILLISECOND {
                0 => now,
                held => now + with_margin(held.max(duration)),
            };
            let cuts =
                lease.allocations.values_mut().filter_map(|allocation| allocation.cut.as_mut());
            cuts.for_each(|cut| cut.due = until);
            Member { lease, until, ..Member::default() }
        };
        let members = ledger.into_iter().map(|(name, lease)| (name, member(lease))).collect();
        Self { serial: Serial { epoch, number: 0 }, duration, members }
    }

    /// Takes a report, and enrols its member if the member is new.
    pub(crate) fn receive(&mut self, name: &str, mut report: Report, now: u64) {
        let member = self.members.entry(name.into()).or_default();
        if member.report.as_ref().is_some_and(|last| !report.request.supersedes(last.request)) {
            return;
        }
        if report.enforced > member.lease.serial {
            report.enforced = Serial::default();
        }
        if report.request.supersedes(member.lease.request) {
            member.requesting = true;
            member.until = member.until.max(now + with_margin(self.duration));
        }
        member.report = Some(report);
    }

    /// Notes a report that cannot be read. It renews nothing, but its member stays enrolled.
    pub(crate) fn receive_unreadable(&mut self, name: &str) {
        if let Some(member) = self.members.get_mut(name) {
            member.report.get_or_insert_with(|| Report {
                request: member.lease.request,
                ..Report::default()
            });
        }
    }

    /// Frees a member's fallback, once its lease has run out.
    pub(crate) fn forget(&mut self, name: &str) {
        if let Some(member) = self.members.get_mut(name) {
            (member.report, member.requesting) = (None, false);
        }
    }

    /// Decides which leases to write. All of them must be committed before the next round. If it is
    /// uncertain whether they were, this allocator must give way to a new epoch.
    ///
    /// A round lends only what was free before it, so the bound holds whichever of its writes are
    /// applied.
    pub(crate) fn round(
        &mut self,
        budgets: &Budgets,
        config: &Config,
        now: u64,
    ) -> (Vec<Write>, BTreeMap<BudgetId, BudgetState>) {
        self.serial.number += 1;
        let (serial, duration, held) = (self.serial, self.duration, self.held());
        let mut next_leases: Vec<_> = (self.members.iter_mut())
            .map(|(name, member)| NextLease::new(name, member, serial, duration, now))
            .collect();
        let states = budgets.iter().map(|(id, budget)| {
            let held = held.get(id).copied().unwrap_or_default();
            (id.clone(), divide_budget(id, budget, held, config, &mut next_leases))
        });
        let states = states.collect();
        next_leases.iter_mut().for_each(|next| next.retire(budgets));

        let policy = budgets.values().map(|budget| budget.policy).max().unwrap_or(0);
        let writes = next_leases.into_iter().filter_map(|next| next.finish(policy)).collect();
        self.members.retain(|_, member| !member.is_gone(now));
        (writes, states)
    }

    /// Returns the sum that the members hold of each budget.
    pub(crate) fn held(&self) -> Fallbacks {
        let mut held = Fallbacks::new();
        for (id, allocation) in self.members.values().flat_map(|member| &member.lease.allocations) {
            match held.get_mut(id) {
                Some(sum) => *sum = sum.plus(allocation.held()),
                None => drop(held.insert(id.clone(), allocation.held())),
            }
        }
        held
    }

    /// Returns the demand that a region reports upstream. Each member counts with its demand, or
    /// with its fallback if that is larger.
    pub(crate) fn demand(&self, budgets: &Budgets, now: u64) -> Demand {
        let of = |id, budget: &Budget| {
            let each = self.members.values().map(|member| member.demand(id, now).unwrap_or(0));
            each.map(|demand| demand.max(budget.fallback.rate)).fold(0, u64::saturating_add)
        };
        budgets.iter().map(|(id, budget)| (id.clone(), of(id, budget))).collect()
    }
}

impl Member {
    fn demand(&self, id: &BudgetId, now: u64) -> Option<u64> {
        self.report.as_ref().filter(|_| now < self.until)?.demand.get(id).copied()
    }

    fn enforced(&self) -> Serial {
        self.report.as_ref().map(|report| report.enforced).unwrap_or_default()
    }

    fn is_gone(&self, now: u64) -> bool {
        self.report.is_none() && now >= self.until
    }
}

/// A member's next lease, while a round works on it.
struct NextLease<'a> {
    name: &'a str,
    member: &'a mut Member,
    allocations: BTreeMap<BudgetId, Allocation>,
    serial: Serial,
    duration: u64,
    now: u64,
}

impl<'a> NextLease<'a> {
    fn new(name: &'a str, member: &'a mut Member, serial: Serial, duration: u64, now: u64) -> Self {
        let mut allocations = member.lease.allocations.clone();
        for (id, allocation) in &mut allocations {
            let retained = member.report.as_ref().and_then(|report| report.retained.get(id));
            let retained = retained.copied().unwrap_or_default();
            allocation.settle(now, now >= member.until, member.enforced(), retained);
        }
        Self { name, member, allocations, serial, duration, now }
    }

    fn is_live(&self) -> bool {
        self.now < self.member.until
    }

    fn allocation(&self, id: &BudgetId) -> Allocation {
        self.allocations.get(id).copied().unwrap_or_default()
    }

    /// Moves the grant towards `target`, and takes what that adds to the ledger out of `free`.
    fn approach(&mut self, id: &BudgetId, target: Grant, packet: u64, free: &mut Share) {
        let (mut allocation, member) = (self.allocation(id), &mut *self.member);
        let old = allocation.grant;
        let urgent = differs(old.share.rate, target.share.rate, 0)
            || differs(old.share.burst, target.share.burst, packet);
        // Slight cuts are spaced out, since each costs two writes to the store.
        let may_cut = (urgent || self.now >= member.trim_after)
            && !allocation.awaits_acknowledgement(self.now, member.enforced());
        if urgent || member.requesting || self.now >= member.until {
            let held = member.lease.allocations.get(id).map_or(Share::NONE, Allocation::held);
            let grant = target.at_most(held.plus(*free));
            let grant = if may_cut { grant } else { grant.at_least(old) };
            *free = free.less(grant.share.less(held));
            allocation.regrant(grant, self.serial, member.until);
        }
        self.allocations.insert(id.clone(), allocation);
    }

    /// Closes the allocations of budgets that are no longer published. A member that may still have
    /// the limit keeps its fallback, in case the budget comes back.
    fn retire(&mut self, budgets: &Budgets) {
        let Self { member, serial, now, .. } = self;
        self.allocations.retain(|id, allocation| {
            if budgets.contains_key(id) {
                return true;
            }
            let needed = *now >= member.until || member.demand(id, *now).is_some();
            let fallback = if needed { allocation.grant.fallback } else { Share::NONE };
            allocation.regrant(Grant { share: fallback, fallback }, *serial, member.until);
            *allocation != Allocation::default()
        });
    }

    /// Makes this the member's lease. Returns the write for it, or `None` if nothing has changed.
    fn finish(self, policy: u64) -> Option<Write> {
        let (live, Self { name, member, allocations, serial, duration, now }) =
            (self.is_live(), self);
        if member.is_gone(now) {
            return Some((name.into(), None));
        }
        let old = &member.lease;
        if !member.requesting && allocations == old.allocations && live == (old.held_ms > 0) {
            return None;
        }
        if allocations.values().filter_map(|it| it.cut).any(|cut| cut.serial == serial) {
            member.trim_after = now + duration / RENEWALS;
        }
        let asked = member.report.as_ref().filter(|_| member.requesting);
        let milliseconds = |time: u64| time.try_into().unwrap_or(u32::MAX);
        member.lease = Lease {
            serial,
            policy,
            request: asked.map_or(old.request, |report| report.request),
            duration_ms: milliseconds(duration / MILLISECOND),
            held_ms: milliseconds(member.until.saturating_sub(now).div_ceil(MILLISECOND)),
            allocations,
        };
        member.requesting = false;
        Some((name.into(), Some(member.lease.clone())))
    }
}

/// Returns true if a change is more than slight, and more than one `step` of rounding.
fn differs(old: u64, new: u64, step: u64) -> bool {
    let change = old.abs_diff(new);
    change > old.max(new) / SLIGHT && (change > step || old.min(new) < step)
}

/// Divides one budget, of which `held` is lent already, and moves every grant towards its target.
fn divide_budget(
    id: &BudgetId,
    budget: &Budget,
    held: Share,
    config: &Config,
    next_leases: &mut [NextLease<'_>],
) -> BudgetState {
    let held_back = config.held_back(id, budget.whole);
    let open = budget.whole.less(held_back);
    let claim = |next: &NextLease<'_>| {
        let (settings, share) = (config.settings(next.name), next.allocation(id).grant.share);
        let minimum = settings.minimums.get(id.limit());
        Claim {
            demand: next.member.demand(id, next.now),
            weight: settings.weight.get(),
            minimum: minimum.map_or(0, |minimum| minimum.of(id, budget.whole).rate),
            fallback: budget.fallback,
            kept: if next.is_live() { Share::NONE } else { share },
            share,
        }
    };
    let claims: Vec<_> = next_leases.iter().map(claim).collect();
    let overdue = next_leases.iter().map(|next| next.allocation(id).overdue(next.now)).sum();
    let shares = divide(open.less(overdue), budget.packet, &claims);

    // When little is free, members without their fallback come first, and then those that lack the
    // most.
    let mut order: Vec<_> = (0..next_leases.len()).collect();
    order.sort_by_key(|&index| {
        let has = claims[index].share;
        (has.covers(budget.fallback), Reverse(shares[index].less(has).rate))
    });
    let mut free = open.less(held);
    for index in order {
        let (next, share) = (&mut next_leases[index], shares[index]);
        // A region's share never expires, and a lapsed member has only its fallback.
        let lasting = config.settings(next.name).region || !next.is_live();
        let fallback = if lasting { share } else { share.at_most(budget.fallback) };
        next.approach(id, Grant { share, fallback }, budget.packet, &mut free);
    }

    let lacks_burst =
        |(claim, share): (&Claim, &Share)| claim.demand.is_some() && share.burst < budget.packet;
    BudgetState {
        budget: *budget,
        held_back,
        fallbacks_do_not_fit: shares.iter().any(|share| !share.covers(budget.fallback)),
        burst_too_small: claims.iter().zip(&shares).any(lacks_burst),
    }
}
