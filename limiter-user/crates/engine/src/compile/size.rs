//! Sizes the LRU maps.

use limiter_common::abi;
use serde::{Deserialize, Serialize};

/// The number of source and prefix buckets that can have entries. It is a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSize(u32);

impl Default for TableSize {
    fn default() -> Self {
        Self(1 << 18)
    }
}

impl TableSize {
    pub const RANGE: std::ops::RangeInclusive<u32> = 1024..=1 << 24;

    /// Rounds `keys` up to a power of two. Returns `None` if it is outside [`Self::RANGE`].
    pub fn new(keys: u32) -> Option<Self> {
        Self::RANGE.contains(&keys).then(|| Self(keys.next_power_of_two()))
    }

    pub fn clients(self, table: abi::ClientTable) -> u32 {
        match table {
            abi::ClientTable::Known => self.0,
            abi::ClientTable::Candidates => (self.0 / 4).max(*Self::RANGE.start()),
        }
    }

    pub fn entries(self, table: abi::Table) -> u32 {
        match table {
            abi::Table::Sources => self.0,
            abi::Table::Services => (self.0 / 16).max(*Self::RANGE.start()),
            abi::Table::Offenders => (self.0 / 8).max(*Self::RANGE.start()),
        }
    }
}
