//! Which policy is in force, which awaits confirmation, and which to go back to.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use limiter_engine::{
    compile::{Compiled, advise, digest},
    report::{Changed, Outcome, Reloaded},
};
use limiter_host::{
    api::{Caller, Reload},
    kernel,
    store::{Digests, History, Unconfirmed},
};
use limiter_policy::{Bundle, printable};
use tokio::sync::watch;

use super::{
    Options,
    kernel_half::{Candidate, KernelHalf, Loaded},
    overview::Vitals,
    requests,
    source::Source,
    steering::{Steered, steered},
    trial::{self, NEVER_CONFIRMED, REMEDY, Standing, Trial},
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
    unconfirmed: Unconfirmed,
    /// Only `--shadow` makes the policy in force safe, so it must not pass for a proven one later.
    pub harmful: bool,
    /// Of the policy in force.
    digest: u64,
    /// Its adaptive limits.
    pub steered: watch::Sender<Vec<Steered>>,
}

impl Policies {
    /// With the policy that it has put in force, which need not be the one given.
    pub fn start(
        options: Options,
        vitals: Arc<Vitals>,
        source: Source,
        mut compiled: Compiled,
        mut bundle: Bundle,
        caller: &Caller,
    ) -> Result<(Self, Compiled, Outcome)> {
        let kernel = options.xdp.as_ref().map(|xdp| KernelHalf::open(xdp, &options)).transpose()?;
        let adopted = kernel.as_ref().map_or(Ok(None), KernelHalf::adopted)?;
        let Options { force, confirm_within, table_size, .. } = options;
        let mut reload = Reload { force, confirm_within, ..Reload::default() };
        let (history, mut warnings) = (options.store.history(), Vec::new());
        let unconfirmed = options.store.unconfirmed();
        let unconfirmed =
            unconfirmed.map_err(|error| warnings.push(format!("{error:#}"))).unwrap_or_default();
        let mut policies = Self {
            options,
            vitals,
            source,
            kernel,
            history,
            has_fallback: adopted.as_ref().is_some_and(|adopted| adopted.has_fallback),
            on_trial: None,
            unconfirmed,
            harmful: false,
            digest: 0,
            steered: Default::default(),
        };
        if policies.slips_in(&compiled, &reload)? && !policies.source.has_proven(&compiled) {
            let what = format!("{} {NEVER_CONFIRMED}", printable(&bundle.file_name));
            let is_fallback =
                |it: &&Bundle| Some(digest::of_bundle(it)) == policies.unconfirmed.fallback;
            let fallback = policies.history.iter().find(is_fallback).cloned();
            bundle = fallback.with_context(|| format!("{what}; {REMEDY}"))?;
            (compiled, reload) = (policies.source.compile(&bundle)?, going_back());
            warnings.push(format!("{what}, so the last confirmed policy is in force; {REMEDY}"));
        }
        let mut outcome = policies.load(&compiled, bundle, &reload, caller)?;
        outcome.warnings.extend(warnings);
        if adopted.zip(table_size).is_some_and(|(adopted, asked)| adopted.table_size != asked) {
            outcome.warnings.push("the adopted tables keep their size; --table-size takes effect after `limiter detach`".into());
        }
        Ok((policies, compiled, outcome))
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
        let slips_in = self.slips_in(&compiled, reload)?;
        ensure!(
            !slips_in || reload.dry_run,
            "this policy {NEVER_CONFIRMED}, so nothing was changed; {REMEDY}"
        );
        let mut outcome = self.load(&compiled, bundle, reload, caller)?;
        let refusal = || format!("this policy {NEVER_CONFIRMED}, so `reload` refuses it; {REMEDY}");
        outcome.warnings.extend(slips_in.then(refusal));
        Ok(outcome)
    }

    /// Whether a policy that failed its trial would come into force for good, unasked.
    fn slips_in(&self, compiled: &Compiled, reload: &Reload) -> Result<bool> {
        let meant = reload.confirm_within.is_some() || reload.force || reload.previous;
        Ok(!(meant || self.options.shadow)
            && self.unconfirmed.holds(trial::digests(compiled))
            && self.standing(compiled)? == Standing::New)
    }

