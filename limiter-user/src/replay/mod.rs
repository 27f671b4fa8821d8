//! Runs a capture through the decision, on the capture's own clock.

mod caveats;
mod difference;
mod queue;
mod ranking;
mod saving;
mod timeline;
mod trial;

use std::ops::ControlFlow;

use anyhow::Result;
use caveats::Caveats;
use difference::Difference;
use jiff::Timestamp;
use limiter_common::decide::Action;
use queue::Queue;
pub use saving::Saving;
use timeline::Timeline;
use trial::Trial;

use crate::{
    capture::{Hosts, Reader},
    compile::{Compiled, TableSize},
    report::replay::Replay,
};

/// Packets between two calls to the observer.
const STRIDE: u64 = 1024;

pub struct Options<'a> {
    pub hosts: Hosts,
    pub table_size: TableSize,
    /// How many sources each list names.
    pub top: usize,
    /// A second policy, and what to call it.
    pub compare: Option<(&'a Compiled, String)>,
    pub dropped: Option<Saving>,
    pub passed: Option<Saving>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self {
            hosts: Hosts::default(),
            table_size: TableSize::default(),
            top: 5,
            compare: None,
            dropped: None,
            passed: None,
        }
    }
}

/// `observer` is told now and then how many packets are done, and may call the rest off.
pub fn replay(
    reader: &mut Reader,
    compiled: &Compiled,
    options: Options,
    observer: &mut dyn FnMut(&Reader, u64) -> ControlFlow<()>,
) -> Result<Replay> {
    let Options { hosts, table_size, top, compare, mut dropped, mut passed } = options;
    let mut trial = Trial::new(compiled, table_size);
    let mut other =
        compare.map(|(other, name)| (Trial::new(other, table_size), Difference::new(name)));
    let (mut timeline, mut caveats) = (Timeline::default(), Caveats::default());
    let (mut packets, mut first, mut last) = (0, None, 0);

    let mut queue = Queue::default();
    while let Some(record) = queue.next(reader, &hosts, |coming| trial.expect(coming))? {
        let (origin, _) = *first.get_or_insert((record.time, record.stamp));
        last = record.time - origin;
        let verdict = trial.judge(&record);
        timeline.count(last, verdict.action);
        caveats.note(&record, verdict.reason, trial.packet());
        if let Some((other, difference)) = &mut other {
            difference.count(&record, verdict.action, other.judge(&record).action);
        }
        let saving = if verdict.action == Action::Drop { &mut dropped } else { &mut passed };
        if let Some(saving) = saving {
            saving.write(&record, trial.comment(verdict))?;
        }
        packets += 1;
        if packets % STRIDE == 0 && observer(reader, packets).is_break() {
            break;
        }
    }
    [dropped, passed].into_iter().flatten().try_for_each(Saving::finish)?;

    let mut warnings = reader.warnings();
    warnings.extend(caveats.warnings(trial.manifest()));
    if packets == 0 && reader.left_out().elsewhere > 0 {
        warnings.push("no packet is addressed to a --host; check the address".into());
    }
    Ok(Replay {
        tally: trial.tally(),
        start: first.and_then(|(_, stamp)| Timestamp::from_nanosecond(stamp.into()).ok()),
        seconds: last as f64 / 1e9,
        left_out: reader.left_out(),
        hardest_hit: trial.hardest_hit(top),
        timeline: timeline.finish(),
        compare: other.map(|(other, difference)| difference.finish(other.tally(), top)),
        warnings,
    })
}
