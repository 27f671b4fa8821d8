//! Runs each packet through the one or two policies of a replay, and gathers the report.

use anyhow::Result;
use jiff::Timestamp;
use limiter_common::abi::Action;

use super::{
    Options, Saving, batch::Batch, caveats::Caveats, difference::Difference, report::Replay,
    simulator::Simulator, timeline::Timeline,
};
use crate::{capture::Reader, compile::Compiled};

/// How many packets ahead to prefetch. Deciding this many takes longer than a load from memory.
const PREFETCH_DISTANCE: usize = 8;

pub(super) struct Replayer {
    simulator: Simulator,
    other: Option<(Simulator, Difference)>,
    timeline: Timeline,
    dropped: Option<Saving>,
    passed: Option<Saving>,
    top: usize,
    /// The first record's `time` and `stamp`.
    first: Option<(u64, u64)>,
    /// The time from the first record to the latest.
    last: u64,
}

impl Replayer {
    pub fn new(compiled: &Compiled, options: Options) -> Self {
        let Options { table_size, top, compare, dropped, passed, .. } = options;
        Self {
            simulator: Simulator::new(compiled, table_size),
            other: compare.map(|(other, name)| {
                let nat64 = [compiled, other].map(|it| it.policy.nat64().clone());
                (Simulator::new(other, table_size), Difference::new(name, nat64))
            }),
            timeline: Timeline::default(),
            dropped,
            passed,
            top,
            first: None,
            last: 0,
        }
    }

    pub fn process(&mut self, batch: &Batch) -> Result<()> {
        for (index, arrival) in batch.arrivals().iter().enumerate() {
            if let Some(coming) = batch.arrivals().get(index + PREFETCH_DISTANCE) {
                self.simulator.prefetch(&coming.packet);
            }
            let original = batch.original(index);
            let first = || (arrival.time, original.record().stamp);
            self.last = arrival.time - self.first.get_or_insert_with(first).0;
            let verdict = self.simulator.decide(arrival, &original);
            self.timeline.count(self.last, verdict.action);
            if let Some((other, difference)) = &mut self.other {
                difference.count(
                    &original,
                    verdict.action,
                    other.decide(arrival, &original).action,
                );
            }
            let saving =
                if verdict.action == Action::Drop { &mut self.dropped } else { &mut self.passed };
            if let Some(saving) = saving {
                saving.write(&original.record(), self.simulator.comment(verdict))?;
            }
        }
        Ok(())
    }

    pub fn finish(self, reader: &Reader, caveats: &Caveats) -> Result<Replay> {
        let Self { simulator, other, timeline, dropped, passed, top, first, last } = self;
        [dropped, passed].into_iter().flatten().try_for_each(Saving::finish)?;

        let mut warnings = reader.warnings();
        warnings.extend(caveats.warnings(simulator.manifest()));
        if first.is_none() && reader.left_out().elsewhere > 0 {
            warnings.push("no packet is addressed to a --host; check the address".into());
        }
        Ok(Replay {
            tally: simulator.tally(),
            start: first.and_then(|(_, stamp)| Timestamp::from_nanosecond(stamp.into()).ok()),
            seconds: last as f64 / 1e9,
            left_out: reader.left_out(),
            hardest_hit: simulator.hardest_hit(top),
            timeline: timeline.finish(),
            compare: other.map(|(other, difference)| difference.finish(other.tally(), top)),
            warnings,
        })
    }
}
