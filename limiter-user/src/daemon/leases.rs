//! The task that measures a host's demand and keeps it in leases.
//!
//! It goes on asking while the keeper is busy, so a lease is fresh when a long reload ends.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use limiter_common::layout::Count;
use limiter_engine::compile::{BudgetId, Share};
use limiter_fleet::{
    budget::Uplink,
    lease::{Demand, Fallbacks, Intake, Tenure},
};
use limiter_host::{
    kernel::{self, Pins, State},
    live::fleet_limits,
};
use limiter_policy::Unit;
use tokio::{
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};
use tracing::{debug, error, info, warn};

use super::member::Member;

const SAMPLE: Duration = Duration::from_millis(250);
/// How long a host may go without a first lease before that is worth a warning.
const PATIENCE_NS: u64 = 5_000_000_000;

pub async fn keep_leased(mut member: Member, pins: Pins) {
    let stored = member.ask(|keeper| Ok(keeper.tenancy()?.stored()));
    let Ok(mut stored) = stored.await else { return };
    let mut uplink = Uplink::new(member.etcd.clone(), member.name.clone());
    let (mut counters, mut demand, mut log) = (Counters::default(), Demand::new(), Log::default());
    // The keeper has at most one lease in hand, and of those that come meanwhile the last counts.
    let (mut enforcing, mut waiting) = (JoinSet::new(), None);
    let mut samples = interval(SAMPLE);
    samples.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Ok(()) = member.version.changed() => {
                counters.state = None;
                samples.reset_immediately();
            }
            _ = samples.tick() => {
                match counters.read(&pins) {
                    Ok(read) => demand = read,
                    Err(error) => debug!("cannot measure demand: {error:#}"),
                }
                log.observe(&demand);
            }
            tenure = uplink.next() => waiting = tenure.or(waiting),
            Some(Ok(enforced)) = enforcing.join_next() => match enforced {
                Ok((tenure, now_stored)) => {
                    (log.tenure, stored) = (Tenure::clone(&tenure), now_stored);
                    uplink.enforced(tenure);
                }
                Err(error) => error!("{error:#}"),
            },
        }
        if let Some(tenure) = waiting.take_if(|_| enforcing.is_empty()) {
            enforcing.spawn(enforce(member.clone(), tenure));
        }
        // A fleet that shares only its policy needs no allocator.
        if !(demand.is_empty() && stored.is_empty()) {
            uplink.report(&demand, &stored);
        }
    }
}

async fn enforce(member: Member, tenure: Tenure) -> Result<(Tenure, Fallbacks)> {
    let enforced = member.ask(|keeper| {
        let (generation, _) = keeper.kernel()?.live()?;
        let tenancy = keeper.tenancy()?;
        tenancy.take(tenure.clone(), &generation)?;
        Ok((tenure, tenancy.stored()))
    });
    enforced.await.context("cannot put a lease in force")
}

#[derive(Default)]
struct Counters {
    /// `None` until the policy in force has been looked at.
    state: Option<State>,
    limits: BTreeMap<BudgetId, Counted>,
}

struct Counted {
    slot: u32,
    cost: u64,
    intake: Intake,
}

impl Counters {
    fn read(&mut self, pins: &Pins) -> Result<Demand> {
        let state = match self.state.take() {
            Some(state) => state,
            None => self.open(pins)?,
        };
        let (state, now) = (self.state.insert(state), kernel::now());
        let demand = |(id, Counted { slot, cost, intake }): (&BudgetId, &mut _)| {
            let counts = state.counts(*slot);
            let tokens = |count: Count| match id.unit() {
                Unit::Packets => count.packets.saturating_mul(*cost),
                Unit::Bytes => count.bytes.saturating_mul(*cost),
            };
            let refused = tokens(counts.dropped).saturating_add(tokens(counts.would_drop));
            (id.clone(), intake.read(now, tokens(counts.admitted), refused))
        };
        Ok(self.limits.iter_mut().map(demand).collect())
    }

    /// A limit that goes on counting as it did keeps its readings, or a reload would lose its share.
    fn open(&mut self, pins: &Pins) -> Result<State> {
        let (generation, state) = pins.live()?;
        let mut earlier = std::mem::take(&mut self.limits);
        for limit in fleet_limits(&generation.manifest) {
            let (slot, cost) = (limit.rule.slot, u64::from(limit.gauge.cost));
            let kept = earlier.remove(&limit.id).filter(|it| (it.slot, it.cost) == (slot, cost));
            let (rate, packet) =
                (Share::of(limit.gauge.rate, 0).rate, limit.id.unit().least_burst());
            let new = || Counted { slot, cost, intake: Intake::new(rate, packet * cost) };
            self.limits.insert(limit.id, kept.unwrap_or_else(new));
        }
        Ok(state)
    }
}

/// Says when a limit gains a lease, and when it is without one.
#[derive(Default)]
struct Log {
    tenure: Tenure,
    /// When each limit was first seen, and whether it was last said to have a lease.
    limits: BTreeMap<BudgetId, (u64, Option<bool>)>,
}

impl Log {
    fn observe(&mut self, demand: &Demand) {
        let (now, Tenure { expiry, grants, serial, policy, .. }) = (kernel::now(), &self.tenure);
        self.limits.retain(|id, _| demand.contains_key(id));
        for id in demand.keys() {
            let (since, said) = self.limits.entry(id.clone()).or_insert((now, None));
            let leased = now < *expiry && grants.contains_key(id);
            let early = !leased && said.is_none() && now < *since + PATIENCE_NS;
            if early || said.replace(leased) == Some(leased) {
                continue;
            }
            let limit = id.limit();
            if leased {
                info!(
                    "\"{limit}\" has a lease under version {policy}, from epoch {}",
                    serial.epoch
                );
            } else if now < *expiry {
                warn!("\"{limit}\" is on its fallback: no policy that is published has its budget");
            } else {
                warn!(
                    "\"{limit}\" is on its fallback: the store or `limiter control` does not answer"
                );
            }
        }
    }
}
