//! The daemon's care of request rules: it loads and switches them, and bans their offenders.
//!
//! With an interface, they follow the policy and the kill switch that are pinned. Without one
//! nothing is pinned, and the little that `status` needs is kept here.

use std::sync::{
    Arc,
    atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use anyhow::{Result, bail, ensure};
use tracing::warn;

use super::{
    Options,
    keeper::{Keeper, log},
};
use crate::{
    api::{Caller, Change},
    endpoint::Endpoint,
    kernel::{self, Pins},
    live,
    policy::{Effect, Policy, request::RequestRule},
    report::{Changed, Outcome, Status, figures::counted},
};

/// Stands in for the pins of a daemon without an interface.
#[derive(Default)]
pub struct Unpinned {
    pub policy_version: AtomicU32,
    /// For `confirm`; zero if none is awaited.
    pub deadline: AtomicU64,
}

/// What `status` reports, read from wherever this daemon keeps it.
#[derive(Clone)]
pub struct Overview {
    pins: Pins,
    endpoint: Option<Arc<Endpoint>>,
    unpinned: Arc<Unpinned>,
    shadow: bool,
}

impl Overview {
    pub fn of(options: &Options) -> Self {
        let Options { pins, endpoint, unpinned, shadow, .. } = options;
        Self {
            pins: pins.clone(),
            endpoint: endpoint.clone(),
            unpinned: unpinned.clone(),
            shadow: *shadow,
        }
    }

    pub fn status(&self) -> Result<Status> {
        let requests = self.endpoint.as_deref().map(Endpoint::tally);
        let adaptive = self.endpoint.as_deref().map(Endpoint::adaptive_rates).unwrap_or_default();
        let Some(endpoint) = self.endpoint.as_ref().filter(|_| self.pins.is_none()) else {
            let status = live::status(&self.pins, true)?;
            return Ok(Status {
                requests,
                adaptive: [status.adaptive, adaptive].concat(),
                ..status
            });
        };
        let deadline = Some(self.unpinned.deadline.load(Relaxed)).filter(|&it| it != 0);
        Ok(Status {
            policy_version: self.unpinned.policy_version.load(Relaxed),
            shadow: self.shadow,
            disabled: endpoint.is_disabled(),
            confirm_within: deadline.map(|it| it.saturating_sub(kernel::now()) as f64 / 1e9),
            daemon: true,
            requests,
            adaptive,
            ..Status::default()
        })
    }
}

/// Completes a load, or a dry run, that has succeeded for packets.
pub fn load(options: &Options, policy: &Policy, outcome: &mut Outcome) {
    outcome.warnings.extend(idle_parts(options, policy));
    let (Some(endpoint), Changed::Reloaded(reloaded)) = (&options.endpoint, &mut outcome.changed)
    else {
        return;
    };
    let changes = endpoint.changes(&policy.requests);
    let changed = changes.iter().filter(|change| change.after.is_some()).count();
    reloaded.unchanged += policy.requests.rules.len() - changed;
    reloaded.changes.extend(changes);
    if reloaded.applied {
        endpoint.load(&policy.requests);
    }
}

/// These are no errors, since one policy may serve a fleet whose hosts differ.
fn idle_parts(options: &Options, policy: &Policy) -> Vec<String> {
    let those = |wanted: fn(&RequestRule) -> bool| {
        policy.requests.rules.iter().filter(|rule| wanted(rule)).count()
    };
    let idle = match &options.endpoint {
        None => vec![(true, those(|_| true), "--requests", "will judge no request")],
        Some(endpoint) => {
            let fleet = those(|rule| rule.limit().fleet.is_some());
            let packets = policy.rules.iter().filter(|it| it.effect != Effect::Allow);
            vec![
                (!endpoint.has_redis(), fleet, "--redis", "will stay on the fallback"),
                (options.pins.is_none(), packets.count(), "--interface", "will judge no packet"),
                (options.pins.is_none(), those(|it| it.ban.is_some()), "--interface", "cannot ban"),
            ]
        }
    };
    let idle = idle.into_iter().filter(|&(lacking, rules, ..)| lacking && rules > 0);
    idle.map(|(_, rules, flag, fate)| {
        format!("there is no {flag}, so {} {fate}", counted(rules as u64, "rule"))
    })
    .collect()
}

impl Keeper {
    pub fn status(&self) -> Result<Status> {
        Overview::of(self.policies.options()).status()
    }

    /// Makes any change but a reload, to the request rules and to what is pinned.
    pub(super) fn operate(&self, change: Change, caller: &Caller) -> Result<Outcome> {
        let Options { endpoint: Some(endpoint), pins, unpinned, .. } = self.policies.options()
        else {
            return self.operator.apply(change, caller);
        };
        if matches!(change, Change::Enable { rule: None } | Change::Detach) {
            endpoint.enable_all();
        }
        let changed = match change {
            Change::Disable { rule: Some(rule) } if endpoint.switch(&rule, true) => {
                Changed::Disabled { rule: Some(rule) }
            }
            Change::Enable { rule: Some(rule) } if endpoint.switch(&rule, false) => {
                Changed::Enabled { rule: Some(rule) }
            }
            change if !pins.is_none() => {
                return self.operator.apply(change, caller).inspect(|_| self.follow_kill_switch());
            }
            Change::Disable { rule: Some(name) } | Change::Enable { rule: Some(name) } => {
                bail!("there is no rule named \"{name}\"; `limiter status` lists them")
            }
            Change::Disable { rule } => {
                endpoint.set_disabled(true);
                Changed::Disabled { rule }
            }
            Change::Enable { rule } => Changed::Enabled { rule },
            Change::Confirm => {
                ensure!(unpinned.deadline.swap(0, Relaxed) != 0, "nothing awaits confirmation");
                Changed::Confirmed { policy_version: unpinned.policy_version.load(Relaxed) }
            }
            Change::Detach => Changed::Detached { interfaces: Vec::new() },
            _ => bail!(Pins::NONE_HERE),
        };
        Ok(self.operator.audited(changed.into(), caller, None))
    }

    /// Undoes the kill switch, and unlike `enable` leaves single rules disabled.
    pub fn resume_dropping(&self, caller: &Caller) -> Result<Outcome> {
        self.policies.options().endpoint.iter().for_each(|endpoint| endpoint.set_disabled(false));
        self.operator.resume_dropping(caller)
    }

    /// It can be thrown behind the daemon's back.
    pub(super) fn follow_kill_switch(&self) {
        if let Some(endpoint) = &self.policies.options().endpoint
            && let Ok(status) = self.status()
        {
            endpoint.set_disabled(status.disabled);
        }
    }

    pub(super) fn ban_offenders(&self) {
        let Options { endpoint: Some(endpoint), pins, .. } = self.policies.options() else {
            return;
        };
        for (rule, offenders) in endpoint.take_offenders().into_iter().filter(|_| !pins.is_none()) {
            let Some(ban) = rule.ban else { continue };
            let caller = Caller::named(&format!("the request rule \"{}\"", rule.name));
            let reason = format!("ignored {} refusals in a row", ban.after);
            match self.operator.ban_unasked(offenders, ban.time, reason, &caller) {
                Ok(outcome) => outcome.iter().for_each(|outcome| log(outcome, &caller)),
                Err(error) => warn!("{} cannot ban: {error:#}", caller.name),
            }
        }
    }
}
