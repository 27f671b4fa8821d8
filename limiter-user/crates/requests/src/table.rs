//! Every key's words, in memory of a fixed size.
//!
//! A key hashes to a *set* of entries. When its set is full, the entry that owes least gives way,
//! and its words are folded into the set's *cell*. A key without an entry is judged by the cell,
//! and a new entry starts as a copy of it. Words never fall, so eviction forgets no debt.

use limiter_policy::request::Key;
use serde::{Deserialize, Serialize};

const WAYS: usize = 32;
const VACANT: u64 = 0;
const SETS_IN_PART: usize = 128;

pub struct Table {
    /// Secret, so that nobody can crowd the set of a key that they know.
    salt: [u64; 2],
    lanes: usize,
    tags: Vec<u64>,
    words: Vec<u64>,
    cells: Vec<u64>,
}

/// What a table holds that still matters, in a form that fits a table of any shape.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Debts {
    salt: [u64; 2],
    sets: u32,
    /// By set.
    cells: Vec<(u32, Vec<u64>)>,
    /// By tag.
    entries: Vec<(u64, Vec<u64>)>,
}

impl Table {
    pub fn new(entries: usize, lanes: usize, salt: [u64; 2]) -> Self {
        let sets = entries.div_ceil(WAYS).max(1);
        Self {
            salt,
            lanes,
            tags: vec![VACANT; sets * WAYS],
            words: vec![0; sets * WAYS * lanes],
            cells: vec![0; sets * lanes],
        }
    }

    /// There must be no fewer `lanes` than the debts have.
    pub fn owing(entries: usize, lanes: usize, debts: &Debts) -> Self {
        let mut table = Self::new(entries, lanes, debts.salt);
        for (tag, words) in &debts.entries {
            raise(table.entry(*tag), words);
        }
        let (old, new) = (debts.sets.max(1) as usize, table.sets());
        for (set, words) in &debts.cells {
            let set = *set as usize;
            for heir in set * new / old..((set + 1) * new).div_ceil(old).min(new) {
                raise(&mut table.cells[heir * lanes..][..lanes], words);
            }
        }
        table
    }

    pub fn has_shape(&self, entries: usize, lanes: usize) -> bool {
        (self.sets(), self.lanes) == (entries.div_ceil(WAYS).max(1), lanes)
    }

    pub fn words(&self, key: Key) -> &[u64] {
        let tag = self.tag(key);
        let set = self.set(tag);
        match self.find(set, tag) {
            Some(place) => &self.words[place * self.lanes..][..self.lanes],
            None => &self.cells[set * self.lanes..][..self.lanes],
        }
    }

    /// Makes an entry if there is none, so only a request that pays calls this.
    pub fn words_mut(&mut self, key: Key) -> &mut [u64] {
        self.entry(self.tag(key))
    }

    /// Forgives what any word owes beyond `ceiling`.
    pub fn cap(&mut self, ceiling: u64) {
        // Only where it must, or pages that were never used would all be written.
        let over = self.words.iter_mut().chain(&mut self.cells).filter(|word| **word > ceiling);
        over.for_each(|word| *word = ceiling);
    }

    /// Words at or under `horizon` count for nothing.
    pub fn debts(&self, horizon: u64) -> Debts {
        let mut debts = Debts::default();
        (0..).take_while(|&part| self.gather(part, horizon, &mut debts)).for_each(drop);
        debts
    }

    /// Adds the debts in one small part of the table, if it has a part of that number.
    pub fn gather(&self, part: usize, horizon: u64, debts: &mut Debts) -> bool {
        (debts.salt, debts.sets) = (self.salt, self.sets() as u32);
        let owed = |all: &[u64], place: usize| {
            let words = &all[place * self.lanes..][..self.lanes];
            words.iter().any(|&word| word > horizon).then(|| words.to_vec())
        };
        for set in (0..self.sets()).skip(part * SETS_IN_PART).take(SETS_IN_PART) {
            debts.cells.extend(owed(&self.cells, set).map(|words| (set as u32, words)));
            let taken = (set * WAYS..(set + 1) * WAYS).filter(|&it| self.tags[it] != VACANT);
            debts
                .entries
                .extend(taken.filter_map(|it| Some((self.tags[it], owed(&self.words, it)?))));
        }
        part * SETS_IN_PART < self.sets()
    }

