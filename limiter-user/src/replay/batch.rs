//! Parsed packets, on their way from the thread that reads them to the one that judges them.

use std::ops::Range;

use limiter_common::packet::{Packet, Unjudged, parse_for};

use crate::capture::Record;

/// A batch is large enough to hide the waking of a thread, and small enough to stay in a cache.
const PACKETS: usize = 2048;
const BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Batch {
    arrivals: Vec<Arrival>,
    bytes: Vec<u8>,
}

pub struct Arrival {
    pub packet: Packet,
    pub parsed: Result<(), Unjudged>,
    /// Its bytes are the batch's `span`.
    record: Record<'static>,
    span: Range<usize>,
}

impl Batch {
    /// `fields` are those that some policy on trial uses.
    #[inline]
    pub fn push(&mut self, record: &Record, fields: u32) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(record.bytes);
        let arrival = self.arrivals.push_mut(Arrival {
            packet: Packet::default(),
            parsed: Ok(()),
            record: Record { bytes: &[], ..*record },
            span: start..self.bytes.len(),
        });
        arrival.parsed =
            parse_for(&|field| fields & field as u32 != 0, record, &mut arrival.packet);
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.arrivals.len() >= PACKETS || self.bytes.len() >= BYTES
    }

    pub fn arrivals(&self) -> &[Arrival] {
        &self.arrivals
    }

    #[inline]
    pub fn record(&self, arrival: &Arrival) -> Record<'_> {
        Record { bytes: &self.bytes[arrival.span.clone()], ..arrival.record }
    }

    pub fn clear(&mut self) {
        self.arrivals.clear();
        self.bytes.clear();
    }
}
