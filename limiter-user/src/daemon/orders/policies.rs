//! Loads the version that the rollout has for this host.

use std::{
    future::pending,
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use limiter_engine::compile::Compiled;
use limiter_fleet::{
    Etcd,
    policy::{Following, Packed, Rollout, StoreAddresses, Version, fetch},
};
use limiter_host::api::{Caller, Reload};
use limiter_policy::Bundle;
use tokio::{task::spawn_blocking, time::sleep};
use tracing::{info, warn};

use super::{
    Member, PAUSE,
    account::{Subject, Troubles},
};
use crate::daemon::{keeper::Keeper, source::Pushed};

/// What kept a version from loading, such as a lack of memory, may pass.
const ANOTHER_TRY: Duration = Duration::from_secs(60);
const LOOK_UP: Duration = Duration::from_secs(30);

struct Follower {
    member: Member,
    troubles: Troubles,
    /// The last download, kept until it has been loaded.
    fetched: Option<(Version, Arc<Packed>)>,
}

pub async fn follow(member: Member, troubles: Troubles) {
    let mut following = Following::start(&member.etcd);
    let mut follower = Follower { member, troubles: troubles.clone(), fetched: None };
    let mut rollout = Rollout::default();
    loop {
        let other = async {
            loop {
                match following.next().await {
                    Ok(next) if next == rollout => {}
                    Ok(next) => return next,
                    Err(error) => troubles.note(Subject::Policy, &Err(error)),
                }
            }
        };
        // A rollback does not wait for the download that it takes back.
        rollout = tokio::select! {
            next = other => next,
            next = follower.pursue(rollout.clone()) => next,
        };
    }
}

impl Follower {
    /// Tries until the host is as `rollout` wants it, and never returns.
    async fn pursue(&mut self, mut rollout: Rollout) -> Rollout {
        // A store that has been emptied must not take the protection away.
        while rollout.latest > 0 {
            let (result, refused) = match self.meet(&mut rollout).await {
                Ok(()) => (self.prepare(&rollout).await, None),
                Err(error) => (Err(error), self.wanted(&rollout).map(|version| version.number)),
            };
            if result.as_ref().is_err_and(Etcd::is_unreachable) {
                sleep(PAUSE).await;
                continue;
            }
            self.troubles.note_of_version(Subject::Policy, &result, refused);
            match result {
                Ok(()) => break,
                Err(_) => sleep(ANOTHER_TRY).await,
            }
        }
        pending().await
    }

    fn wanted<'a>(&self, rollout: &'a Rollout) -> Option<&'a Version> {
        rollout.version_for(&self.member.name, &self.member.cohorts)
    }

    async fn meet(&mut self, rollout: &mut Rollout) -> Result<()> {
        let (held, addresses) = (self.member.ask(|keeper| {
            let source = &keeper.policies.source;
            Ok((source.pushed.as_ref().map(|it| it.version.clone()), source.addresses.clone()))
        }))
        .await?;
        // An earlier daemon saw its time come, though the store's timer has been wound back.
        if held.is_some()
            && held.as_ref() == rollout.scheduled.as_ref().and_then(|it| rollout.version(it.number))
        {
            rollout.come_due();
        }
        match self.wanted(rollout) {
            wanted if wanted == held.as_ref() => Ok(()),
            // The first push to a store that was emptied may be for other hosts, or for later.
            None if held.is_some_and(|held| Some(held.origin) != rollout.origin()) => Ok(()),
            Some(version) => (self.load(version.clone(), addresses).await)
                .with_context(|| format!("cannot load the fleet's version {}", version.number)),
            None => (self.member.ask(|keeper| {
                let (compiled, bundle) = keeper.policies.source.own()?;
                put_in_force(keeper, &compiled, bundle, None)
            }))
            .await
            .context("cannot go back to this host's own policy"),
        }
    }

    async fn load(&mut self, version: Version, addresses: StoreAddresses) -> Result<()> {
        let packed = self.fetch(&version).await?;
        // Long lists take seconds to compile, which the keeper must not spend.
        let compile = move || {
            let bundle = packed.unpack()?;
            anyhow::Ok((addresses.compile(bundle.parse()?, &bundle)?, bundle, addresses))
        };
        let (mut compiled, bundle, addresses) = spawn_blocking(compile).await??;
        let load = move |keeper: &mut Keeper| {
            if addresses != keeper.policies.source.addresses {
                compiled = keeper.policies.source.compile(&bundle)?;
            }
            put_in_force(keeper, &compiled, bundle, Some(version))
        };
        self.member.ask(load).await?;
        self.fetched = None;
        Ok(())
    }

    async fn fetch(&mut self, version: &Version) -> Result<Arc<Packed>> {
        if let Some((_, packed)) = self.fetched.as_ref().filter(|(held, _)| held == version) {
            return Ok(packed.clone());
        }
        let packed = Arc::new(fetch(&self.member.etcd, version).await?);
        Ok(self.fetched.insert((version.clone(), packed)).1.clone())
    }

    /// Readies the host for a reboot, and for a scheduled version, with the store down.
    async fn prepare(&mut self, rollout: &Rollout) -> Result<()> {
        let saved = self.member.ask(|keeper| keeper.policies.source.save_version()).await;
        let mut later = rollout.clone();
        later.come_due();
        if let Some(next) = self.wanted(&later).filter(|&next| Some(next) != self.wanted(rollout)) {
            let fetched = self.fetch(next).await;
            fetched.with_context(|| format!("cannot fetch the fleet's version {}", next.number))?;
            info!("ready for the fleet's version {}, which is scheduled", next.number);
        }
        saved.context("the fleet's version is in force, but will not outlast a reboot")
    }
}

