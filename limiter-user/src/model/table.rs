//! Stands in for an LRU hash map: fixed memory, lookups without a lock, and silent eviction.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use limiter_common::{
    layout::{Bucket, Entry},
    word::Word,
};

/// A key may sit in any of this many neighbouring places.
const WAYS: usize = 8;
const VACANT: u64 = 0;

#[derive(Default)]
struct Group {
    keys: [Word; WAYS],
    used: [AtomicBool; WAYS],
    buckets: [Bucket; WAYS],
}

pub struct Cache {
    groups: Box<[Group]>,
    /// Each place's rule. Inserts take turns on this lock.
    rules: Mutex<Box<[[u32; WAYS]]>>,
}

impl Cache {
    pub fn new(entries: u32) -> Self {
        let groups = entries as usize / WAYS;
        Self {
            groups: (0..groups).map(|_| Group::default()).collect(),
            rules: Mutex::new(vec![[0; WAYS]; groups].into()),
        }
    }

    #[inline]
    fn group(&self, key: u64) -> usize {
        // Other bits than those that pick the cell, so that the two collide independently.
        (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize & (self.groups.len() - 1)
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<&Bucket> {
        let group = &self.groups[self.group(key)];
        let way = group.keys.iter().position(|held| held.load() == key && key != VACANT)?;
        group.used[way].store(true, Relaxed);
        Some(&group.buckets[way])
    }

    pub fn insert(&self, key: u64, entry: &Entry) {
        let mut rules = self.rules.lock().expect("no insert panics");
        if self.get(key).is_some() {
            return;
        }
        let index = self.group(key);
        let group = &self.groups[index];
        let vacant = group.keys.iter().position(|held| held.load() == VACANT);
        // A place that was used since the last pass gets a second chance.
        let mut round = (0..WAYS).map(|step| ((key >> 24) as usize + step) % WAYS);
        let way = vacant
            .or_else(|| round.find(|&way| !group.used[way].swap(false, Relaxed)))
            .unwrap_or((key >> 24) as usize % WAYS);
        group.keys[way].store(VACANT);
        group.buckets[way].word.store(entry.word);
        group.buckets[way].inherited.store(entry.inherited);
        group.buckets[way].own.store(entry.own);
        group.keys[way].store(key);
        rules[index][way] = entry.rule;
    }

    /// Evicts the entries of one rule whose words are `unwanted`.
    pub fn remove(&mut self, rule: u32, unwanted: impl Fn(u64) -> bool) {
        let rules = self.rules.get_mut().expect("no insert panics");
        for (group, rules) in self.groups.iter().zip(rules) {
            for way in (0..WAYS)
                .filter(|&way| rules[way] == rule && unwanted(group.buckets[way].word.load()))
            {
                group.keys[way].store(VACANT);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.groups.iter().flat_map(|group| &group.keys).filter(|key| key.load() != VACANT).count()
    }
}
