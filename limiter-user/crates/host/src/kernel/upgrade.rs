//! Migrates pins from layout 1 to layout 2 under a running program.
//!
//! The layouts differ in one map. Layout 1 has `cpus`, which holds each CPU's counters together with
//! its scratch memory and its samples. Layout 2 has `counters`, which holds the counters alone. Every
//! other map is the same, so the old and the new program share the buckets, cells, bans and known
//! clients, and nothing needs copying.
//!
//! An upgrade is therefore an ordinary reload inside `layout-1`, and then [`finish`]. Until that has
//! run, readers add up both maps. The process may die at any point, and the next start goes on.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use limiter_common::abi::Counters;

use super::{Pins, counters::CounterArray, map::Map};

pub(super) const LAYOUT_1: &str = "layout-1";

/// One CPU's element of `cpus`.
type Layout1Cpu = [u64; 460_160 / 8];
/// The offset in bytes of the [`Counters`] in a [`Layout1Cpu`].
const LAYOUT_1_COUNTERS: usize = 768;

fn open_cpus(state_dir: &Path) -> Result<Option<CounterArray>> {
    let path = state_dir.join("cpus");
    if !path.exists() {
        return Ok(None);
    }
    let memory = Map::<u32, Layout1Cpu>::open(&path)?.mmap()?;
    let offsets = (LAYOUT_1_COUNTERS..size_of_val(&*memory)).step_by(size_of::<Layout1Cpu>());
    Ok(Some(CounterArray { offsets: offsets.collect(), memory }))
}

/// Returns the arrays that hold the counters while `cpus` is still pinned, or `None` once it has gone.
pub(super) fn counters_in_transit(state_dir: &Path) -> Result<Option<Vec<CounterArray>>> {
    let Some(old) = open_cpus(state_dir)? else { return Ok(None) };
    let mut arrays = vec![old];
    if state_dir.join("counters").exists() {
        let mut new = CounterArray::open(state_dir)?;
        // The last element may hold a copy of `cpus` already, which must not count twice.
        new.offsets.pop();
        arrays.push(new);
    }
    Ok(Some(arrays))
}

/// Carries the old counts over and renames the directory. No program of layout 1 may still be attached.
/// This does nothing to pins that are of layout 2 already.
pub(super) fn finish(pins: &Pins) -> Result<()> {
    let (directory, state_dir) = (pins.layout_dir(), pins.state_dir());
    if let Some(old) = open_cpus(&state_dir)? {
        let (new, mut sums) = (CounterArray::open(&state_dir)?, vec![0; size_of::<Counters>() / 8]);
        old.add_to(&mut sums, 0);
        new.memory.write(*new.offsets.last().context("the counters are empty")?, &sums);
        fs::remove_file(state_dir.join("cpus"))?;
    }
    if directory != pins.current_layout_dir() {
        fs::rename(directory, pins.current_layout_dir())?;
    }
    Ok(())
}
