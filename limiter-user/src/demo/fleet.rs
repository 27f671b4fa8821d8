//! Runs the fleet demo, in which four flooded hosts become twelve and together admit what they did
//! before.

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_engine::report::{figures::grouped, table::Table};
use limiter_lab::{
    fleet::{Fleet, Traffic},
    is_installed,
};
use serde::Serialize;

const POLICY: &str = include_str!("fleet.toml");
// These two repeat the policy's values.
const RATE: u32 = 12_000;
const BURST: u32 = 1_200;
/// The packets a second that each host is sent.
const FLOOD: u32 = 5_000;
const SIZES: [usize; 3] = [4, 8, 12];
const SETTLE: Duration = Duration::from_secs(2);
const WATCH: Duration = Duration::from_secs(2);

/// The demo's results. Rates are in packets a second.
#[derive(Serialize)]
pub(crate) struct Report {
    scene: &'static str,
    budget: u32,
    stages: Vec<Stage>,
    /// The largest fraction of its bound that any span of time admitted.
    fullest_span: f64,
}

#[derive(Serialize)]
struct Stage {
    hosts: usize,
    offered: f64,
    admitted: f64,
    admitted_by_host: Vec<f64>,
}

pub(crate) fn run_all(interrupted: &AtomicBool) -> Result<Report> {
    ensure!(is_installed("etcd"), "a fleet needs `etcd` on PATH: install Debian's etcd-server");
    eprintln!("Three members of etcd and two allocators keep this budget:\n\n{POLICY}");
    let mut fleet = Fleet::start(&super::own_binary()?, 3)?;
    fleet.push(POLICY, "")?;
    (0..2).try_for_each(|_| fleet.add_allocator(""))?;

    let (traffic, mut stages) = (Traffic::start(), Vec::new());
    for hosts in SIZES {
        ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
        eprintln!("{hosts} hosts are each sent {} packets a second.", grouped(FLOOD.into()));
        traffic.add(fleet.add_hosts(hosts - fleet.hosts.len(), "")?, FLOOD)?;
        for daemon in fleet.hosts.iter_mut().filter_map(|host| host.daemon.as_mut()) {
            daemon.await_log("has a lease")?;
        }
        thread::sleep(SETTLE);
        let before = traffic.read()?;
        thread::sleep(WATCH);
        let after = traffic.read()?;
        let offered =
            (after.sent - before.sent) as f64 / (after.ended - before.ended).as_secs_f64();
        let admitted_by_host = after.rates_since(&before);
        stages.push(Stage {
            hosts,
            offered,
            admitted: admitted_by_host.iter().sum(),
            admitted_by_host,
        });
    }
    let fullest_span = traffic.check_bound(RATE, BURST)?;
    Ok(Report { scene: "fleet", budget: RATE, stages, fullest_span })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table =
            Table::new(&[">HOSTS", ">SENT/S", ">ADMITTED/S", ">OF BUDGET", ">EACH HOST"]);
        let figure = |rate: f64| grouped(rate.round() as u64);
        for Stage { hosts, offered, admitted, admitted_by_host } in &self.stages {
            let each = || admitted_by_host.iter().copied();
            let (least, most) = (each().fold(f64::MAX, f64::min), each().fold(0.0, f64::max));
            table.row([
                hosts.to_string(),
                figure(*offered),
                figure(*admitted),
                format!("{:.1}%", 100.0 * admitted / f64::from(self.budget)),
                format!("{} to {}", figure(least), figure(most)),
            ]);
        }
        write!(
            f,
            "\n{table}\nThe hosts' own IP stacks did the counting. No span broke the bound, \
             not even while hosts joined:\nthe fullest came to {:.1}% of it.",
            100.0 * self.fullest_span
        )
    }
}
