//! The decision's view of the kernel.

use core::ops::Deref;

use aya_ebpf::helpers::generated::{bpf_jiffies64, bpf_ktime_get_ns};
use limiter_common::{
    host::{Host, Rules},
    layout::{Bucket, Entry, Field, Meters, Switches, Table, Tables},
    packet::Packet,
    trie::Node,
    word::Word,
};

use crate::{log, maps};

pub struct Kernel;

impl Kernel {
    #[inline(always)]
    fn scripted_now(&self) -> Option<u64> {
        (maps::constant(&maps::SCRIPTED) != 0).then(|| self.switches().scripted_now)
    }
}

impl Rules for Kernel {
    #[inline(always)]
    fn uses(&self, field: Field) -> bool {
        maps::constant(&maps::FIELDS) & field as u32 != 0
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
    fn now(&self) -> u64 {
        // SAFETY: the helper takes no arguments and cannot fail.
        self.scripted_now().unwrap_or_else(|| unsafe { bpf_ktime_get_ns() })
    }

    /// The verifier turns this call into one load, where the coarse clock's is three calls deep.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn tick(&self) -> u64 {
        // SAFETY: as above.
        self.scripted_now().unwrap_or_else(|| unsafe { bpf_jiffies64() })
    }

    #[inline(always)]
    fn bucket(&self, table: Table, key: u64) -> Option<&Bucket> {
        maps::bucket(table, key)
    }

    #[inline(always)]
    fn insert(&self, table: Table, key: u64, entry: &Entry) {
        maps::insert(table, key, entry);
    }

    #[inline(always)]
    fn bans<'a>(&'a self) -> Option<impl Fn(u32) -> Option<&'a Node>> {
        maps::bans().map(|node_at| move |index| node_at(index))
    }

    #[inline(always)]
    fn announce_ban(&self, packet: &Packet) {
        log::limiter_log_ban(packet.source[0], packet.source[1], packet.family() as u64);
    }

    #[inline(always)]
    fn cell(&self, shelf: u32, index: u32) -> Option<&Word> {
        maps::cell(shelf, index)
    }
}
