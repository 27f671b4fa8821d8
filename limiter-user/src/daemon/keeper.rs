//! The thread that owns every write to the kernel.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Weak,
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::oneshot;
use tracing::{error, info, warn};

use super::{
    Options, Vitals, accountant::Accountant, activity::Activity, heap, policies::Policies,
    requests::Overview, source::Source, supervisor::Reloading,
};
use crate::{
    api::{Caller, Change},
    compile::Compiled,
    kernel::{self, Interface},
    live::{self, Operator},
    policy::{Bundle, Policy, printable},
    report::{Changed, Outcome, figures::counted},
};

/// How often the keeper looks around unasked.
const ROUND: Duration = Duration::from_secs(1);

pub enum Job {
    Change {
        change: Change,
        caller: Caller,
        reply: Option<oneshot::Sender<Result<Outcome>>>,
    },
    /// Some interface has changed. No more of these are posted until this is dropped.
    Interfaces(Arc<()>),
    /// What one of the daemon's tasks has [`ask`]ed for.
    Errand(Box<dyn FnOnce(&mut Keeper) + Send>),
    /// Leave the policy in force, and go.
    Stop,
}

/// Has the keeper do `work`, between its other jobs.
pub async fn ask<T: Send + 'static>(
    jobs: &Sender<Job>,
    work: impl FnOnce(&mut Keeper) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (reply, outcome) = oneshot::channel();
    let _ = jobs.send(Job::Errand(Box::new(|keeper| drop(reply.send(work(keeper))))));
    outcome.await.map_err(|_| anyhow::anyhow!("the daemon is stopping"))?
}

/// Posts interface events until they end. One job stands for all that come while it waits, or a
/// host that starts many containers would queue seconds of them ahead of a `ban`.
pub fn relay(mut next_event: impl FnMut() -> bool, jobs: &Sender<Job>) {
    let mut waiting = Weak::new();
    while next_event() {
        if waiting.strong_count() == 0 {
            let ticket = Arc::new(());
            waiting = Arc::downgrade(&ticket);
            let _ = jobs.send(Job::Interfaces(ticket));
        }
    }
}

pub struct Keeper {
    pub operator: Operator,
    pub policies: Policies,
    activity: Activity,
    accountant: Accountant,
    pub vitals: Arc<Vitals>,
    /// The interfaces that are known to be unguarded, and have been logged as such.
    unguarded: BTreeSet<String>,
}

impl Keeper {
    pub fn start(
        options: Options,
        vitals: Arc<Vitals>,
        source: Source,
        compiled: Compiled,
        bundle: Bundle,
    ) -> Result<Self> {
        let operator = Operator { pins: options.pins.clone(), store: options.store.clone() };
        let Policy { rules, requests } = &compiled.policy;
        let (rules, place) = match options.pins.is_none() {
            true => (requests.rules.len(), "on requests".into()),
            false => (
                rules.len(),
                format!("on {} in {} XDP", options.interfaces.join(", "), options.mode.name()),
            ),
        };
        let (rules, overview) = (counted(rules as u64, "rule"), Overview::of(&options));
        let manner = if options.shadow { ", in shadow: nothing is dropped" } else { "" };
        let caller = Caller::this_process();
        let (policies, outcome) = Policies::start(options, source, compiled, bundle, &caller)?;
        log(&operator.audited(outcome, &caller, None), &caller);
        // An earlier daemon may have made bans that it could not store.
        if let Some(Err(error)) = (!operator.pins.is_none()).then(|| operator.save_bans()) {
            warn!("{error:#}");
        }
        let status = overview.status()?;
        policies.options().endpoint.iter().for_each(|it| it.set_disabled(status.disabled));
        if status.disabled {
            warn!("all dropping is disabled; `limiter enable` turns it on");
        }
        info!("enforcing {rules} {place}{manner}");
        Ok(Self {
            accountant: Accountant::start(operator.pins.clone(), operator.store.clone()),
            operator,
            policies,
            activity: Activity::new(status.tally),
            vitals,
            unguarded: BTreeSet::new(),
        })
    }

