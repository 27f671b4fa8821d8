//! Counts verdicts over time, in a fixed number of intervals that widen as the capture goes on.
//!
//! Only intervals with packets are stored, so a long silence does not widen the others.

use limiter_common::abi::Action;
use limiter_policy::MILLISECOND;

use super::report::{self, Interval};

const MAX_INTERVALS: usize = 30;
/// With more gaps than this, the intervals are too narrow for the traffic.
const MAX_GAPS: usize = 3;
/// The factors that take the width from a millisecond to a day in round steps. After that it
/// doubles.
const WIDENINGS: [u64; 18] = [5, 2, 5, 2, 5, 2, 5, 2, 3, 2, 5, 2, 3, 2, 2, 3, 2, 2];

pub(super) struct Timeline {
    /// The width of an interval, in nanoseconds.
    width: u64,
    /// The time at which the last interval ends.
    end: u64,
    widenings: usize,
    intervals: Vec<Interval>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width: MILLISECOND, end: 0, widenings: 0, intervals: Vec::new() }
    }
}

impl Timeline {
    /// Counts one packet. `time` must not be less than in the call before.
    #[inline]
    pub fn count(&mut self, time: u64, action: Action) {
        if time >= self.end {
            self.open(time);
        }
        let interval = self.intervals.last_mut().expect("one has been opened");
        interval.passed += u64::from(action != Action::Drop);
        interval.dropped += u64::from(action == Action::Drop);
        interval.would_drop += u64::from(action == Action::WouldDrop);
    }

    #[cold]
    fn open(&mut self, time: u64) {
        self.intervals.push(Interval { index: time / self.width, ..Interval::default() });
        while self.intervals.len() > MAX_INTERVALS {
            self.widen();
        }
        self.end = (time / self.width + 1) * self.width;
    }

    fn widen(&mut self) {
        let factor = WIDENINGS.get(self.widenings).copied().unwrap_or(2);
        (self.width, self.widenings) = (self.width * factor, self.widenings + 1);
        self.intervals.iter_mut().for_each(|interval| interval.index /= factor);
        self.intervals.dedup_by(|later, earlier| {
            let same = later.index == earlier.index;
            if same {
                earlier.passed += later.passed;
                earlier.dropped += later.dropped;
                earlier.would_drop += later.would_drop;
            }
            same
        });
    }

    pub fn finish(mut self) -> report::Timeline {
        let silent = |pair: &&[Interval]| pair[1].index > pair[0].index + 1;
        while self.intervals.windows(2).filter(silent).count() > MAX_GAPS {
            self.widen();
        }
        report::Timeline { interval_ms: self.width / MILLISECOND, intervals: self.intervals }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_packet_lands_in_its_interval_at_any_scale() {
        let mut rng = fastrand::Rng::with_seed(1);
        for scale in 0..63 {
            let mut times: Vec<_> = (0..500).map(|_| rng.u64(..) >> 1 >> scale).collect();
            times.sort_unstable();
            let mut timeline = Timeline::default();
            times.iter().for_each(|&time| timeline.count(time, Action::Drop));
            let report::Timeline { interval_ms, intervals } = timeline.finish();
            assert!(intervals.len() <= MAX_INTERVALS);
            let index = |time: &u64| time / (interval_ms * MILLISECOND);
            let runs = times.chunk_by(|a, b| index(a) == index(b));
            let counted = intervals.iter().map(|interval| (interval.index, interval.dropped));
            assert!(counted.eq(runs.map(|run| (index(&run[0]), run.len() as u64))));
        }
    }
}
