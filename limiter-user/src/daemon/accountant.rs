//! Saves what has been used of each quota, and warns as one runs low.
//!
//! It only reads the kernel, on a thread of its own, so a slow disk delays no change.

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

/// The most that a power cut forgets.
const SAVE: Duration = Duration::from_secs(5);
const WARN_AT_PERCENT: u128 = 80;
const KEYS_NAMED: usize = 5;

/// Its thread ends when this is dropped.
pub struct Accountant {
    books: Arc<Mutex<Books>>,
    rounds: SyncSender<(Generation, State)>,
}

struct Books {
    store: Store,
    /// By this daemon.
    saved: Usages,
    last_save: Instant,
    /// By rule: the end of the period, and the cells that have been warned of in it.
    warned: BTreeMap<RuleName, (u64, HashSet<u32>)>,
    failing: bool,
}

impl Accountant {
    pub fn start(store: Store) -> Self {
        let books = Arc::new(Mutex::new(Books {
            store,
            saved: Usages::new(),
            last_save: Instant::now(),
            warned: BTreeMap::new(),
            failing: false,
        }));
        // No queue, in which a policy could wait until it is no longer the one in force.
        let ((rounds, offered), shared) = (sync_channel(0), books.clone());
        thread::spawn(move || {
            for (generation, state) in offered {
                survey(&shared, &generation, &state, SAVE);
            }
        });
        Self { books, rounds }
    }

    /// Has it look at the policy in force, unless it is still busy.
    pub fn offer(&self, generation: Generation, state: State) {
        let _ = self.rounds.try_send((generation, state));
    }

    /// Saves now, before the maps go.
    pub fn settle(&self, generation: &Generation, state: &State) {
        survey(&self.books, generation, state, Duration::ZERO);
    }
}

fn survey(books: &Mutex<Books>, generation: &Generation, state: &State, save_after: Duration) {
    let mut books = books.lock().unwrap_or_else(PoisonError::into_inner);
    // A reload may take a policy away in the middle of this. The next survey has the new one.
    let _ = books.update(generation, state, save_after);
}

impl Books {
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
