//! What the screen holds.

use std::collections::VecDeque;

use anyhow::Result;
use limiter_host::report::{Traffic, View};
use limiter_policy::printable;

/// A column each, on the widest of terminals.
const HISTORY: usize = 512;

/// Per second.
#[derive(Clone, Copy)]
pub struct Rate {
    pub packets: u64,
    pub bits: u64,
}

#[derive(Default)]
pub struct Screen {
    pub view: View,
    pub paused: bool,
    /// Whether the graphs show bits, not packets.
    pub bits: bool,
    pub latest: Option<Traffic>,
    /// Why `latest` is stale.
    pub trouble: Option<String>,
    /// Passed and dropped, newest first.
    pub history: VecDeque<[Rate; 2]>,
}

impl Screen {
    pub fn new(view: View) -> Self {
        Self { view, ..Self::default() }
    }

    pub fn take(&mut self, report: Result<Traffic>) {
        self.trouble = report.as_ref().err().map(|error| printable(&format!("{error:#}")));
        let (Ok(traffic), false) = (report, self.paused) else { return };
        let rate = |packets: u64, bytes: u64| Rate {
            packets: (packets as f64 / traffic.seconds).round() as u64,
            bits: (8.0 * bytes as f64 / traffic.seconds).round() as u64,
        };
        let tally = &traffic.status.tally;
        self.history.truncate(HISTORY - 1);
        self.history.push_front([
            rate(tally.passed, tally.passed_bytes),
            rate(tally.dropped, tally.dropped_bytes),
        ]);
        self.latest = Some(traffic);
    }

    pub fn next_view(&mut self) {
        self.view = match self.view {
            View::All => View::Dropped,
            View::Dropped => View::Passed,
            View::Passed => View::All,
        };
    }
}
