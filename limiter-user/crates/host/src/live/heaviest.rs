//! Ranks the keys of sampled packets, and names only those that stand out from sampling noise.

use std::{fmt::Display, hash::Hash};

use limiter_engine::sketch::HeavyHitters;

use crate::report::{Heavy, Ranking, Volume};

/// The capacity of the sketch.
const KEYS: usize = 2048;
/// A key stands out if it has at least this percentage of the packets.
const MIN_PERCENT: u64 = 1;
/// A sample stands for many packets, so in a short flood a single one can look heavy.
const MIN_SAMPLES: u64 = 8;

#[derive(Default)]
struct Counter {
    volume: Volume,
    samples: u64,
}

pub(super) struct Heaviest<K> {
    counters: HeavyHitters<K, Counter>,
    total: Volume,
}

impl<K: Hash + Eq> Default for Heaviest<K> {
    fn default() -> Self {
        Self { counters: HeavyHitters::new(KEYS), total: Volume::default() }
    }
}

impl<K: Hash + Eq + Display> Heaviest<K> {
    pub fn add(&mut self, key: K, volume: Volume) {
        self.total += volume;
        self.counters.add(key, volume.packets, |counter| {
            counter.volume += volume;
            counter.samples += 1;
        });
    }

    pub fn ranking(&self) -> Ranking {
        let stands_out = |&Counter { volume, samples, .. }: &Counter| {
            let exact = samples == volume.packets;
            volume.packets * 100 >= self.total.packets * MIN_PERCENT
                && (exact || samples >= MIN_SAMPLES)
        };
        let (mut top, mut scattered) = (Vec::new(), self.total);
        for (key, counter) in self.counters.iter().filter(|(_, counter)| stands_out(counter)) {
            top.push(Heavy { key: key.to_string(), volume: counter.volume });
            scattered -= counter.volume;
        }
        Ranking::new(top, scattered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packets(packets: u64) -> Volume {
        Volume { packets, bytes: 64 * packets }
    }

    #[test]
    fn a_key_that_starts_late_is_found_among_any_number_of_others() {
        let (mut heaviest, mut rng) = (Heaviest::default(), fastrand::Rng::with_seed(1));
        let mut truth = 0;
        for index in 0..200_000 {
            let (heavy, weight) = (index > 100_000 && rng.u8(..25) == 0, rng.u64(1..1000));
            heaviest.add(if heavy { 0 } else { rng.u32(1..) }, packets(weight));
            truth += u64::from(heavy) * weight;
        }
        let Ranking { top, scattered, .. } = heaviest.ranking();
        let [found] = &top[..] else { panic!("{top:?}") };
        assert_eq!(found.key, "0");
        assert!(truth - found.volume.packets <= heaviest.total.packets * 2 / KEYS as u64);
        assert_eq!(found.volume.packets + scattered.packets, heaviest.total.packets);
    }

    #[test]
    fn one_sample_names_a_key_only_if_it_stands_for_itself_alone() {
        for (weight, named) in [(1, 10), (5000, 0)] {
            let mut heaviest = Heaviest::default();
            (0..10).for_each(|key| heaviest.add(key, packets(weight)));
            assert_eq!(heaviest.ranking().top.len(), named);
        }
    }
}
