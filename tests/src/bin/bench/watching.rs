//! Measures what `top`, `drops` and a scraper add to the cost of a packet, with a real daemon.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use aya::programs::Xdp;
use limiter_host::{kernel::Pins, live};
use limiter_tests::{
    daemon::{Instance, Running, wait_until},
    scraper::{METRICS, Scraper},
};
use nix::{
    sys::signal::{
        Signal::{SIGCONT, SIGSTOP},
        kill,
    },
    unistd::Pid,
};
use serde_json::Value;

use crate::{
    packets::{TIGHT, query, three_limits},
    rig::Trial,
    score::{Score, Target::AtMost},
};

const PAIRS: usize = 21;
/// A round is long enough for every watcher to poll at least twice.
const ROUND: Duration = Duration::from_millis(250);
/// The watchers poll ten times as often as by default, and far more often than Prometheus scrapes.
const INTERVAL: Duration = Duration::from_millis(100);

pub fn measure() -> Result<Vec<Score>> {
    let host = Instance::new();
    let _daemon = host.enforce_with(&three_limits(TIGHT), METRICS);
    let pins = Pins::at(host.pin_dir());
    let path = pins.live()?.0.directory().join("program");
    let program = Xdp::from_pin(path, aya_obj::programs::XdpAttachType::Interface)?;
    let mut trial = Trial::new(&program, &query());

    let start = |name| host.spawn(&format!("{name} --json --interval {}ms", INTERVAL.as_millis()));
    let watchers = ["top", "drops"].map(start);
    wait_until("both watch", || watchers.iter().all(|watcher| !watcher.stdout().is_empty()));
    let signal = |signal| {
        watchers.iter().try_for_each(|watcher| kill(Pid::from_raw(watcher.id() as i32), signal))
    };
    let scraper = Scraper::of(&host);

    // A round's best moment would fall between two polls, so each round counts by its mean. The
    // machine's own drift cancels within a pair, and the median pair is the result.
    let (mut pairs, mut scraped) = (Vec::new(), 0);
    for _ in 0..PAIRS {
        signal(SIGSTOP)?;
        let alone = round(&mut trial)?;
        signal(SIGCONT)?;
        let done = AtomicBool::new(false);
        let watched = thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    scraped =
                        scraper.value("limiter_packets_total{outcome=\"dropped\"}").unwrap_or(0);
                    thread::sleep(INTERVAL);
                }
            });
            let watched = round(&mut trial);
            done.store(true, Relaxed);
            watched
        })?;
        pairs.push((watched, alone));
    }

    let tally = live::status(&pins, true)?.tally;
    let dropped = tally.rule("source").map_or(0, |rule| rule.dropped);
    ensure!(dropped >= trial.sent / 100 * 99, "the flood was not dropped: {tally}");
    let [top, drops] = &watchers;
    let named = reports(top).into_iter().filter(|report| {
        report["heaviest"]["dropped"]["sources"]["top"][0]["key"] == "198.51.100.7"
    });
    ensure!(named.count() >= PAIRS, "top did not name the flood's source");
    let streamed: u64 = reports(drops).iter().filter_map(|report| report["dropped"].as_u64()).sum();
    ensure!(
        streamed.min(scraped) >= dropped / 10 * 9,
        "of {dropped} drops, `drops` saw {streamed} and the scraper {scraped}"
    );

    pairs.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let (watched, alone) = pairs[PAIRS / 2];
    Ok(vec![Score::ratio("with top, drops and a scraper / unwatched", watched, alone, AtMost(1.1))])
}

/// Returns the mean nanoseconds per packet.
fn round(trial: &mut Trial) -> Result<f64> {
    let (start, mut costs) = (Instant::now(), Vec::new());
    while start.elapsed() < ROUND {
        costs.push(trial.run(2_000_000)?);
    }
    Ok(costs.iter().sum::<f64>() / costs.len() as f64)
}

fn reports(watcher: &Running) -> Vec<Value> {
    watcher.stdout().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}
