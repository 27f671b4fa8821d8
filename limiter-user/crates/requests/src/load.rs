//! Puts request rules in force, and carries what has been spent across reloads and restarts.

use std::{collections::BTreeMap, mem};

use anyhow::{Context, Result, ensure};
use limiter_common::layout::Table;
use limiter_engine::{
    compile::{Gauge, Moment},
    report::RuleChange,
};
use limiter_policy::{
    Algorithm, Limit, Rate, RuleName,
    request::{Holder, Key, RequestRule, Requests, Tier},
};
use serde::{Deserialize, Serialize};

use super::{
    Judge, Proxies,
    account::{Account, own_limit},
    buckets::{Buckets, Frozen},
    judge::Seat,
};

/// Buckets last as long as all of this stays the same, and their algorithm.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    rule: RuleName,
    tier: Option<RuleName>,
    per: Holder,
    fleet: bool,
}

/// What outlasts a daemon.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub buckets: Vec<(Identity, Frozen)>,
    pub disabled: Vec<RuleName>,
    pub all_disabled: bool,
}

impl Identity {
    fn of(rule: &RequestRule, tier: &Tier) -> Self {
        let (per, fleet) = (rule.per.clone(), tier.limit.fleet.is_some());
        Self { rule: rule.name.clone(), tier: tier.name.clone(), per, fleet }
    }
}

impl Judge {
    /// How `requests` differ from the rules in force.
    pub fn changes(&self, requests: &Requests) -> Vec<RuleChange> {
        let mut changes = Vec::new();
        for rule in &requests.rules {
            let old = self.rules.get(&rule.name).map(|seat| (seat, &*seat.rule));
            if old.is_none_or(|(_, old)| **rule != RequestRule { line: rule.line, ..old.clone() }) {
                let kept = |tier| old.is_some_and(|(seat, _)| seat.goes_on_as(rule, tier));
                changes.push(RuleChange {
                    name: rule.name.clone(),
                    before: old.map(|(_, old)| old.describe()),
                    after: Some(rule.describe()),
                    buckets_start_full: !rule.tiers.iter().all(kept),
                });
            }
        }
        let gone = |seat: &&Seat| requests.rules.iter().all(|rule| rule.name != seat.rule.name);
        changes.extend(self.rules.values().filter(gone).map(|seat| RuleChange {
            name: seat.rule.name.clone(),
            before: Some(seat.rule.describe()),
            after: None,
            buckets_start_full: false,
        }));
        changes
    }

    /// Start-up is a load over what was `saved`. `secret` gives the salts of new tables.
    pub fn load(
        &mut self,
        requests: &Requests,
        saved: &Saved,
        mut secret: impl FnMut() -> u64,
        at: Moment,
    ) {
        self.disabled |= saved.all_disabled;
        self.restore_rates(at);
        let mut earlier = mem::take(&mut self.rules);
        let mut rules = BTreeMap::new();
        for rule in &requests.rules {
            let mut old = earlier.remove(&rule.name);
            let moves = old.as_ref().map_or(Vec::new(), |old| old.moves(rule, at.now));
            let mut accounts = Vec::new();
            for (index, tier) in rule.tiers.iter().enumerate() {
                let (identity, entries) = (Identity::of(rule, tier), self.entries(rule, index));
                let place = old.as_ref().and_then(|old| old.place_of(&identity));
                let mut former = old.as_mut().zip(place).map(|(old, it)| &mut old.accounts[it]);
                let kept = former.as_mut().and_then(|it| Some(it.own.take()?.1)).or_else(|| {
                    let (_, frozen) = saved.buckets.iter().find(|(it, _)| *it == identity)?;
                    Some(Buckets::thaw(frozen, entries, at))
                });
                let mut account = Account::new(rule, tier, tier.limit.clone(), |limit| {
                    let mut buckets = (kept.filter(|buckets| buckets.can_serve(limit)))
                        .unwrap_or_else(|| Buckets::new(limit, entries, [secret(), secret()], at));
                    buckets.serve(limit, entries, at);
                    buckets
                });
                if let Some(former) = former.filter(|it| it.allowance.limit == tier.limit) {
                    account.batches = mem::take(&mut former.batches);
                }
                accounts.push(account);
            }
            for (key, tier, spent) in moves {
                accounts[tier].own.iter_mut().for_each(|it| it.1.take_over(key, spent, at.now));
            }
            let (disabled, counts) = old.map_or_else(
                || (saved.disabled.contains(&rule.name), Default::default()),
                |old| (old.disabled, old.counts),
            );
            rules
                .insert(rule.name.clone(), Seat { rule: rule.clone(), accounts, disabled, counts });
        }
        (self.rules, self.proxies) = (rules, Proxies(requests.proxies.clone()));
    }

