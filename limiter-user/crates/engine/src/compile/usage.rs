//! Saves and restores what has been used of a quota, so that it outlasts the kernel's maps.
//!
//! Every charge is written through to a cell, so the cells and the salt that picks them record all
//! spending, even that of evicted keys.

use std::collections::BTreeMap;

use limiter_common::abi::{Atomic64, Meter};
use limiter_policy::{Per, RuleName, SECOND, Unit};
use serde::{Deserialize, Serialize};

use super::{Buckets, Moment};

pub type Usages = BTreeMap<RuleName, Usage>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub per: Per,
    pub unit: Unit,
    pub salt: u64,
    /// The end of the period, in Unix seconds.
    pub resets: u64,
    /// The number of cells that the limit had.
    pub cells: u32,
    /// The index of each cell that has been charged, with its packets or bytes.
    pub used: Vec<(u32, u64)>,
}

impl Usage {
    pub fn read(buckets: &Buckets, meter: &Meter, cells: &[Atomic64], at: Moment) -> Self {
        let virtual_now = meter.bounds(at.now).virtual_now;
        let used =
            (0..).zip(cells).map(|(index, cell)| (index, cell.load().saturating_sub(virtual_now)));
        Self {
            per: buckets.per,
            unit: buckets.gauge.rate.unit,
            salt: buckets.salt,
            resets: (at.unix_at(meter.window_end(at.now)) + SECOND / 2) / SECOND,
            cells: buckets.cells,
            // A TAT that is more than a window's step ahead was charged in the next period.
            used: used.filter(|&(_, used)| used > 0 && used <= meter.whole).collect(),
        }
    }

    /// Returns the most that any key has used.
    pub fn most(&self) -> u64 {
        self.used.iter().map(|&(_, used)| used).max().unwrap_or(0)
    }

    /// Charges new buckets with this usage, if they count the same thing and the period is still
    /// running. The buckets must have been given this salt.
    pub fn restore(&self, buckets: &Buckets, meter: &Meter, cells: &[Atomic64], at: Moment) {
        let same = (buckets.per, buckets.gauge.rate.unit) == (self.per, self.unit);
        if !same || at.unix / SECOND >= self.resets || !self.cells.is_power_of_two() {
            return;
        }
        let virtual_now = meter.bounds(at.now).virtual_now;
        for &(index, used) in &self.used {
            // A cell is picked by the low bits of a hash, so another table size folds or repeats them.
            let first = index as usize % cells.len();
            for cell in cells[first..].iter().step_by(self.cells as usize) {
                cell.raise(cell.load(), virtual_now + used.min(meter.whole));
            }
        }
    }
}
