//! Measures each class of traffic: first its busiest spans, then the bursts that their rates need.

use std::collections::HashMap;

use anyhow::Result;
use limiter_common::kind::Transport;
use limiter_policy::{PrefixLengths, SECOND, TAGGED_FRAME};

use super::{
    class::{Class, Scope, Service},
    host::Host,
    spool::{Sighting, Spool},
};

/// The spans, in seconds, whose busiest are tried as a rate.
pub const SPANS: [u64; 3] = [1, 10, 60];
/// The buckets followed at once. A capture with more is measured on those that came first.
const BUCKETS: usize = 400_000;
/// The least data that fills a frame at the usual MTU.
const FULL_SEGMENT: u32 = 1428;

/// One limit's traffic. A figure is that of the bucket for which it was highest.
#[derive(Clone, Debug)]
pub struct Gauge {
    pub class: Class,
    pub scope: Scope,
    pub packets: u64,
    /// The most packets in each of [`SPANS`].
    pub busiest: [u64; 3],
    /// Those, in packets a second.
    pub rates: [f64; 3],
    /// The least burst that passes every packet at each of those rates.
    pub bursts: [f64; 3],
}

pub struct Traffic<'a> {
    pub spool: &'a mut Spool,
    pub host: &'a Host,
    pub services: &'a [Service],
    /// At least one.
    pub seconds: f64,
}

/// How many packets XDP would have seen. Receive offload joins segments before a capture does.
pub fn on_the_wire(sighting: &Sighting) -> u64 {
    let packet = &sighting.packet;
    match packet.kind.transport() {
        Some(Transport::Tcp { .. }) if u64::from(packet.length) > TAGGED_FRAME => {
            packet.length.div_ceil(FULL_SEGMENT).into()
        }
        _ => 1,
    }
}

impl Traffic<'_> {
    /// A class's gauges come together, with its total last.
    pub fn measure(&mut self) -> Result<Vec<Gauge>> {
        let mut gauges = Vec::new();
        for class in Class::all(self.services) {
            let (busiest, rates, bursts) = Default::default();
            let gauge = |&scope| Gauge { class, scope, packets: 0, busiest, rates, bursts };
            gauges.extend(class.scopes().iter().map(gauge));
        }
        self.walk(&mut gauges, |gauge, counts: &mut [u64; 3], (before, now), packets| {
            gauge.packets += packets;
            for (index, span) in SPANS.map(|span| span * SECOND).into_iter().enumerate() {
                let earlier = if before / span == now / span { counts[index] } else { 0 };
                counts[index] = earlier + packets;
                gauge.busiest[index] = gauge.busiest[index].max(counts[index]);
            }
            now.saturating_add(SPANS[2] * SECOND)
        })?;
        for gauge in &mut gauges {
            gauge.rates = std::array::from_fn(|index| {
                (gauge.busiest[index] as f64 / self.seconds.min(SPANS[index] as f64)).max(1.0)
            });
        }
        self.walk(&mut gauges, |gauge, debts: &mut [f64; 3], (before, now), packets| {
            let elapsed = now.saturating_sub(before) as f64 / SECOND as f64;
            for (index, debt) in debts.iter_mut().enumerate() {
                *debt = (*debt - gauge.rates[index] * elapsed).max(0.0) + packets as f64;
                gauge.bursts[index] = gauge.bursts[index].max(*debt);
            }
            let repaid = (0..3).map(|index| debts[index] / gauge.rates[index]).fold(0.0, f64::max);
            now.saturating_add((repaid * SECOND as f64) as u64)
        })?;
        Ok(gauges)
    }

    /// Gives `charge` each packet once for each bucket that it falls in, with the bucket's state
    /// and the times of its last packet and of this one. It returns when the state will be spent.
    fn walk<State: Default>(
        &mut self,
        gauges: &mut [Gauge],
        mut charge: impl FnMut(&mut Gauge, &mut State, (u64, u64), u64) -> u64,
    ) -> Result<()> {
        #[derive(Default)]
        struct Bucket<State> {
            state: State,
            last: u64,
            spent: u64,
        }
        let mut buckets = HashMap::<(u64, u32), Bucket<State>>::new();
        let mut next_sweep = 0;
        self.spool.walk(|sighting| {
            let (packet, now) = (&sighting.packet, sighting.time());
            if buckets.len() >= BUCKETS && now >= next_sweep {
                buckets.retain(|_, bucket| bucket.spent > now);
                next_sweep = now.saturating_add(SECOND);
            }
            let received = self.host.received(sighting);
            for class in Class::of(packet, self.services).into_iter().flatten() {
                // The limit on fragments names no address, so a replay shows it all of them.
                if !received && (class != Class::Fragments || sighting.marked_sent()) {
                    continue;
                }
                let packets =
                    if matches!(class, Class::Packets(..)) { on_the_wire(sighting) } else { 1 };
                let first = gauges.iter().position(|gauge| gauge.class == class).unwrap_or(0);
                for (index, &scope) in (first..).zip(class.scopes()) {
                    let (network, family) = network(sighting, scope);
                    let key = (network, (index * 2 + family) as u32);
                    let full = buckets.len() >= BUCKETS && scope != Scope::Total;
                    if full && !buckets.contains_key(&key) {
                        continue;
                    }
                    let Bucket { state, last, spent } = buckets.entry(key).or_default();
                    *spent = charge(&mut gauges[index], state, (*last, now), packets);
                    *last = now;
                }
            }
        })
    }
}

/// The leading bits of the source that pick a bucket, and their family.
fn network(sighting: &Sighting, scope: Scope) -> (u64, usize) {
    let lengths = match scope {
        Scope::Source => PrefixLengths::SOURCE,
        Scope::Prefix => PrefixLengths::PREFIX,
        Scope::Total => return (0, 0),
    };
    let family = sighting.packet.family();
    (sighting.packet.source[0] >> (64 - [lengths.v4, lengths.v6][family]), family)
}
