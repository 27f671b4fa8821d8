//! A soak test, which mixes floods, reloads, bans and kills for a given time.
//!
//! Daemons are killed only in the first half. One daemon then runs through the second half, so that
//! any leak accumulates.

mod report;
mod stream;

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
pub use report::Report;
use report::{Disruptions, Footprint, growth};
use stream::{Receiver, Stream};

use crate::{
    daemon::{Instance, PATIENCE, Running, Stop, wait_until},
    memory::Memory,
};

const POLICY: &str = include_str!("policy.toml");
const BANNED: &str = "203.0.113.66";
const BANS_IN_A_ROUND: u64 = 200;

pub fn soak(duration: Duration, table_size: Option<u32>) -> Report {
    let (host, streams) = (Instance::new(), stream::streams());
    let arguments = table_size.map(|keys| format!("--table-size {keys}")).unwrap_or_default();
    let daemon = host.enforce_with(POLICY, &arguments);
    host.limiter(&format!("ban {BANNED} --for ever")).success();
    let receivers = streams.iter().map(|stream| Receiver::of(stream, &host.wire.host.namespace));
    let mut run = Run {
        host: &host,
        daemon,
        receivers: receivers.collect(),
        disruptions: Disruptions::default(),
        random: fastrand::Rng::with_seed(1),
        reload_time: Duration::ZERO,
    };

    let (start, stop) = (Instant::now(), AtomicBool::new(false));
    let (sent, footprints) = thread::scope(|scope| {
        let sender = scope.spawn(|| flood(&host, &streams, &stop));
        let stop = Stop(&stop);
        let footprints = run.run_for(duration);
        drop(stop);
        (sender.join().unwrap(), footprints)
    });
    let results = run.receivers.into_iter().zip(sent).map(|(receiver, sent)| receiver.finish(sent));
    Report::new(start.elapsed(), run.disruptions, results.collect(), footprints)
}

/// Sends every stream until `stop` is set. Returns how many packets of each it sent.
fn flood(host: &Instance, streams: &[Stream], stop: &AtomicBool) -> Vec<u64> {
    let open = |stream: &Stream| (stream.flood.open(&host.wire.peer).unwrap(), stream.batch, 0);
    let mut senders: Vec<_> = streams.iter().map(open).collect();
    while !stop.load(Relaxed) {
        for (sender, batch, sent) in &mut senders {
            *sent += sender.send(*batch).unwrap().packets;
        }
        thread::sleep(Duration::from_micros(200));
    }
    senders.into_iter().map(|(_, _, sent)| sent).collect()
}

struct Run<'a> {
    host: &'a Instance,
    daemon: Running,
    receivers: Vec<Receiver<'a>>,
    disruptions: Disruptions,
    random: fastrand::Rng,
    reload_time: Duration,
}

impl Run<'_> {
    /// Runs the test. Returns the footprint at the start, at half time and at the end.
    fn run_for(&mut self, duration: Duration) -> [Footprint; 3] {
        let first = self.footprint();
        self.repeat(duration / 2, |run| {
            run.round();
            run.kill();
        });
        let middle = self.footprint();
        self.repeat(duration / 2, Self::round);
        let (mut last, start) = (self.footprint(), Instant::now());
        // A daemon that is short of CPU frees memory late, whereas a leak never goes away.
        while !growth([first, middle, last]).is_empty() && start.elapsed() < PATIENCE {
            last = last.least(self.measure());
        }
        [first, middle, last]
    }

    fn repeat(&mut self, duration: Duration, step: impl Fn(&mut Self)) {
        let start = Instant::now();
        step(self);
        while start.elapsed() < duration {
            step(self);
        }
    }

    fn poll(&mut self) {
        self.receivers.iter_mut().for_each(Receiver::poll);
    }

    fn next_policy(&mut self) -> String {
        self.disruptions.reloads += 1;
        let number = self.disruptions.reloads;
        POLICY
            .replace("burst = 20\n", &format!("burst = {}\n", 20 - number % 2 * 10))
            .replace("name = \"fragments\"", &format!("name = \"fragments {number}\""))
    }

    fn round(&mut self) {
        let (policy, start) = (self.next_policy(), Instant::now());
        self.host.reload(&policy, "").success();
        self.reload_time = start.elapsed();
        self.poll();

        let address = |_| format!(" 100.64.{}.{}", self.random.u8(..), self.random.u8(..));
        let addresses: String = (0..BANS_IN_A_ROUND).map(address).collect();
        self.host.limiter(&format!("ban --for 1h{addresses}")).success();
        self.disruptions.bans += BANS_IN_A_ROUND;
        self.poll();
        for command in ["unban 100.64.0.0/16", "status"] {
            self.host.limiter(command).success();
        }
        self.poll();
    }

    /// Kills the daemon at a random moment during or soon after a reload, and starts another.
    fn kill(&mut self) {
        let policy = self.next_policy();
        self.host.write("policy.toml", &policy);
        self.daemon.signal(Signal::SIGHUP);
        thread::sleep(self.reload_time.mul_f64(self.random.f64() * 1.5));
        self.daemon.signal(Signal::SIGKILL);
        wait_until("the daemon is dead", || !self.daemon.is_alive());
        self.disruptions.kills += 1;
        self.poll();
        self.daemon = self.host.enforce(&policy);
        self.poll();
    }

    /// Runs a round and takes the least of a few measurements, as the daemon trims once a second.
    fn footprint(&mut self) -> Footprint {
        self.round();
        (0..5).map(|_| self.measure()).reduce(Footprint::least).unwrap()
    }

    fn measure(&self) -> Footprint {
        thread::sleep(Duration::from_millis(300));
        let memory = Memory::of(&self.daemon, &self.host.wire.host).unwrap();
        Footprint {
            kernel_bytes: memory.kernel_bytes,
            daemon_bytes: memory.daemon_bytes,
            descriptors: files_in(format!("/proc/{}/fd", self.daemon.id()).as_ref()),
            pins: files_in(&self.host.pin_dir()),
        }
    }
}

fn files_in(directory: &Path) -> u64 {
    let count = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_in(&entry.path()),
        _ => 1,
    };
    fs::read_dir(directory).unwrap().flatten().map(count).sum()
}
