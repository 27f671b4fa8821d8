//! The maps that outlive policies: buckets, cells, bans, counters and samples.

use std::{
    mem::offset_of,
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result};
use limiter_common::{
    layout::{Count, Counters, Cpu, Entry, RuleCounts, Table, Totals},
    sample::{RING, Sample, Samples},
};
use limiter_engine::compile::{Buckets, Cap};

use super::map::{INNER, MMAPABLE, Map, Words};

pub struct State {
    tables: [Map<u64, Entry>; 3],
    /// Takes an array's descriptor.
    shelves: Map<u32, u32>,
    pub(super) ban_trie: Map<u32, u32>,
    /// Pinned only once a policy has had a reserve.
    known: Option<Map<u64, u64>>,
    cpus: Words,
    pub(super) directory: PathBuf,
}

impl State {
    /// The program's names for these maps. Their pins are the same in lower case.
    pub(super) const MAPS: [&str; 6] =
        ["SOURCES", "SERVICES", "OFFENDERS", "BANS", "CELLS", "CPUS"];

    pub(super) fn open(directory: &Path) -> Result<Self> {
        let optional = |name| {
            Some(directory.join(name))
                .filter(|path| path.exists())
                .map(|path| Map::open(&path))
                .transpose()
        };
        optional("candidates")?;
        Ok(Self {
            known: optional("known")?,
            tables: [
                Map::open(&directory.join("sources"))?,
                Map::open(&directory.join("services"))?,
                Map::open(&directory.join("offenders"))?,
            ],
            shelves: Map::open(&directory.join("cells"))?,
            ban_trie: Map::open(&directory.join("bans"))?,
            directory: directory.into(),
            cpus: Map::<u32, Cpu>::open(&directory.join("cpus"))?.words()?,
        })
    }

    /// Where each CPU keeps the counter that lies `offset` bytes into [`Counters`].
    fn counters(&self, offset: usize) -> impl Iterator<Item = usize> {
        (offset_of!(Cpu, counters) + offset..size_of_val(&*self.cpus)).step_by(size_of::<Cpu>())
    }

    fn sum<T: bytemuck::Pod>(&self, offset: usize) -> T {
        let mut sum = T::zeroed();
        for part in self.counters(offset).map(|offset| self.cpus.read::<T>(offset)) {
            let parts: &[Count] = bytemuck::cast_slice(std::slice::from_ref(&part));
            for (sum, part) in bytemuck::cast_slice_mut::<T, Count>(std::slice::from_mut(&mut sum))
                .iter_mut()
                .zip(parts)
            {
                sum.packets = sum.packets.wrapping_add(part.packets);
                sum.bytes = sum.bytes.wrapping_add(part.bytes);
            }
        }
        sum
    }

    pub fn totals(&self) -> Totals {
        self.sum(offset_of!(Counters, totals))
    }

    pub fn counts(&self, slot: u32) -> RuleCounts {
        self.sum(slot_offset(slot))
    }

    /// Zeroes a slot that no loaded program uses.
    pub(super) fn clear(&self, slot: u32) {
        self.counters(slot_offset(slot))
            .for_each(|offset| self.cpus.write(offset, &[RuleCounts::default()]));
    }

    pub fn capacity(&self, table: Table) -> u32 {
        self.tables[table as usize].capacity()
    }

    pub fn entries(&self, table: Table, mut visit: impl FnMut(u64, &Entry)) -> Result<()> {
        self.tables[table as usize]
            .scan(|&key, entry| visit(key, entry))
            .context("cannot list the buckets")
    }

    pub fn entry(&self, table: Table, key: u64) -> Result<Option<Entry>> {
        Ok(self.tables[table as usize].get(key)?.map(|entry| *entry))
    }

    /// When a client that has become known was last seen.
    pub fn last_seen(&self, client: u64) -> Result<Option<u64>> {
        Ok(self
            .known
            .as_ref()
            .map(|known| known.get(client))
            .transpose()?
            .flatten()
            .map(|time| *time))
    }

    pub fn remove_entry(&self, table: Table, key: u64) -> Result<bool> {
        Ok(self.tables[table as usize].remove(key)?)
    }

