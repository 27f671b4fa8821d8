//! Presents the demo's results as a table or as JSON, and judges whether they are good enough.

use std::{
    fmt::{self, Display},
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_engine::report::figures::grouped;
use limiter_lab::Sent;
use serde::Serialize;

use super::limiter::Stopped;

pub(crate) struct Visit {
    pub requests: u64,
    /// The latency of each request that got the right answer.
    pub latencies: Vec<Duration>,
}

#[derive(Serialize)]
pub(crate) struct Report {
    pub scene: &'static str,
    pub quiet: Run,
    pub unprotected: Run,
    /// The run with a limit that cannot tell clients from the flood. Only the TLS demo has one.
    pub plain_limit: Option<Run>,
    pub protected: Run,
}

#[derive(Clone, Default, Serialize)]
pub(crate) struct Run {
    flood_sent: u64,
    flood_per_second: u64,
    /// The server's kernel counts these, and not the limiter.
    flood_reached_server: u64,
    #[serde(flatten)]
    pub stopped: Stopped,
    requests: u64,
    served: u64,
    /// The latencies are of the requests that were served.
    median_latency_ms: Option<f64>,
    p99_latency_ms: Option<f64>,
}

impl Run {
    pub(crate) fn new(flood: Sent, flood_reached_server: u64, visit: Visit) -> Self {
        let Visit { requests, mut latencies } = visit;
        latencies.sort();
        let percentile = |percent: usize| {
            let latency = latencies.get(latencies.len() * percent / 100)?;
            Some(latency.as_micros() as f64 / 1e3)
        };
        Self {
            flood_sent: flood.packets,
            flood_per_second: (flood.packets as f64 / flood.elapsed.as_secs_f64()) as u64,
            flood_reached_server,
            stopped: Stopped::default(),
            requests,
            served: latencies.len() as u64,
            median_latency_ms: percentile(50),
            p99_latency_ms: percentile(99),
        }
    }
}

impl Report {
    /// Fails unless the flood was dropped and the client served. The margins allow for a busy
    /// machine, but not for a limiter that drops nothing or everything.
    pub(crate) fn verdict(&self) -> Result<()> {
        let Run { flood_sent: sent, flood_reached_server: reached, .. } = self.protected;
        let Run { stopped: Stopped { dropped, .. }, requests, served, .. } = self.protected;
        ensure!(
            dropped * 10 > sent * 9 && reached * 10 < sent,
            "the limiter did not stop the flood: of {sent} packets it dropped {dropped}, \
             and {reached} reached the server"
        );
        ensure!(
            served * 100 > requests * 95,
            "with the limiter on, only {served} of the client's {requests} requests were served"
        );
        Ok(())
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut columns = vec![("no flood", &self.quiet), ("flood", &self.unprotected)];
        columns.extend(self.plain_limit.iter().map(|run| ("plain limit", run)));
        columns.push(("flood, limiter", &self.protected));

        write!(f, "{:24}", "")?;
        columns.iter().try_for_each(|(heading, _)| write!(f, "{heading:>16}"))?;
        let mut row = |label: &str, cell: fn(&Run) -> String| {
            write!(f, "\n{label:24}")?;
            columns.iter().try_for_each(|(_, run)| write!(f, "{:>16}", cell(run)))
        };
        row("flood sent", |run| grouped(run.flood_sent))?;
        row("  per second", |run| grouped(run.flood_per_second))?;
        row("  reached the server", |run| grouped(run.flood_reached_server))?;
        row("dropped in native XDP", |run| grouped(run.stopped.dropped))?;
        if self.protected.stopped.challenged > 0 {
            row("  answered with a cookie", |run| grouped(run.stopped.challenged))?;
        }
        row("client requests served", |run| format!("{} of {}", run.served, run.requests))?;
        row("  median latency", |run| milliseconds(run.median_latency_ms))?;
        row("  99th percentile", |run| milliseconds(run.p99_latency_ms))
    }
}

fn milliseconds(latency: Option<f64>) -> String {
    latency.map_or("-".into(), |latency| format!("{latency:.2} ms"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(dropped: u64, served: u64) -> Result<()> {
        let protected = Run {
            flood_sent: 10_000,
            flood_reached_server: 10_000 - dropped,
            stopped: Stopped { dropped, challenged: 0 },
            requests: 100,
            served,
            ..Run::default()
        };
        let (quiet, unprotected) = Default::default();
        Report { scene: "", quiet, unprotected, plain_limit: None, protected }.verdict()
    }

    #[test]
    fn the_demo_passes_only_if_the_flood_is_dropped_and_the_client_served() {
        assert!(verdict(9_990, 100).is_ok());
        assert!(verdict(0, 100).is_err());
        assert!(verdict(10_000, 0).is_err());
    }
}
