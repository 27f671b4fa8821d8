//! The state of the live screen.

use std::collections::VecDeque;

use anyhow::Result;
use limiter_host::report::{Traffic, View};
use limiter_policy::printable;

/// The reports that the graphs keep, enough for one in each column of the widest terminal.
const HISTORY: usize = 512;

/// Traffic per second.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub packets: u64,
    pub bits: u64,
}

#[derive(Default)]
pub(super) struct Screen {
    pub view: View,
    pub paused: bool,
    /// Whether the graphs show bits, not packets.
    pub bits: bool,
    pub latest: Option<Traffic>,
    /// The error that kept `latest` from being updated.
    pub error: Option<String>,
    /// The rates of passed and dropped traffic, newest first.
    pub history: VecDeque<[Rate; 2]>,
}

impl Screen {
    pub fn new(view: View) -> Self {
        Self { view, ..Self::default() }
    }

    pub fn update(&mut self, report: Result<Traffic>) {
        self.error = report.as_ref().err().map(|error| printable(&format!("{error:#}")));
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
