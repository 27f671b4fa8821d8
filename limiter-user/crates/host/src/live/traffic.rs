//! Reads the packet samples for a while and ranks them for `top`. The report holds no frame bytes.

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use limiter_common::abi::{Action, Reason, Sample};
use limiter_engine::compile::trie::Family;
use limiter_policy::{Prefix, PrefixLengths, protocol_name};

use super::{heaviest::Heaviest, status};
use crate::{
    kernel::Pins,
    report::{Facets, Ranking, Status, Traffic, Views, Volume},
};

/// How often to read the samples. At 1000 ticks a second, a CPU laps its ring in about 30 ms.
pub const POLL: Duration = Duration::from_millis(20);
/// The longest that one query may hold a thread of the daemon, and so delay its exit.
pub const LONGEST_WATCH: Duration = Duration::from_secs(1);

pub fn watch(pins: &Pins, span: Duration, daemon: bool) -> Result<Traffic> {
    let span = span.clamp(POLL, LONGEST_WATCH);
    let mut views = Views::<Sketches>::default();
    let (before, start) = (status(pins, daemon)?.tally, Instant::now());
    let mut samples = pins.sample_reader()?;
    while let Some(left) = span.checked_sub(start.elapsed()) {
        thread::sleep(left.min(POLL));
        for sample in samples.read() {
            views.all.add(&sample);
            match sample.verdict().action {
                Action::Pass => views.passed.add(&sample),
                Action::Drop | Action::WouldDrop => views.dropped.add(&sample),
            }
        }
    }
    let after = status(pins, daemon)?;
    Ok(Traffic {
        time: Timestamp::now(),
        seconds: start.elapsed().as_secs_f64(),
        status: Status { tally: after.tally.since(&before), ..after },
        heaviest: Views {
            all: views.all.rankings(),
            dropped: views.dropped.rankings(),
            passed: views.passed.rankings(),
        },
    })
}

#[derive(Default)]
struct Sketches {
    sources: Heaviest<Prefix>,
    prefixes: Heaviest<Prefix>,
    ports: Heaviest<Port>,
    source_ports: Heaviest<Port>,
    lengths: Heaviest<u32>,
}

impl Sketches {
    fn add(&mut self, sample: &Sample) {
        let packet = &sample.packet;
        let volume =
            Volume { packets: sample.weight, bytes: sample.weight * u64::from(packet.length) };
        self.lengths.add(packet.length, volume);
        if matches!(sample.verdict().reason, Reason::Exempt | Reason::Malformed) {
            return;
        }
        let source = Family::BOTH[packet.family()].address(packet.source);
        let within =
            |PrefixLengths { v4, v6 }| Prefix::new(source, if source.is_ipv4() { v4 } else { v6 });
        self.sources.add(within(PrefixLengths::SOURCE), volume);
        self.prefixes.add(within(PrefixLengths::PREFIX), volume);
        if let Some(transport) = packet.kind.transport() {
            let port = |number| Port {
                protocol: transport.protocol(),
                number: transport.has_ports().then_some(number),
            };
            self.ports.add(port(packet.port()), volume);
            self.source_ports.add(port(packet.source_port()), volume);
        }
    }

    fn rankings(&self) -> Facets<Ranking> {
        Facets {
            sources: self.sources.ranking(),
            prefixes: self.prefixes.ranking(),
            ports: self.ports.ranking(),
            source_ports: self.source_ports.ranking(),
            lengths: self.lengths.ranking(),
        }
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Port {
    protocol: u8,
    /// `None` in a protocol without ports, and in a later fragment.
    number: Option<u16>,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match protocol_name(self.protocol) {
            Some(name) => f.write_str(name)?,
            None => write!(f, "protocol {}", self.protocol)?,
        }
        self.number.map_or(Ok(()), |number| write!(f, "/{number}"))
    }
}
