//! Puts a policy in force. Start-up, adoption and reload are all this one path.
//!
//! The process may die between any two steps. Every interface then runs one whole policy, and the
//! next call finishes what is left.

use std::path::PathBuf;

use anyhow::{Context, Result};
use limiter_common::layout::Switches;
use limiter_engine::compile::{
    BanTable, Compiled, Manifest, Metering, Moment, TableSize, Usages, Varies,
};

use super::{
    Generation, Interface, KernelLog, Link, Pins, State, XdpMode, exits,
    pins::{live_among, make_dir},
    program::Program,
    schedules,
};

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub interfaces: Vec<Interface>,
    /// Interfaces that are gone for now. Their links stay pinned, so that `status` can say so.
    pub awaited: Vec<String>,
    pub mode: XdpMode,
    /// The pin of an XDP program that is handed every packet that passes.
    pub before: Option<PathBuf>,
    /// Drop nothing at all.
    pub shadow: bool,
    /// The policy stops dropping at this time, unless it has been confirmed.
    pub deadline: Option<u64>,
    /// Whether there is then a policy to go back to, for the next daemon to know.
    pub fallback: bool,
    /// A fleet's limit that is new admits nothing before this time, unless it is given a lease.
    pub closed_until: Option<u64>,
    /// This, `bans` and `quotas` are heeded only where nothing is pinned yet.
    pub table_size: TableSize,
    pub bans: BanTable,
    pub quotas: Usages,
    /// Starts the program's clock at this time and leaves it to the caller to move, by writing
    /// [`Switches::scripted_now`]. Salts are then seeded, as the model's are.
    pub scripted_now: Option<u64>,
}

pub struct Installed {
    pub generation: Generation,
    pub state: State,
    /// What was in force before.
    pub replaced: Option<Manifest>,
    pub log: KernelLog,
}

/// Attaches to all of the interfaces or changes nothing. The caller has claimed `pins`.
pub fn install(pins: &Pins, compiled: &Compiled, settings: &Settings) -> Result<Installed> {
    let mut earlier = pins.generations()?;
    let links = pins.links()?;
    let live = live_among(&earlier, &links).map(|index| earlier.remove(index));
    // What a reload pinned before it was cut short, and no interface runs, holds nothing of use.
    let (mut earlier, idle): (Vec<_>, Vec<_>) = earlier
        .into_iter()
        .partition(|old| links.iter().any(|link| link.program == old.program_id));
    idle.iter().try_for_each(|old| Generation::unpin(old.directory()))?;
    earlier.extend(live);
    if earlier.is_empty() && pins.layout_dir().exists() {
        std::fs::remove_dir_all(pins.layout_dir())?;
    }

    let installed = Change { pins, compiled, settings, earlier: &earlier }.make(links);
    if installed.is_err() && earlier.is_empty() {
        pins.remove()?;
    }
    installed
}

struct Change<'a> {
    pins: &'a Pins,
    compiled: &'a Compiled,
    settings: &'a Settings,
    /// The policies that may still be running. The live one is last.
    earlier: &'a [Generation],
}

