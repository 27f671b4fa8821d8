//! Reads and writes the terms of the limits whose meters change while the program runs.

use std::mem::offset_of;

use limiter_common::abi::{ExpiringMeter, Schedule};
use limiter_engine::compile::{Manifest, Schedules};

use super::Words;

fn place(rule_index: usize, turn: u64) -> usize {
    let term = turn as usize % Schedule::LEN * size_of::<ExpiringMeter>();
    rule_index * size_of::<Schedule>() + offset_of!(Schedule, ring) + term
}

fn counter(rule_index: usize) -> usize {
    rule_index * size_of::<Schedule>() + offset_of!(Schedule, current)
}

pub fn current(words: &Words, rule_index: usize) -> ExpiringMeter {
    words.read(place(rule_index, words.read(counter(rule_index))))
}

pub fn read(words: &Words, manifest: &Manifest) -> Schedules {
    let rule_indexes =
        manifest.rules.iter().filter(|rule| rule.varies.is_some()).map(|rule| rule.rule_index());
    rule_indexes.map(|rule_index| (rule_index, current(words, rule_index))).collect()
}

pub fn write(words: &Words, terms: &Schedules) {
    for (&rule_index, term) in terms {
        let next = words.read::<u64>(counter(rule_index)) + 1;
        words.write(place(rule_index, next), &[*term]);
        words.write(counter(rule_index), &[next]);
    }
}
