//! Adjusts adaptive rates. Each limit has a task that reads its signals and tells the event loop.

use std::sync::mpsc::Sender;

use anyhow::Result;
use limiter_engine::compile::{LeaseTerms, Share};
use limiter_host::kernel;
use limiter_policy::{Adaptive, Limit, Policy, Rate, RuleName};
use limiter_requests::adaptive::{Controller, signal};
use tokio::{sync::watch, task::AbortHandle, time::sleep};
use tracing::{info, warn};

use super::event_loop::{self, Command, EventLoop};

/// The kernel goes back to the ceiling if a lowered rate is not renewed for this many intervals.
const LEASE_INTERVALS: u32 = 10;

/// A limit with an `adaptive` key, on packets or on requests.
#[derive(Clone, PartialEq)]
pub struct AdaptiveLimit {
    name: RuleName,
    ceiling: Rate,
    burst: u64,
    adaptive: Adaptive,
    for_requests: bool,
}

pub fn adaptive_limits(policy: &Policy) -> Vec<AdaptiveLimit> {
    let packets = policy.rules.iter().filter_map(|rule| Some((&rule.name, rule.limit()?, false)));
    let requests = policy.requests.rules.iter().map(|rule| (&rule.name, rule.limit(), true));
    let of = |(name, limit, for_requests): (&RuleName, &Limit, bool)| {
        let (name, adaptive) = (name.clone(), *limit.adaptive.clone()?);
        Some(AdaptiveLimit {
            name,
            ceiling: limit.rate,
            burst: limit.burst,
            adaptive,
            for_requests,
        })
    };
    packets.chain(requests).filter_map(of).collect()
}

/// Keeps one task running for each adaptive limit. A limit that a reload leaves unchanged keeps its
/// task, and so its controller's state.
pub async fn run(mut limits: watch::Receiver<Vec<AdaptiveLimit>>, commands: Sender<Command>) {
    let mut tasks = Vec::<(AdaptiveLimit, AbortHandle)>::new();
    loop {
        let wanted = limits.borrow_and_update().clone();
        tasks
            .extract_if(.., |(limit, _)| !wanted.contains(limit))
            .for_each(|(_, task)| task.abort());
        for limit in wanted {
            if tasks.iter().all(|(running, _)| *running != limit) {
                let task = tokio::spawn(limit.clone().adapt(commands.clone()));
                tasks.push((limit, task.abort_handle()));
            }
        }
        if limits.changed().await.is_err() {
            return;
        }
    }
}

impl AdaptiveLimit {
    async fn adapt(self, commands: Sender<Command>) {
        let (name, floor, ceiling) =
            (&self.name, self.adaptive.floor.per_second(), self.ceiling.per_second());
        // An earlier daemon or policy may have lowered the rate already.
        let limit = self.clone();
        let found = event_loop::ask(&commands, move |event_loop| limit.in_force(event_loop)).await;
        let mut rate = found.ok().flatten().unwrap_or(ceiling);
        let (mut controller, mut last_failure) = (Controller::new(floor, ceiling, rate), None);
        loop {
            let (before, mut failure) = (rate, None);
            match signal::read(&self.adaptive).await {
                Ok(reading) => {
                    controller.observe(reading.pressure);
                    if before == ceiling && controller.rate() < ceiling {
                        info!("\"{name}\" is lowering its rate: {}", reading.description);
                    }
                }
                Err(error) => {
                    (controller, failure) = (Controller::new(floor, ceiling, ceiling), Some(error));
                    sleep(self.adaptive.interval).await;
                }
            }
            rate = controller.rate();
            if before < ceiling && rate == ceiling {
                info!("\"{name}\" is back at its full rate");
            }
            if before.min(rate) < ceiling {
                let limit = self.clone();
                let set =
                    event_loop::ask(&commands, move |event_loop| limit.set(event_loop, rate)).await;
                failure = failure.or(set.err());
            }
            let failure = failure.map(|error| format!("{error:#}"));
            if let Some(failure) = failure.as_ref().filter(|&it| Some(it) != last_failure.as_ref())
            {
                warn!("\"{name}\" cannot adapt: {failure}");
            }
            last_failure = failure;
        }
    }

    /// Returns the lowered rate that the kernel is enforcing, if there is one.
    fn in_force(&self, event_loop: &EventLoop) -> Result<Option<f64>> {
        if self.for_requests {
            return Ok(None);
        }
        let terms = event_loop.kernel()?.live()?.0.terms(self.name.as_str())?;
        Ok(terms.filter(|terms| kernel::now() < terms.expiry).map(|terms| terms.share.per_second()))
    }

    /// Puts a rate in force: in the request limiter, or in the kernel as a lease that expires.
    fn set(&self, event_loop: &EventLoop, per_second: f64) -> Result<()> {
        // A reload may have removed this limit while the command was queued, and nothing would then
        // raise the rate again.
        if !event_loop.policies.adaptive_limits.borrow().contains(self) {
            return Ok(());
        }
        let endpoint = &event_loop.policies.options().endpoint;
        let slowdown = self.ceiling.per_second() / per_second;
        let rate =
            Rate { period_ns: (self.ceiling.period_ns as f64 * slowdown) as u64, ..self.ceiling };
        if self.for_requests {
            return endpoint.as_ref().map_or(Ok(()), |it| it.set_rate(&self.name, rate));
        }
        let (generation, now) = (event_loop.kernel()?.live()?.0, kernel::now());
        let terms = LeaseTerms {
            share: Share::of(rate, self.burst),
            asked: now,
            expiry: now + (LEASE_INTERVALS * self.adaptive.interval).as_nanos() as u64,
            fallback: Some(Share::of(self.ceiling, self.burst)),
        };
        generation.lease(self.name.as_str(), &terms, now)
    }
}
