//! Adds up the packet counters that each CPU keeps in a pinned array.

use std::{mem::offset_of, path::Path};

use anyhow::Result;
use bytemuck::Pod;
use limiter_common::abi::{Counters, RuleCounts, Totals};

use super::{
    map::{Map, MappedArray},
    upgrade,
};

/// The counters of all CPUs.
pub(super) struct AllCounters(Vec<CounterArray>);

/// A mapped array, and the byte offset of each [`Counters`] in it.
pub(super) struct CounterArray {
    pub memory: MappedArray,
    pub offsets: Vec<usize>,
}

impl CounterArray {
    /// Opens the array `counters`. It has an element for each possible CPU, and one more at the end for
    /// the counts that an upgrade has carried over.
    pub fn open(state_dir: &Path) -> Result<Self> {
        let memory = Map::<u32, Counters>::open(&state_dir.join("counters"))?.mmap()?;
        let offsets = (0..size_of_val(&*memory)).step_by(size_of::<Counters>()).collect();
        Ok(Self { memory, offsets })
    }

    /// Adds every CPU's counters from byte `offset` on to `sums`.
    pub fn add_to(&self, sums: &mut [u64], offset: usize) {
        for start in &self.offsets {
            for (sum, counter) in sums.iter_mut().zip(&self.memory[(start + offset) / 8..]) {
                *sum = sum.wrapping_add(counter.load());
            }
        }
    }
}

impl AllCounters {
    pub fn open(state_dir: &Path) -> Result<Self> {
        Ok(Self(match upgrade::counters_in_transit(state_dir)? {
            Some(arrays) => arrays,
            None => vec![CounterArray::open(state_dir)?],
        }))
    }

    pub fn totals(&self) -> Totals {
        self.sum(offset_of!(Counters, totals))
    }

    pub fn of_slot(&self, slot: u32) -> RuleCounts {
        self.sum(slot_offset(slot))
    }

    /// Zeroes a slot that no loaded program uses.
    pub fn clear(&self, slot: u32) {
        for CounterArray { memory, offsets } in &self.0 {
            for start in offsets {
                memory.write(start + slot_offset(slot), &[RuleCounts::default()]);
            }
        }
    }

    fn sum<T: Pod>(&self, offset: usize) -> T {
        let mut sum = [T::zeroed()];
        self.0.iter().for_each(|array| array.add_to(bytemuck::cast_slice_mut(&mut sum), offset));
        sum[0]
    }
}

fn slot_offset(slot: u32) -> usize {
    offset_of!(Counters, rules) + slot as usize * size_of::<RuleCounts>()
}
