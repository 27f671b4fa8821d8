//! All that the keeper has of the kernel. A daemon without an interface has none of it, and so can
//! never touch another instance's pins.

mod load;

use std::{collections::BTreeSet, time::Instant};

use anyhow::Result;
use limiter_common::layout::Switches;
use limiter_engine::{
    compile::{BanTable, TableSize},
    report::{Outcome, Tally},
};
use limiter_host::{
    api::{Caller, Change},
    kernel::{self, Generation, Interface, KernelLog, State},
    live::Operator,
};
use limiter_policy::printable;
pub use load::{Candidate, Loaded};
use tracing::{info, warn};

use super::{Options, Xdp, accountant::Accountant, activity::Activity, tenancy::Tenancy};

pub struct KernelHalf {
    xdp: Xdp,
    shadow: bool,
    table_size: TableSize,
    pub operator: Operator,
    /// In a fleet.
    pub tenancy: Option<Tenancy>,
    /// Those of the state directory, until the first load takes them.
    stored_bans: BanTable,
    log: Option<KernelLog>,
    accountant: Accountant,
    activity: Activity,
    /// The interfaces that are known to be unguarded, and have been logged as such.
    unguarded: BTreeSet<String>,
}

/// What an earlier daemon left in force.
pub struct Adopted {
    pub table_size: TableSize,
    /// Whether that is a confirmed policy, or came after one.
    pub has_fallback: bool,
}

impl KernelHalf {
    /// Loads nothing yet.
    pub fn open(xdp: &Xdp, options: &Options) -> Result<Self> {
        let Options { store, fleet, shadow, table_size, .. } = options;
        Ok(Self {
            xdp: xdp.clone(),
            shadow: *shadow,
            table_size: table_size.unwrap_or_default(),
            operator: Operator { pins: xdp.pins.clone(), store: store.clone() },
            stored_bans: store.bans()?,
            tenancy: fleet.as_ref().map(|fleet| Tenancy::open(store, &fleet.name)),
            log: None,
            accountant: Accountant::start(store.clone()),
            activity: Activity::new(Tally::default()),
            unguarded: BTreeSet::new(),
        })
    }

    pub fn live(&self) -> Result<(Generation, State)> {
        self.xdp.pins.live()
    }

    pub fn adopted(&self) -> Result<Option<Adopted>> {
        let Ok((generation, _)) = self.live() else { return Ok(None) };
        let Switches { off, fallback, .. } = generation.switches()?;
        // A policy in shadow has never been enforced, so it is nothing to go back to.
        let has_fallback =
            off & Switches::SHADOW == 0 && (off & Switches::UNCONFIRMED == 0 || fallback != 0);
        Ok(Some(Adopted { table_size: generation.manifest.table_size, has_fallback }))
    }

    /// After the first load. `tally` is what was counted before this daemon's time.
    pub fn take_over(&mut self, tally: Tally) {
        self.activity = Activity::new(tally);
        // An earlier daemon may have made bans that it could not store.
        if let Err(error) = self.operator.save_bans() {
            warn!("{error:#}");
        }
    }

    pub fn apply(&self, change: Change, caller: &Caller) -> Result<Outcome> {
        if matches!(change, Change::Detach) {
            self.save_quotas();
        }
        self.operator.apply(change, caller)
    }

    pub fn save_quotas(&self) {
        if let Ok((generation, state)) = self.live() {
            self.accountant.settle(&generation, &state);
        }
    }

    /// Returns whether the kill switch is thrown.
    pub fn make_round(&mut self) -> Result<bool> {
        self.log.iter_mut().for_each(KernelLog::flush);
        self.guard_interfaces();
        let (generation, state) = self.live()?;
        follow_exits(&generation);
        // Should this fail, the kernel has the next period already.
        let _ = generation.turn_calendars(kernel::moment());
        let switches = generation.switches()?;
        let tally =
            Tally::new(&generation.manifest, &switches, state.totals(), |slot| state.counts(slot));
        self.activity.observe(tally, Instant::now()).iter().for_each(|line| info!("{line}"));
        self.accountant.offer(generation, state);
        Ok(switches.off & Switches::DISABLED != 0)
    }

    pub fn follow_interfaces(&mut self) {
        self.guard_interfaces();
        if let Ok((generation, _)) = self.live() {
            follow_exits(&generation);
        }
    }

    fn guard_interfaces(&mut self) {
        let Xdp { interfaces, mode, pins, .. } = &self.xdp;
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
    }
}

fn follow_exits(generation: &Generation) {
    for (name, there) in generation.follow_exits().unwrap_or_default() {
        match (printable(name), there) {
            (name, true) => info!("packets are redirected to {name} again"),
            (name, false) => warn!("{name} is gone, so packets are dropped, not redirected"),
        }
    }
}
