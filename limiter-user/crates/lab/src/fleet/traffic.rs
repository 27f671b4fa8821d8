//! Sends steady traffic to many hosts, and records what their own IP stacks take in.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};

use super::Host;
use crate::{Counters, Flood, Sender, packet::udp};

/// No socket listens here, so a host counts what gets through under `NoPorts`.
pub const PORT: u16 = 53;

const SEND_INTERVAL: Duration = Duration::from_millis(5);
const BETWEEN_READINGS: Duration = Duration::from_millis(50);
/// A sender that has been kept from the CPU makes up for no more than this.
const CATCH_UP: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(900);
/// The coarse clock's tick, at its longest.
const TICK: Duration = Duration::from_millis(10);

/// A thread that sends the traffic, until this is dropped.
pub struct Traffic(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    streams: Vec<Stream>,
    readings: Vec<Reading>,
    failure: Option<anyhow::Error>,
}

struct Stream {
    sender: Sender<'static>,
    host: Counters,
    per_second: f64,
    owed: f64,
    sent: u64,
}

/// The counts so far, taken at some time between `began` and `ended`.
#[derive(Clone)]
pub struct Reading {
    pub began: Instant,
    pub ended: Instant,
    pub sent: u64,
    /// The packets that each stream has got through.
    pub admitted: Vec<u64>,
}

impl Reading {
    pub fn total(&self) -> u64 {
        self.admitted.iter().sum()
    }

    /// Returns the packets a second that each stream has got through since `earlier`.
    pub fn rates_since(&self, earlier: &Self) -> Vec<f64> {
        let seconds = (self.ended - earlier.ended).as_secs_f64();
        let before = earlier.admitted.iter().chain(std::iter::repeat(&0));
        self.admitted.iter().zip(before).map(|(now, then)| (now - then) as f64 / seconds).collect()
    }
}

impl Traffic {
    pub fn start() -> Self {
        let shared = Arc::new(Mutex::new(Shared::default()));
        let (held, start) = (Arc::downgrade(&shared), Instant::now());
        thread::spawn(move || {
            let mut last = start;
            while let Some(traffic) = held.upgrade().map(Self).filter(|_| start.elapsed() < LONGEST)
            {
                let (mut shared, now) = (traffic.lock(), Instant::now());
                if let Err(error) = shared.send_due((now - last).min(CATCH_UP)) {
                    shared.failure = Some(error);
                    return;
                }
                last = now;
                drop(shared);
                thread::sleep(SEND_INTERVAL);
            }
        });
        Self(shared)
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Adds a stream of so many packets a second to each of `hosts`.
    pub fn add(&self, hosts: &[Host], per_second: u32) -> Result<()> {
        for Host { wire, .. } in hosts {
            let packet = udp().from("198.51.100.7").to(wire.host.ipv4).port(PORT).length(100);
            let (sender, host) =
                (Flood::of(&packet).open(&wire.peer)?, wire.host.namespace.counters()?);
            let stream = Stream { sender, host, per_second: per_second.into(), owed: 0.0, sent: 0 };
            self.lock().streams.push(stream);
        }
        Ok(())
    }

    /// Sets the streams' packets a second.
    pub fn offer(&self, rates: &[u32]) {
        for (stream, &rate) in self.lock().streams.iter_mut().zip(rates) {
            stream.per_second = rate.into();
        }
    }

    pub fn read(&self) -> Result<Reading> {
        self.lock().read()
    }

    /// Returns the packets a second that each stream gets through in the next `span`.
    pub fn watch(&self, span: Duration) -> Result<Vec<f64>> {
        let before = self.read()?;
        thread::sleep(span);
        Ok(self.read()?.rates_since(&before))
    }

    /// Fails unless every span so far has kept to this budget. Returns the largest part of its
    /// allowance that any span used.
    pub fn check_bound(&self, rate: u32, burst: u32) -> Result<f64> {
        let readings = self.lock().readings.clone();
        let mut fullest: f64 = 0.0;
        for (index, last) in readings.iter().enumerate() {
            for first in &readings[..index] {
                let (span, admitted) = (last.ended - first.began, last.total() - first.total());
                let bound = f64::from(burst) + f64::from(rate) * (span + TICK).as_secs_f64();
                ensure!(
                    admitted as f64 <= bound,
                    "the fleet admitted {admitted} packets in {span:.2?}, over its bound of {bound:.0}"
                );
                fullest = fullest.max(admitted as f64 / bound);
            }
        }
        Ok(fullest)
    }
}

impl Shared {
    fn send_due(&mut self, elapsed: Duration) -> Result<()> {
        for stream in &mut self.streams {
            stream.owed += stream.per_second * elapsed.as_secs_f64();
            stream.sent += stream.sender.send(stream.owed as u64)?.packets;
            stream.owed = stream.owed.fract();
        }
        if self.readings.last().is_none_or(|last| last.ended.elapsed() >= BETWEEN_READINGS) {
            self.read()?;
        }
        Ok(())
    }

    fn read(&mut self) -> Result<Reading> {
        if let Some(failure) = &self.failure {
            bail!("the traffic has stopped: {failure:#}");
        }
        let began = Instant::now();
        let admitted = self.streams.iter_mut().map(|stream| stream.host.get("Udp", "NoPorts"));
        let admitted = admitted.collect::<Result<_>>()?;
        let sent = self.streams.iter().map(|stream| stream.sent).sum();
        let reading = Reading { began, ended: Instant::now(), sent, admitted };
        self.readings.push(reading.clone());
        Ok(reading)
    }
}
