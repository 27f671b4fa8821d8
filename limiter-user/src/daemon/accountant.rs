//! Saves what has been used of each quota, and warns as one runs low.
//!
//! It only reads the kernel, on a thread of its own, so a slow disk delays no change.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use tracing::warn;

use crate::{
    compile::Usages,
    kernel::{Pins, State},
    live::{self, Quota},
    policy::RuleName,
    store::Store,
};

const SURVEY: Duration = Duration::from_secs(1);
/// The most that a power cut forgets.
const SAVE: Duration = Duration::from_secs(5);
const WARN_AT_PERCENT: u128 = 80;
const KEYS_NAMED: usize = 5;

/// Its thread ends when this is dropped.
pub struct Accountant(Arc<Mutex<Books>>);

struct Books {
    pins: Pins,
    store: Store,
    saved: Usages,
    last_save: Instant,
    /// By rule: the end of the period, and the cells that have been warned of in it.
    warned: BTreeMap<RuleName, (u64, HashSet<u32>)>,
    failing: bool,
}

impl Accountant {
    pub fn start(pins: Pins, store: Store) -> Self {
        let saved = store.quotas().unwrap_or_default();
        let (last_save, warned) = (Instant::now(), BTreeMap::new());
        let books =
            Arc::new(Mutex::new(Books { pins, store, saved, last_save, warned, failing: false }));
        let watched = Arc::downgrade(&books);
        thread::spawn(move || {
            while let Some(books) = watched.upgrade() {
                Self(books).survey(SAVE);
                thread::sleep(SURVEY);
            }
        });
        Self(books)
    }

    /// Saves now, before the maps go.
    pub fn settle(&self) {
        self.survey(Duration::ZERO);
    }

    fn survey(&self, save_after: Duration) {
        // A reload may take a policy away in the middle of this. The next survey has the new one.
        let _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).survey(save_after);
    }
}

impl Books {
    fn survey(&mut self, save_after: Duration) -> Result<()> {
        let (generation, state) = self.pins.live()?;
        let quotas = live::quotas(&generation, &state)?;
        self.warned.retain(|name, _| quotas.iter().any(|quota| quota.rule.name == *name));
        quotas.iter().try_for_each(|quota| self.warn(quota, &state))?;

        let usages: Usages =
            quotas.into_iter().map(|it| (it.rule.name.clone(), it.usage)).collect();
        if usages != self.saved && self.last_save.elapsed() >= save_after {
            self.last_save = Instant::now();
            match self.store.save_quotas(&usages) {
                Ok(()) => (self.saved, self.failing) = (usages, false),
                Err(_) if self.failing => {}
                Err(error) => {
                    self.failing = true;
                    warn!("a reboot would forget what quotas have used: {error:#}");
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