/// `version` is `None` for the host's own policy.
fn put_in_force(
    keeper: &mut Keeper,
    compiled: &Compiled,
    bundle: Bundle,
    version: Option<Version>,
) -> Result<()> {
    let caller = Caller::named(&match &version {
        Some(version) => format!("the fleet, as its version {}", version.number),
        None => "the fleet, which has no version for this host".into(),
    });
    let reload = Reload { force: version.as_ref().is_some_and(|it| it.force), ..Reload::default() };
    let pushed = version.map(|version| Pushed {
        version,
        bundle: bundle.clone(),
        digest: compiled.digest,
        proven: false,
    });
    let policies = &mut keeper.policies;
    let last_good = mem::replace(&mut policies.source.pushed, pushed);
    match policies.load(compiled, bundle, &reload, &caller) {
        Ok(outcome) => {
            let proven = !policies.confirmation.is_harmful();
            policies.source.pushed.iter_mut().for_each(|it| it.proven = proven);
            // Before the fleet hears of it. `prepare` tries again, and reports a failure.
            let _ = policies.source.save_version();
            keeper.record(outcome, &caller, None);
            Ok(())
        }
        Err(error) => {
            policies.source.pushed = last_good;
            keeper.overview.vitals.reload_failures.fetch_add(1, Relaxed);
            Err(error)
        }
    }
}

/// Keeps the way open to members that are given by name, and move.
pub async fn follow_addresses(member: Member) {
    let (endpoints, mut first, mut unloaded) = (member.etcd.endpoints(), true, false);
    while endpoints.iter().any(|endpoint| endpoint.address().is_none()) {
        let (found, save) = (StoreAddresses::look_up(endpoints).await, mem::take(&mut first));
        let learn = move |keeper: &mut Keeper| {
            let source = &mut keeper.policies.source;
            let news = source.addresses.learn(found);
            let saved = if news || save { source.save_addresses() } else { Ok(()) };
            if news || unloaded {
                let caller = Caller::named("the daemon, since the store has a new address");
                let outcome = keeper.policies.load_again(&caller)?;
                keeper.record(outcome, &caller, None);
            }
            Ok(saved)
        };
        let loaded = member.ask(learn).await;
        unloaded = loaded.is_err();
        if let Err(error) = loaded.and_then(|saved| saved) {
            warn!("{error:#}");
        }
        sleep(LOOK_UP).await;
    }
}