    fn sets(&self) -> usize {
        self.tags.len() / WAYS
    }

    fn tag(&self, Key(key): Key) -> u64 {
        let product =
            u128::from(key as u64 ^ self.salt[0]) * (key >> 64 ^ u128::from(self.salt[1]));
        (product as u64 ^ (product >> 64) as u64).max(VACANT + 1)
    }

    /// Sets divide the tags in order, so a cell covers known sets in a table of another size.
    fn set(&self, tag: u64) -> usize {
        ((u128::from(tag) * self.sets() as u128) >> 64) as usize
    }

    fn find(&self, set: usize, tag: u64) -> Option<usize> {
        let way = self.tags[set * WAYS..][..WAYS].iter().position(|&held| held == tag)?;
        Some(set * WAYS + way)
    }

    fn entry(&mut self, tag: u64) -> &mut [u64] {
        let (set, lanes) = (self.set(tag), self.lanes);
        if let Some(place) = self.find(set, tag) {
            return &mut self.words[place * lanes..][..lanes];
        }
        let place = self.find(set, VACANT).unwrap_or_else(|| {
            let debt = |&place: &usize| {
                let words = self.words[place * lanes..][..lanes].iter();
                (words.clone().max(), words.map(|&word| u128::from(word)).sum::<u128>())
            };
            (set * WAYS..(set + 1) * WAYS).min_by_key(debt).expect("a set has entries")
        });
        self.tags[place] = tag;
        let words = &mut self.words[place * lanes..][..lanes];
        for (word, cell) in words.iter_mut().zip(&mut self.cells[set * lanes..]) {
            (*word, *cell) = (*cell, (*cell).max(*word));
        }
        words
    }
}

fn raise(words: &mut [u64], to: &[u64]) {
    words.iter_mut().zip(to).for_each(|(word, to)| *word = (*word).max(*to));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: usize) -> Key {
        Key::of_secret(&number.to_le_bytes())
    }

    #[test]
    fn no_eviction_or_change_of_size_forgets_a_debt() {
        let mut rng = fastrand::Rng::with_seed(4);
        let mut table = Table::new(64, 2, [rng.u64(..), rng.u64(..)]);
        let mut owed = [[0; 2]; 500];
        for _ in 0..40 {
            for _ in 0..500 {
                let (number, lane) = (rng.usize(..owed.len()), rng.usize(..2));
                let judged_by = table.words(key(number)).to_vec();
                let words = table.words_mut(key(number));
                assert_eq!(words, judged_by);
                words[lane] += 1;
                owed[number][lane] = words[lane];
            }
            table = Table::owing(rng.usize(1..400), 2, &table.debts(0));
            for (number, owed) in owed.iter().enumerate() {
                assert!(table.words(key(number)).iter().zip(owed).all(|(word, owed)| word >= owed));
            }
        }
    }

    #[test]
    fn keys_are_counted_apart_in_a_table_that_is_a_third_full() {
        let mut table = Table::new(1 << 15, 1, [0x9e37_79b9_7f4a_7c15, 0x2545_f491_4f6c_dd1d]);
        (0..11_000).for_each(|number| table.words_mut(key(number))[0] += 1);
        assert!((0..22_000).all(|it| table.words(key(it))[0] == u64::from(it < 11_000)));
    }

    #[test]
    fn a_flood_of_new_keys_neither_evicts_a_debtor_nor_inherits_from_it() {
        let mut table = Table::new(64, 1, [0x9e37_79b9_7f4a_7c15, 0x2545_f491_4f6c_dd1d]);
        table.words_mut(key(0))[0] = 1000;
        (1..6400).for_each(|number| table.words_mut(key(number))[0] += 1);
        assert_eq!(table.words(key(0)), [1000]);
        assert!((6400..6500).all(|number| table.words(key(number))[0] < 120));
    }
}
