//! Stands in for an LRU hash map: fixed memory, lookups without a lock, and silent eviction.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use limiter_common::abi::{Atomic64, Bucket, Entry};

use super::memory::{prefer_huge_pages, prefetch};

/// A key may sit in any of this many neighbouring places.
const WAYS: usize = 8;
const VACANT: u64 = 0;

#[derive(Default)]
#[repr(C, align(64))]
struct Group {
    keys: [Atomic64; WAYS],
    places: [Place; WAYS],
}

/// Aligned so that it lies in one cache line.
#[derive(Default)]
#[repr(align(32))]
struct Place {
    bucket: Bucket,
    used: AtomicBool,
}

/// Where in its group a key sits if it can, so that a lookup's loads are known in advance.
#[inline]
fn home(key: u64) -> usize {
    (key >> 24) as usize % WAYS
}

#[inline]
fn ways(key: u64) -> impl Iterator<Item = usize> {
    (0..WAYS).map(move |step| (home(key) + step) % WAYS)
}

pub struct Cache {
    groups: Box<[Group]>,
    /// Each place's rule. Inserts take turns on this lock.
    rules: Mutex<Box<[[u32; WAYS]]>>,
}

impl Cache {
    pub fn new(entries: u32) -> Self {
        let count = entries as usize / WAYS;
        let mut groups = Vec::with_capacity(count);
        prefer_huge_pages(groups.spare_capacity_mut());
        groups.resize_with(count, Group::default);
        Self { groups: groups.into(), rules: Mutex::new(vec![[0; WAYS]; count].into()) }
    }

    #[inline]
    fn group(&self, key: u64) -> usize {
        // Other bits than those that pick the cell, so that the two collide independently.
        (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize & (self.groups.len() - 1)
    }

    #[inline]
    pub fn prefetch(&self, key: u64) {
        let group = &self.groups[self.group(key)];
        prefetch(&group.keys);
        prefetch(&group.places[home(key)]);
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<&Bucket> {
        let group = &self.groups[self.group(key)];
        let way = ways(key).find(|&way| group.keys[way].load() == key && key != VACANT)?;
        group.places[way].used.store(true, Relaxed);
        Some(&group.places[way].bucket)
    }

    pub fn insert(&self, key: u64, entry: &Entry) {
        let mut rules = self.rules.lock().expect("no insert panics");
        if self.get(key).is_some() {
            return;
        }
        let index = self.group(key);
        let group = &self.groups[index];
        let vacant = ways(key).find(|&way| group.keys[way].load() == VACANT);
        // A place that was used since the last pass gets a second chance.
        let way = vacant
            .or_else(|| ways(key).find(|&way| !group.places[way].used.swap(false, Relaxed)))
            .unwrap_or(home(key));
        group.keys[way].store(VACANT);
        group.places[way].bucket.tat.store(entry.tat);
        group.places[way].bucket.inherited_tat.store(entry.inherited_tat);
        group.places[way].bucket.own_tat.store(entry.own_tat);
        group.keys[way].store(key);
        rules[index][way] = entry.rule;
    }

    /// Evicts the entries of one rule whose words are `unwanted`.
    pub fn remove(&mut self, rule: u32, unwanted: impl Fn(u64) -> bool) {
        let rules = self.rules.get_mut().expect("no insert panics");
        for (group, rules) in self.groups.iter().zip(rules) {
            for way in (0..WAYS)
                .filter(|&way| rules[way] == rule && unwanted(group.places[way].bucket.tat.load()))
            {
                group.keys[way].store(VACANT);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.groups.iter().flat_map(|group| &group.keys).filter(|key| key.load() != VACANT).count()
    }
}
