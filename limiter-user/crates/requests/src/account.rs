//! One tier of one rule: where its claims are paid from.

use std::sync::Arc;

use limiter_engine::compile::Moment;
use limiter_policy::{
    Fallback, Limit,
    request::{RequestRule, Tier},
};

use super::{
    batches::{Batches, Grant},
    buckets::Buckets,
    decision::{Allowance, Claim, Purse, Room, Standing},
};

pub struct Account {
    pub allowance: Arc<Allowance>,
    /// What this host counts by itself: the allowance, or its fallback if it is the fleet's.
    pub own: Option<(Arc<Allowance>, Buckets)>,
    pub batches: Batches,
}

/// The limit that a host keeps by itself for `limit`, if there is one.
pub fn own_limit(rule: &RequestRule, limit: &Limit) -> Option<Limit> {
    match limit.fleet {
        None => Some(limit.clone()),
        Some(Fallback::Rate(rate, burst)) => {
            Some(Limit::new(rate, burst.max(rule.cost_of(None).into())))
        }
        Some(Fallback::Open | Fallback::Closed) => None,
    }
}

impl Account {
    /// `buckets` makes or finds those for a limit.
    pub fn new(
        rule: &RequestRule,
        tier: &Tier,
        limit: Limit,
        buckets: impl FnOnce(&Limit) -> Buckets,
    ) -> Self {
        let own = own_limit(rule, &limit).map(|own| {
            let buckets = buckets(&own);
            (Allowance::new(&rule.name, tier, own), buckets)
        });
        let allowance = Allowance::new(&rule.name, tier, limit);
        Self { allowance, own, batches: Batches::default() }
    }

    fn buckets_for(&mut self, claim: &Claim) -> Option<&mut Buckets> {
        let pays_here = matches!(claim.purse, Purse::Buckets | Purse::Fallback);
        self.own.as_mut().map(|(_, buckets)| buckets).filter(|_| pays_here)
    }

    /// Finds out all that this host can about a new claim.
    pub fn consider(&mut self, claim: &mut Claim, at: Moment) {
        if self.allowance.limit.fleet.is_none() {
            return self.consider_own(claim, at);
        }
        claim.purse = Purse::Store(claim.bid.cost);
        if let Some((room, standing)) = self.batches.take(claim.bid, at.now) {
            (claim.room, claim.standing, claim.purse) = (room, Some(standing), Purse::Batch);
        }
    }

    fn consider_own(&mut self, claim: &mut Claim, at: Moment) {
        if let Some(buckets) = self.buckets_for(claim) {
            buckets.turn(at);
            claim.room = buckets.consider(claim.bid, at.now);
        }
    }

    /// Keeps the claim's room while the store is asked, or settles what to ask it for.
    pub fn suspend(&mut self, claim: &mut Claim, now: u64) {
        match (claim.room, claim.rule.batch) {
            (Room::Unknown, Some(most)) => {
                claim.purse = Purse::Store(self.batches.order(claim.bid, most.into(), now));
            }
            (Room::After(_), _) => {
                self.buckets_for(claim).into_iter().for_each(|it| it.hold(claim.bid))
            }
            _ => {}
        }
    }

    /// Undoes [`suspend`](Self::suspend). `grant` is the store's answer to this claim, if any.
    pub fn resume(&mut self, claim: &mut Claim, grant: Option<Grant>, at: Moment) {
        let Some(ordered) = claim.wants() else {
            if let (Room::After(_), Some(buckets)) = (claim.room, self.buckets_for(claim)) {
                buckets.release(claim.bid);
                self.consider_own(claim, at);
            }
            return;
        };
        let answer = grant.map(|grant| (grant, claim.rule.batch.is_some()));
        let in_hand = self.batches.receive(claim.bid, ordered, answer, at.now);
        if let Some(Grant { room, tokens, standing }) = grant {
            claim.room = room;
            claim.leaves(standing, tokens);
            claim.standing = Some(Standing { remaining: standing.remaining + in_hand, ..standing });
            return;
        }
        claim.purse = Purse::Fallback;
        match (&self.own, self.allowance.limit.fleet) {
            (Some((allowance, _)), _) => {
                (claim.allowance, claim.bid.patience) = (allowance.clone(), 0);
                self.consider_own(claim, at);
            }
            (None, Some(Fallback::Open)) => claim.room = Room::After(0),
            (None, _) => claim.room = Room::Closed,
        }
    }

    /// Pays the claim if its request `passes`, and otherwise leaves all as it was before.
    pub fn settle(&mut self, claim: &mut Claim, passes: bool, now: u64) {
        let (bid, has_room) = (claim.bid, matches!(claim.room, Room::After(_)));
        if let Some(buckets) = self.buckets_for(claim) {
            let paid = if passes && has_room { bid.cost } else { 0 };
            if paid > 0 {
                buckets.pay(bid, now);
            }
            claim.leaves(buckets.standing(bid.key, now), paid);
        } else if claim.purse == Purse::Batch && has_room && !passes {
            self.batches.give_back(bid);
            claim.standing.iter_mut().for_each(|standing| standing.remaining += bid.cost);
        }
    }
}
