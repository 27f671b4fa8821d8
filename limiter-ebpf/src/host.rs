//! The decision's view of the kernel.

use core::ops::Deref;

use aya_ebpf::helpers::generated::{bpf_ktime_get_coarse_ns, bpf_ktime_get_ns};
use limiter_common::{
    host::{Clock, Host, Rules},
    layout::{Bucket, Entry, Field, Meters, Switches, Table, Tables},
    trie::Node,
    word::Word,
};

use crate::maps;

pub struct Kernel;

impl Rules for Kernel {
    #[inline(always)]
    fn uses(&self, field: Field) -> bool {
        maps::FIELDS.load() & field as u32 != 0
    }

    #[inline(always)]
    fn tables(&self) -> &Tables {
        maps::TABLES.get()
    }

    #[inline(always)]
    fn node(&self, index: u32) -> Option<impl Deref<Target = Node>> {
        maps::node(index)
    }
}

impl Host for Kernel {
    #[inline(always)]
    fn meters(&self) -> &Meters {
        maps::METERS.get()
    }

    #[inline(always)]
    fn switches(&self) -> &Switches {
        maps::SWITCHES.get()
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn now(&self, clock: Clock) -> u64 {
        if maps::SCRIPTED.load() != 0 {
            return self.switches().scripted_now;
        }
        // SAFETY: these helpers take no arguments and cannot fail.
        unsafe {
            match clock {
                Clock::Coarse => maps::apart::<0, _>(bpf_ktime_get_coarse_ns()),
                Clock::Fine => maps::apart::<1, _>(bpf_ktime_get_ns()),
            }
        }
    }

    #[inline(always)]
    fn bucket(&self, table: Table, key: u64) -> Option<&Bucket<Word>> {
        maps::bucket(table, key)
    }

    #[inline(always)]
    fn insert(&self, table: Table, key: u64, entry: &Entry) {
        maps::insert(table, key, entry);
    }

    #[inline(always)]
    fn cell(&self, shelf: u32, index: u32) -> Option<&Word> {
        maps::cell(shelf, index)
    }
}
