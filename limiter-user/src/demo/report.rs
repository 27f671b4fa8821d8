//! What the demo saw, as a table or as JSON, and whether that is good enough.

use std::{
    fmt::{self, Display},
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_engine::report::figures::grouped;
use limiter_lab::Sent;
use serde::Serialize;

use super::limiter::Stopped;

pub struct Visit {
    pub requests: u64,
    /// One for each request that got the right answer.
    pub latencies: Vec<Duration>,
}

#[derive(Serialize)]
pub struct Report {
    pub scene: &'static str,
    pub quiet: Scene,
    pub unprotected: Scene,
    /// A limit that cannot tell clients from the flood, in a scene where that matters.
    pub plain_limit: Option<Scene>,
    pub protected: Scene,
}

#[derive(Clone, Default, Serialize)]
pub struct Scene {
    flood_sent: u64,
    flood_per_second: u64,
    /// By the count of the server's kernel, not the limiter's.
    flood_reached_server: u64,
    #[serde(flatten)]
    pub stopped: Stopped,
    requests: u64,
    served: u64,
    /// Among the requests that were served.
    median_latency_ms: Option<f64>,
    p99_latency_ms: Option<f64>,
}

impl Scene {
    pub fn new(flood: Sent, flood_reached_server: u64, visit: Visit) -> Self {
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
    /// The margins leave room for a slow or busy machine, and none for a limiter that is idle or
    /// drops everything.
    pub fn verdict(&self) -> Result<()> {
        let Scene { flood_sent: sent, flood_reached_server: reached, .. } = self.protected;
        let Scene { stopped: Stopped { dropped, .. }, requests, served, .. } = self.protected;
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
        columns.extend(self.plain_limit.iter().map(|scene| ("plain limit", scene)));
        columns.push(("flood, limiter", &self.protected));

        write!(f, "{:24}", "")?;
        columns.iter().try_for_each(|(heading, _)| write!(f, "{heading:>16}"))?;
        let mut row = |label: &str, cell: fn(&Scene) -> String| {
            write!(f, "\n{label:24}")?;
            columns.iter().try_for_each(|(_, scene)| write!(f, "{:>16}", cell(scene)))
        };
        row("flood sent", |scene| grouped(scene.flood_sent))?;
        row("  per second", |scene| grouped(scene.flood_per_second))?;
        row("  reached the server", |scene| grouped(scene.flood_reached_server))?;
        row("dropped in native XDP", |scene| grouped(scene.stopped.dropped))?;
        if self.protected.stopped.challenged > 0 {
            row("  answered with a cookie", |scene| grouped(scene.stopped.challenged))?;
        }
        row("client requests served", |scene| format!("{} of {}", scene.served, scene.requests))?;
        row("  median latency", |scene| milliseconds(scene.median_latency_ms))?;
        row("  99th percentile", |scene| milliseconds(scene.p99_latency_ms))
    }
}

fn milliseconds(latency: Option<f64>) -> String {
    latency.map_or("-".into(), |latency| format!("{latency:.2} ms"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(dropped: u64, served: u64) -> Result<()> {
        let protected = Scene {
            flood_sent: 10_000,
            flood_reached_server: 10_000 - dropped,
            stopped: Stopped { dropped, challenged: 0 },
            requests: 100,
            served,
            ..Scene::default()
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
