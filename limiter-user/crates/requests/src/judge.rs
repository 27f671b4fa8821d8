//! Decides requests: each is charged to every rule that it meets, or to none.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use limiter_engine::compile::{Moment, TableSize};
use limiter_host::report::{AdaptiveRate, RequestCounts, RequestRuleTally, RequestTally};
use limiter_policy::{
    Limit, Mode, RuleName, SECOND,
    request::{Queue, RequestRule},
};

use super::{
    Proxies,
    account::Account,
    batches::Grant,
    buckets::Bid,
    decision::{Claim, Decision, Purse, Question, Room},
    facts::Facts,
    offenders::{BanQueue, Strikes},
};

pub struct Judge {
    /// Under `--shadow`, and under the kill switch, every rule only counts.
    pub shadow: bool,
    pub disabled: bool,
    pub(super) table_size: TableSize,
    pub(super) proxies: Proxies,
    pub(super) rules: BTreeMap<RuleName, Seat>,
    totals: RequestCounts,
    strikes: Strikes,
    pub(crate) ban_queue: BanQueue,
}

/// A rule in force.
pub(super) struct Seat {
    pub rule: Arc<RequestRule>,
    /// By tier.
    pub accounts: Vec<Account>,
    pub disabled: bool,
    pub counts: RequestCounts,
}

pub enum Step {
    Decided(Decision),
    /// Some claims [want](Claim::wants) the fleet's store. This must come back to
    /// [`Judge::resume`] or [`Judge::abandon`], since room is held for it meanwhile.
    Pending(Decision),
    /// Whoever asks is not a listed proxy.
    Stranger,
}

impl Judge {
    pub fn new(table_size: TableSize) -> Self {
        Self {
            shadow: false,
            disabled: false,
            table_size,
            proxies: Proxies::default(),
            rules: BTreeMap::new(),
            totals: RequestCounts::default(),
            strikes: Strikes::default(),
            ban_queue: BanQueue::default(),
        }
    }

    pub fn believes(&self, peer: IpAddr) -> bool {
        self.proxies.include(peer)
    }

    pub fn ask(&mut self, question: &Question<'_>, at: Moment) -> Step {
        if !self.believes(question.peer) {
            return Step::Stranger;
        }
        let facts = Facts::of(question, &self.proxies);
        let muted = self.shadow || self.disabled;
        let met = self.rules.values_mut().filter(|seat| facts.meet(&seat.rule));
        let claims = met.map(|seat| seat.claim(&facts, muted, question.may_wait, at)).collect();
        let mut decision = Decision { client: facts.client, claims };
        // What this host refuses never reaches the store.
        if decision.refusal().is_some() || decision.claims.iter().all(|it| it.wants().is_none()) {
            return Step::Decided(self.settle(decision, at.now));
        }
        self.with_accounts(&mut decision, |account, claim| account.suspend(claim, at.now));
        Step::Pending(decision)
    }

    /// `grants` answer the claims that wanted the store, in order. There are none if it is down.
    pub fn resume(&mut self, mut decision: Decision, grants: &[Grant], at: Moment) -> Decision {
        self.release(&mut decision, grants, at);
        self.settle(decision, at.now)
    }

    /// The proxy has hung up.
    pub fn abandon(&mut self, mut decision: Decision, at: Moment) {
        self.release(&mut decision, &[], at);
        self.with_accounts(&mut decision, |account, claim| account.settle(claim, false, at.now));
    }

    fn release(&mut self, decision: &mut Decision, grants: &[Grant], at: Moment) {
        let mut grants = grants.iter().copied();
        for claim in &mut decision.claims {
            let grant = claim.wants().and_then(|_| grants.next());
            if let Some(account) = self.account(claim) {
                account.resume(claim, grant, at);
            }
        }
    }

    /// `None` if a reload has taken it away since the claim was made.
    fn account(&mut self, claim: &Claim) -> Option<&mut Account> {
        let accounts = &mut self.rules.get_mut(&claim.rule.name)?.accounts;
        accounts.iter_mut().find(|account| account.allowance.tier == claim.allowance.tier)
    }

    fn with_accounts(&mut self, decision: &mut Decision, work: impl Fn(&mut Account, &mut Claim)) {
        for claim in decision.claims.iter_mut().filter(|claim| claim.room != Room::Unreadable) {
            if let Some(account) = self.account(claim) {
                work(account, claim);
            }
        }
    }

