//! Reads a few packets ahead, so that their buckets are in the CPU's cache when their turn comes.

use anyhow::Result;

use crate::capture::{Hosts, Reader, Record};

/// Judging this many packets takes longer than a load from memory.
const DEPTH: usize = 8;

#[derive(Default)]
pub struct Queue {
    /// A ring of records, each with its bytes beside it.
    places: [(Record<'static>, Vec<u8>); DEPTH],
    read: usize,
    taken: usize,
    ended: bool,
}

impl Queue {
    /// The next record that `hosts` received. `announce` sees each some turns earlier.
    #[inline]
    pub fn next(
        &mut self,
        reader: &mut Reader,
        hosts: &Hosts,
        announce: impl Fn(&Record),
    ) -> Result<Option<Record<'_>>> {
        while !self.ended && self.read - self.taken < DEPTH {
            let Some(record) = reader.received(hosts)? else {
                self.ended = true;
                break;
            };
            announce(&record);
            let (facts, bytes) = &mut self.places[self.read % DEPTH];
            *facts = Record { bytes: &[], ..record };
            record.bytes.clone_into(bytes);
            self.read += 1;
        }
        if self.taken == self.read {
            return Ok(None);
        }
        let (facts, bytes) = &self.places[self.taken % DEPTH];
        self.taken += 1;
        Ok(Some(Record { bytes, ..*facts }))
    }
}
