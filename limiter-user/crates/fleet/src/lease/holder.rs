//! A member's side of a lease: when to ask, what to believe, and what to put in force.

use std::collections::{BTreeMap, VecDeque};

use super::{
    Ask, BudgetId, Demand, Grant, Lease, MILLISECOND, RENEWALS, Report, SECOND, Serial, Share,
    Terms,
};

/// An answer to an older request than this many is ignored.
const REMEMBERED_ASKS: usize = 64;

pub type Fallbacks = BTreeMap<BudgetId, Share>;

/// A lease on its holder's clock.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tenure {
    pub serial: Serial,
    pub policy: u64,
    pub asked: u64,
    pub expiry: u64,
    pub grants: BTreeMap<BudgetId, Grant>,
    /// The latest cut that the allocator wants to hear of.
    cut: Serial,
}

impl Tenure {
    /// What a member has at its start: the fallbacks that were last set aside for it.
    pub fn remembered(fallbacks: &Fallbacks) -> Self {
        let grant =
            |(id, &fallback): (&BudgetId, _)| (id.clone(), Grant { share: fallback, fallback });
        Self { grants: fallbacks.iter().map(grant).collect(), ..Self::default() }
    }

    pub fn is_lease(&self) -> bool {
        self.serial != Serial::default()
    }

    pub fn fallbacks(&self) -> Fallbacks {
        self.grants.iter().map(|(id, grant)| (id.clone(), grant.fallback)).collect()
    }

    /// The terms for a limit that has `current` ones, and whose policy names the fallback `own`.
    pub fn terms(&self, id: &BudgetId, own: Option<Share>, current: Terms) -> Terms {
        // An open fallback promises nothing, so there is no reason to wait for a first lease.
        let impatient = own.is_none() && current.asked == 0;
        let current = if impatient { Terms { expiry: 0, ..current } } else { current };
        let Some(grant) = self.grants.get(id) else {
            return Terms { fallback: own, ..current };
        };
        let fallback = own.map(|own| own.at_most(grant.fallback));
        match self.is_lease() {
            true => Terms { share: grant.share, asked: self.asked, expiry: self.expiry, fallback },
            // An earlier process may have left a lease running.
            false => Terms { share: current.share.at_least(grant.fallback), fallback, ..current },
        }
    }
}

/// One run of a host's daemon, or one epoch of a region's allocator.
pub struct Holder {
    /// The last one made.
    report: Report,
    /// When each of the latest requests was made, oldest first.
    asks: VecDeque<u64>,
    /// The last request that was made before the newest lease arrived.
    asked_before: u64,
    newest: Serial,
    enforced: Tenure,
    /// Whether the last report may not have arrived.
    lost: bool,
}

impl Holder {
    pub fn new(session: u32) -> Self {
        Self {
            report: Report { ask: Ask { session, number: 0 }, ..Report::default() },
            asks: VecDeque::new(),
            asked_before: 0,
            newest: Serial::default(),
            enforced: Tenure::default(),
            lost: true,
        }
    }

    /// Reads a lease. `None` unless it answers one of our requests and is the newest so far.
    pub fn accept(&mut self, lease: &Lease) -> Option<Tenure> {
        let last = self.report.ask;
        let age = last.number.checked_sub(lease.ask.number).filter(|_| self.is_ours(lease))?;
        let asked = *self.asks.iter().rev().nth(age.try_into().ok()?)?;
        // An answer to a later request is newer too, even from a store that has lost its epochs.
        if lease.serial <= self.newest && lease.ask.number <= self.asked_before {
            return None;
        }
        (self.newest, self.asked_before) = (lease.serial, last.number);
        let cuts = lease.accounts.values().filter_map(|account| account.cut);
        Some(Tenure {
            serial: lease.serial,
            policy: lease.policy,
            asked,
            expiry: asked + u64::from(lease.term_ms) * MILLISECOND,
            grants: lease.accounts.iter().map(|(id, it)| (id.clone(), it.grant)).collect(),
            cut: cuts.map(|cut| cut.serial).max().unwrap_or_default(),
        })
    }

    pub fn is_ours(&self, lease: &Lease) -> bool {
        lease.ask.session == self.report.ask.session
    }

    /// Notes that `tenure` is in force. Tenures go into force in the order that they were accepted.
    pub fn enforced(&mut self, tenure: Tenure) {
        self.enforced = tenure;
    }

    /// Notes that the last report may not have reached the store.
    pub fn lost(&mut self) {
        self.lost = true;
    }

    /// The report to send now, if one is due. `keeps` is the most that the member could use with
    /// no lease: for a host what it would find on disk after a reboot, for a region all it has lent.
    pub fn report(&mut self, now: u64, demand: &Demand, keeps: &Fallbacks) -> Option<Report> {
        let (last, tenure) = (&self.report, &self.enforced);
        let granted = |id| tenure.grants.get(id).copied().unwrap_or_default();
        let keeps: Fallbacks = (keeps.iter())
            .filter(|&(id, &kept)| !granted(id).fallback.covers(kept))
            .map(|(id, &kept)| (id.clone(), kept))
            .collect();
        let renewal = match tenure.is_lease() {
            true => (tenure.expiry - tenure.asked) / RENEWALS,
            false => SECOND,
        };
        let is_news = |(id, &demand)| match last.demand.get(id) {
            Some(&told) => is_news(told, demand, granted(id).share.rate),
            None => true,
        };
        let due = self.lost
            || self.asks.back().is_none_or(|&asked| now >= asked + renewal)
            || tenure.cut > last.enforced
            || keeps != last.keeps
            || demand.iter().any(is_news);
        if !due {
            return None;
        }
        if self.asks.len() == REMEMBERED_ASKS {
            self.asks.pop_front();
        }
        self.asks.push_back(now);
        let ask = Ask { number: last.ask.number + 1, ..last.ask };
        self.report = Report { ask, demand: demand.clone(), enforced: tenure.serial, keeps };
        self.lost = false;
        Some(self.report.clone())
    }
}

/// Whether the allocator, which was `told` one demand, would act on this one.
fn is_news(told: u64, demand: u64, share: u64) -> bool {
    let outgrown = told <= share && demand > share.saturating_add(share / 8);
    outgrown || demand < told.min(share) / 2
}