    fn settle(&mut self, mut decision: Decision, now: u64) -> Decision {
        let passes = decision.refusal().is_none();
        self.with_accounts(&mut decision, |account, claim| account.settle(claim, passes, now));
        if let Some(claim) = decision.refusal()
            && let (Some(ban), Room::NoneFor(time)) = (claim.rule.ban, claim.room)
        {
            let network = claim.rule.per.network(decision.client);
            // The key is part of the client, so that well-behaved clients behind one address do not
            // add up to one offender.
            let client = (&claim.rule.name, claim.bid.key, network);
            let retry_at = now + time.next_multiple_of(SECOND);
            if !self.proxies.reach_into(network)
                && self.strikes.record(client, now, retry_at, ban.after)
            {
                self.ban_queue.push(network, &claim.rule);
            }
        }
        self.count(&decision);
        decision
    }

    fn count(&mut self, decision: &Decision) {
        let refusal = decision.refusal();
        let mut whole = RequestCounts { matched: 1, ..RequestCounts::default() };
        for claim in &decision.claims {
            let blamed = refusal.is_some_and(|it| std::ptr::eq(it, claim));
            let counts = RequestCounts {
                matched: 1,
                dropped: blamed.into(),
                would_drop: (refusal.is_none() && claim.shortfall().is_some()).into(),
                delayed: (refusal.is_none() && claim.delay() > 0).into(),
                fell_back: claim.fell_back().into(),
                quota_warnings: claim.nears_quota.into(),
            };
            whole = whole.zip(counts, u64::max);
            if let Some(seat) = self.rules.get_mut(&claim.rule.name) {
                seat.counts = seat.counts.zip(counts, u64::saturating_add);
            }
        }
        self.totals = self.totals.zip(whole, u64::saturating_add);
    }

    pub fn tally(&self) -> RequestTally {
        let mut seats = Vec::from_iter(self.rules.values());
        seats.sort_by_key(|seat| seat.rule.line);
        let rules = seats.into_iter().map(|seat| RequestRuleTally {
            name: seat.rule.name.clone(),
            mode: seat.rule.mode(),
            disabled: seat.disabled,
            counts: seat.counts,
        });
        RequestTally::new(self.totals, rules.collect())
    }

    pub fn adaptive_rates(&self) -> Vec<AdaptiveRate> {
        let rate = |Seat { rule, accounts, .. }: &Seat| {
            let Limit { rate: ceiling, adaptive, .. } = rule.limit();
            Some(AdaptiveRate {
                floor: adaptive.as_ref()?.floor.per_second(),
                limit: rule.name.clone(),
                unit: ceiling.unit,
                rate: accounts[0].allowance.limit.rate.per_second(),
                ceiling: ceiling.per_second(),
            })
        };
        self.rules.values().filter_map(rate).collect()
    }

    /// Disables or enables one rule. Says whether there is such a rule.
    pub fn switch(&mut self, name: &RuleName, disabled: bool) -> bool {
        self.rules.get_mut(name).map(|seat| seat.disabled = disabled).is_some()
    }

    pub fn enable_all(&mut self) {
        self.disabled = false;
        self.rules.values_mut().for_each(|seat| seat.disabled = false);
    }

    /// Lets go of what idle keys have left behind. Call it about once a second.
    pub fn sweep(&mut self, now: u64) {
        let accounts = self.rules.values_mut().flat_map(|seat| &mut seat.accounts);
        accounts.for_each(|account| account.batches.sweep(now));
    }
}

impl Seat {
    fn claim(&mut self, facts: &Facts<'_>, muted: bool, may_wait: bool, at: Moment) -> Claim {
        let (rule, key) = (&self.rule, facts.key(&self.rule.per));
        let account = &mut self.accounts[key.map_or(0, |key| rule.tier_of(key, facts.client))];
        let cost = rule.cost_of(facts.target.as_ref()).into();
        let queue = rule.queue.filter(|_| may_wait);
        let patience = queue.map_or(0, |queue| patience(queue, &account.allowance.limit));
        let mut claim = Claim {
            rule: rule.clone(),
            allowance: account.allowance.clone(),
            bid: Bid { key: key.unwrap_or_default(), cost, patience },
            muted: muted || self.disabled || rule.mode() == Mode::Shadow,
            room: if key.is_some() { Room::Unknown } else { Room::Unreadable },
            standing: None,
            nears_quota: false,
            purse: Purse::Buckets,
        };
        if key.is_some() {
            account.consider(&mut claim, at);
        }
        claim
    }
}

/// Requests leave at an even pace, so a bound on their wait is also one on their number.
fn patience(Queue { wait, length }: Queue, Limit { rate, cost, .. }: &Limit) -> u64 {
    let tokens = u128::from(length) * u128::from(*cost);
    (tokens * u128::from(rate.period_ns) / u128::from(rate.amount)).min(wait.as_nanos()) as u64
}
