//! Which policy is in force, which awaits confirmation, and which to go back to.

mod unpinned;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use limiter_common::layout::Switches;
use tokio::sync::watch;

use super::{
    Options, requests,
    source::Source,
    steering::{Steered, steered},
    tenancy::Tenancy,
};
use crate::{
    api::{Caller, Reload},
    compile::{Bans, Compiled, Manifest, Usages, advise, digest},
    doctor, guard,
    kernel::{self, Interface, KernelLog, Settings},
    policy::{Bundle, printable},
    report::{Changed, Health, Outcome, Reloaded},
    store::History,
};

pub struct Policies {
    options: Options,
    pub source: Source,
    /// In a fleet.
    tenancy: Option<Tenancy>,
    /// Confirmed ones only. Held in memory too, so that going back needs no disk.
    history: History,
    /// Whether a confirmed policy has been in force since the interfaces were last bare.
    has_fallback: bool,
    /// The policy in force, and its deadline, while it awaits confirmation.
    on_trial: Option<(Bundle, u64)>,
    /// Only `--shadow` makes the policy in force safe, so it must not pass for a proven one later.
    pub harmful: bool,
    log: Option<KernelLog>,
    /// Of the policy in force.
    digest: u64,
    /// Its adaptive limits.
    pub steered: watch::Sender<Vec<Steered>>,
}

impl Policies {
    pub fn start(
        options: Options,
        source: Source,
        compiled: Compiled,
        bundle: Bundle,
        caller: &Caller,
    ) -> Result<(Self, Outcome)> {
        let adopted =
            if options.pins.generations()?.is_empty() { None } else { options.pins.live().ok() };
        let switches = adopted.as_ref().map(|(generation, _)| generation.switches()).transpose()?;
        // A policy in shadow has never been enforced, so it is nothing to go back to.
        let has_fallback = switches.is_some_and(|switches| {
            switches.off & Switches::SHADOW == 0
                && (switches.off & Switches::UNCONFIRMED == 0 || switches.fallback != 0)
        });
        let adopted = adopted.map(|(generation, _)| generation.manifest);
        let reload = Reload {
            force: options.force,
            confirm_within: options.confirm_within,
            ..Reload::default()
        };
        let bans = options.store.bans()?;
        let (history, lost) = options.store.history();
        let tenancy =
            options.fleet.as_ref().map(|fleet| Tenancy::open(&options.store, &fleet.name));
        let mut policies = Self {
            tenancy,
            options,
            source,
            history,
            has_fallback,
            on_trial: None,
            harmful: false,
            log: None,
            digest: 0,
            steered: Default::default(),
        };
        let mut outcome = policies.load(&compiled, bundle, &reload, bans, caller)?;
        outcome.warnings.extend(lost);
        if adopted
            .zip(policies.options.table_size)
            .is_some_and(|(adopted, asked)| adopted.table_size != asked)
        {
            outcome.warnings.push("the adopted tables keep their size; --table-size takes effect after `limiter detach`".into());
        }
        Ok((policies, outcome))
    }

    pub fn tenancy(&mut self) -> Result<&mut Tenancy> {
        self.tenancy.as_mut().context("this host is in no fleet")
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
        self.load(&compiled, bundle, reload, Bans::default(), caller)
    }

    /// Loads the policy in force once more, for the sake of what the source adds to it.
    pub fn load_again(&mut self, caller: &Caller) -> Result<Outcome> {
        let on_trial = self.on_trial.as_ref().map(|(bundle, _)| bundle);
        let (compiled, bundle) = match on_trial.or(self.history.latest().filter(|_| !self.harmful))
        {
            Some(bundle) => (self.source.compile(bundle)?, bundle.clone()),
            None => self.source.read(None)?,
        };
        let reload = Reload { force: !self.harmful, ..Reload::default() };
        self.load(&compiled, bundle, &reload, Bans::default(), caller)
    }

    pub fn load(
        &mut self,
        compiled: &Compiled,
        bundle: Bundle,
        reload: &Reload,
        bans: Bans,
        caller: &Caller,
    ) -> Result<Outcome> {
        let mut outcome = match self.options.pins.is_none() {
            true => self.adopt(compiled, bundle, reload),
            false => self.install(compiled, bundle, reload, bans, caller)?,
        };
        requests::load(&self.options, &compiled.policy, &mut outcome);
        if !reload.dry_run {
            self.digest = compiled.digest;
            self.steered.send_replace(steered(&compiled.policy));
        }
        Ok(outcome)
    }

