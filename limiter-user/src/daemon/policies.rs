//! Which policy is in force, which awaits confirmation, and which to go back to.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::{
    Options,
    kernel_half::{Candidate, KernelHalf, Loaded},
    overview::Vitals,
    requests,
    source::Source,
    steering::{Steered, steered},
    trial::{self, Lapsed, Trial},
};
use crate::{
    api::{Caller, Reload},
    compile::{Compiled, advise, digest},
    kernel,
    policy::Bundle,
    report::{Changed, Outcome, Reloaded},
    store::History,
};

pub struct Policies {
    options: Options,
    vitals: Arc<Vitals>,
    pub source: Source,
    /// `None` without an interface.
    pub kernel: Option<KernelHalf>,
    /// Confirmed ones only. Held in memory too, so that going back needs no disk.
    history: History,
    /// Whether a confirmed policy has been in force since the interfaces were last bare.
    has_fallback: bool,
    /// The policy in force, while it awaits confirmation.
    on_trial: Option<Trial>,
    lapsed: Lapsed,
    /// Only `--shadow` makes the policy in force safe, so it must not pass for a proven one later.
    pub harmful: bool,
    /// Of the policy in force.
    digest: u64,
    /// Its adaptive limits.
    pub steered: watch::Sender<Vec<Steered>>,
}

impl Policies {
    pub fn start(
        options: Options,
        vitals: Arc<Vitals>,
        source: Source,
        compiled: Compiled,
        bundle: Bundle,
        caller: &Caller,
    ) -> Result<(Self, Outcome)> {
        let kernel = options.xdp.as_ref().map(|xdp| KernelHalf::open(xdp, &options)).transpose()?;
        let adopted = kernel.as_ref().map_or(Ok(None), KernelHalf::adopted)?;
        let Options { force, confirm_within, table_size, .. } = options;
        let reload = Reload { force, confirm_within, ..Reload::default() };
        let (history, lost) = options.store.history();
        let mut policies = Self {
            options,
            vitals,
            source,
            kernel,
            history,
            has_fallback: adopted.as_ref().is_some_and(|adopted| adopted.has_fallback),
            on_trial: None,
            lapsed: Lapsed::default(),
            harmful: false,
            digest: 0,
            steered: Default::default(),
        };
        let mut outcome = policies.load(&compiled, bundle, &reload, caller)?;
        outcome.warnings.extend(lost);
        if adopted.zip(table_size).is_some_and(|(adopted, asked)| adopted.table_size != asked) {
            outcome.warnings.push("the adopted tables keep their size; --table-size takes effect after `limiter detach`".into());
        }
        Ok((policies, outcome))
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn reload(&mut self, reload: &Reload, caller: &Caller) -> Result<Outcome> {
        let (compiled, bundle) = match reload.previous {
            true => {
                let live = self.digest;
                let other = self.history.iter().find(|bundle| digest::of_bundle(bundle) != live);
                let bundle = other.context("there is no previous policy to go back to")?.clone();
                (self.source.compile(&bundle)?, bundle)
            }
            false => self.source.read(reload.policy.as_deref())?,
        };
        self.lapsed.check(trial::digests(&compiled), reload)?;
        self.load(&compiled, bundle, reload, caller)
    }

    /// Loads the policy in force once more, for the sake of what the source adds to it.
    pub fn load_again(&mut self, caller: &Caller) -> Result<Outcome> {
        let on_trial = self.on_trial.as_ref().map(|trial| &trial.bundle);
        let (compiled, bundle) = match on_trial.or(self.history.latest().filter(|_| !self.harmful))
        {
            Some(bundle) => (self.source.compile(bundle)?, bundle.clone()),
            None => self.source.read(None)?,
        };
        let reload = Reload { force: !self.harmful, ..Reload::default() };
        self.load(&compiled, bundle, &reload, caller)
    }

    pub fn load(
        &mut self,
        compiled: &Compiled,
        bundle: Bundle,
        reload: &Reload,
        caller: &Caller,
    ) -> Result<Outcome> {
        let mut warnings = Vec::from_iter(advise(compiled).iter().map(ToString::to_string));
        let Loaded { mut reloaded, deadline, harmful } = match &mut self.kernel {
            Some(kernel) => {
                let proven = self.history.latest().map(digest::of_bundle) == Some(compiled.digest)
                    || self.source.has_proven(compiled);
                let (file_name, has_fallback) = (&*bundle.file_name, self.has_fallback);
                let candidate =
                    Candidate { compiled, file_name, reload, caller, proven, has_fallback };
                kernel.load(&candidate, &mut warnings)?
            }
            None => self.load_unpinned(&bundle, reload),
        };
        if reloaded.applied {
            (self.digest, self.harmful) = (compiled.digest, harmful);
            self.vitals.policy_version.store(reloaded.policy_version, Relaxed);
            self.vitals.deadline.store(deadline.unwrap_or(0), Relaxed);
            self.source.note_in_force(compiled);
            self.steered.send_replace(steered(&compiled.policy));
            let digests = trial::digests(compiled);
            self.lapsed.remove(digests);
            self.on_trial = Some(Trial { bundle, digests, deadline: deadline.unwrap_or(0) });
            if deadline.is_none() {
                warnings.extend(self.confirm());
            }
            reloaded.confirm_within = self.time_to_confirm().map(|time| time.as_secs_f64());
        }
        warnings.extend(requests::idle_parts(&self.options, &compiled.policy));
        if let Some(endpoint) = &self.options.endpoint {
            requests::load(endpoint, &compiled.policy, &mut reloaded);
        }
        Ok(Outcome { changed: Changed::Reloaded(reloaded), warnings })
    }

    /// It lists no changes: those of the request rules are all that there will be.
    fn load_unpinned(&self, bundle: &Bundle, reload: &Reload) -> Loaded {
        let same = self.on_trial.as_ref().filter(|trial| trial.bundle.text == bundle.text);
        Loaded {
            reloaded: Reloaded {
                applied: !reload.dry_run,
                policy_version: self.vitals.policy_version.load(Relaxed) + 1,
                changes: Vec::new(),
                unchanged: 0,
                confirm_within: None,
            },
            deadline: trial::deadline(reload, same.map(|trial| trial.deadline)),
            harmful: false,
        }
    }

    /// Makes the policy on trial one to go back to. Returns a warning if that cannot be stored.
    pub fn confirm(&mut self) -> Option<String> {
        self.vitals.deadline.store(0, Relaxed);
        let Trial { bundle, .. } = self.on_trial.take().filter(|_| !self.harmful)?;
        self.has_fallback = true;
        let error = self.history.record(bundle).then(|| self.save())?.err()?;
        Some(format!("`reload --previous` will not outlast this daemon: {error:#}"))
    }

    pub fn save(&self) -> Result<()> {
        self.options.store.save_history(&self.history)
    }

    pub fn time_to_confirm(&self) -> Option<Duration> {
        let deadline = self.on_trial.as_ref()?.deadline;
        Some(Duration::from_nanos(deadline.saturating_sub(kernel::now())))
    }

    /// Loads the last confirmed policy. `None` if the interfaces were bare before this one.
    pub fn go_back(&mut self) -> Result<Option<Outcome>> {
        self.on_trial.iter().for_each(|trial| self.lapsed.add(trial.digests));
        let Some(bundle) = self.history.latest().filter(|_| self.has_fallback).cloned() else {
            return Ok(None);
        };
        let compiled = self.source.compile(&bundle)?;
        let reload = Reload { force: true, previous: true, ..Reload::default() };
        self.load(&compiled, bundle, &reload, &Caller::named("the daemon")).map(Some)
    }
}
