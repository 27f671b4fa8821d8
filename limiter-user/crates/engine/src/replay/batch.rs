//! Carries parsed packets from the thread that reads them to the thread that decides them.

use std::ops::Range;

use limiter_common::{
    abi::Packet,
    parse::{Frame, Unjudged, parse_for},
};

use crate::capture::Record;

/// A batch is large enough to hide the waking of a thread, and small enough to stay in a cache.
const PACKETS: usize = 2048;
const BYTES: usize = 512 << 10;

/// Moving a cache line between cores costs more than deciding a packet, so the parsed headers are
/// stored separately from the records, which few decisions need.
#[derive(Default)]
pub(super) struct Batch {
    arrivals: Vec<Arrival>,
    /// Each record, with the range of its frame in `bytes`.
    records: Vec<(Record<'static>, Range<usize>)>,
    bytes: Vec<u8>,
}

pub(super) struct Arrival {
    pub time: u64,
    pub parsed: Result<(), Unjudged>,
    pub packet: Packet,
}

/// One of a batch's records, which is fetched only if it is asked for.
pub(super) struct Original<'a> {
    batch: &'a Batch,
    index: usize,
}

impl Batch {
    /// Parses and stores a record. `fields` are the optional fields that either policy uses.
    #[inline]
    pub fn push(&mut self, record: &Record, fields: u32) -> &Arrival {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(record.bytes);
        self.records.push((Record { bytes: &[], ..*record }, start..self.bytes.len()));
        let mut packet = Packet::default();
        let parsed = parse_for(&|field| fields & field as u32 != 0, record, &mut packet);
        self.arrivals.push_mut(Arrival { time: record.time, parsed, packet })
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.arrivals.len() >= PACKETS || self.bytes.len() >= BYTES
    }

    pub fn arrivals(&self) -> &[Arrival] {
        &self.arrivals
    }

    pub fn original(&self, index: usize) -> Original<'_> {
        Original { batch: self, index }
    }

    pub fn clear(&mut self) {
        self.arrivals.clear();
        self.records.clear();
        self.bytes.clear();
    }
}

impl<'a> Original<'a> {
    #[inline]
    pub fn record(&self) -> Record<'a> {
        let (record, place) = &self.batch.records[self.index];
        Record { bytes: &self.batch.bytes[place.clone()], ..*record }
    }
}

impl Frame for Original<'_> {
    const RECORDED: bool = true;

    fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        self.record().bytes.bytes(offset, length)
    }

    fn length(&self, expected: usize) -> usize {
        self.record().length(expected)
    }
}
