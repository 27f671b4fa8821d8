//! Stores the manual bans in `bans.json`, and the later changes to a long list in `bans.jsonl`.
//!
//! Both files give the end of a ban as a date, since a reboot restarts the monotonic clock.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use limiter_engine::compile::{Ban, BanEdit, BanTable, Owner};
use limiter_policy::Prefix;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Store, VERSION, encode, versioned};
use crate::kernel;

const SNAPSHOT: &str = "bans.json";
/// Holds a [`JournalHeader`], and then one [`JournalRecord`] on each line.
const JOURNAL: &str = "bans.jsonl";
/// A list with fewer bans than this has no journal, and is rewritten for every change.
const MIN_JOURNALED_BANS: usize = 1000;

#[derive(Serialize, Deserialize)]
struct Snapshot {
    version: u32,
    /// The id of the journal that continues this snapshot. Any other journal is out of date.
    #[serde(skip_serializing_if = "Option::is_none")]
    journal: Option<u32>,
    bans: Vec<SnapshotEntry>,
}

#[derive(Serialize, Deserialize)]
struct SnapshotEntry {
    prefix: Prefix,
    /// Release 0.1.0 wrote no owners.
    owner: Option<Owner>,
    #[serde(flatten)]
    ban: StoredBan,
}

#[derive(Serialize, Deserialize)]
struct JournalHeader {
    journal: u32,
}

/// A [`BanEdit`] as it is stored.
#[derive(Serialize, Deserialize)]
struct JournalRecord {
    owner: Owner,
    prefixes: Vec<Prefix>,
    ban: Option<StoredBan>,
}

#[derive(Serialize, Deserialize)]
struct StoredBan {
    since: Timestamp,
    until: Option<Timestamp>,
    by: String,
    reason: Option<String>,
    #[serde(default)]
    fleet: bool,
}

/// One moment on both clocks, for converting between dates and deadlines.
#[derive(Clone, Copy)]
struct Clocks {
    date: Timestamp,
    monotonic: u64,
}

impl Clocks {
    fn now() -> Self {
        Self { date: Timestamp::now(), monotonic: kernel::now() }
    }

    fn store(self, ban: &Ban) -> StoredBan {
        let Ban { deadline, since, by, reason, fleet } = ban.clone();
        let left = Duration::from_nanos(deadline.saturating_sub(self.monotonic));
        let until = (deadline != Ban::FOREVER).then(|| self.date + left);
        StoredBan { since, until, by, reason, fleet }
    }

    /// Returns `None` if the ban has ended.
    fn restore(self, StoredBan { since, until, by, reason, fleet }: StoredBan) -> Option<Ban> {
        // A clock that has not been set yet must not make a ban longer than it was.
        let left = until.map(|until| until.duration_since(self.date.max(since)).try_into());
        let deadline = Ban::deadline(self.monotonic, left.transpose().ok()?);
        Some(Ban { deadline, since, by, reason, fleet })
    }
}

impl Store {
    /// Returns the stored bans that have not ended.
    pub fn bans(&self) -> Result<BanTable> {
        let clocks = Clocks::now();
        let had_snapshot = self.directory.join(SNAPSHOT).exists();
        let snapshot = self.read(SNAPSHOT, versioned::<Snapshot>)?;
        let journal = self.read(JOURNAL, parse_journal)?.filter(|(id, _)| match &snapshot {
            Some(snapshot) => snapshot.journal == Some(*id),
            // The journal of a damaged snapshot still has the newest bans.
            None => had_snapshot,
        });
        let entries = snapshot.into_iter().flat_map(|snapshot| snapshot.bans);
        let entries = entries.filter_map(|SnapshotEntry { prefix, owner, ban }| {
            let ban = clocks.restore(ban)?;
            let owner = owner.unwrap_or_else(|| Owner::implied_by(&ban));
            Some(BanEdit { owner, prefixes: vec![prefix], ban: Some(ban) })
        });
        let records = journal.into_iter().flat_map(|(_, records)| records);
        let records = records.map(|JournalRecord { owner, prefixes, ban }| BanEdit {
            owner,
            prefixes,
            ban: ban.and_then(|ban| clocks.restore(ban)),
        });
        // Regrouping lets the prefixes that were banned together share one copy of their ban.
        Ok(BanTable::from_iter(entries.chain(records)).to_edits().into_iter().collect())
    }

    /// Replaces the snapshot, and starts an empty journal if the list is long.
    pub(crate) fn save_bans(&self, table: &BanTable) -> Result<()> {
        let clocks = Clocks::now();
        let mut bans = Vec::from_iter(table.iter());
        // Release 0.1.0 keeps the last ban that it reads for a prefix, so the longest goes last.
        bans.sort_by_key(|&(prefix, _, ban)| (prefix, ban.deadline));
        let bans = bans.into_iter().map(|(prefix, owner, ban)| SnapshotEntry {
            prefix,
            owner: Some(owner.clone()),
            ban: clocks.store(ban),
        });
        let journal = (table.len() >= MIN_JOURNALED_BANS).then(|| fastrand::u32(..));
        let snapshot = Snapshot { version: VERSION, journal, bans: bans.collect() };
        self.replace(SNAPSHOT, |out| Ok(serde_json::to_writer_pretty(out, &snapshot)?))?;
        // If the old journal cannot be removed, its id keeps it from being read.
        let _ = fs::remove_file(self.directory.join(JOURNAL));
        journal.map_or(Ok(()), |journal| {
            self.replace(JOURNAL, |out| out.write_all(&encode(&JournalHeader { journal })))
        })
    }

    /// Stores `edits`, which `table` already has. Rewrites the snapshot if there is no journal, or
    /// if the journal cannot be written.
    pub(crate) fn save_ban_edits(&self, table: &BanTable, edits: &[BanEdit]) -> Result<()> {
        self.append_to_journal(edits).or_else(|_| self.save_bans(table))
    }

    fn append_to_journal(&self, edits: &[BanEdit]) -> io::Result<()> {
        // A journal whose snapshot has been deleted would not be read.
        fs::metadata(self.directory.join(SNAPSHOT))?;
        let path = self.directory.join(JOURNAL);
        // `O_NONBLOCK` keeps a FIFO in the journal's place from blocking the daemon.
        let mut file = File::options().append(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let (clocks, mut lines) = (Clocks::now(), Vec::new());
        for BanEdit { owner, prefixes, ban } in edits.iter().cloned() {
            // The line break comes first, so that a torn record cannot spoil the one after it.
            lines.push(b'\n');
            let ban = ban.map(|ban| clocks.store(&ban));
            serde_json::to_writer(&mut lines, &JournalRecord { owner, prefixes, ban })?;
        }
        file.write_all(&lines)?;
        file.sync_data()
    }
}

/// Returns the journal's id and its records. A damaged record is skipped with a warning.
fn parse_journal(bytes: &[u8]) -> Result<(u32, Vec<JournalRecord>)> {
    let mut lines = bytes.split(|&byte| byte == b'\n');
    let JournalHeader { journal } = versioned(lines.next().unwrap_or_default())?;
    let records =
        lines.zip(2..).filter(|(line, _)| !line.is_empty()).filter_map(|(line, number)| {
            let skip =
                |error| warn!("line {number} of {JOURNAL} is damaged, and is skipped: {error}");
            serde_json::from_slice(line).map_err(skip).ok()
        });
    Ok((journal, records.collect()))
}
