//! The thread that owns every write to the kernel.

use std::{
    sync::{
        Arc, Weak,
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use limiter_engine::{
    compile::Compiled,
    report::{Changed, Outcome, figures::counted},
};
use limiter_host::{
    api::{Caller, Change, NO_INTERFACE},
    store::Store,
};
use limiter_policy::{Bundle, Policy, printable};
use tokio::sync::oneshot;
use tracing::{error, info, warn};

use super::{
    Options, Xdp, heap, kernel_half::KernelHalf, overview::Overview, policies::Policies,
    source::Source, supervisor::Reloading, tenancy::Tenancy,
};

/// How often the keeper looks around unasked.
const ROUND: Duration = Duration::from_secs(1);
/// Why a job got no reply.
pub const STOPPING: &str = "the daemon is stopping";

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
    outcome.await.ok().context(STOPPING)?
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
    pub policies: Policies,
    pub overview: Overview,
}

impl Keeper {
    pub fn start(
        options: Options,
        source: Source,
        compiled: Compiled,
        bundle: Bundle,
    ) -> Result<Self> {
        let (overview, caller) = (Overview::new(&options), Caller::this_process());
        let (policies, compiled, outcome) =
            Policies::start(options, overview.vitals.clone(), source, compiled, bundle, &caller)?;
        let enforced = describe(policies.options(), &compiled.policy);
        drop(compiled);
        let mut keeper = Self { policies, overview };
        keeper.record(outcome, &caller, None);
        let status = keeper.overview.status()?;
        if let Some(kernel) = &mut keeper.policies.kernel {
            kernel.take_over(status.tally);
        }
        keeper.disable_requests(status.disabled);
        if status.disabled {
            warn!("all dropping is disabled; `limiter enable` turns it on");
        }
        // Loading has freed megabytes, among them the kernel's BTF, which aya always parses.
        heap::trim();
        info!("enforcing {enforced}");
        Ok(keeper)
    }

    pub fn store(&self) -> &Store {
        &self.policies.options().store
    }

    pub fn kernel(&self) -> Result<&KernelHalf> {
        self.policies.kernel.as_ref().context(NO_INTERFACE)
    }

    pub fn tenancy(&mut self) -> Result<&mut Tenancy> {
        let kernel = self.policies.kernel.as_mut().context(NO_INTERFACE)?;
        kernel.tenancy.as_mut().context("this host is in no fleet")
    }

    /// Writes a change that nobody waits to hear of to the audit log, and to the daemon's own.
    pub fn record(&self, outcome: Outcome, caller: &Caller, reason: Option<&str>) {
        log(&self.store().audited(outcome, &caller.name, reason), caller);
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
                    let result = self.apply(change, &caller);
                    let done = detach && result.is_ok();
                    reply.map(|reply| reply.send(result));
                    if done {
                        return Ok(());
                    }
                }
                Ok(Job::Interfaces(waiting)) => {
                    drop(waiting);
                    self.policies.kernel.iter_mut().for_each(KernelHalf::follow_interfaces);
                }
                Ok(Job::Errand(work)) => work(&mut self),
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => {
                    match &self.policies.kernel {
                        None => info!("stopping"),
                        Some(kernel) => {
                            kernel.save_quotas();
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
                Ok(outcome) => self.store().audited(outcome, &caller.name, None),
                Err(failure) => {
                    self.overview.vitals.reload_failures.fetch_add(1, Relaxed);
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
        warn!("{reason}; going back");
        match self.policies.go_back()? {
            Some(outcome) => self.record(outcome, &caller, Some(reason)),
            None => {
                log(&self.operate(Change::Detach, &caller)?, &caller);
                anyhow::bail!("{reason} and there was none before it, so limiter has detached");
            }
        }
        Ok(())
    }

    fn look_around(&mut self) {
        heap::trim();
        if self.store().take_failure() {
            // A failure here is noted in turn, and tried again next round.
            let _ = self.kernel().and_then(|kernel| kernel.operator.save_bans());
            let _ = self.policies.save();
        }
        // The kill switch can be thrown behind the daemon's back.
        if let Some(Ok(disabled)) = self.policies.kernel.as_mut().map(KernelHalf::make_round) {
            self.disable_requests(disabled);
        }
        self.ban_offenders();
    }
}

fn describe(options: &Options, Policy { rules, requests }: &Policy) -> String {
    let (rules, place) = match &options.xdp {
        None => (requests.rules.len(), "on requests".into()),
        Some(Xdp { interfaces, mode, .. }) => {
            (rules.len(), format!("on {} in {} XDP", interfaces.join(", "), mode.name()))
        }
    };
    let manner = if options.shadow { ", in shadow: nothing is dropped" } else { "" };
    format!("{} {place}{manner}", counted(rules as u64, "rule"))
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