impl Change<'_> {
    fn moment(&self) -> Moment {
        self.settings.scripted_now.map_or_else(super::moment, Moment::unix)
    }

    fn now(&self) -> u64 {
        self.settings.scripted_now.unwrap_or_else(super::now)
    }

    fn manifests(&self) -> Vec<&Manifest> {
        self.earlier.iter().map(|old| &old.manifest).collect()
    }

    fn make(&self, links: Vec<Link>) -> Result<Installed> {
        let manifest = self.plan()?;
        let program = Program::load(
            self.compiled,
            &manifest,
            &self.pins.state_dir(),
            self.settings.scripted_now.is_some(),
            self.settings.before.as_deref(),
        )?;
        let state = State::open(&self.pins.state_dir())?;
        self.prepare(&state, &program, &manifest)?;
        let generation = Generation::pin(&self.pins.layout_dir(), &program, &manifest)?;
        if let Err(error) = self.swap(&generation, links) {
            Generation::unpin(generation.directory())?;
            return Err(error);
        }
        self.settle(&state, &generation)?;
        Ok(Installed {
            generation,
            state,
            log: program.log,
            replaced: self.earlier.last().map(|live| live.manifest.clone()),
        })
    }

    fn plan(&self) -> Result<Manifest> {
        let live = self.earlier.last().map(|live| &live.manifest);
        let mut seeded = fastrand::Rng::with_seed(live.map_or(0, |live| live.generation.into()));
        let secret = |name: &_| match (self.settings.quotas.get(name), self.settings.scripted_now) {
            (Some(saved), _) if live.is_none() => saved.salt,
            (_, Some(_)) => seeded.u64(..),
            (_, None) => getrandom::u64().expect("Linux has getrandom"),
        };
        let table_size = live.map_or(self.settings.table_size, |live| live.table_size);
        Manifest::plan(self.compiled, live, &self.manifests(), table_size, secret)
            .context("interrupted reloads have left too many rules loaded; run the policy that is in force once more")
    }

    /// Readies all that the new program will touch. No running program uses any of it.
    fn prepare(&self, state: &State, program: &Program, manifest: &Manifest) -> Result<()> {
        let live = self.earlier.last();
        let before = |name: &str| live.and_then(|live| live.manifest.rule(name));
        manifest
            .written()
            .filter(|rule| before(rule.name.as_str()).is_none_or(|before| before.slot != rule.slot))
            .for_each(|rule| state.clear(rule.slot));
        let is_new = |id| live.is_none_or(|live| live.manifest.limit(id).is_none());
        state.shelve(
            &manifest
                .limits()
                .map(|(_, buckets)| buckets)
                .filter(|buckets| is_new(buckets.id))
                .collect::<Vec<_>>(),
        )?;

        let old = live.map(Generation::switches).transpose()?.unwrap_or_default();
        let banning = state.restore_bans(&self.settings.bans, self.now())?;
        let when = |wanted: bool, bit| if wanted { bit } else { 0 };
        let Settings { shadow, deadline, .. } = *self.settings;
        let switches = Switches {
            off: old.off & Switches::DISABLED
                | when(shadow, Switches::SHADOW)
                | when(deadline.is_some(), Switches::UNCONFIRMED),
            banning,
            deadline: deadline.unwrap_or(0),
            fallback: self.settings.fallback.into(),
            scripted_now: self.now(),
            exits: exits::find(manifest),
            ..Switches::default()
        };
        program.switches.set(
            0,
            &manifest.mute(switches, |rule| {
                before(rule.name.as_str()).is_some_and(|rule| rule.is_disabled(&old))
            }),
        )?;

        let old = live.map(|live| anyhow::Ok((&live.manifest, live.metering()?))).transpose()?;
        let old = old.as_ref().map(|(manifest, metering)| (*manifest, metering));
        let metering = Metering::new(manifest, old, self.moment(), self.settings.closed_until);
        program.meters.set(0, &metering.meters)?;
        if live.is_none() {
            self.restore_quotas(state, manifest, &metering)?;
        }
        schedules::write(&program.schedules.words()?, &metering.terms);
        Ok(())
    }

    fn restore_quotas(
        &self,
        state: &State,
        manifest: &Manifest,
        metering: &Metering,
    ) -> Result<()> {
        for (rule, buckets) in manifest.limits() {
            if let (Some(Varies::Calendar(_)), Some(saved)) =
                (&rule.varies, self.settings.quotas.get(&rule.name))
            {
                let at = self.moment();
                saved.restore(buckets, metering.in_force(rule, at.now), &state.cells(buckets)?, at);
            }
        }
        Ok(())
    }

    /// What can fail goes first, and is undone by dropping it: new links are not pinned until the
    /// old ones have been moved over.
    fn swap(&self, generation: &Generation, links: Vec<Link>) -> Result<()> {
        let Settings { interfaces, awaited, mode, .. } = self.settings;
        let wanted =
            |link: &Link| interfaces.iter().find(|interface| link.index == Some(interface.index));
        let (mut kept, unwanted): (Vec<_>, Vec<_>) = links
            .into_iter()
            .partition(|link| wanted(link).is_some() || awaited.contains(&link.interface));
        if let Some(link) = kept.iter().find(|link| link.mode != *mode) {
            let (interface, mode) = (&link.interface, link.mode.name());
            anyhow::bail!(
                "{interface} is guarded in {mode} mode, which cannot change without a gap; pass --xdp-mode {mode}, or run `limiter detach` first"
            );
        }
        let bare = interfaces
            .iter()
            .filter(|interface| kept.iter().all(|link| link.index != Some(interface.index)));
        let fresh = bare
            .map(|interface| Link::attach(generation.program(), interface, *mode))
            .collect::<Result<Vec<_>>>()?;

        if let Err(error) = kept.iter().try_for_each(|link| link.update(generation.program())) {
            for link in &kept {
                self.earlier
                    .iter()
                    .filter(|old| old.program_id == link.program)
                    .try_for_each(|old| link.update(old.program()))?;
            }
            return Err(error);
        }
        unwanted.into_iter().try_for_each(Link::remove)?;
        make_dir(&self.pins.links_dir())?;
        for link in &mut kept {
            if let Some(interface) = wanted(link) {
                link.interface = interface.name.clone();
            }
        }
        kept.into_iter().chain(fresh).try_for_each(|mut link| link.pin(&self.pins.links_dir()))
    }

    /// Clears up after the earlier programs, which no interface runs any more.
    fn settle(&self, state: &State, generation: &Generation) -> Result<()> {
        let manifest = &generation.manifest;
        let mut metering = generation.metering()?;
        if let Some(live) = self.earlier.last() {
            metering.catch_up(manifest, (&live.manifest, &live.metering()?), self.now());
            generation.set_meters(&metering.meters)?;
        }
        state.cap(&metering.caps(manifest, &self.manifests(), self.now()), || self.now())?;
        self.earlier.iter().try_for_each(|old| Generation::unpin(old.directory()))?;
        // Shelves filled by a reload that was cut short are the first to be filled again.
        let retired = self
            .earlier
            .iter()
            .flat_map(|old| old.manifest.limits())
            .filter(|(_, old)| manifest.limit(old.id).is_none());
        state.unshelve(&retired.map(|(_, old)| old.shelf).collect::<Vec<_>>())
    }
}
