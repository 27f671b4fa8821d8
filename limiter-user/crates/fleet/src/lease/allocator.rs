//! Moves credit between members, a round at a time, without ever lending the same credit twice.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Account, Budget, BudgetId, Budgets, Config, Demand, Fallbacks, Grant, Lease, MILLISECOND,
    RENEWALS, Report, Serial, Share,
    divide::{Claim, divide},
};

/// A change of less than one part in this many waits for the member's next request.
const SLIGHT: u64 = 16;

/// How long to count a lease that runs for `term` on another clock. It allows for clocks that
/// differ by 3%, which is thirty times what NTP may slew them, and for the kernel's coarse tick.
fn with_margin(term: u64) -> u64 {
    term + term / 32 + 20 * MILLISECOND
}

/// The allocator of one epoch.
pub struct Allocator {
    serial: Serial,
    term: u64,
    members: BTreeMap<String, Member>,
}

#[derive(Default)]
struct Member {
    /// As it is in the store.
    lease: Lease,
    /// `None` once the member is forgotten.
    report: Option<Report>,
    /// Whether that report is yet to be answered.
    asking: bool,
    /// When every lease that it may have has run out.
    until: u64,
    /// When its share may next be cut slightly.
    trim_after: u64,
}

/// A member's new lease, or `None` to remove it.
pub type Write = (String, Option<Lease>);

/// How a budget stood in a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outlook {
    pub budget: Budget,
    pub held_back: Share,
    /// Whether the fallbacks do not all fit, so that members get smaller ones.
    pub crowded: bool,
    /// Whether the burst is too small to give every member a packet.
    pub thin: bool,
}

impl Allocator {
    /// Takes over the ledger, counting every lease in it as just granted. Its reports must be
    /// heard before the first round, since a member without one is forgotten.
    pub fn new(
        epoch: u64,
        term: Duration,
        ledger: impl IntoIterator<Item = (String, Lease)>,
        now: u64,
    ) -> Self {
        let term = term.as_nanos() as u64;
        let member = |mut lease: Lease| {
            let until = match u64::from(lease.held_ms) * MILLISECOND {
                0 => now,
                held => now + with_margin(held.max(term)),
            };
            let cuts = lease.accounts.values_mut().filter_map(|account| account.cut.as_mut());
            cuts.for_each(|cut| cut.due = until);
            Member { lease, until, ..Member::default() }
        };
        let members = ledger.into_iter().map(|(name, lease)| (name, member(lease))).collect();
        Self { serial: Serial { epoch, number: 0 }, term, members }
    }

    /// Takes a report, and enrols its member if that is new.
    pub fn hear(&mut self, name: &str, mut report: Report, now: u64) {
        let member = self.members.entry(name.into()).or_default();
        if member.report.as_ref().is_some_and(|last| !report.ask.supersedes(last.ask)) {
            return;
        }
        if report.enforced > member.lease.serial {
            report.enforced = Serial::default();
        }
        if report.ask.supersedes(member.lease.ask) {
            member.asking = true;
            member.until = member.until.max(now + with_margin(self.term));
        }
        member.report = Some(report);
    }

    /// Notes a report that cannot be read. It renews nothing, but its member stays enrolled.
    pub fn mishear(&mut self, name: &str) {
        if let Some(member) = self.members.get_mut(name) {
            member
                .report
                .get_or_insert_with(|| Report { ask: member.lease.ask, ..Report::default() });
        }
    }

    /// Frees a member's fallback, once its lease has run out.
    pub fn forget(&mut self, name: &str) {
        if let Some(member) = self.members.get_mut(name) {
            (member.report, member.asking) = (None, false);
        }
    }

    /// Decides what to write. All of it must be committed before the next round; after any doubt
    /// about that, this allocator must give way to a new epoch.
    ///
    /// A round lends only what was free before it, so the bound holds whichever of its writes land.
    pub fn round(
        &mut self,
        budgets: &Budgets,
        config: &Config,
        now: u64,
    ) -> (Vec<Write>, BTreeMap<BudgetId, Outlook>) {
        self.serial.number += 1;
        let (serial, term, held) = (self.serial, self.term, self.held());
        let mut drafts: Vec<_> = (self.members.iter_mut())
            .map(|(name, member)| Draft::new(name, member, serial, term, now))
            .collect();
        let outlooks = budgets.iter().map(|(id, budget)| {
            let held = held.get(id).copied().unwrap_or_default();
            (id.clone(), share_out(id, budget, held, config, &mut drafts))
        });
        let outlooks = outlooks.collect();
        drafts.iter_mut().for_each(|draft| draft.retire(budgets));

        let policy = budgets.values().map(|budget| budget.policy).max().unwrap_or(0);
        let writes = drafts.into_iter().filter_map(|draft| draft.finish(policy)).collect();
        self.members.retain(|_, member| !member.is_gone(now));
        (writes, outlooks)
    }

    /// All that the members hold.
    pub fn held(&self) -> Fallbacks {
        let mut held = Fallbacks::new();
        for (id, account) in self.members.values().flat_map(|member| &member.lease.accounts) {
            match held.get_mut(id) {
                Some(sum) => *sum = sum.plus(account.held()),
                None => drop(held.insert(id.clone(), account.held())),
            }
        }
        held
    }

