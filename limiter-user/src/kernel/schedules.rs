//! Reads and writes the terms of the limits whose meters change while the program runs.

use std::mem::offset_of;

use anyhow::Result;
use limiter_common::term::{Schedule, Term};

use super::map::Map;
use crate::compile::{Manifest, Schedules};

fn place(seat: usize, turn: u64) -> usize {
    let term = turn as usize % Schedule::TERMS * size_of::<Term>();
    seat * size_of::<Schedule>() + offset_of!(Schedule, terms) + term
}

fn counter(seat: usize) -> usize {
    seat * size_of::<Schedule>() + offset_of!(Schedule, current)
}

pub fn read(map: &Map<u32, Schedule>, manifest: &Manifest) -> Result<Schedules> {
    let words = map.words()?;
    let seats = manifest.rules.iter().filter(|rule| rule.varies.is_some()).map(|rule| rule.seat());
    Ok(seats.map(|seat| (seat, words.read(place(seat, words.read(counter(seat)))))).collect())
}

pub fn write(map: &Map<u32, Schedule>, terms: &Schedules) -> Result<()> {
    let words = map.words()?;
    for (&seat, term) in terms {
        let next = words.read::<u64>(counter(seat)) + 1;
        words.write(place(seat, next), &[*term]);
        words.write(counter(seat), &[next]);
    }
    Ok(())
}
