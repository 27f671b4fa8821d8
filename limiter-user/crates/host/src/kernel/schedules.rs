//! Reads and writes the terms of the limits whose meters change while the program runs.

use std::mem::offset_of;

use limiter_common::term::{Schedule, Term};
use limiter_engine::compile::{Manifest, Schedules};

use super::Words;

fn place(seat: usize, turn: u64) -> usize {
    let term = turn as usize % Schedule::TERMS * size_of::<Term>();
    seat * size_of::<Schedule>() + offset_of!(Schedule, terms) + term
}

fn counter(seat: usize) -> usize {
    seat * size_of::<Schedule>() + offset_of!(Schedule, current)
}

pub fn current(words: &Words, seat: usize) -> Term {
    words.read(place(seat, words.read(counter(seat))))
}

pub fn read(words: &Words, manifest: &Manifest) -> Schedules {
    let seats = manifest.rules.iter().filter(|rule| rule.varies.is_some()).map(|rule| rule.seat());
    seats.map(|seat| (seat, current(words, seat))).collect()
}

pub fn write(words: &Words, terms: &Schedules) {
    for (&seat, term) in terms {
        let next = words.read::<u64>(counter(seat)) + 1;
        words.write(place(seat, next), &[*term]);
        words.write(counter(seat), &[next]);
    }
}
