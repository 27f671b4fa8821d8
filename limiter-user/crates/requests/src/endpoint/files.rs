//! Keeps the limiter's state in the state directory, as a snapshot and a journal of later changes.
//!
//! Each line of the journal is one save, and names the snapshot that it follows. Lines left over
//! from another snapshot, after a crash or a downgrade, are therefore ignored.

use anyhow::Result;
use limiter_host::store::{Store, VERSION, versioned};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::Saved;

const SNAPSHOT: &str = "requests.json";
const JOURNAL: &str = "requests.journal";
/// The journal may grow as large as the snapshot, and always to this many entries.
const MIN_JOURNAL_SIZE: usize = 10_000;

#[derive(Serialize, Deserialize)]
struct Record<T> {
    version: u32,
    /// In the journal, the time of the snapshot that this record follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    snapshot: Option<u64>,
    spent: T,
}

pub(super) struct Files {
    store: Store,
    /// The time of the snapshot, or `None` if the files are missing something and need a new one.
    snapshot: Option<u64>,
    /// How many more entries the journal may take before a snapshot replaces it.
    journal_room: usize,
}

impl Files {
    pub(super) fn open(store: Store) -> Result<(Self, Saved)> {
        let snapshot = store.read(SNAPSHOT, versioned::<Record<Saved>>)?;
        let mut saved = snapshot.map(|record| record.spent).unwrap_or_default();
        let (snapshot, mut journal_room) = (saved.time(), saved.size().max(MIN_JOURNAL_SIZE));
        let intact = store.read(JOURNAL, |journal| {
            let mut damaged = 0;
            for line in journal.split_inclusive(|&byte| byte == b'\n') {
                match versioned::<Record<Saved>>(line) {
                    Ok(record) if record.snapshot == snapshot => {
                        journal_room = journal_room.saturating_sub(record.spent.size());
                        saved.apply(record.spent);
                    }
                    Ok(_) => {}
                    Err(_) => damaged += 1,
                }
            }
            if damaged > 0 {
                warn!(
                    "cannot read {damaged} of the saves in {JOURNAL}, so request quotas and limits \
                     get back what those saves had recorded; the other saves are restored"
                );
            }
            // A line that is appended to an unfinished one could not be read either.
            Ok(damaged == 0 && journal.last().is_none_or(|&byte| byte == b'\n'))
        })?;
        let snapshot = snapshot.filter(|_| intact != Some(false));
        Ok((Self { store, snapshot, journal_room }, saved))
    }

    pub(super) fn can_append(&self) -> bool {
        self.snapshot.is_some() && self.journal_room > 0
    }

    pub(super) fn append(&mut self, changes: &Saved) -> Result<()> {
        // After a failure these changes are no longer tracked, so only a snapshot can save them.
        let snapshot = self.snapshot.take();
        let mut line = serde_json::to_vec(&Record { version: VERSION, snapshot, spent: changes })?;
        line.push(b'\n');
        self.store.append(JOURNAL, &line)?;
        self.snapshot = snapshot;
        self.journal_room = self.journal_room.saturating_sub(changes.size());
        Ok(())
    }

    pub(super) fn write_snapshot(&mut self, saved: &Saved) -> Result<()> {
        self.snapshot = None;
        let record = Record { version: VERSION, snapshot: None, spent: saved };
        self.store.replace(SNAPSHOT, |out| Ok(serde_json::to_writer(out, &record)?))?;
        self.store.replace(JOURNAL, |_| Ok(()))?;
        (self.snapshot, self.journal_room) = (saved.time(), saved.size().max(MIN_JOURNAL_SIZE));
        Ok(())
    }
}