    /// The samples written since `cursor`, as far as the rings still hold them. An empty cursor
    /// starts at the present.
    pub fn samples(&self, cursor: &mut Vec<u64>) -> Vec<Sample> {
        let mut samples = Vec::new();
        for (cpu, base) in (offset_of!(Cpu, samples)..size_of_val(&*self.cpus))
            .step_by(size_of::<Cpu>())
            .enumerate()
        {
            let written = || self.cpus.read::<u64>(base + offset_of!(Samples, written));
            let end = written();
            if cursor.len() <= cpu {
                cursor.push(end);
            }
            for index in cursor[cpu].max(end.saturating_sub(RING as u64))..end {
                let sample = self.cpus.read(
                    base + offset_of!(Samples, ring) + index as usize % RING * size_of::<Sample>(),
                );
                // Unless the CPU has come round to its place again meanwhile.
                if written() < index + RING as u64 {
                    samples.push(sample);
                }
            }
            cursor[cpu] = end;
        }
        samples
    }

    /// Gives each of these limits empty cells.
    pub(super) fn shelve(&self, limits: &[&Buckets]) -> Result<()> {
        together(limits, |buckets| {
            let cells = Map::<u32, u64>::array("limiter_cells", buckets.cells, INNER | MMAPABLE)?;
            cells.pin(&self.clear_pin(buckets.shelf)?)?;
            Ok(self.shelves.set(buckets.shelf, &(cells.as_fd().as_raw_fd() as u32))?)
        })
        .context("cannot allocate the limits' cells; use fewer limits or a smaller --table-size")
    }

    pub(super) fn unshelve(&self, shelves: &[u32]) -> Result<()> {
        together(shelves, |&shelf| {
            self.clear_pin(shelf)?;
            Ok(self.shelves.remove(shelf).map(drop)?)
        })
    }

    pub fn cells(&self, buckets: &Buckets) -> Result<Words> {
        Ok(Map::<u32, u64>::open(&self.pin_of(buckets.shelf))?.words()?)
    }

    /// A shelf gives back only its array's id, and opening that would take `CAP_SYS_ADMIN`.
    fn pin_of(&self, shelf: u32) -> PathBuf {
        self.directory.join(format!("cells-{shelf}"))
    }

    fn clear_pin(&self, shelf: u32) -> Result<PathBuf> {
        let path = self.pin_of(shelf);
        if path.exists() {
            std::fs::remove_file(&path)?;
        }
        Ok(path)
    }

    /// Caps the cells, and evicts the entries that owe too much so that they start again from
    /// their cells. Rewriting an entry from here could undo a packet's payment.
    pub(super) fn cap(&self, caps: &[(Buckets, Cap)], now: impl Fn() -> u64 + Sync) -> Result<()> {
        if caps.is_empty() {
            return Ok(());
        }
        together(caps, |(buckets, cap)| self.cells(buckets).map(|cells| cap.apply(&cells, &now)))?;
        for table in &self.tables[..Table::Offenders as usize] {
            let mut over = Vec::new();
            table.scan(|&key, entry| {
                if caps.iter().any(|(buckets, cap)| {
                    buckets.id == entry.rule && cap.exceeded_by(entry.word, &now)
                }) {
                    over.push(key);
                }
            })?;
            over.into_iter().try_for_each(|key| table.remove(key).map(drop))?;
        }
        Ok(())
    }
}

fn slot_offset(slot: u32) -> usize {
    offset_of!(Counters, rules) + slot as usize * size_of::<RuleCounts>()
}

/// Each write to a map of maps waits out an RCU grace period. Threads wait it out together.
fn together<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    const THREADS: usize = 128;
    thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(THREADS).max(1));
        let workers = shares.map(|share| {
            thread::Builder::new().spawn_scoped(scope, || share.iter().try_for_each(&work))
        });
        let workers: Vec<_> = workers.collect::<Result<_, _>>()?;
        workers.into_iter().try_for_each(|worker| worker.join().expect("map writes do not panic"))
    })
}
