//! Loads a policy into the kernel, unless it would harm this host.

use std::mem;

use anyhow::{Context, Result, ensure};
use limiter_common::layout::Switches;
use limiter_engine::{
    compile::{Compiled, Manifest, Usages},
    report::Reloaded,
};
use limiter_host::{
    api::{Caller, Reload},
    doctor::{self, Health},
    guard,
    kernel::{self, Interface, Settings, XdpMode},
};
use limiter_policy::printable;

use super::KernelHalf;
use crate::daemon::{tenancy::Tenancy, trial::Standing};

pub struct Candidate<'a> {
    pub compiled: &'a Compiled,
    pub file_name: &'a str,
    pub reload: &'a Reload,
    pub caller: &'a Caller,
    /// Whether it has been in force before. Refusing it would leave a restarted host unprotected.
    pub proven: bool,
    /// Whether there is a policy to go back to from it.
    pub has_fallback: bool,
    /// For `confirm`.
    pub deadline: Option<u64>,
}

pub struct Loaded {
    pub reloaded: Reloaded,
    /// Whether only `--shadow` makes it safe.
    pub harmful: bool,
}

impl KernelHalf {
    /// From the pins, since the policy in force may be an earlier daemon's.
    pub fn standing(&self, compiled: &Compiled) -> Result<Standing> {
        let Ok((live, _)) = self.live() else { return Ok(Standing::New) };
        let Switches { off, deadline, .. } = live.switches()?;
        let same_text = live.manifest.text_digest == compiled.text_digest;
        Ok(match off & (Switches::UNCONFIRMED | Switches::SHADOW) {
            off if off & Switches::UNCONFIRMED != 0 && same_text => Standing::OnTrial(deadline),
            0 if live.manifest.digest == compiled.digest => Standing::Confirmed,
            _ => Standing::New,
        })
    }

    pub fn load(&mut self, candidate: &Candidate, warnings: &mut Vec<String>) -> Result<Loaded> {
        let &Candidate { compiled, reload, has_fallback, deadline, .. } = candidate;
        let (mut interfaces, mut awaited) = (Vec::<Interface>::new(), Vec::new());
        for name in &self.xdp.interfaces {
            match Interface::find(name) {
                Ok(interface) if interfaces.iter().any(|known| known.index == interface.index) => {}
                Ok(interface) => interfaces.push(interface),
                Err(_) => awaited.push(name.clone()),
            }
        }
        let harmful = self.vet(candidate, &interfaces, warnings)?;

        let live = self.live().ok().map(|(generation, _)| generation);
        if live.is_some() && self.xdp.mode == XdpMode::Native {
            let resets = doctor::reload_warnings(&self.xdp.pins, &interfaces).unwrap_or_default();
            warnings.extend(resets.iter().map(ToString::to_string));
        }
        if reload.dry_run {
            let live = &live.context("no policy is in force")?.manifest;
            let planned = Manifest::plan(compiled, Some(live), &[live], live.table_size, |_| 0)
                .context("too many rules")?;
            let reloaded = Reloaded::new(Some(live), &planned, false);
            return Ok(Loaded { reloaded, harmful });
        }

        let quotas = if live.is_none() { self.operator.store.quotas()? } else { Usages::new() };
        if let (Some((name, _)), None) =
            (live.as_ref().and_then(|it| it.successor()), &self.xdp.before)
        {
            let name = printable(&name);
            warnings.push(format!("without --before, packets are no longer handed to {name}"));
        }
        let settings = Settings {
            interfaces,
            awaited,
            mode: self.xdp.mode,
            before: self.xdp.before.clone(),
            shadow: self.shadow,
            deadline,
            fallback: has_fallback,
            table_size: self.table_size,
            bans: mem::take(&mut self.stored_bans),
            quotas,
            closed_until: self.tenancy.as_ref().map(Tenancy::end_of_grace),
            ..Settings::default()
        };
        let installed = kernel::install(&self.xdp.pins, compiled, &settings)?;
        let leased = self.tenancy.as_ref().map(|tenancy| tenancy.enforce(&installed.generation));
        warnings.extend(leased.and_then(Result::err).map(|error| format!("{error:#}")));
        if let Some(mut earlier) = self.log.replace(installed.log) {
            earlier.flush();
        }
        let reloaded =
            Reloaded::new(installed.replaced.as_ref(), &installed.generation.manifest, true);
        Ok(Loaded { reloaded, harmful })
    }

    /// Returns whether the policy would lock the host out, and is let by only as it drops nothing.
    fn vet(
        &self,
        candidate: &Candidate,
        interfaces: &[Interface],
        warnings: &mut Vec<String>,
    ) -> Result<bool> {
        let &Candidate { compiled, file_name, reload, caller, proven, .. } = candidate;
        let excused = proven || reload.force;
        let mut refusals = Vec::new();
        for finding in doctor::check_policy(&compiled.policy) {
            match finding.health {
                Health::Good => {}
                Health::Unsafe if !excused => refusals.push(finding.to_string()),
                Health::Unsafe | Health::Lacking => warnings.push(finding.to_string()),
            }
        }
        ensure!(refusals.is_empty(), "{}", refusals.join("\n"));
        let flows = guard::survey(interfaces.iter().map(|interface| interface.index), caller.ssh);
        let flows = flows.map_err(|error| warnings.push(format!("{error:#}"))).unwrap_or_default();
        let Err(lock_out) = guard::check_policy(compiled, file_name, &flows) else {
            return Ok(false);
        };
        if !(excused || self.shadow || reload.dry_run) {
            return Err(lock_out.into());
        }
        warnings.extend(lock_out.cuts);
        Ok(!excused)
    }
}