    pub fn work(mut self, inbox: Receiver<Job>) -> Result<()> {
        let mut next_round = Instant::now() + ROUND;
        loop {
            let wait = next_round
                .saturating_duration_since(Instant::now())
                .min(self.policies.time_to_confirm().unwrap_or(ROUND));
            match inbox.recv_timeout(wait) {
                Ok(Job::Change { change, caller, reply }) => {
                    let detach = matches!(change, Change::Detach);
                    if detach {
                        self.accountant.settle();
                    }
                    let result = self.apply(change, &caller);
                    let done = detach && result.is_ok();
                    reply.map(|reply| reply.send(result));
                    if done {
                        return Ok(());
                    }
                }
                Ok(Job::Interfaces(waiting)) => {
                    drop(waiting);
                    self.guard_interfaces();
                }
                Ok(Job::Errand(work)) => work(&mut self),
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => {
                    match self.operator.pins.is_none() {
                        true => info!("stopping"),
                        false => {
                            self.accountant.settle();
                            info!("stopping; the policy stays in force until `limiter detach`")
                        }
                    }
                    return Ok(());
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if self.policies.time_to_confirm() == Some(Duration::ZERO) {
                self.go_back()?;
            }
            if Instant::now() >= next_round {
                next_round = Instant::now() + ROUND;
                self.look_around();
            }
        }
    }

    pub fn apply(&mut self, change: Change, caller: &Caller) -> Result<Outcome> {
        let _reloading =
            matches!(&change, Change::Reload(reload) if !reload.dry_run).then(Reloading::begin);
        let mut outcome = match change {
            Change::Reload(reload) if reload.dry_run => {
                return self.policies.reload(&reload, caller);
            }
            Change::Reload(reload) => match self.policies.reload(&reload, caller) {
                Ok(outcome) => self.operator.audited(outcome, caller, None),
                Err(failure) => {
                    self.vitals.reload_failures.fetch_add(1, Relaxed);
                    error!("the reload failed: {failure:#}");
                    return Err(failure);
                }
            },
            change => self.operate(change, caller)?,
        };
        if matches!(outcome.changed, Changed::Confirmed { .. }) {
            outcome.warnings.extend(self.policies.confirm());
        }
        log(&outcome, caller);
        Ok(outcome)
    }

    /// An error ends the daemon. The kernel has stopped dropping by then, of its own accord.
    fn go_back(&mut self) -> Result<()> {
        let (caller, reason) =
            (Caller::named("the daemon"), "the policy was not confirmed in time");
        warn!("{reason}; going back. Mend its file before the next start");
        match self.policies.go_back()? {
            Some(outcome) => log(&self.operator.audited(outcome, &caller, Some(reason)), &caller),
            None => {
                log(&self.operate(Change::Detach, &caller)?, &caller);
                anyhow::bail!("{reason} and there was none before it, so limiter has detached");
            }
        }
        Ok(())
    }

    fn look_around(&mut self) {
        heap::trim();
        self.policies.flush_kernel_log();
        if self.operator.store.take_failure() {
            // A failure here is noted in turn, and tried again next round.
            let _ = (self.operator.save_bans(), self.policies.save());
        }
        self.guard_interfaces();
        self.follow_kill_switch();
        self.ban_offenders();
        // Should this fail, the kernel has the next period already.
        let _ =
            self.operator.pins.live().and_then(|(live, _)| live.turn_calendars(kernel::moment()));
        if let Ok(status) = live::status(&self.operator.pins, true) {
            self.activity
                .observe(status.tally, Instant::now())
                .iter()
                .for_each(|line| info!("{line}"));
        }
    }

    fn guard_interfaces(&mut self) {
        let Options { interfaces, mode, pins, .. } = self.policies.options();
        for name in interfaces {
            match Interface::find(name).and_then(|interface| pins.reattach(&interface, *mode)) {
                Ok(reattached) if self.unguarded.remove(name) || reattached => {
                    info!("{name} is back, and guarded again")
                }
                Err(why) if self.unguarded.insert(name.clone()) => {
                    warn!("{name} is not guarded for now: {why:#}")
                }
                _ => {}
            }
        }
        for generation in pins.generations().unwrap_or_default() {
            for (name, there) in generation.follow_exits().unwrap_or_default() {
                match (printable(name), there) {
                    (name, true) => info!("packets are redirected to {name} again"),
                    (name, false) => {
                        warn!("{name} is gone, so packets are dropped, not redirected")
                    }
                }
            }
        }
    }
}

pub fn log(outcome: &Outcome, caller: &Caller) {
    info!("{}, by {}", outcome.changed.summary(), printable(&caller.name));
    outcome.warnings.iter().for_each(|warning| warn!("{warning}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_of_interface_events_is_one_job_and_the_next_event_another() {
        let (jobs, inbox) = std::sync::mpsc::channel();
        let mut events = 0;
        let next_event = || {
            events += 1;
            if events == 1000 {
                assert_eq!(inbox.try_iter().count(), 1);
            }
            events <= 1000
        };
        relay(next_event, &jobs);
        assert_eq!(inbox.try_iter().count(), 1);
    }
}
