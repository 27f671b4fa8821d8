//! Reads and writes the expiring meters of the limits whose rates change while the program runs.

use std::mem::offset_of;

use limiter_common::abi::{ExpiringMeter, Schedule};
use limiter_engine::compile::{ExpiringMeters, Manifest};

use super::MappedArray;

fn meter_offset(rule_index: usize, sequence: u64) -> usize {
    let in_ring = sequence as usize % Schedule::LEN * size_of::<ExpiringMeter>();
    rule_index * size_of::<Schedule>() + offset_of!(Schedule, ring) + in_ring
}

fn counter_offset(rule_index: usize) -> usize {
    rule_index * size_of::<Schedule>() + offset_of!(Schedule, current)
}

pub fn current(map: &MappedArray, rule_index: usize) -> ExpiringMeter {
    map.read(meter_offset(rule_index, map.read(counter_offset(rule_index))))
}

pub fn read(map: &MappedArray, manifest: &Manifest) -> ExpiringMeters {
    let rule_indexes =
        manifest.rules.iter().filter(|rule| rule.varies.is_some()).map(|rule| rule.rule_index());
    rule_indexes.map(|rule_index| (rule_index, current(map, rule_index))).collect()
}

/// Fills the next element of each ring and then makes it current, so no packet reads half a meter.
pub fn write(map: &MappedArray, meters: &ExpiringMeters) {
    for (&rule_index, meter) in meters {
        let next = map.read::<u64>(counter_offset(rule_index)) + 1;
        map.write(meter_offset(rule_index, next), &[*meter]);
        map.write(counter_offset(rule_index), &[next]);
    }
}
