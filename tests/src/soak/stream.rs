//! The traffic streams of a soak test, their bounds, and the sockets that count what passes.

use std::{fs, net::UdpSocket, time::Instant};

use limiter_lab::{Flood, Namespace, packet::udp};
use serde::Serialize;

/// The coarsest clock that a rule may read, in seconds.
const TICK: f64 = 0.01;

pub struct Stream {
    pub name: &'static str,
    pub flood: Flood<'static>,
    /// Packets in each turn of the sender.
    pub batch: u64,
    pub port: u16,
    /// The burst and the rate that limit the stream. With `None`, every packet must pass.
    pub bound: Option<(f64, f64)>,
}

/// Returns the streams that `policy.toml` is written for.
pub fn streams() -> Vec<Stream> {
    let stream = |name, port, (network, length), batch, bound| {
        let flood = Flood::of(&udp().port(port)).random_sources_in(network, length, port.into());
        Stream { name, flood, batch, port, bound }
    };
    vec![
        stream("one source", 1001, ("192.0.2.1", 32), 32, Some((100.0, 200.0))),
        stream("forged sources", 1002, ("10.0.0.0", 8), 256, Some((5000.0, 50_000.0))),
        stream("four offenders", 1003, ("192.0.2.4", 30), 16, Some((4.0 * 10.0, 4.0 * 10.0))),
        stream("a banned source", 1004, (super::BANNED, 32), 16, Some((0.0, 0.0))),
        stream("a bystander", 1005, ("192.0.2.200", 32), 4, None),
    ]
}

#[derive(Serialize)]
pub struct StreamResult {
    pub name: &'static str,
    pub sent: u64,
    pub passed: u64,
    /// The most by which any span between two polls exceeded the bound.
    pub excess: u64,
    pub lost: u64,
}

/// Counts a stream's packets at a socket, independently of limiter's own counters.
pub struct Receiver<'a> {
    stream: &'a Stream,
    namespace: &'a Namespace,
    socket: UdpSocket,
    start: Instant,
    received: u64,
    passed: u64,
    /// The minimum of `passed - rate × time` so far, which is where the worst span starts.
    trough: f64,
    excess: f64,
}

impl<'a> Receiver<'a> {
    pub fn of(stream: &'a Stream, namespace: &'a Namespace) -> Self {
        let socket = namespace.run(|| UdpSocket::bind(("0.0.0.0", stream.port))).unwrap();
        socket.set_nonblocking(true).unwrap();
        let start = Instant::now();
        Self { stream, namespace, socket, start, received: 0, passed: 0, trough: 0.0, excess: 0.0 }
    }

    /// Updates the count. Every packet that passed was either queued at the socket or overflowed it.
    pub fn poll(&mut self) {
        let before = self.start.elapsed().as_secs_f64();
        while self.socket.recv(&mut [0]).is_ok() {
            self.received += 1;
        }
        self.passed = self.received + self.overflowed();
        let after = self.start.elapsed().as_secs_f64();
        if let Some((burst, rate)) = self.stream.bound {
            let passed = self.passed as f64;
            self.excess = self.excess.max(passed - rate * (after + TICK) - self.trough - burst);
            self.trough = self.trough.min(passed - rate * before);
        }
    }

    fn overflowed(&self) -> u64 {
        let sockets =
            self.namespace.run(|| fs::read_to_string("/proc/thread-self/net/udp")).unwrap();
        let own = format!(": 00000000:{:04X} ", self.stream.port);
        let line = sockets.lines().find(|line| line.contains(&own)).unwrap();
        line.split_whitespace().last().unwrap().parse().unwrap()
    }

    pub fn finish(mut self, sent: u64) -> StreamResult {
        self.poll();
        let Self { stream, passed, excess, .. } = self;
        let lost = if stream.bound.is_none() { sent - passed } else { 0 };
        StreamResult { name: stream.name, sent, passed, excess: excess.ceil() as u64, lost }
    }
}
