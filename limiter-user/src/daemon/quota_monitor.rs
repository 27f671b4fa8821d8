//! Saves the usage of each packet quota, and warns when one runs low.
//!
//! It runs on its own thread and only reads the maps, so a slow disk does not delay the event loop.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{SyncSender, sync_channel},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use limiter_engine::compile::Usages;
use limiter_host::{
    kernel::{Generation, State},
    live::{self, Quota},
    store::Store,
};
use limiter_policy::RuleName;
use tracing::warn;

/// A power cut loses at most this much usage.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
const WARN_AT_PERCENT: u128 = 80;
const KEYS_NAMED: usize = 5;

/// A handle to the monitor's thread, which ends when the handle is dropped.
pub(super) struct QuotaMonitor {
    tracker: Arc<Mutex<Tracker>>,
    requests: SyncSender<(Generation, State)>,
}

struct Tracker {
    store: Store,
    /// The usage that this daemon last saved.
    saved: Usages,
    last_save: Instant,
    /// For each rule, the end of its period and the cells that have had a warning in that period.
    warned: BTreeMap<RuleName, (u64, HashSet<u32>)>,
    failing: bool,
}

impl QuotaMonitor {
    pub fn start(store: Store) -> Self {
        let tracker = Arc::new(Mutex::new(Tracker {
            store,
            saved: Usages::new(),
            last_save: Instant::now(),
            warned: BTreeMap::new(),
            failing: false,
        }));
        // The channel has no buffer, because a queued generation could be replaced while it waits.
        let ((requests, received), shared) = (sync_channel(0), tracker.clone());
        thread::spawn(move || {
            for (generation, state) in received {
                check(&shared, &generation, &state, SAVE_INTERVAL);
            }
        });
        Self { tracker, requests }
    }

    /// Starts a check of the active policy, unless the last check is still running.
    pub fn try_check(&self, generation: Generation, state: State) {
        let _ = self.requests.try_send((generation, state));
    }

    /// Saves the usage at once, for when the maps are about to be removed.
    pub fn save_now(&self, generation: &Generation, state: &State) {
        check(&self.tracker, generation, state, Duration::ZERO);
    }
}

fn check(tracker: &Mutex<Tracker>, generation: &Generation, state: &State, save_after: Duration) {
    let mut tracker = tracker.lock().unwrap_or_else(PoisonError::into_inner);
    // This fails if a reload removes the generation meanwhile. The next check uses the new one.
    let _ = tracker.update(generation, state, save_after);
}

impl Tracker {
    fn update(
        &mut self,
        generation: &Generation,
        state: &State,
        save_after: Duration,
    ) -> Result<()> {
        let quotas = live::quotas(generation, state)?;
        self.warned.retain(|name, _| quotas.iter().any(|quota| quota.rule.name == *name));
        quotas.iter().try_for_each(|quota| self.warn(quota, state))?;

        let usages: Usages =
            quotas.into_iter().map(|it| (it.rule.name.clone(), it.usage)).collect();
        if usages != self.saved && self.last_save.elapsed() >= save_after {
            self.last_save = Instant::now();
            match self.store.save_quotas(&usages) {
                Ok(()) => (self.saved, self.failing) = (usages, false),
                Err(_) if self.failing => {}
                Err(error) => {
                    self.failing = true;
                    warn!("the usage of quotas will not survive a reboot: {error:#}");
                }
            }
        }
        Ok(())
    }

    fn warn(&mut self, quota: &Quota, state: &State) -> Result<()> {
        let (Quota { rule, usage, .. }, whole) = (quota, quota.buckets.gauge.burst);
        let (period, warned) = self.warned.entry(rule.name.clone()).or_default();
        if *period != usage.resets {
            (*period, *warned) = (usage.resets, HashSet::new());
        }
        let low = usage
            .used
            .iter()
            .filter(|(_, used)| u128::from(*used) * 100 >= u128::from(whole) * WARN_AT_PERCENT);
        let new: HashSet<_> =
            low.map(|&(cell, _)| cell).filter(|&cell| warned.insert(cell)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let keys = quota.keys(state, |cell| new.contains(&cell))?;
        let mut names: Vec<_> = keys.iter().take(KEYS_NAMED).map(ToString::to_string).collect();
        if new.len() > names.len() {
            names.push(format!("{} not named", new.len() - names.len()));
        }
        warn!(
            "{WARN_AT_PERCENT}% of the quota \"{}\" is used ({}); its {} start again at {}",
            rule.name,
            names.join(", "),
            usage.unit.amount(whole),
            Timestamp::from_second(usage.resets as i64)?,
        );
        Ok(())
    }
}