    fn install(
        &mut self,
        compiled: &Compiled,
        bundle: Bundle,
        reload: &Reload,
        bans: Bans,
        caller: &Caller,
    ) -> Result<Outcome> {
        let Options { pins, mode, shadow, table_size, .. } = &self.options;
        let mut warnings = Vec::from_iter(advise(compiled).iter().map(ToString::to_string));
        let (mut interfaces, mut awaited) = (Vec::<Interface>::new(), Vec::new());
        for name in &self.options.interfaces {
            match Interface::find(name) {
                Ok(interface) if interfaces.iter().any(|known| known.index == interface.index) => {}
                Ok(interface) => interfaces.push(interface),
                Err(_) => awaited.push(name.clone()),
            }
        }

        // Refusing the policy that was in force before would leave a restarted host unprotected.
        let proven = self
            .history
            .latest()
            .is_some_and(|latest| digest::of_bundle(latest) == compiled.digest)
            || self.source.has_proven(compiled);
        for finding in doctor::for_policy(&compiled.policy) {
            match finding.health {
                Health::Good => {}
                Health::Unsafe if !proven && !reload.force => bail!("{finding}"),
                Health::Unsafe | Health::Lacking => warnings.push(finding.to_string()),
            }
        }
        let lifelines =
            guard::survey(interfaces.iter().map(|interface| interface.index), caller.ssh);
        let lifelines =
            lifelines.map_err(|error| warnings.push(format!("{error:#}"))).unwrap_or_default();
        let lock_out = guard::check_policy(compiled, &bundle.file_name, &lifelines).err();
        let harmful = lock_out.is_some() && !reload.force && !proven;
        match lock_out {
            Some(lock_out) if harmful && !shadow && !reload.dry_run => return Err(lock_out.into()),
            Some(lock_out) => warnings.extend(lock_out.cuts),
            None => {}
        }

        let live = pins.live().ok().map(|(generation, _)| generation);
        if reload.dry_run {
            let live = &live.context("no policy is in force")?.manifest;
            let planned = Manifest::plan(compiled, Some(live), &[live], live.table_size, |_| 0)
                .context("too many rules")?;
            return Ok(Outcome {
                changed: Changed::Reloaded(Reloaded::new(Some(live), &planned, false)),
                warnings,
            });
        }

        let quotas = if live.is_none() { self.options.store.quotas()? } else { Usages::new() };

        if let (Some((name, _)), None) =
            (live.as_ref().and_then(|it| it.successor()), &self.options.before)
        {
            warnings.push(format!(
                "without --before, packets are no longer handed to {}",
                printable(&name)
            ));
        }

        // A restart or a SIGHUP that reads the same file again does not confirm it, whatever
        // has become of its lists.
        let same = live
            .filter(|live| live.manifest.text_digest == compiled.text_digest)
            .map(|live| live.switches())
            .transpose()?;
        let inherited = same
            .filter(|switches| switches.off & Switches::UNCONFIRMED != 0)
            .map(|switches| switches.deadline);
        let inherited = inherited.filter(|_| !reload.previous);
        let deadline = reload
            .confirm_within
            .map(|time| kernel::now().saturating_add(time.as_nanos() as u64))
            .or(inherited);

        let table_size = table_size.unwrap_or_default();
        let settings = Settings {
            interfaces,
            awaited,
            mode: *mode,
            before: self.options.before.clone(),
            shadow: *shadow,
            deadline,
            fallback: self.has_fallback,
            table_size,
            bans,
            quotas,
            closed_until: self.tenancy.as_ref().map(Tenancy::end_of_grace),
            ..Settings::default()
        };
        let installed = kernel::install(pins, compiled, &settings)?;
        let leased = self.tenancy.as_ref().map(|tenancy| tenancy.enforce(&installed.generation));
        warnings.extend(leased.and_then(Result::err).map(|error| format!("{error:#}")));
        self.flush_kernel_log();
        self.log = Some(installed.log);
        self.harmful = harmful;
        self.source.note_in_force(compiled);
        self.on_trial = Some((bundle, deadline.unwrap_or(0)));
        if deadline.is_none() {
            warnings.extend(self.confirm());
        }
        let reloaded =
            Reloaded::new(installed.replaced.as_ref(), &installed.generation.manifest, true);
        let confirm_within = self.time_to_confirm().map(|time| time.as_secs_f64());
        Ok(Outcome {
            changed: Changed::Reloaded(Reloaded { confirm_within, ..reloaded }),
            warnings,
        })
    }

    /// Makes the policy on trial one to go back to. Returns a warning if that cannot be stored.
    pub fn confirm(&mut self) -> Option<String> {
        let (bundle, _) = self.on_trial.take().filter(|_| !self.harmful)?;
        self.has_fallback = true;
        let error = self.history.record(bundle).then(|| self.save())?.err()?;
        Some(format!("`reload --previous` will not outlast this daemon: {error:#}"))
    }

    pub fn save(&self) -> Result<()> {
        self.options.store.save_history(&self.history)
    }

    pub fn time_to_confirm(&self) -> Option<Duration> {
        self.on_trial
            .as_ref()
            .map(|(_, deadline)| Duration::from_nanos(deadline.saturating_sub(kernel::now())))
    }

    /// Loads the last confirmed policy. `None` if the interfaces were bare before this one.
    pub fn go_back(&mut self) -> Result<Option<Outcome>> {
        let Some(bundle) = self.history.latest().filter(|_| self.has_fallback).cloned() else {
            return Ok(None);
        };
        let compiled = self.source.compile(&bundle)?;
        let reload = Reload { force: true, previous: true, ..Reload::default() };
        self.load(&compiled, bundle, &reload, Bans::default(), &Caller::named("the daemon"))
            .map(Some)
    }

    pub fn flush_kernel_log(&mut self) {
        self.log.iter_mut().for_each(KernelLog::flush);
    }
}
