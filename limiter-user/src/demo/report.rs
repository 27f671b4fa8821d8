//! What the demo saw, as a table or as JSON, and whether that is good enough.

use std::fmt::{self, Display};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::client::Visit;
use crate::lab::Sent;

#[derive(Serialize)]
pub struct Report {
    pub quiet: Scene,
    pub unprotected: Scene,
    pub protected: Scene,
}

#[derive(Clone, Default, Serialize)]
pub struct Scene {
    flood_sent: u64,
    flood_per_second: u64,
    /// By the count of the server's kernel, not the limiter's.
    flood_reached_server: u64,
    pub dropped_in_xdp: u64,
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
            dropped_in_xdp: 0,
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
        let Scene { dropped_in_xdp: dropped, requests, served, .. } = self.protected;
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
        let scenes = [&self.quiet, &self.unprotected, &self.protected];
        let rows = [
            ("flood sent", scenes.map(|scene| grouped(scene.flood_sent))),
            ("  per second", scenes.map(|scene| grouped(scene.flood_per_second))),
            ("  dropped in native XDP", scenes.map(|scene| grouped(scene.dropped_in_xdp))),
            ("  reached the server", scenes.map(|scene| grouped(scene.flood_reached_server))),
            ("client requests served", scenes.map(|s| format!("{} of {}", s.served, s.requests))),
            ("  median latency", scenes.map(|scene| milliseconds(scene.median_latency_ms))),
            ("  99th percentile", scenes.map(|scene| milliseconds(scene.p99_latency_ms))),
        ];
        write!(f, "{:24}{:>16}{:>16}{:>16}", "", "no flood", "flood", "flood, limiter")?;
        for (label, [quiet, unprotected, protected]) in rows {
            write!(f, "\n{label:24}{quiet:>16}{unprotected:>16}{protected:>16}")?;
        }
        Ok(())
    }
}

fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

fn milliseconds(latency: Option<f64>) -> String {
    latency.map_or("-".into(), |latency| format!("{latency:.2} ms"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(dropped_in_xdp: u64, served: u64) -> Result<()> {
        let protected = Scene {
            flood_sent: 10_000,
            flood_reached_server: 10_000 - dropped_in_xdp,
            dropped_in_xdp,
            requests: 100,
            served,
            ..Scene::default()
        };
        Report { quiet: Scene::default(), unprotected: Scene::default(), protected }.verdict()
    }

    #[test]
    fn the_demo_passes_only_if_the_flood_is_dropped_and_the_client_served() {
        assert!(verdict(9_990, 100).is_ok());
        assert!(verdict(0, 100).is_err());
        assert!(verdict(10_000, 0).is_err());
    }
}
