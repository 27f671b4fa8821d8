//! Measures each class of traffic: first its busiest spans, then the bursts that their rates need.

use std::collections::HashMap;

use anyhow::Result;
use limiter_common::abi::{Nat64Prefix, kind::Transport};
use limiter_policy::{PrefixLengths, SECOND, TAGGED_FRAME};

use super::{
    class::{Class, Scope, Service},
    host::Host,
    spool::{Spool, SpooledPacket},
};

/// The lengths of time, in seconds, whose peak packet counts are the candidates for a rate.
pub(super) const SPANS: [u64; 3] = [1, 10, 60];
/// How many buckets are tracked at once. A capture with more is measured on the earliest.
const BUCKETS: usize = 400_000;
/// The least data that fills a frame at the usual MTU.
const FULL_SEGMENT: u32 = 1428;

/// The traffic of one limit. Each figure is the maximum over the limit's buckets.
#[derive(Clone, Debug)]
pub(super) struct Measurement {
    pub class: Class,
    pub scope: Scope,
    pub packets: u64,
    /// The most packets in each of [`SPANS`].
    pub busiest: [u64; 3],
    /// The same peaks, in packets a second.
    pub rates: [f64; 3],
    /// The least burst that passes every packet at each of those rates.
    pub bursts: [f64; 3],
}

pub(super) struct Traffic<'a> {
    pub spool: &'a mut Spool,
    pub host: &'a Host,
    pub services: &'a [Service],
    /// The capture's duration, or one second if it is shorter.
    pub seconds: f64,
}

/// Returns how many packets XDP would have seen, before receive offload joined them into this one.
pub(super) fn wire_packets(spooled: &SpooledPacket) -> u64 {
    let packet = &spooled.packet;
    match packet.kind.transport() {
        Some(Transport::Tcp { .. }) if u64::from(packet.length) > TAGGED_FRAME => {
            packet.length.div_ceil(FULL_SEGMENT).into()
        }
        _ => 1,
    }
}

impl Traffic<'_> {
    /// Returns the measurements grouped by class, with each class's total last.
    pub fn measure(&mut self) -> Result<Vec<Measurement>> {
        let mut measurements = Vec::new();
        for class in Class::all(self.services) {
            let (busiest, rates, bursts) = Default::default();
            let measurement =
                |&scope| Measurement { class, scope, packets: 0, busiest, rates, bursts };
            measurements.extend(class.scopes().iter().map(measurement));
        }
        self.walk(
            &mut measurements,
            |measurement, counts: &mut [u64; 3], (before, now), packets| {
                measurement.packets += packets;
                for (index, span) in SPANS.map(|span| span * SECOND).into_iter().enumerate() {
                    let earlier = if before / span == now / span { counts[index] } else { 0 };
                    counts[index] = earlier + packets;
                    measurement.busiest[index] = measurement.busiest[index].max(counts[index]);
                }
                now.saturating_add(SPANS[2] * SECOND)
            },
        )?;
        for measurement in &mut measurements {
            measurement.rates = std::array::from_fn(|index| {
                (measurement.busiest[index] as f64 / self.seconds.min(SPANS[index] as f64)).max(1.0)
            });
        }
        self.walk(
            &mut measurements,
            |measurement, debts: &mut [f64; 3], (before, now), packets| {
                let elapsed = now.saturating_sub(before) as f64 / SECOND as f64;
                for (index, debt) in debts.iter_mut().enumerate() {
                    *debt = (*debt - measurement.rates[index] * elapsed).max(0.0) + packets as f64;
                    measurement.bursts[index] = measurement.bursts[index].max(*debt);
                }
                let repaid =
                    (0..3).map(|index| debts[index] / measurement.rates[index]).fold(0.0, f64::max);
                now.saturating_add((repaid * SECOND as f64) as u64)
            },
        )?;
        Ok(measurements)
    }

    /// Calls `charge` for each packet and each bucket that it falls in, with the bucket's state
    /// and the times of the bucket's last packet and of this one. `charge` returns the time after
    /// which the state no longer matters and may be evicted.
    fn walk<State: Default>(
        &mut self,
        measurements: &mut [Measurement],
        mut charge: impl FnMut(&mut Measurement, &mut State, (u64, u64), u64) -> u64,
    ) -> Result<()> {
        #[derive(Default)]
        struct Bucket<State> {
            state: State,
            last: u64,
            expires: u64,
        }
        let mut buckets = HashMap::<(u64, u32), Bucket<State>>::new();
        let mut next_sweep = 0;
        self.spool.walk(|spooled| {
            let (packet, now) = (&spooled.packet, spooled.time());
            if buckets.len() >= BUCKETS && now >= next_sweep {
                buckets.retain(|_, bucket| bucket.expires > now);
                next_sweep = now.saturating_add(SECOND);
            }
            let received = self.host.received(spooled);
            for class in Class::of(packet, self.services).into_iter().flatten() {
                // The limit on fragments names no address, so a replay shows it all of them.
                if !received && (class != Class::Fragments || spooled.marked_sent()) {
                    continue;
                }
                let packets =
                    if matches!(class, Class::Packets(..)) { wire_packets(spooled) } else { 1 };
                let first = measurements
                    .iter()
                    .position(|measurement| measurement.class == class)
                    .unwrap_or(0);
                for (index, &scope) in (first..).zip(class.scopes()) {
                    let (network, family) = network(spooled, scope);
                    let key = (network, (index * 2 + family) as u32);
                    let full = buckets.len() >= BUCKETS && scope != Scope::Total;
                    if full && !buckets.contains_key(&key) {
                        continue;
                    }
                    let Bucket { state, last, expires } = buckets.entry(key).or_default();
                    *expires = charge(&mut measurements[index], state, (*last, now), packets);
                    *last = now;
                }
            }
        })
    }
}

/// Returns the leading bits of the source that pick a bucket, and their family.
fn network(spooled: &SpooledPacket, scope: Scope) -> (u64, usize) {
    let lengths = match scope {
        Scope::Source => PrefixLengths::SOURCE,
        Scope::Prefix => PrefixLengths::PREFIX,
        Scope::Total => return (0, 0),
    };
    // A suggested policy names no NAT64 prefix, so only the well-known one applies.
    let mut packet = spooled.packet;
    packet.translate_nat64(&Nat64Prefix::WELL_KNOWN);
    let family = packet.family();
    (packet.source[0] >> (64 - [lengths.v4, lengths.v6][family]), family)
}
