//! Finds the heavy hitters of a weighted stream in bounded memory, by lossy counting.
//!
//! Counts are exact while all keys fit. A full table evicts its lighter half, and a new key is
//! ranked as if it had been the heaviest of the evicted, so a heavy key gets in however late it
//! starts.

use std::hash::Hash;

use foldhash::HashMap;

/// Keeps a value `V`, such as a set of counters, for each of the heaviest keys.
pub struct HeavyHitters<K, V> {
    entries: HashMap<K, Entry<V>>,
    capacity: usize,
    /// No key that is absent from `entries` weighs more than this.
    max_error: u64,
}

struct Entry<V> {
    value: V,
    /// The most that the key can weigh, with all that may have been evicted.
    upper_bound: u64,
}

impl<K: Hash + Eq, V: Default> HeavyHitters<K, V> {
    /// No key is undercounted by more than `2 / capacity` of the whole stream's weight.
    pub fn new(capacity: usize) -> Self {
        Self { entries: HashMap::default(), capacity, max_error: 0 }
    }

    /// Adds `weight` to `key`, and lets `update` change the key's value.
    #[inline]
    pub fn add(&mut self, key: K, weight: u64, update: impl FnOnce(&mut V)) {
        let new = Entry { value: V::default(), upper_bound: self.max_error };
        let entry = self.entries.entry(key).or_insert(new);
        update(&mut entry.value);
        entry.upper_bound += weight;
        if self.entries.len() > self.capacity {
            self.evict_lighter_half();
        }
    }

    /// All keys that tie with the median go, so that the result does not depend on the hash's seed.
    #[cold]
    fn evict_lighter_half(&mut self) {
        let mut bounds: Vec<_> = self.entries.values().map(|entry| entry.upper_bound).collect();
        self.max_error = *bounds.select_nth_unstable(self.capacity / 2).1;
        // Removing entries in place would leave tombstones, which slow the map and then grow it.
        let kept = self.entries.drain().filter(|(_, entry)| entry.upper_bound > self.max_error);
        let kept: Vec<_> = kept.collect();
        self.entries.extend(kept);
    }

    /// Returns the keys that are held, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter().map(|(key, entry)| (key, &entry.value))
    }

    /// Returns the most weight that any key can have lost to eviction. Zero means exact counts.
    pub(crate) fn max_error(&self) -> u64 {
        self.max_error
    }

    /// Returns the number of distinct keys, or a lower bound once some have been evicted.
    pub(crate) fn distinct_keys(&self) -> usize {
        if self.max_error == 0 { self.entries.len() } else { self.capacity + 1 }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn counts_stay_within_the_stated_error() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (spread, heaviest) in [(6, 1), (10, 1), (20, 1), (20, 1000)] {
            let (mut sketch, mut truth) = (HeavyHitters::<u64, u64>::new(64), BTreeMap::new());
            for _ in 0..50_000 {
                let key = rng.u64(..1 << spread) >> rng.u32(..spread);
                let weight = rng.u64(1..=heaviest);
                sketch.add(key, weight, |count| *count += weight);
                *truth.entry(key).or_insert(0) += weight;
                assert!(sketch.entries.len() <= 64);
            }
            let error = sketch.max_error();
            assert_eq!(error == 0, truth.len() <= 64);
            assert!(error <= truth.values().sum::<u64>() / 32);
            for (key, weight) in truth {
                let counted = sketch.entries.get(&key).map_or(0, |entry| entry.value);
                assert!((counted..=counted + error).contains(&weight));
            }
        }
    }
}