    /// Runs a rule at another rate, and its tiers in proportion, keeping what has been spent. The
    /// next load puts the policy's rate back.
    pub fn set_rate(&mut self, name: &RuleName, rate: Rate, at: Moment) -> Result<()> {
        let seat = self.rules.get(name).with_context(|| format!("there is no rule \"{name}\""))?;
        let rule = seat.rule.clone();
        let factor = rate.per_second() / rule.limit().rate.per_second();
        let limits =
            Vec::from_iter(rule.tiers.iter().map(|tier| scaled(&rule, &tier.limit, factor)));
        let fits = |(account, limit): (&Account, &Limit)| {
            let own = account.own.as_ref().zip(own_limit(&rule, limit));
            limit.algorithm != Algorithm::SlidingLog
                && own.is_none_or(|((_, buckets), own)| buckets.can_serve(&own))
        };
        ensure!(seat.accounts.iter().zip(&limits).all(fits), "\"{name}\" cannot move to {rate}");
        for (index, (tier, limit)) in rule.tiers.iter().zip(limits).enumerate() {
            let entries = self.entries(&rule, index);
            let account =
                &mut self.rules.get_mut(name).expect("it was found above").accounts[index];
            let (own, batches) = (account.own.take(), mem::take(&mut account.batches));
            let moved = Account::new(&rule, tier, limit, |limit| {
                let (_, mut buckets) = own.expect("a rate does not change what a host counts");
                buckets.adapt(limit, entries, at);
                buckets
            });
            *account = Account { batches, ..moved };
        }
        Ok(())
    }

    /// A lowered quota hides what was spent beyond it, which a key that changes tier takes along.
    fn restore_rates(&mut self, at: Moment) {
        let rules = self.rules.values().map(|seat| seat.rule.clone());
        for rule in Vec::from_iter(rules.filter(|rule| rule.limit().adaptive.is_some())) {
            // Buckets can always serve the rate that they were loaded with.
            let _ = self.set_rate(&rule.name, rule.limit().rate, at);
        }
    }

    /// Saves the buckets whose debts can last `memory` nanoseconds or more.
    ///
    /// It takes the judge for a moment at a time, through `turn`, so requests may go on meanwhile.
    /// Loads may not.
    pub fn save(memory: u64, mut turn: impl FnMut(&mut dyn FnMut(&mut Self, Moment))) -> Saved {
        let (mut saved, mut identities) = (Saved::default(), Vec::new());
        turn(&mut |judge, _| {
            saved.all_disabled = judge.disabled;
            for Seat { rule, disabled, .. } in judge.rules.values() {
                identities.extend(rule.tiers.iter().map(|tier| Identity::of(rule, tier)));
                saved.disabled.extend(disabled.then(|| rule.name.clone()));
            }
        });
        for identity in identities {
            let (mut frozen, mut part, mut more) = (None, 0, true);
            while more {
                turn(&mut |judge, at| {
                    let buckets = judge.buckets(&identity).filter(|it| it.memory() >= memory);
                    more = buckets.is_some_and(|it| it.freeze(part, &mut frozen, at));
                });
                part += 1;
            }
            saved.buckets.extend(frozen.map(|frozen| (identity, frozen)));
        }
        saved
    }

    fn buckets(&mut self, identity: &Identity) -> Option<&mut Buckets> {
        let seat = self.rules.get_mut(&identity.rule)?;
        let place = seat.place_of(identity)?;
        seat.accounts[place].own.as_mut().map(|(_, buckets)| buckets)
    }

    fn entries(&self, rule: &RequestRule, tier: usize) -> usize {
        match rule.per {
            Holder::Total => 1,
            // With room enough that listed keys never crowd each other.
            Holder::Header(_) if tier > 0 => {
                (4 * rule.members.values().filter(|&&it| it == tier).count()).next_power_of_two()
            }
            _ => self.table_size.entries(Table::Sources) as usize,
        }
    }
}

impl Seat {
    fn place_of(&self, identity: &Identity) -> Option<usize> {
        self.rule.tiers.iter().position(|tier| Identity::of(&self.rule, tier) == *identity)
    }

    /// Whether what has been spent still counts in this tier of a new rule.
    fn goes_on_as(&self, rule: &RequestRule, tier: &Tier) -> bool {
        let Some(place) = self.place_of(&Identity::of(rule, tier)) else { return false };
        match &self.accounts[place] {
            Account { own: Some((_, buckets)), .. } if tier.limit.fleet.is_none() => {
                buckets.can_serve(&tier.limit)
            }
            Account { allowance, .. } => Gauge::new(&allowance.limit).carry(&tier.limit).is_some(),
        }
    }

    /// The listed keys that a new rule puts in another tier: that tier, and what each has spent.
    fn moves(&self, new: &RequestRule, now: u64) -> Vec<(Key, usize, u64)> {
        let old = &self.rule;
        let listed = old.members.keys().chain(new.members.keys()).filter(|_| old.per == new.per);
        let moved = listed.filter_map(|key| {
            let [from, to] = [&**old, new].map(|rule| rule.members.get(key).copied().unwrap_or(0));
            let (_, buckets) = self.accounts[from].own.as_ref()?;
            (old.tiers[from].name != new.tiers[to].name)
                .then(|| (*key, to, buckets.spent(*key, now)))
        });
        moved.collect()
    }
}

/// A bucket keeps its burst. A window keeps its length, and still holds the dearest request.
fn scaled(rule: &RequestRule, limit: &Limit, factor: f64) -> Limit {
    let Limit { mut rate, mut burst, .. } = *limit;
    match limit.algorithm {
        Algorithm::TokenBucket | Algorithm::LeakyBucket => {
            rate.period_ns = ((rate.period_ns as f64 / factor).round() as u64).max(1);
        }
        _ => {
            burst = ((burst as f64 * factor).round() as u64).max(rule.cost_of(None).into());
            rate.amount = burst;
        }
    }
    Limit { rate, burst, ..limit.clone() }
}