    fn standing(&self, compiled: &Compiled) -> Result<Standing> {
        let same = self.on_trial.as_ref().filter(|it| it.digests.text == compiled.text_digest);
        match &self.kernel {
            Some(kernel) => kernel.standing(compiled),
            None => Ok(same.map_or(Standing::New, |trial| Standing::OnTrial(trial.deadline))),
        }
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
        let deadline = self.standing(compiled)?.deadline(reload);
        let Loaded { mut reloaded, harmful } = match &mut self.kernel {
            Some(kernel) => {
                let proven = self.history.latest().map(digest::of_bundle) == Some(compiled.digest)
                    || self.source.has_proven(compiled);
                let (file_name, has_fallback) = (&*bundle.file_name, self.has_fallback);
                let candidate = Candidate {
                    compiled,
                    file_name,
                    reload,
                    caller,
                    proven,
                    has_fallback,
                    deadline,
                };
                kernel.load(&candidate, &mut warnings)?
            }
            None => self.load_unpinned(reload),
        };
        if reloaded.applied {
            (self.digest, self.harmful) = (compiled.digest, harmful);
            self.vitals.policy_version.store(reloaded.policy_version, Relaxed);
            self.vitals.deadline.store(deadline.unwrap_or(0), Relaxed);
            self.source.note_in_force(compiled);
            self.steered.send_replace(steered(&compiled.policy));
            let digests = trial::digests(compiled);
            self.on_trial = Some(Trial { bundle, digests, deadline: deadline.unwrap_or(0) });
            match deadline {
                None => warnings.extend(self.confirm()),
                Some(_) => {
                    let fallback = self.fallback().map(|bundle| Digests {
                        text: digest::of_text(&bundle.text),
                        whole: digest::of_bundle(bundle),
                    });
                    warnings.extend(self.note(|it| it.add(digests, fallback)));
                }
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
    fn load_unpinned(&self, reload: &Reload) -> Loaded {
        Loaded {
            reloaded: Reloaded {
                applied: !reload.dry_run,
                policy_version: self.vitals.policy_version.load(Relaxed) + 1,
                changes: Vec::new(),
                unchanged: 0,
                confirm_within: None,
            },
            harmful: false,
        }
    }

    /// Makes the policy on trial one to go back to. Returns a warning if that cannot be stored.
    pub fn confirm(&mut self) -> Option<String> {
        self.vitals.deadline.store(0, Relaxed);
        let Trial { bundle, digests, .. } = self.on_trial.take().filter(|_| !self.harmful)?;
        self.has_fallback = true;
        let saved =
            self.history.record(bundle).then(|| self.options.store.save_history(&self.history));
        let noted = self.note(|it| it.confirm(digests));
        let unsaved =
            |error| format!("`reload --previous` will not outlast this daemon: {error:#}");
        saved.and_then(Result::err).map(unsaved).or(noted)
    }

    /// A policy in shadow drops nothing, so its trial shows nothing either way.
    fn note(&mut self, change: impl FnOnce(&mut Unconfirmed)) -> Option<String> {
        let before = (!self.options.shadow).then(|| self.unconfirmed.clone())?;
        change(&mut self.unconfirmed);
        let save = || self.options.store.save_unconfirmed(&self.unconfirmed);
        let error = (self.unconfirmed != before).then(save)?.err()?;
        Some(format!("after a reboot, which policies were confirmed will not be known: {error:#}"))
    }

    pub fn save(&self) -> Result<()> {
        self.options.store.save_history(&self.history)?;
        self.options.store.save_unconfirmed(&self.unconfirmed)
    }

    fn fallback(&self) -> Option<&Bundle> {
        self.history.latest().filter(|_| self.has_fallback)
    }

    pub fn time_to_confirm(&self) -> Option<Duration> {
        let deadline = self.on_trial.as_ref()?.deadline;
        Some(Duration::from_nanos(deadline.saturating_sub(kernel::now())))
    }

    /// Loads the last confirmed policy. `None` if the interfaces were bare before this one.
    pub fn go_back(&mut self) -> Result<Option<Outcome>> {
        let Some(bundle) = self.fallback().cloned() else { return Ok(None) };
        let compiled = self.source.compile(&bundle)?;
        self.load(&compiled, bundle, &going_back(), &Caller::named("the daemon")).map(Some)
    }
}

fn going_back() -> Reload {
    Reload { force: true, previous: true, ..Reload::default() }
}