    /// What a region asks of its upstream: its members' demand, or their fallbacks if more.
    pub fn demand(&self, budgets: &Budgets, now: u64) -> Demand {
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
struct Draft<'a> {
    name: &'a str,
    member: &'a mut Member,
    accounts: BTreeMap<BudgetId, Account>,
    serial: Serial,
    term: u64,
    now: u64,
}

impl<'a> Draft<'a> {
    fn new(name: &'a str, member: &'a mut Member, serial: Serial, term: u64, now: u64) -> Self {
        let mut accounts = member.lease.accounts.clone();
        for (id, account) in &mut accounts {
            let keeps = member.report.as_ref().and_then(|report| report.keeps.get(id));
            let keeps = keeps.copied().unwrap_or_default();
            account.settle(now, now >= member.until, member.enforced(), keeps);
        }
        Self { name, member, accounts, serial, term, now }
    }

    fn is_live(&self) -> bool {
        self.now < self.member.until
    }

    fn account(&self, id: &BudgetId) -> Account {
        self.accounts.get(id).copied().unwrap_or_default()
    }

    /// Moves the grant towards `target`, and takes what that adds to the ledger out of `free`.
    fn approach(&mut self, id: &BudgetId, target: Grant, packet: u64, free: &mut Share) {
        let (mut account, member) = (self.account(id), &mut *self.member);
        let old = account.grant;
        let pressing = differs(old.share.rate, target.share.rate, 0)
            || differs(old.share.burst, target.share.burst, packet);
        let may_cut = (pressing || self.now >= member.trim_after)
            && !account.awaits_answer(self.now, member.enforced());
        if pressing || member.asking || self.now >= member.until {
            let held = member.lease.accounts.get(id).map_or(Share::NONE, Account::held);
            let grant = target.at_most(held.plus(*free));
            let grant = if may_cut { grant } else { grant.at_least(old) };
            *free = free.less(grant.share.less(held));
            account.regrant(grant, self.serial, member.until);
        }
        self.accounts.insert(id.clone(), account);
    }

    /// Winds up the accounts of budgets that are no longer published. A member that may still have
    /// the limit keeps its fallback, in case the budget comes back.
    fn retire(&mut self, budgets: &Budgets) {
        let Self { member, serial, now, .. } = self;
        self.accounts.retain(|id, account| {
            if budgets.contains_key(id) {
                return true;
            }
            let needed = *now >= member.until || member.demand(id, *now).is_some();
            let fallback = if needed { account.grant.fallback } else { Share::NONE };
            account.regrant(Grant { share: fallback, fallback }, *serial, member.until);
            *account != Account::default()
        });
    }

    fn finish(self, policy: u64) -> Option<Write> {
        let (live, Self { name, member, accounts, serial, term, now }) = (self.is_live(), self);
        if member.is_gone(now) {
            return Some((name.into(), None));
        }
        let old = &member.lease;
        if !member.asking && accounts == old.accounts && live == (old.held_ms > 0) {
            return None;
        }
        if accounts.values().any(|account| account.cut.is_some_and(|cut| cut.serial == serial)) {
            member.trim_after = now + term / RENEWALS;
        }
        let asked = member.report.as_ref().filter(|_| member.asking);
        let milliseconds = |time: u64| time.try_into().unwrap_or(u32::MAX);
        member.lease = Lease {
            serial,
            policy,
            ask: asked.map_or(old.ask, |report| report.ask),
            term_ms: milliseconds(term / MILLISECOND),
            held_ms: milliseconds(member.until.saturating_sub(now).div_ceil(MILLISECOND)),
            accounts,
        };
        member.asking = false;
        Some((name.into(), Some(member.lease.clone())))
    }
}

/// Whether a change is more than slight, and more than one `step` of rounding.
fn differs(old: u64, new: u64, step: u64) -> bool {
    let change = old.abs_diff(new);
    change > old.max(new) / SLIGHT && (change > step || old.min(new) < step)
}

fn share_out(
    id: &BudgetId,
    budget: &Budget,
    held: Share,
    config: &Config,
    drafts: &mut [Draft<'_>],
) -> Outlook {
    let held_back = config.held_back(id, budget.whole);
    let open = budget.whole.less(held_back);
    let claim = |draft: &Draft<'_>| {
        let (standing, share) = (config.standing(draft.name), draft.account(id).grant.share);
        let minimum = standing.minimums.get(id.limit());
        Claim {
            demand: draft.member.demand(id, draft.now),
            weight: standing.weight.get(),
            minimum: minimum.map_or(0, |minimum| minimum.of(id, budget.whole).rate),
            fallback: budget.fallback,
            kept: if draft.is_live() { Share::NONE } else { share },
            share,
        }
    };
    let claims: Vec<_> = drafts.iter().map(claim).collect();
    let overdue = drafts.iter().map(|draft| draft.account(id).overdue(draft.now)).sum();
    let shares = divide(open.less(overdue), budget.packet, &claims);

    // Where little is free, fallbacks come first, and then whoever lacks most.
    let mut order: Vec<_> = (0..drafts.len()).collect();
    order.sort_by_key(|&index| {
        let has = claims[index].share;
        (has.covers(budget.fallback), Reverse(shares[index].less(has).rate))
    });
    let mut free = open.less(held);
    for index in order {
        let (draft, share) = (&mut drafts[index], shares[index]);
        let lasting = config.standing(draft.name).region || !draft.is_live();
        let fallback = if lasting { share } else { share.at_most(budget.fallback) };
        draft.approach(id, Grant { share, fallback }, budget.packet, &mut free);
    }

    let unseated =
        |(claim, share): (&Claim, &Share)| claim.demand.is_some() && share.burst < budget.packet;
    Outlook {
        budget: *budget,
        held_back,
        crowded: shares.iter().any(|share| !share.covers(budget.fallback)),
        thin: claims.iter().zip(&shares).any(unseated),
    }
}
